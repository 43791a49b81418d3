"""The supervisor's part in `exec`: it checks who is asking, logs the command, and hands it to init."""

import functools
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from agentuser.errors import Error
from agentuser.grants.plan import MountPlan
from agentuser.linux import sockets
from agentuser.linux.fsuid import AsService
from agentuser.model.rights import R, W, X
from agentuser.protocol import join, wire
from agentuser.protocol.join import Join, SessionAbout
from agentuser.protocol.news import Notice, Over
from agentuser.protocol.session import Joined
from agentuser.protocol.wire import Channel
from agentuser.running import files
from agentuser.running.live import LiveSession

_MAX_JOIN = 64 << 10  # bytes
_MAX_CALLERS = 500  # at once, well inside the usual limit on descriptors


class Joins:
    def __init__(self, session: LiveSession, init: Channel, plan: Callable[[], MountPlan]) -> None:
        self._session, self._init, self._plan = session, init, plan
        self._folder = ""
        self._callers: set[Channel] = set()
        self._listener = socket.socket(socket.AF_UNIX)

    def listen(self, folder: str) -> None:
        """From here on `exec` finds the session, which starts in `folder`. Its callers wait until `open`."""
        session, self._folder = self._session, folder
        ctx, record = session.ctx, session.record
        own = ctx.places.session(record.id)
        paths = [grant.path for grant in self._plan().grants if grant.rights]
        about = SessionAbout(record.id, session.agent.name, record.command, ctx.cwd, paths)
        with AsService():
            with open(os.open(f"{own}/{join.ABOUT}", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                file.write(wire.encode(about)[4:])
            files.open_to(ctx.owner.uid, f"{own}/{join.ABOUT}", R)
            files.open_to(ctx.owner.uid, ctx.places.run, R | X, others=X)
            self._listener.bind(f"{own}/{join.SOCKET}")
            files.open_to(ctx.owner.uid, f"{own}/{join.SOCKET}", R | W)
        self._listener.listen(_MAX_CALLERS)

    def open(self) -> None:
        self._session.loop.watch(self._listener.fileno(), self._accept)

    def close(self, code: int, reason: str) -> None:
        """Tell each caller why its command has been ended."""
        self._listener.close()
        while self._callers:
            caller = self._callers.pop()
            caller.tell(Notice(f"the session was ended: {reason or 'its own command is over'}", ""))
            caller.tell(Over(code))
            caller.close()

    def _accept(self) -> None:
        caller = Channel(self._listener.accept()[0], _MAX_JOIN)
        caller.sock.setblocking(False)
        self._callers.add(caller)
        self._session.loop.watch(caller.fileno(), functools.partial(self._hear, caller))

    def _hear(self, caller: Channel) -> None:
        try:
            if (asked := caller.receive(Join)) and len(caller.fds) == 1:
                return self._admit(caller, asked)
        except Error as error:
            caller.tell(wire.failure(error))
        except OSError:
            caller.tell(wire.failure(Error("the session does not take the command", "try again")))
        finally:
            for fd in caller.take_fds():
                os.close(fd)
        self._session.loop.unwatch(caller.fileno())
        self._callers.remove(caller)
        caller.close()

    def _admit(self, caller: Channel, asked: Join) -> None:
        session, ctx, uid = self._session, self._session.ctx, sockets.peer_uid(caller.sock)
        if uid not in (0, ctx.owner.uid):
            raise Error("only its owner and root can join a session")
        if len(self._callers) > _MAX_CALLERS:
            raise Error(
                f"a session runs at most {_MAX_CALLERS} joined commands at once", "wait for one to end"
            )
        if session.ending:
            raise Error(f"session {session.record.id} is ending", "start another")
        cwd = asked.cwd
        if asked.may_move and cwd != self._folder and not self._plan().shows(cwd):
            with suppress(OSError):
                caller.send(Notice(f"{cwd} is not granted, so the command starts in {self._folder}", ""))
            cwd = ""
        detail = {"session": session.record.id, "command": os.path.basename(asked.program)[:100]}
        ctx.record(session.agent.name, "exec", detail | ({"by_root": True} if uid != ctx.owner.uid else {}))
        self._init.sock.setblocking(False)
        try:
            self._init.send(Joined(asked.program, "" if cwd == self._folder else cwd), caller.fds)
        finally:
            self._init.sock.setblocking(True)
