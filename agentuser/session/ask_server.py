"""A child of the supervisor that takes an agent's `agentuser ask`, and tells it the owner's answers.

The agent can stall it, and so only itself. Whether a path exists makes no difference to any answer.
"""

import os
import select
import socket
import sqlite3

from agentuser.asking import holdings
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.model import hosts, rights
from agentuser.model.records import Agent, SessionRecord
from agentuser.protocol.asking import (
    MAX_MESSAGE,
    SOCKET_NAME,
    SOCKET_VARIABLE,
    AskReply,
    AskRequest,
    WantsHost,
    WantsPath,
    WantsSignature,
)
from agentuser.protocol.child import Child
from agentuser.protocol.news import Asked, News, Notice
from agentuser.protocol.requests import Signing
from agentuser.protocol.wire import Channel
from agentuser.running import control
from agentuser.running.live import LiveSession
from agentuser.store import asks

_POLL, _PATIENCE = 0.1, 2.0
_MAX_CONNECTIONS, _MAX_PATH, _MAX_REASON = 64, 1000, 300
_TOO_MANY = "too many requests; wait until your owner has answered some"


class AskServer:
    def __init__(self, ctx: Context, agent: Agent, session: SessionRecord, signing: Signing | None) -> None:
        from agentuser.asking.signing import Signer  # slow to load, and most sessions never ask

        self._ctx, self._agent, self._session = ctx, agent, session
        self._signer = Signer(ctx, agent, session, signing)
        self._waiting: dict[socket.socket, tuple[int, str, int]] = {}  # the id, target and rights of each

    def serve(self, listener: socket.socket) -> None:
        assert self._ctx.channel
        supervisor = self._ctx.channel.sock
        while True:
            watched = [supervisor, listener, *self._waiting]
            readable = select.select(watched, [], [], _POLL if self._waiting else None)[0]
            if supervisor in readable:
                return
            for sock, ask in list(self._waiting.items()):
                if sock in readable or (
                    reply := self._owners_answer(*ask)
                ):  # it has given up, or there is one
                    del self._waiting[sock]
                    _reply(sock, AskReply(False) if sock in readable or not reply else reply)
            if listener in readable:
                self._hear(listener.accept()[0])

    def _hear(self, sock: socket.socket) -> None:
        sock.settimeout(_PATIENCE)
        channel, reply = Channel(sock, MAX_MESSAGE), AskReply(False)
        try:
            match channel.receive(AskRequest):
                case WantsSignature(commit=commit):
                    reply = AskReply(True, self._signer.sign(os.fsencode(commit)))
                case WantsHost(host=host, reason=reason):
                    hosts.parse_target(host)
                    return self._add_request(sock, hosts.parse(host).text, 0, reason)
                case WantsPath(path=path, rights=letters, reason=reason):
                    if not path.startswith("/") or len(path) > _MAX_PATH:
                        raise usage(f"name the path in full, in up to {_MAX_PATH:,} characters")
                    return self._add_request(
                        sock, "/" + os.path.normpath(path).lstrip("/"), rights.parse(letters), reason
                    )
        except Error as error:
            reply = AskReply(False, error.message)
        except (OSError, UnicodeError, sqlite3.Error):
            reply = AskReply(False, "the request could not be taken")
        finally:
            for fd in channel.take_fds():
                os.close(fd)
        _reply(sock, reply)

    def _add_request(self, sock: socket.socket, target: str, wanted: int, reason: str) -> None:
        ctx, session = self._ctx, self._session
        if holdings.has(ctx, session, target, wanted):
            return _reply(sock, AskReply(True))
        if len(self._waiting) >= _MAX_CONNECTIONS:
            raise Error(_TOO_MANY)
        if (added := asks.add(ctx.store, session.id, target, wanted, reason[:_MAX_REASON])) is None:
            raise Error(_TOO_MANY)
        self._waiting[sock] = added[0], target, wanted
        if added[1] and ctx.channel:
            what = f"{target} ({rights.show(wanted)})" if wanted else target
            ctx.record_if_able(self._agent.name, "ask", {"session": session.id, "id": added[0], "for": what})
            reason = holdings.kept_from(ctx, session, target, wanted) if wanted else ""
            which = f", which approving cannot give: {reason}" * bool(reason)
            ctx.channel.tell(Asked(f"{self._agent.name} asks for {what}{which}"))

    def _owners_answer(self, ask: int, target: str, wanted: int) -> AskReply | None:
        ctx = self._ctx
        if (answer := asks.answer_of(ctx.store, ask)) is not None:
            return AskReply(answer, "" if answer else "your owner said no")
        if not holdings.has(ctx, self._session, target, wanted):
            return None
        control.refresh(ctx, self._agent)  # the owner has typed a grant, which the session may not have yet
        return AskReply(True)


def _reply(sock: socket.socket, reply: AskReply) -> None:
    Channel(sock).tell(reply)
    sock.close()


class AskServerLink:
    """The supervisor's side. The server is started when the first request comes."""

    def __init__(self, session: LiveSession, signing: Signing | None) -> None:
        self._session, self._signing = session, signing
        self._listener = session.files.listen(SOCKET_NAME)
        self._child: Child | None = None
        session.environment[SOCKET_VARIABLE] = f"{session.files.inside}/{SOCKET_NAME}"
        session.loop.watch(self._listener.fileno(), self._start)

    def refresh(self) -> None:
        """The server reads the state file by itself."""

    def close(self) -> None:
        if self._child:
            self._child.stop()
            self._child.wait()

    def _start(self) -> None:
        session, listener = self._session, self._listener

        def serve(ctx: Context, _: Channel) -> None:
            AskServer(ctx, session.agent, session.record, self._signing).serve(listener)

        self._child = session.ctx.start_child("agentuser-ask", serve, [listener.fileno()])
        self._child.listen(session.loop, News, self._hear)
        session.loop.unwatch(listener.fileno())
        listener.close()

    def _hear(self, news: News | None) -> None:
        match news:
            case Asked(text=text):
                self._session.alert(text, is_waiting=True)
            case Notice(text=text, hint=hint):
                self._session.ctx.notice_once(text, hint)
