"""One connection through the gateway, from the check of its address to its last byte."""

import itertools
import select
import socket
import threading
from collections.abc import Callable, Sequence

from agentuser.gateway import hello, proxy, splice
from agentuser.linux import connections
from agentuser.model import addresses, hosts, traffic
from agentuser.model.addresses import Range
from agentuser.model.hosts import HostLimits, Rule

TIMEOUT = 30  # seconds to connect, for a proxy to answer, and for each part of a TLS hello
RECEIVE_BUFFER = 1 << 19
LOOPBACK = ("127.0.0.1", "::1")

_NEXT_ADDRESS = 2  # seconds until an address is given up for the next one
_MAX_ADDRESSES = 6
_UNSENT = 1 << 18


class Refusal(Exception):
    """Why a connection was not made: it is `denied`, or it failed."""

    def __init__(self, reason: str, denied: bool = True) -> None:
        self.reason = reason if denied else f"{traffic.FAILED}: {reason}"
        self.denied = denied
        super().__init__(self.reason)


class RelayedConnection:
    """Served by one thread. Others may call `cut`, and read the counts."""

    def __init__(self, client: socket.socket, host: str, port: int, outlet: str) -> None:
        self.client, self.host, self.port, self.outlet = client, host, port, outlet
        self.sent = self.received = 0  # from the agent, and to it
        self.ended = ""  # why it was cut
        self.wide = False  # whether the kernel may grow the window for what comes from outside
        self._from_agent: splice.Flow | None = None
        self._lock = threading.Lock()
        self._near = client
        self._far: socket.socket | None = None

    @property
    def delivered(self) -> bool:
        """Whether the agent has finished sending, and all of it was passed on."""
        return self._from_agent is not None and self._from_agent.done

    def cut(self, reason: str) -> None:
        """Reset both sides, so that neither takes a stream that was cut short for a whole one."""
        with self._lock:
            self.ended = self.ended or reason
            for sock in self._sockets():
                connections.reset(sock)

    def mark_whole(self) -> None:
        """Let the sockets close normally. Before this, a close or the gateway's death resets the peers."""
        with self._lock:
            for sock in self._sockets():
                connections.reset_on_close(sock, False)

    def close(self) -> None:
        with self._lock:
            for sock in filter(None, (self.client, self._near, self._far)):
                sock.close()

    def _sockets(self) -> list[socket.socket]:
        return [sock for sock in (self._near, self._far) if sock and sock.fileno() >= 0]

    def _count_sent(self, size: int) -> None:
        self.sent += size

    def _count_received(self, size: int) -> None:
        self.received += size

    def _relay(self, inner: socket.socket, outer: socket.socket) -> None:
        self._from_agent = splice.Flow(inner, outer, self._count_sent)
        to_agent = splice.Flow(outer, inner, self._count_received)
        broken = splice.run(self._from_agent, to_agent)
        if broken:
            # Many programs hang up with a last word unread. That is no news unless a reply was cut short.
            self.cut(traffic.RESET if broken is outer and not to_agent.done else traffic.OK)

    def _dial(
        self, candidates: Sequence[str], port: int, make: Callable[[int], socket.socket] = socket.socket
    ) -> socket.socket:
        errors: list[OSError] = []
        for address in candidates:
            try:
                sock = make(socket.AF_INET6 if ":" in address else socket.AF_INET)
                with self._lock:
                    if self._far:
                        self._far.close()
                    self._far = sock
                self._check_not_cut()
                tune(sock, self.wide)
                sock.settimeout(TIMEOUT if address == candidates[-1] else _NEXT_ADDRESS)
                sock.connect((address.encode(), port))
            except OSError as error:
                errors.append(error)
                continue
            self._check_not_cut()  # a reset just before connect() does nothing
            sock.settimeout(None)
            return sock
        raise Refusal(describe(errors[0]), denied=False)

    def _check_not_cut(self) -> None:
        if self.ended:
            raise Refusal(self.ended)


class Inbound(RelayedConnection):
    """From the host's loopback to a published port."""

    def serve(self, inside: int, make_inside: Callable[[int], socket.socket]) -> None:
        self._relay(self._dial(LOOPBACK, inside, make_inside), self.client)


