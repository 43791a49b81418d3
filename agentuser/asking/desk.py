"""The desk: a child of the supervisor that takes an agent's requests, and tells it the owner's answers.

The agent can stall it, and so only itself. Whether a path exists makes no difference to any answer.
"""

import os
import select
import socket
import sqlite3

from agentuser.asking import holdings
from agentuser.asking.signing import Signer
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.linux import process
from agentuser.model import hosts, rights
from agentuser.model.records import Agent, SessionRecord
from agentuser.protocol.asking import MAX_MESSAGE, Plea, Verdict, WantsHost, WantsPath, WantsSignature
from agentuser.protocol.news import Asked
from agentuser.protocol.requests import Signing
from agentuser.protocol.wire import Channel
from agentuser.session import control
from agentuser.store import asks

_POLL, _PATIENCE = 0.1, 2.0
_MAX_CONNECTIONS, _MAX_PATH, _MAX_REASON = 64, 1000, 300
_TOO_MANY = "too many requests; wait until your owner has answered some"


class Clerk:
    def __init__(self, ctx: Context, agent: Agent, session: SessionRecord, signing: Signing | None) -> None:
        self._ctx, self._agent, self._session = ctx, agent, session
        self._signer = Signer(ctx, agent, session, signing)
        self._waiting: dict[socket.socket, tuple[int, str, int]] = {}  # the id, target and rights of each

    def serve(self, listener: socket.socket) -> None:
        process.set_name("agentuser-desk")
        assert self._ctx.channel
        supervisor = self._ctx.channel.sock
        while True:
            watched = [supervisor, listener, *self._waiting]
            readable = select.select(watched, [], [], _POLL if self._waiting else None)[0]
            if supervisor in readable:
                return
            for sock, ask in list(self._waiting.items()):
                if sock in readable or (verdict := self._verdict(*ask)):  # it has given up, or there is one
                    del self._waiting[sock]
                    _reply(sock, Verdict(False) if sock in readable or not verdict else verdict)
            if listener in readable:
                self._hear(listener.accept()[0])

    def _hear(self, sock: socket.socket) -> None:
        sock.settimeout(_PATIENCE)
        channel, verdict = Channel(sock, MAX_MESSAGE), Verdict(False)
        try:
            match channel.receive(Plea):
                case WantsSignature(commit=commit):
                    verdict = Verdict(True, self._signer.sign(os.fsencode(commit)))
                case WantsHost(host=host, reason=reason):
                    hosts.parse_target(host)
                    return self._file(sock, hosts.parse(host).text, 0, reason)
                case WantsPath(path=path, rights=letters, reason=reason):
                    if not path.startswith("/") or len(path) > _MAX_PATH:
                        raise usage(f"name the path in full, in up to {_MAX_PATH:,} characters")
                    return self._file(
                        sock, "/" + os.path.normpath(path).lstrip("/"), rights.parse(letters), reason
                    )
        except Error as error:
            verdict = Verdict(False, error.message)
        except (OSError, UnicodeError, sqlite3.Error):
            verdict = Verdict(False, "the request could not be taken")
        finally:
            for fd in channel.take_fds():
                os.close(fd)
        _reply(sock, verdict)

    def _file(self, sock: socket.socket, target: str, wanted: int, reason: str) -> None:
        ctx, session = self._ctx, self._session
        if holdings.has(ctx, session, target, wanted):
            return _reply(sock, Verdict(True))
        if len(self._waiting) >= _MAX_CONNECTIONS:
            raise Error(_TOO_MANY)
        if (added := asks.add(ctx.store, session.id, target, wanted, reason[:_MAX_REASON])) is None:
            raise Error(_TOO_MANY)
        self._waiting[sock] = added[0], target, wanted
        if added[1] and ctx.channel:
            what = f"{target} ({rights.show(wanted)})" if wanted else target
            ctx.record_if_able(self._agent.name, "ask", {"session": session.id, "id": added[0], "for": what})
            ctx.channel.tell(Asked(f"{self._agent.name} asks for {what}"))

    def _verdict(self, ask: int, target: str, wanted: int) -> Verdict | None:
        ctx = self._ctx
        if (answer := asks.answer_of(ctx.store, ask)) is not None:
            return Verdict(answer, "" if answer else "your owner said no")
        if not holdings.has(ctx, self._session, target, wanted):
            return None
        control.refresh(ctx, self._agent)  # the owner has typed a grant, which the session may not have yet
        return Verdict(True)


def _reply(sock: socket.socket, verdict: Verdict) -> None:
    Channel(sock).tell(verdict)
    sock.close()
