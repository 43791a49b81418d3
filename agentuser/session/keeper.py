"""agentuser-exec: a child of init that looks after one joined command. See `protocol/join.py`.

It adopts the command's orphans, so it can end them all if the caller goes first. Like init, it is the agent's
process, and imports nothing new.
"""

import os
import select
import signal
import socket
from contextlib import suppress

from agentuser.linux import process
from agentuser.protocol.join import JoinedCommand
from agentuser.protocol.session import CannotEnter, Exited, Joined, Running, Suspended
from agentuser.protocol.wire import Channel
from agentuser.session import command
from agentuser.session.command import RunningCommand

_AFTER_HANGUP = 2.0  # seconds until SIGKILL


def main(to_caller: int, joined: Joined, environment: dict[str, str]) -> int:
    signal.set_wakeup_fd(-1)
    process.close_other_fds([to_caller])
    process.set_name("agentuser-exec")
    process.adopt_orphans()
    os.setsid()
    caller = Channel.on(to_caller)
    if (spec := caller.receive(JoinedCommand)) is None:
        return 125
    if joined.cwd and (code := command.change_folder(joined.cwd)):
        caller.tell(CannotEnter(code))
        return 125
    command.open_streams(caller, spec.terminals, spec.joined)
    if any(spec.terminals) and not _hear(caller)[0]:  # the caller sets up the terminal first
        return 125
    environment = {**environment, "PWD": joined.cwd or environment["PWD"], **spec.environment}
    running = RunningCommand(
        [joined.program, *spec.arguments], environment, spec.terminals, caller, lambda: None
    )
    if running.has_started():
        caller.tell(Running(running.pid))
    status = _follow(running, caller)
    if any(spec.terminals):  # else our exit would hang up on what it has left in the background
        with suppress(OSError):
            command.take_terminal(spec.terminals.index(True))
    command.close_streams([0, 1, 2])
    caller.tell(Exited.of(status))
    while (heard := _hear(caller))[0] and not heard[1]:
        if signal.SIGKILL in heard[0]:
            _kill_descendants()
            return 0
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps from here on
    _discard(heard[1])
    return 0


def _hear(caller: Channel) -> tuple[bytes, list[int]]:
    try:
        return socket.recv_fds(caller.sock, 16, 3)[:2]
    except OSError:
        return b"", []


def _follow(running: RunningCommand, caller: Channel) -> int:
    """The command's wait status. SIGKILL goes to all that it has started, also when the caller goes first."""
    patience = None
    while readable := select.select([running.wake, caller.fileno()], [], [], patience)[0]:
        for status in running.reap() if running.wake in readable else ():
            if not os.WIFSTOPPED(status):
                return status
            caller.tell(Suspended())
        if caller.fileno() in readable:
            if not (said := _hear(caller)[0]) or signal.SIGKILL in said:
                break
            patience = _AFTER_HANGUP if signal.SIGHUP in said else patience
            for number in filter(None, said):
                running.signal(number)
    _kill_descendants()
    return signal.SIGKILL


def _kill_descendants() -> None:
    """The children of each that dies become ours. No pid of a child is reused before we reap it."""
    own = os.getpid()
    while children := [pid for pid, _, parent in process.every() if parent == own]:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _discard(sources: list[int]) -> None:
    """A server in the background would die of SIGPIPE if nobody read its output."""
    while sources:
        for source in select.select(sources, [], [])[0]:
            try:
                is_open = bool(os.read(source, 1 << 16))
            except OSError as error:
                is_open = isinstance(error, BlockingIOError)
            if not is_open:
                sources.remove(source)
