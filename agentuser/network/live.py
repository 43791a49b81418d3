"""A running session's network: its redirects, its published ports and its gateway."""

import os
import select
import socket
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from agentuser.errors import Error
from agentuser.layout import RESOLVER
from agentuser.linux.loop import now
from agentuser.linux.sockets import listen_on_loopback
from agentuser.model import addresses, hosts
from agentuser.model.hosts import Rule
from agentuser.protocol.gateway import (
    Configure,
    Finish,
    GatewayStart,
    Outlets,
    PublishPort,
    SwapSettings,
)
from agentuser.protocol.operations import SetRedirects
from agentuser.protocol.requests import Run
from agentuser.running.files import SessionFiles
from agentuser.running.live import LiveSession
from agentuser.store import traffic

if TYPE_CHECKING:
    from agentuser.network.gateway_link import GatewayLink
    from agentuser.network.recorder import Recorder

_LOCALHOST = 0x7F000001  # for this address, the monitor redirects ::1 too
_RETRY = 1  # seconds between tries for a published port that is taken
# Seconds that the gateway has to confirm new rules. An agent that keeps it busy must not put off a revoke.
_PATIENCE, _PATIENCE_FOR_A_CUT = 10, 2


class Network:
    """Most sessions never use the network, so the gateway starts when a socket first has work for it."""

    def __init__(self, session: LiveSession, request: Run, sockets: list[socket.socket]) -> None:
        """`sockets` are in the session's network namespace: the resolver's, and then the listeners."""
        self.alive = True
        self.certificates = ""  # of the gateway's authorities, as of its last answer; untrusted
        self._deadline = 0.0  # for that answer
        self._patience = 0
        self._session = session
        self._request = request
        policy = session.ctx.policy
        self._limits = hosts.HostLimits(policy.forbidden_hosts, policy.allow_any_host)
        self._redirected = False
        self._inside: dict[int, int] = {}  # each published port, and the session's that it leads to
        self._inside_sent: dict[int, int] = {}
        self._granted: Outlets = []
        self._tokens: Outlets = []
        self._ports: dict[int, list[socket.socket]] = {}  # those that are bound; emptied once handed over
        self._taken: set[int] = set()
        self._held = list(sockets)
        self._gateway: GatewayLink | None = None
        self._recorder: Recorder | None = None
        self._in_force: tuple[Outlets, Outlets, list[int]] | None = None
        self._read_grants()
        self._redirect(wait=False)  # nft works while the launch goes on; `refresh` waits for it
        _overlay_resolver(session.files)
        for sock in self._held:
            session.loop.watch(sock.fileno(), self._wake)

    def refresh(self) -> None:
        if self.alive:
            self._read_grants()
            self._redirect()
            self._bind_ports()
            if self._gateway:
                self._guarded(self._configure)

    def intercept(self, outlets: Outlets, settings: SwapSettings, fds: Sequence[int] = ()) -> None:
        """Set the tokens' rules, and pass `settings` to the gateway's swap. See `network_applied`."""
        self._tokens = [(rule, label) for rule, label in outlets if self._limits.permits_width(rule)]
        if self.alive:
            self._redirect()
            self._guarded(lambda: self._configure(settings, fds))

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
        if self._recorder:
            self._recorder.summarise(self._rules())

    def _rules(self) -> list[Rule]:
        return [rule for rule, _ in self._tokens + self._granted]

    def _read_grants(self) -> None:
        session = self._session
        grants = [
            grant
            for grant in traffic.net_grants(session.ctx.store, session.agent.uid)
            if grant.session in (None, session.record.id)
            and self._limits.permits_width(grant.rule)
            and not session.has_lost("host", grant.rule.text)
        ]
        self._granted = [(grant.rule, traffic.host_outlet(grant.rule)) for grant in grants]
        session.loop.call_at(min((g.expires for g in grants if g.expires), default=None), self.refresh)

    def _redirect(self, wait: bool = True) -> None:
        """Until a session has had a rule it has no route, so its connections fail at once."""
        rules = self._rules()
        if rules or self._redirected:
            self._redirected = True
            self._session.ctx.monitor.ask(SetRedirects(_on_loopback(rules), wait))

    def _bind_ports(self) -> None:
        session = self._session
        rows = traffic.published(session.ctx.store, session.agent.uid)
        self._inside = {
            port: inside
            for (port, inside), run in rows
            if run in (None, session.record.id) and not session.has_lost("port", port)
        }
        wanted = self._inside.keys()
        for port in self._ports.keys() - wanted:
            self._release(self._ports.pop(port))
        taken = set()
        for port in sorted(wanted - self._ports.keys()):
            try:
                self._ports[port] = listen_on_loopback(port)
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
        self._guarded(lambda: self._configure(confirm=False))

    def _start(self) -> tuple["GatewayLink", "Recorder"]:
        if self._gateway and self._recorder:
            return self._gateway, self._recorder
        # Here, so that a launch that needs no gateway does not load them.
        from agentuser.network.gateway_link import GatewayLink
        from agentuser.network.recorder import Recorder

        session, policy = self._session, self._session.ctx.policy
        self._recorder = Recorder(session)
        self._gateway = gateway = GatewayLink(session.ctx.monitor, session.loop, self._recorder.record)
        session.loop.watch(gateway.fileno(), lambda: self._guarded(gateway.read))
        fixed = {"https_proxy": policy.proxy, "no_proxy": ",".join(policy.no_proxy)}
        request = self._request
        plain = [hosts.parse_target(url) for url in request.endpoints if url.startswith("http://")]
        sites = [
            (name, hosts.parse_target(url)[1]) for url in request.endpoints if (name := hosts.site_name(url))
        ]
        proxy = fixed if policy.proxy else request.proxy
        start = GatewayStart(policy.forbidden_hosts, proxy, request.authorities, plain, sites)
        gateway.send(start, [sock.fileno() for sock in self._held])
        self._release(self._held)  # from here on they close with the gateway, and clients fail at once
        return gateway, self._recorder

    def _configure(
        self, swap: SwapSettings | None = None, fds: Sequence[int] = (), confirm: bool = True
    ) -> None:
        gateway, recorder = self._start()
        recorder.outlets |= {label for _, label in self._tokens + self._granted}
        recorder.outlets |= set(map(traffic.port_outlet, self._ports))
        for port, socks in self._ports.items():
            if socks or self._inside[port] != self._inside_sent[port]:
                order = PublishPort(port, self._inside[port], traffic.port_outlet(port))
                gateway.send(order, [sock.fileno() for sock in socks])
                self._inside_sent[port] = order.inside
                self._release(socks)
        settings = self._granted, self._tokens, sorted(self._ports)
        if settings == self._in_force and swap is None:
            return
        self._in_force = settings
        gateway.send(Configure(*settings, swap), fds)
        if confirm and self._session.is_supervised:
            self._expect_answer(gateway)
        elif confirm:
            gateway.wait()

    def _expect_answer(self, gateway: "GatewayLink") -> None:
        session = self._session
        is_urgent = bool(session.cuts) and gateway.unanswered == 1  # with more, it may still be starting
        patience = _PATIENCE_FOR_A_CUT if is_urgent else _PATIENCE
        if not session.network_applied.is_closed or now() + patience < self._deadline:
            self._deadline, self._patience = now() + patience, patience
            session.loop.call_in(patience, self._no_answer)
        session.network_applied.is_closed = True

    def _no_answer(self) -> None:
        self._give_up(f"it did not answer for {self._patience} s")

    def _finish(self) -> None:
        self._configure(confirm=False)
        gateway, _ = self._start()
        gateway.send(Finish())
        gateway.wait()

    def _guarded(self, talk: Callable[[], None]) -> None:
        try:
            talk()
        except Error as error:
            return self._give_up(error.message)
        if self._gateway and not self._gateway.unanswered:
            self.certificates = self._gateway.certificates
            self._applied()

    def _applied(self) -> None:
        self._session.loop.call_at(None, self._no_answer)
        self._session.network_applied.open()

    def _give_up(self, reason: str) -> None:
        """A gateway that fails in any way is killed, which leaves the session without a network."""
        self._stop()
        session = self._session
        session.ctx.notice(
            f"the gateway stopped ({reason}); this session has no network now",
            "start the session again to get it back",
        )
        session.ctx.record(
            session.agent.name, "gateway", {"session": session.record.id}, f"stopped: {reason}"
        )

    def _stop(self) -> None:
        self.alive = False
        for socks in (self._held, *self._ports.values()):
            self._release(socks)
        if self._gateway:
            self._session.loop.unwatch(self._gateway.fileno())
            self._gateway.kill()
            self._gateway = None
        self._applied()


