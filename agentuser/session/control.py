"""Reaching running sessions from another helper process."""

import fcntl
import os
import signal
import socket
import time

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.linux import walker
from agentuser.model.records import Agent, SessionRecord
from agentuser.protocol.wire import Channel, Message
from agentuser.session.files import folder_of
from agentuser.store import queries

SUPERVISOR_NAME = "agentuser-run"

_PATIENCE = 30.0


def open_session(session: int) -> tuple[int, socket.socket]:
    """The lock that is held for as long as the session can have processes, and its control socket."""
    folder = folder_of(session)
    clear_session(session)
    os.mkdir(folder, 0o711)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{folder}/control")
    os.chmod(f"{folder}/control", 0o600)
    listener.listen(64)
    lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(lock, fcntl.LOCK_EX)
    return lock, listener


def clear_session(session: int) -> None:
    walker.remove_tree(folder_of(session))


def is_alive(session: int) -> bool:
    try:
        fd = os.open(f"{folder_of(session)}/lock", os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(fd)
    return False


def running(ctx: Context, agent: int | None = None) -> list[SessionRecord]:
    sessions = queries.sessions(ctx.store, ctx.owner.uid)
    return [session for session in sessions if agent in (None, session.agent) and is_alive(session.id)]


def refresh(ctx: Context, agent: Agent, keep_running: bool = False) -> list[Message]:
    """Have the agent's sessions follow the state file. A session that cannot is ended."""
    replies = _ask(running(ctx, agent.uid), {"do": "refresh", "keep_running": keep_running})
    for reply in replies:
        if reply.get("ended"):
            ctx.notice(f"session {reply['session']} of {agent.name} was ended: {reply['ended']}")
        elif reply.get("partial"):
            ctx.notice(
                f"the revoke is partial: session {reply['session']} can still read in {reply['partial'][0]}",
                f"end it with: agentuser stop -a {agent.name}",
            )
    return replies


def stop(ctx: Context, agent: Agent, reason: str) -> list[int]:
    """Returns once their processes are gone."""
    return [reply["session"] for reply in _ask(running(ctx, agent.uid), {"do": "stop", "reason": reason})]


def _ask(sessions: list[SessionRecord], message: Message) -> list[Message]:
    channels = [Channel(socket.socket(socket.AF_UNIX)) for _ in sessions]
    for session, channel in zip(sessions, channels, strict=True):
        channel.sock.settimeout(_PATIENCE)
        if channel.sock.connect_ex(f"{folder_of(session.id)}/control") == 0:
            channel.tell(message)
    replies = []
    for session, channel in zip(sessions, channels, strict=True):
        patience = _PATIENCE
        try:
            reply = channel.receive()
        except TimeoutError:
            reply, patience = {"ended": "it did not answer"}, 0
        except OSError:
            reply = None
        channel.close()
        if (reply is None or reply.get("ended")) and not _ends_within(session, patience):
            _kill(session)
        replies.append({"session": session.id, **(reply or {})})
    return replies


def _ends_within(session: SessionRecord, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while is_alive(session.id):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


def _kill(session: SessionRecord) -> None:
    """The keeper ends the agent's processes when the supervisor goes."""
    try:
        handle = os.pidfd_open(session.pid)
        with open(f"/proc/{session.pid}/comm") as name:
            if name.read().strip() == SUPERVISOR_NAME and is_alive(session.id):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)
    except (ProcessLookupError, FileNotFoundError):
        pass
    if not _ends_within(session, _PATIENCE):
        raise Error(
            f"session {session.id} does not end",
            "see what holds it with `agentuser ps`, then run `agentuser gc`",
        )