class Outbound(RelayedConnection):
    """From the agent to a host that a rule covers."""

    def __init__(
        self,
        client: socket.socket,
        host: str,
        port: int,
        outlet: str,
        rule: Rule,
        limits: HostLimits,
        proxies: proxy.Settings,
    ) -> None:
        super().__init__(client, host, port, outlet)
        self.rule = rule
        self.intercepted = False
        self.on_machine = False
        self._limits, self._proxies = limits, proxies
        self._kinds: set[str] = set()
        self._server_name: str | None = None

    def recheck(self, rule: Rule) -> bool:
        """Go on under another rule, if it allows all that this connection has come to be."""
        self.rule = rule
        return all(map(rule.reaches, self._kinds)) and self._name_allowed()

    def hand_over(self) -> None:
        """Give the swap sockets of its own to wrap and close, so that `cut` always has the real ones."""
        self.client = self._near.dup()

    def connect(self, on_machine_only: bool = False) -> socket.socket:
        """For the swap: a new upstream connection, in place of any earlier one."""
        sock, refusing = self._open(on_machine_only)
        if refusing:
            raise Refusal("the proxy does not tunnel to port 80", denied=False)
        return sock.dup()

    def serve(self) -> None:
        upstream, refusing = self._open()
        if refusing:
            from agentuser.gateway import proxied_http  # h11 would slow every gateway's start

            try:
                proxied_http.forward_request(self.client, upstream, refusing, self.host, self._count_sent)
            except ValueError as error:
                raise Refusal(str(error), denied=False) from None
            if broken := splice.run(splice.Flow(upstream, self.client, self._count_received)):
                self.cut(traffic.RESET if broken is upstream else traffic.OK)
            return
        if self.port == 443:
            self._check_hello(upstream)
        self._relay(self.client, upstream)

    def _open(self, on_machine_only: bool = False) -> tuple[socket.socket, proxy.Proxy | None]:
        """The upstream socket. With a proxy beside it, that socket is not a tunnel: it takes requests."""
        try:
            through = self._proxies.choose(self.host, self.port)
            found = self._checked(self._resolve(required=not through))
            loopback = [address for address in found if addresses.is_loopback(address)]
            if on_machine_only and not loopback:
                raise Refusal(f"{self.host} is not on this machine")
            self.on_machine = bool(loopback) and (on_machine_only or loopback == found)
            if self.on_machine or not through:
                return self._dial([a.text for a in (loopback if self.on_machine else found)], self.port), None
            sock = self._dial_proxy(through)
            sock.settimeout(TIMEOUT)
            status = proxy.open_tunnel(sock, through, self.host, self.port)
            sock.settimeout(None)
        except (ValueError, OSError) as error:
            raise Refusal(describe(error), denied=False) from None
        if status // 100 == 2:
            return sock, None
        if self.port == 80 and status in (400, 403, 405, 501):
            return self._dial_proxy(through), through
        raise Refusal(f"the proxy answered {status}", denied=False)

    def _dial_proxy(self, through: proxy.Proxy) -> socket.socket:
        try:
            return self._dial([address.text for address in _look_up(through.host)], through.port)
        except Refusal as refusal:
            reason = refusal.reason.removeprefix(f"{traffic.FAILED}: ")
            raise Refusal(f"the proxy {hosts.join(*through[:2])}: {reason}", denied=False) from None

    def _resolve(self, required: bool) -> list[Range]:
        """Look the host up. Behind a proxy, a name that does not resolve here is left to the proxy."""
        texts = LOOPBACK if self.host == hosts.LOCALHOST else [self.host]
        try:
            return [address for text in texts if (address := addresses.parse(text))] or _look_up(self.host)
        except Refusal:
            if required:
                raise
            return []

    def _checked(self, found: list[Range]) -> list[Range]:
        """The addresses that the rule may lead to. These, and not the name, are what is dialled."""
        subnets = [addresses.from_bytes(*subnet) for subnet in connections.subnets()]
        kinds = {address: addresses.kind(address, subnets) for address in found}
        lawful = [address for address in found if not self._limits.forbids(address.text, self.port)]
        allowed = [address for address in lawful if self.rule.reaches(kinds[address])]
        if found and not lawful:
            raise Refusal(traffic.FORBIDDEN)
        if found and not allowed:
            if self.host == lawful[0].text:
                raise Refusal(traffic.NOT_GRANTED)
            raise Refusal(f"{traffic.NEEDS_LOCAL}: {lawful[0].text} is {kinds[lawful[0]]}")
        self._kinds = {kinds[address] for address in allowed}
        if not self.recheck(self.rule):  # it may have been replaced in the meantime
            raise Refusal(traffic.NOT_GRANTED)
        return allowed

    def _check_hello(self, upstream: socket.socket) -> None:
        """One address often serves many names, so the name in the handshake must be granted too."""
        poll = select.poll()
        for sock in (self.client, upstream):
            poll.register(sock, select.POLLIN)
        if self.client.fileno() not in dict(poll.poll()):
            return  # a TLS server never speaks first
        first = self.client.recv(1, socket.MSG_PEEK)
        if not first or not hello.is_tls(first[0]):
            return
        self.client.settimeout(TIMEOUT)
        try:
            raw, self._server_name = hello.read(self._take)
            reason = "" if self._name_allowed() else f"the TLS server name is {self._server_name}"
        except (ValueError, TimeoutError):
            reason = "the TLS hello is malformed"
        if reason:
            self.client.sendall(hello.ACCESS_DENIED)
            raise Refusal(reason)
        upstream.sendall(raw)
        self.sent += len(raw)

    def _take(self, size: int) -> bytes:
        data = b""
        while len(data) < size and (more := self.client.recv(size - len(data))):
            data += more
        return data

    def _name_allowed(self) -> bool:
        name, rule = self._server_name, self.rule
        if name is None or name == self.host:
            return True
        by_address = rule.block is not None or rule.host == hosts.LOCALHOST
        return (
            hosts.is_name(name) and (by_address or rule.matches(name)) and not self._limits.forbids(name, 443)
        )


def tune(sock: socket.socket, wide: bool = False) -> None:
    """Add no delay, queue little, and notice a peer that has vanished from an idle stream."""
    if not wide:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER // 2)  # the kernel doubles it
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    connections.reset_on_close(sock, True)


def describe(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text[:1].lower() + text[1:]


def _look_up(name: str) -> list[Range]:
    """In the system's order, but with the families taking turns, since one of them is often broken."""
    try:
        entries = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
    except OSError as error:
        raise Refusal(describe(error), denied=False) from None
    found = list(dict.fromkeys(filter(None, (addresses.parse(str(entry[4][0])) for entry in entries))))
    if not found:
        raise Refusal("no usable address", denied=False)
    families = ([a for a in found if (a.bits == found[0].bits) == first] for first in (True, False))
    return [address for pair in itertools.zip_longest(*families) for address in pair if address][
        :_MAX_ADDRESSES
    ]
