"""A running session's network: its namespace, its published ports and its gateway."""

import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from agentuser.errors import Error
from agentuser.linux import sockets
from agentuser.model import hosts
from agentuser.model.hosts import Rule
from agentuser.monitor import network
from agentuser.monitor.owners import AsOwner
from agentuser.protocol.wire import Message
from agentuser.session.live import LiveSession
from agentuser.store import traffic as tables

if TYPE_CHECKING:
    from agentuser.network.gateway_link import Child
    from agentuser.network.recorder import Recorder

Outlets = list[tuple[Rule, str]]  # each rule, with the label under which its bytes are counted

_RETRY = 1  # seconds between tries for a published port that is taken


class Network:
    """Most sessions never use the network, so the gateway starts when a socket first has work for it."""

    def __init__(self, session: LiveSession, proxy: dict[str, str]) -> None:
        self.alive = True
        self._session = session
        self._proxy = proxy
        policy = session.ctx.policy
        self._limits = hosts.Limits(policy.forbidden_hosts, policy.allow_any_host)
        self._space = network.Namespace(session.agent.gateway_uid)
        self.namespace = self._space.fd
        self._granted: Outlets = []
        self._tokens: Outlets = []
        self._ports: dict[int, list[socket.socket]] = {}  # those that are bound; emptied once handed over
        self._taken: set[int] = set()
        self._held = [self._space.resolver, *self._space.listeners]
        self._gateway: Child | None = None
        self._recorder: Recorder | None = None
        self._in_force: Message = {}
        self._read_grants()
        self._space.redirect(self._rules())
        network.overlay_resolver(session.files)
        for sock in self._held:
            session.loop.watch(sock.fileno(), self._wake)

    def refresh(self) -> None:
        if self.alive:
            self._read_grants()
            self._redirect()
            self._bind_ports()
            if self._gateway:
                self._guarded(self._configure)

    def intercept(self, outlets: Outlets, settings: Message | None, fds: Sequence[int] = ()) -> Message:
        """Set the tokens' rules, and pass `settings` to the gateway's swap. Its answer is untrusted."""
        self._tokens = [(rule, label) for rule, label in outlets if self._limits.permits_width(rule)]
        if self.alive:
            self._redirect()
        answer = self._guarded(lambda: self._configure(settings, fds)) if self.alive else None
        if answer is None:
            raise Error("the session's gateway has stopped", "start the session again")
        return answer

    def close(self) -> None:
        loop = self._session.loop
        loop.call_at(None, self.refresh)
        loop.call_at(None, self._retry)
        waiting = select.poll()
        for sock in self._held:
            waiting.register(sock, select.POLLIN)
        if self.alive and (self._gateway or waiting.poll(0)):  # the agent's last words may be unread
            self._guarded(self._finish)
        self._stop()
        try:
            self._space.wait()
        except Error:
            pass
        os.close(self.namespace)
        if self._recorder:
            self._recorder.summarise(self._rules())

    def _rules(self) -> list[Rule]:
        return [rule for rule, _ in self._tokens + self._granted]

    def _read_grants(self) -> None:
        session = self._session
        grants = [
            grant
            for grant in tables.net_grants(session.ctx.store, session.agent.uid)
            if grant.session in (None, session.record.id) and self._limits.permits_width(grant.rule)
        ]
        self._granted = [(grant.rule, tables.host_outlet(grant.rule)) for grant in grants]
        session.loop.call_at(min((g.expires for g in grants if g.expires), default=None), self.refresh)

    def _redirect(self) -> None:
        self._space.redirect(self._rules())
        self._space.wait()

    def _bind_ports(self) -> None:
        session = self._session
        rows = tables.published(session.ctx.store, session.agent.uid)
        wanted = {port for port, run in rows if run in (None, session.record.id)}
        for port in self._ports.keys() - wanted:
            self._release(self._ports.pop(port))
        taken = set()
        for port in sorted(wanted - self._ports.keys()):
            try:
                with AsOwner(session.ctx.owner):
                    self._ports[port] = sockets.listen_on_loopback(port)
            except OSError as error:
                taken.add(port)
                if port not in self._taken:
                    session.ctx.notice(
                        f"cannot publish port {port} yet: {os.strerror(error.errno or 0)}",
                        f"this session takes it once it is free; see: ss -ltnp sport = {port}",
                    )
                continue
            for sock in self._ports[port]:
                session.loop.watch(sock.fileno(), self._wake)
        self._taken = taken
        if taken:
            session.loop.call_in(_RETRY, self._retry)

    def _retry(self) -> None:
        self.refresh()

    def _release(self, socks: list[socket.socket]) -> None:
        while socks:
            self._session.loop.unwatch(socks[-1].fileno())
            socks.pop().close()

    def _wake(self) -> None:
        # No older settings are in force, so there is nothing to wait for.
        self._guarded(lambda: self._configure(wait=False))

    def _start(self) -> tuple["Child", "Recorder"]:
        if self._gateway and self._recorder:
            return self._gateway, self._recorder
        from agentuser.network.gateway_link import Child
        from agentuser.network.recorder import Recorder

        session, policy = self._session, self._session.ctx.policy
        self._recorder = Recorder(session)
        self._gateway = gateway = Child(self._recorder.record)
        session.loop.watch(gateway.fileno(), lambda: self._guarded(gateway.read))
        fixed = {"https_proxy": policy.proxy, "no_proxy": ",".join(policy.no_proxy)}
        start = {
            "uid": session.agent.gateway_uid,
            "forbidden": policy.forbidden_hosts,
            "proxy": fixed if policy.proxy else self._proxy,
        }
        gateway.send(start, [self.namespace, *(sock.fileno() for sock in self._held)])
        self._release(self._held)  # from here on they close with the gateway, and clients fail at once
        return gateway, self._recorder

    def _configure(self, swap: Message | None = None, fds: Sequence[int] = (), wait: bool = True) -> Message:
        gateway, recorder = self._start()
        recorder.outlets |= {label for _, label in self._tokens + self._granted}
        recorder.outlets |= set(map(tables.port_outlet, self._ports))
        for port, socks in self._ports.items():
            if socks:
                gateway.send(
                    {"publish": port, "outlet": tables.port_outlet(port)}, [s.fileno() for s in socks]
                )
                self._release(socks)
        settings = {"granted": self._granted, "tokens": self._tokens, "ports": sorted(self._ports)}
        if settings == self._in_force and swap is None:
            return {}
        self._in_force = settings
        gateway.send({**settings, "swap": swap}, fds)
        return gateway.wait() if wait else {}

    def _finish(self) -> None:
        self._configure(wait=False)
        gateway, _ = self._start()
        gateway.send({"finish": True})
        gateway.wait()

    def _guarded(self, talk: Callable[[], Message | None]) -> Message | None:
        """A gateway that fails in any way is killed, which leaves the session without a network."""
        try:
            return talk()
        except Error as error:
            self._stop()
            session, reason = self._session, error.message
            session.ctx.notice(
                f"the gateway stopped ({reason}); this session has no network now",
                "start the session again to get it back",
            )
            session.ctx.record(
                session.agent.name, "gateway", {"session": session.record.id}, f"stopped: {reason}"
            )
            return None

    def _stop(self) -> None:
        self.alive = False
        for socks in (self._held, *self._ports.values()):
            self._release(socks)
        if self._gateway:
            self._session.loop.unwatch(self._gateway.fileno())
            self._gateway.kill()
            self._gateway = None
