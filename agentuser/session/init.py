"""A session's first process, once it is the agent: it starts the command, passes on signals, and reaps.

It is imported inside the session's view, where Python's own library may be missing. So of that library it may
use only the modules that the PAM holder has loaded already.
"""

import os
import resource
import select
import signal

from agentuser.linux import process
from agentuser.model.environment import stays_out
from agentuser.protocol.session import (
    AllStopped,
    Answer,
    CannotRun,
    Command,
    Exited,
    HomeHas,
    Joined,
    NoFolder,
    Opening,
    Running,
    Signal,
    Suspended,
    ToInit,
)
from agentuser.protocol.wire import Channel
from agentuser.session import command, keeper, pause
from agentuser.session.chmod_intercept import ChmodIntercept
from agentuser.session.command import RunningCommand
from agentuser.session.home import enforce, fill, has_own, keep_current

_ENDS_AN_IDLE_ONE = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def main(to_service: int, home: str, from_pam: dict[str, str]) -> int:
    process.close_other_fds([to_service])
    process.adopt_orphans()
    channel = Channel.on(to_service)
    while isinstance(spec := channel.receive(Opening), HomeHas):
        channel.send(Answer(has_own(home, spec.path)))
    if not isinstance(spec, Command):
        return 125
    for folder in channel.take_fds():  # the way there may be closed to the agent
        command.change_folder(folder)
    os.umask(spec.umask)
    if spec.cores:
        os.sched_setaffinity(0, spec.cores)
    limits = resource.getrlimit(resource.RLIMIT_NPROC)
    soft, hard = (spec.max_tasks if old < 0 else min(old, spec.max_tasks) for old in limits)
    resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
    command.open_streams(channel, spec.terminals, spec.joined)
    if channel.receive(Signal) is None:  # the caller sets up the terminal first
        return 125
    from_pam = {name: value for name, value in from_pam.items() if not stays_out(name, value)}
    _supervise(spec, channel, home, {**spec.defaults, **from_pam, **spec.environment})
    return 0


def _supervise(spec: Command, channel: Channel, home: str, environment: dict[str, str]) -> None:
    intercept = ChmodIntercept.start(spec.owner, spec.groups, channel)
    running = RunningCommand(
        spec.argv, environment, spec.terminals, channel, lambda: _prepare(spec, channel, home, environment)
    )
    starting, paused = [running.progress], list[int]()
    while True:
        readable, _, _ = select.select(
            [running.wake, channel.fileno(), *starting, *(intercept.fds() if intercept else ())], [], []
        )
        if intercept:
            intercept.attend(readable)
        if starting and starting[0] in readable:
            starting.clear()
            if running.has_started():
                channel.tell(Running(running.pid))
        for status in running.reap() if running.wake in readable else ():
            if os.WIFSTOPPED(status):
                if running.pid not in paused:
                    channel.tell(Suspended())
            elif spec.argv or status:
                channel.tell(Exited.of(status))
        match channel.receive(ToInit) if channel.fileno() in readable else ToInit():
            case None:
                return
            case Signal(number=signal.SIGSTOP, to_all=True):
                paused += pause.stop_all()
                channel.tell(AllStopped())
            case Signal(to_all=True):
                pause.go_on(paused)
            case Signal(number=number) if spec.argv:
                running.signal(number)
            case Signal(number=number) if number in _ENDS_AN_IDLE_ONE:
                channel.tell(Exited(0))
            case Joined() as joined:
                _admit(joined, channel.take_fds()[0], spec, home, environment)


def _prepare(spec: Command, channel: Channel, home: str, environment: dict[str, str]) -> int:
    keep_current(home, spec.settings)
    fill(home, spec.home_files)
    if failed := enforce(home, spec.enforced, spec.home_files):
        text = f"agentuser: cannot put your restrictions and providers into the agent's ~/{failed[0]}\n"
        os.write(2, os.fsencode(text + "hint: give it a fresh home with `agentuser reset`\n"))
        return 125
    if not _enter_folder(spec, home, environment):
        channel.tell(NoFolder())
    return 0


def _enter_folder(spec: Command, home: str, environment: dict[str, str]) -> bool:
    """False if it has to be the home instead."""
    if not command.change_folder(spec.cwd) or spec.stays:
        return True
    command.change_folder(home)
    environment["PWD"] = home
    return False


def _admit(joined: Joined, to_caller: int, spec: Command, home: str, environment: dict[str, str]) -> None:
    def keep() -> int:
        _enter_folder(spec, home, environment)
        return keeper.main(to_caller, joined, environment)

    caller = Channel.on(os.dup(to_caller))
    try:
        process.fork(keep)
    except OSError as error:
        caller.tell(CannotRun(error.errno or 0))
    caller.close()
    os.close(to_caller)
