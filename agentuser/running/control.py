"""Reaching an owner's running sessions from another of its services."""

import fcntl
import os
import signal
import socket
import time
from collections.abc import Iterable
from contextlib import closing, suppress

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.linux import leases, walker
from agentuser.linux.fsuid import AsService
from agentuser.model.records import Agent, Grant, SessionRecord
from agentuser.protocol.recorder import AddCheckpoint, Recorded, RecorderOrder
from agentuser.protocol.session import Cut, Follow, Followed, Halt, OrderOutcome, Pause, SessionOrder
from agentuser.protocol.wire import Channel
from agentuser.store import sessions

_PATIENCE = 30.0
_COPY_PATIENCE = 600.0
_CUT_PATIENCE = 2.0  # one that is still starting hears of it before its command runs


def clear_session(ctx: Context, session: int) -> None:
    """Remove the session's folder in /run, if it is there."""
    path = ctx.places.session(session)

    def remove_file(folder: walker.Folder, entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir(follow_symlinks=False):
            os.unlink(entry.name, dir_fd=folder.fd)
        return True

    with AsService():
        if os.path.exists(path):
            top = os.open(path, os.O_PATH)
            try:
                walker.each_entry(top, path, remove_file, lambda folder, _: os.rmdir(folder.path))
            finally:
                os.close(top)


def is_alive(ctx: Context, session: int) -> bool:
    try:
        with AsService():
            fd = os.open(f"{ctx.places.session(session)}/lock", os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def output_of(ctx: Context, session: int) -> str | None:
    """The file that a detached session writes."""
    path = ctx.places.output(session)
    return path if os.path.exists(path) else None


def running(ctx: Context, agent: int | None = None) -> list[SessionRecord]:
    return [one for one in sessions.every(ctx.store) if agent in (None, one.agent) and is_alive(ctx, one.id)]


def announced(ctx: Context, agent: str | None) -> dict[int, str]:
    """The sessions of that agent or of all, with their agents' names. It needs no state file."""
    found = {}
    with AsService():
        for name in os.listdir(ctx.places.run):
            if name.startswith("session-"):
                with suppress(FileNotFoundError), open(f"{ctx.places.run}/{name}/agent") as file:
                    found[int(name.removeprefix("session-"))] = file.read()
    return {number: name for number, name in found.items() if agent in (None, name)}


def cut(ctx: Context, asked: dict[int, str], order: Cut | Halt) -> list[Followed]:
    """Send the order, and wait briefly for answers. The handler deals with a session that gives none."""
    channels = {number: _connect(ctx, number, _CUT_PATIENCE) for number in asked}
    for reached in filter(None, channels.values()):
        reached.tell(order)
    replies = []
    for number, channel in channels.items():
        if channel:
            with suppress(OSError), closing(channel):
                if reply := channel.receive(OrderOutcome):
                    replies.append(Followed(number, reply.ended, reply.partial))
    for one in replies if isinstance(order, Cut) else ():
        _report(ctx, asked[one.session], one)
    return replies


def tell(ctx: Context, asked: Iterable[int], order: SessionOrder) -> None:
    for channel in filter(None, (_connect(ctx, number, _CUT_PATIENCE) for number in asked)):
        channel.tell(order)
        channel.close()


def refresh(ctx: Context, agent: Agent, keep_running: bool = False) -> list[Followed]:
    """Have the agent's sessions follow the state file. One that cannot, and has too much, is ended."""
    replies = _ask(ctx, running(ctx, agent.uid), Follow(keep_running))
    for reply in replies:
        _report(ctx, agent.name, reply)
    return replies


def _report(ctx: Context, agent: str, reply: Followed) -> None:
    if reply.ended:
        ctx.notice_once(f"session {reply.session} of {agent} was ended: {reply.ended}")
    elif reply.partial:
        ctx.notice_once(
            f"the revoke is partial: session {reply.session} can still read in {reply.partial[0]}",
            f"end it with: agentuser stop -a {agent}",
        )


def stop(ctx: Context, agent: Agent, reason: str) -> list[int]:
    """End the agent's sessions, and return their numbers once their processes are gone."""
    return [reply.session for reply in _ask(ctx, running(ctx, agent.uid), Halt(reason))]


def ask_recorder(ctx: Context, session: int, order: RecorderOrder, patience: float = _PATIENCE) -> Recorded:
    """With no seal, if the session has no recorder or that does not answer."""
    answer = None
    if channel := _connect(ctx, session, patience):
        with suppress(OSError), closing(channel):
            channel.send(order)
            answer = channel.receive(Recorded)
    for text, hint in answer.notices if answer else ():
        ctx.notice(text, hint)
    return answer or Recorded({})


def add_checkpoint(ctx: Context, grant: Grant) -> None:
    """Before a writable grant is made: have each running session that is to get it take a checkpoint."""
    order = AddCheckpoint(grant.path, bool(grant.include_private), bool(grant.private_tree))
    for session in running(ctx, grant.agent):
        if grant.session in (None, session.id):
            ask_recorder(ctx, session.id, order, _COPY_PATIENCE)


def pause(ctx: Context, session: int) -> Channel | None:
    """Stop a session's processes until the channel is closed. None if that cannot be done."""
    if channel := _connect(ctx, session, _PATIENCE):
        with suppress(OSError):
            channel.send(Pause())
            if channel.receive(OrderOutcome):
                return channel
        channel.close()
    return None


def attend(ctx: Context, session: int) -> int:
    """For a supervisor. Until it closes the descriptor, nobody else takes its session's last snapshot."""
    fd = _open_run_folder(ctx)
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, leases.byte_range(fcntl.F_RDLCK, session, 1))
    return fd


def is_attended(ctx: Context, session: int) -> bool:
    fd = _open_run_folder(ctx)
    try:
        return leases.is_locked(fd, session, 1)
    finally:
        os.close(fd)


def _open_run_folder(ctx: Context) -> int:
    with AsService():
        return os.open(ctx.places.run, os.O_RDONLY | os.O_DIRECTORY)


def halt(ctx: Context, agent: int, reason: str) -> None:
    """Have the agent's sessions end, without waiting for that."""
    for session in running(ctx, agent):
        if channel := _connect(ctx, session.id, _PATIENCE):
            channel.tell(Halt(reason))
            channel.close()


def _connect(ctx: Context, session: int, patience: float) -> Channel | None:
    """A channel to the session's supervisor, or None if that is gone."""
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(patience)
    try:
        with AsService():
            sock.connect(f"{ctx.places.session(session)}/control")
    except BlockingIOError:
        pass  # it is there, and has not answered for a long time
    except OSError:
        sock.close()
        return None
    return Channel(sock)


def _ask(ctx: Context, asked: list[SessionRecord], order: SessionOrder) -> list[Followed]:
    channels = [_connect(ctx, session.id, _PATIENCE) for session in asked]
    for reached in filter(None, channels):
        reached.tell(order)
    replies = []
    for session, channel in zip(asked, channels, strict=True):
        reply, patience = None, _PATIENCE
        try:
            reply = channel.receive(OrderOutcome) if channel else None
        except TimeoutError:
            reply, patience = OrderOutcome("it did not answer", []), 0
        except OSError:
            pass
        if channel:
            channel.close()
        if (reply is None or reply.ended) and not _ends_within(ctx, session, patience):
            _kill(ctx, session)
        replies.append(
            Followed(session.id, reply.ended, reply.partial) if reply else Followed(session.id, "", [])
        )
    return replies


def _ends_within(ctx: Context, session: SessionRecord, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while is_alive(ctx, session.id):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _kill(ctx: Context, session: SessionRecord) -> None:
    """Kill a supervisor that is stuck. Its monitor then ends the agent's processes."""
    try:
        with open(os.pidfd_open(session.pid), "rb", 0) as handle:
            if channel := _connect(ctx, session.id, 0):  # so the pid was still the supervisor's
                channel.close()
                signal.pidfd_send_signal(handle.fileno(), signal.SIGKILL)
    except ProcessLookupError:
        pass
    if not _ends_within(ctx, session, _PATIENCE):
        hint = "see what holds it with `agentuser ps`, then run `agentuser gc`"
        raise Error(f"session {session.id} does not end", hint)