def _on_loopback(rules: list[Rule]) -> list[tuple[int, int, int]]:
    """Loopback stays the agent's own, but for these addresses, prefix lengths and ports."""
    found = set()
    for rule in rules:
        if rule.host == hosts.LOCALHOST:
            found.add((_LOCALHOST, 32, rule.port))
        elif (block := rule.block) and addresses.is_loopback(block):
            found.add((block.first, block.prefix, rule.port))
    return sorted(found)


def _overlay_resolver(files: SessionFiles) -> None:
    """Send look-ups to the gateway. The host's settings may name sockets that the session lacks."""
    try:
        with open("/etc/nsswitch.conf", "rb") as lines:
            others = b"".join(line for line in lines if not line.lstrip().lower().startswith(b"hosts"))
    except FileNotFoundError:
        others = b""
    own = socket.gethostname()
    names = "".join(f"127.0.0.1 {name}\n::1 {name}\n" for name in (hosts.LOCALHOST, own))
    # Without a search list, glibc would try each refused name again under the host's own domain.
    search = "search .\n" if "." in own else ""
    files.overlay("/etc/nsswitch.conf", "nsswitch.conf", b"hosts: files dns\n" + others)
    files.overlay("/etc/hosts", "hosts", os.fsencode(names))
    files.overlay("/etc/resolv.conf", "resolv.conf", f"nameserver {RESOLVER}\n{search}".encode())
