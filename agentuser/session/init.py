"""A session's first process, once it is the agent: it starts the command, passes on signals, and reaps.

It is imported inside the session's view, where Python's own library may be missing. So of that library it may
use only the modules that the PAM holder has loaded already.
"""

import errno
import fcntl
import os
import resource
import select
import signal
import termios

from agentuser.linux import process
from agentuser.model.environment import stays_out
from agentuser.protocol.session import (
    AllStopped,
    Answer,
    CannotRun,
    Command,
    Exited,
    HomeHas,
    NoFolder,
    Opening,
    Ready,
    Signal,
    Suspended,
)
from agentuser.protocol.wire import Channel
from agentuser.session import pause
from agentuser.session.chmod_intercept import ChmodIntercept
from agentuser.session.home import fill, keep_current


def main(to_service: int, home: str, from_pam: dict[str, str]) -> int:
    process.close_other_fds([to_service])
    process.adopt_orphans()
    channel = Channel.on(to_service)
    while isinstance(spec := channel.receive(Opening), HomeHas):
        channel.send(Answer(os.path.lexists(f"{home}/{spec.path}")))
    if not isinstance(spec, Command):
        return 125
    for folder in channel.take_fds():  # the way there may be closed to the agent
        _change_folder(folder)
    os.umask(spec.umask)
    if spec.cores:
        os.sched_setaffinity(0, spec.cores)
    limits = resource.getrlimit(resource.RLIMIT_NPROC)
    soft, hard = (spec.max_tasks if old < 0 else min(old, spec.max_tasks) for old in limits)
    resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
    outer, inner = _streams(spec)
    channel.send(Ready(list(outer)), list(outer.values()))
    for number, fd in enumerate(inner):
        os.dup2(fd, number)
    process.close_other_fds([channel.fileno()])
    if channel.receive(Signal) is None:  # the caller sets up the terminal first
        return 125
    from_pam = {name: value for name, value in from_pam.items() if not stays_out(name, value)}
    _supervise(spec, channel, home, {**spec.defaults, **from_pam, **spec.environment})
    return 0


def _streams(spec: Command) -> tuple[dict[str, int], list[int]]:
    """Our ends by name, and the agent's three. The agent owns them, so `> /dev/stdout` works."""
    outer: dict[str, int] = {}
    inner: list[int] = []
    terminal = -1
    if any(spec.terminals):
        outer["terminal"], terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for name, is_terminal in zip(("stdin", "stdout", "stderr"), spec.terminals, strict=True):
        if is_terminal:
            fd = terminal
        elif name == "stderr" and spec.joined:
            fd = inner[1]
        else:
            read, write = os.pipe()
            fd, outer[name] = (read, write) if name == "stdin" else (write, read)
        inner.append(fd)
    return outer, inner


def _supervise(spec: Command, channel: Channel, home: str, environment: dict[str, str]) -> None:
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    intercept = ChmodIntercept.start(spec.owner, spec.groups, channel)
    command = process.fork(lambda: _execute(spec, channel, home, environment))
    try:
        os.setpgid(command, command)
    except OSError:
        pass  # it was quicker
    null = os.open("/dev/null", os.O_RDWR)
    for number, is_terminal in enumerate(spec.terminals):
        if not is_terminal:
            os.dup2(null, number)  # so that a pipe closes when the command closes it
    stopped: list[int] = []
    while True:
        readable, _, _ = select.select(
            [wake, channel.fileno(), *(intercept.fds() if intercept else ())], [], []
        )
        if intercept:
            intercept.attend(readable)
        if wake in readable:
            os.read(wake, 4096)
            _reap(channel, command, command in stopped)
        if channel.fileno() in readable:
            if (message := channel.receive(Signal)) is None:
                return
            if not message.to_all:
                _signal(command, message.number)
            elif message.number == signal.SIGSTOP:
                stopped += pause.stop_all()
                channel.tell(AllStopped())
            else:
                pause.go_on(stopped)


def _signal(command: int, number: int) -> None:
    try:
        (os.killpg if os.getpgid(command) == command else os.kill)(command, number)
    except OSError:
        pass


def _reap(channel: Channel, command: int, is_paused: bool) -> None:
    try:
        while (event := os.waitpid(-1, os.WNOHANG | (0 if is_paused else os.WUNTRACED)))[0]:
            if event[0] == command and os.WIFSTOPPED(event[1]):
                channel.tell(Suspended())
            elif event[0] == command:
                code = os.waitstatus_to_exitcode(event[1])
                channel.tell(Exited(code if code >= 0 else 128 - code))
    except ChildProcessError:
        pass


def _execute(spec: Command, channel: Channel, home: str, environment: dict[str, str]) -> int:
    signal.set_wakeup_fd(-1)
    os.setpgid(0, 0)
    if any(spec.terminals):
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTTOU})
        os.tcsetpgrp(spec.terminals.index(True), os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    keep_current(home, spec.settings)
    fill(home, spec.home_files)
    if not _change_folder(spec.cwd) and not spec.stays:
        channel.tell(NoFolder())
        _change_folder(home)
        environment["PWD"] = home
    program = spec.argv[0]
    folders = (
        [""] if "/" in program else [f"{folder or '.'}/" for folder in environment.get("PATH", "").split(":")]
    )
    failure = errno.ENOENT
    for path in (folder + program for folder in folders):
        try:
            try:
                os.execve(path, spec.argv, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve("/bin/sh", ["sh", path, *spec.argv[1:]], environment)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) and ("/" in program or os.path.isfile(path)):
                failure = error.errno or failure
    channel.tell(CannotRun(failure))
    return 127 if failure == errno.ENOENT else 126


def _change_folder(path: str | int) -> bool:
    try:
        os.chdir(path)
    except OSError:
        return False
    return True
