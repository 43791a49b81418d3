"""The gateway's main thread: the rules in force, look-ups, and admitting connections."""

import functools
import select
import socket
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from agentuser.gateway import dns, proxy
from agentuser.gateway.connection import Inbound, Outbound, Refusal, RelayedConnection, describe, tune
from agentuser.gateway.reporter import Allowance, Reporter
from agentuser.linux import connections
from agentuser.linux.loop import Loop
from agentuser.model import hosts, traffic
from agentuser.model.hosts import Rule
from agentuser.protocol.gateway import Configure, Finish, GatewayAnswer, GatewayStart, PublishPort, ToGateway
from agentuser.protocol.wire import Channel

if TYPE_CHECKING:
    from agentuser.gateway.swap.admission import Swap

MAX_CONNECTIONS = 512
# A distant server needs a window of megabytes, which an agent that stops reading would keep full.
MAX_WIDE = 16
# A closed connection holds one of the host's 28,000 ports for a minute.
NEW_BURST, NEW_PER_SECOND = 5000, 300

_TICK = 0.25
_LONG = 10  # seconds after which a connection is logged as open
_LAST_BYTES = 2  # seconds for what the agent sent just before it ended
_BATCH = 64
_REVOKED = "closed: no longer granted"


class _Open:
    def __init__(self) -> None:
        self.due: float | None = time.monotonic() + _LONG
        self.counted = 0


class Gateway:
    def __init__(
        self, channel: Channel, start: GatewayStart, make_inside: Callable[[int], socket.socket]
    ) -> None:
        self._channel = channel
        self._make_inside = make_inside
        self._limits = hosts.HostLimits(start.forbidden, allow_any=True)
        self._proxies = proxy.Settings(start.proxy)
        self._start = start
        self._loop = Loop()
        self._reporter = Reporter()
        self._resolver = dns.Resolver(self._objection, self._reporter)
        self._dns, *self._listeners = _sockets(channel.take_fds())
        self._granted: dict[Rule, str] = {}
        self._tokens: dict[Rule, str] = {}
        self._published: dict[int, list[socket.socket]] = {}
        self._inside: dict[int, int] = {}  # where each of those leads
        self._swap: Swap | None = None
        self._new = Allowance(NEW_BURST, NEW_PER_SECOND)
        self._open: dict[RelayedConnection, _Open] = {}
        self._lock = threading.Lock()  # for `_open`
        self._running = True

    def run(self) -> None:
        self._channel.send(GatewayAnswer())
        self._loop.watch(self._channel.fileno(), self._obey)
        self._tick()
        while self._running:
            self._loop.step()

    def _obey(self) -> None:
        answer = GatewayAnswer()
        match self._channel.receive(ToGateway):
            case Configure() as settings:
                answer = self._configure(settings)
            case PublishPort(port=port, inside=inside, outlet=outlet):
                self._inside[port] = inside
                if self._channel.fds:
                    self._publish(port, outlet)
            case Finish():
                self._finish()
            case _:
                self._running = False
                return
        self._channel.send(answer)

    def _publish(self, port: int, outlet: str) -> None:
        self._published[port] = _sockets(self._channel.take_fds())
        for listener in self._published[port]:
            self._listen(listener, functools.partial(self._admit_inbound, port, outlet))

    def _configure(self, settings: Configure) -> GatewayAnswer:
        self._granted, self._tokens = dict(settings.granted), dict(settings.tokens)
        answer = GatewayAnswer()
        if settings.swap:
            from agentuser.gateway.swap.admission import Swap  # cryptography is slow, and only tokens need it

            self._swap = self._swap or Swap(self._reporter.log, self._start)
            answer = GatewayAnswer(self._swap.configure(settings.swap, self._channel.take_fds()))
        for port in self._published.keys() - set(settings.ports):
            for listener in self._published.pop(port):
                self._loop.unwatch(listener.fileno())
                listener.close()
        for connection in self._connections():
            if reason := self._outdated(connection):
                connection.cut(reason)
        # Not before now: what came early waits in the kernel for the first rules.
        self._loop.watch(self._dns.fileno(), self._answer_look_ups)
        for listener in self._listeners:
            self._listen(listener, self._admit_outbound)
        return answer

    def _outdated(self, connection: RelayedConnection) -> str:
        if not isinstance(connection, Outbound):
            return "" if connection.port in self._published else "closed: no longer published"
        rule = self._rule_for(connection.host, connection.port)
        if rule is None or not connection.recheck(rule):
            return _REVOKED
        if not connection.intercepted and self._swap and self._swap.wants(connection.host, connection.port):
            return "closed: a token now applies"
        return ""

    def _rule_for(self, host: str, port: int) -> Rule | None:
        """A token's rule comes first, but does not hide that the host has been granted as a local one."""
        granted = hosts.best(self._granted, host, port)
        return granted if granted and granted.local else hosts.best(self._tokens, host, port) or granted

    def _objection(self, name: str) -> str:
        if self._limits.forbids(name, 0):
            return traffic.FORBIDDEN
        return (
            "" if any(rule.matches(name) for rule in (*self._tokens, *self._granted)) else traffic.NOT_GRANTED
        )

    def _answer_look_ups(self) -> None:
        for _ in range(_BATCH):
            try:
                query, asker = self._dns.recvfrom(1500)
                if reply := self._resolver.answer(query):
                    self._dns.sendto(reply, asker)
            except OSError:
                return

    def _listen(self, listener: socket.socket, admit: Callable[[socket.socket], None]) -> None:
        def accept() -> None:
            for _ in range(_BATCH):
                try:
                    client, _ = listener.accept()
                except OSError:
                    return
                admit(client)

        self._loop.watch(listener.fileno(), accept)

    def _admit_outbound(self, client: socket.socket) -> None:
        try:
            address, port = connections.original_destination(client)
        except OSError:  # made to this port itself, in a session that has no redirect
            return _turn_away(client)
        own = address in ("127.0.0.1", "::1")
        host = hosts.LOCALHOST if own else self._resolver.name_of(address) or address
        rule = None if dns.is_stand_in(host) else self._rule_for(host, port)
        forbidden = self._limits.forbids(host, port)
        if rule is None or forbidden:
            self._reporter.log(
                "connect", host, port, traffic.FORBIDDEN if forbidden else traffic.NOT_GRANTED, True
            )
            return _turn_away(client)
        outlet = self._tokens.get(rule) or self._granted[rule]
        connection = Outbound(client, host, port, outlet, rule, self._limits, self._proxies)
        connection.intercepted = bool(self._swap and self._swap.wants(host, port))
        self._begin(
            connection,
            functools.partial(self._swap_in, connection) if connection.intercepted else connection.serve,
        )

    def _swap_in(self, connection: Outbound) -> None:
        from agentuser.gateway.swap.conversation import Conversation  # a launch must not wait for ssl and h11

        assert self._swap
        connection.hand_over()
        Conversation(self._swap, connection).serve()

    def _admit_inbound(self, port: int, outlet: str, client: socket.socket) -> None:
        connection = Inbound(client, hosts.LOCALHOST, port, outlet)
        self._begin(connection, functools.partial(connection.serve, self._inside[port], self._make_inside))

    def _begin(self, connection: RelayedConnection, serve: Callable[[], None]) -> None:
        with self._lock:
            room = len(self._open) < MAX_CONNECTIONS
            if room:
                wide = sum(other.wide for other in self._open)
                connection.wide = isinstance(connection, Outbound) and wide < MAX_WIDE
                self._open[connection] = _Open()
        try:
            if room:
                return threading.Thread(target=self._serve, args=(connection, serve), daemon=True).start()
        except RuntimeError:  # the host has no thread to spare
            with self._lock:
                del self._open[connection]
        self._log(connection, f"over the limit of {MAX_CONNECTIONS} connections", denied=True)
        _turn_away(connection.client)

    def _serve(self, connection: RelayedConnection, serve: Callable[[], None]) -> None:
        result, denied = traffic.OK, False
        try:
            while not self._may_open() and not connection.ended:
                time.sleep(_TICK)
            tune(connection.client)
            serve()
        except Refusal as refusal:
            result, denied = refusal.reason, refusal.denied
        except (ConnectionError, TimeoutError):
            result = traffic.RESET
        except Exception as error:
            result = f"{traffic.FAILED}: {describe(error)}"
        self._end(connection, result, denied)
        connection.close()

    def _may_open(self) -> bool:
        with self._lock:
            return self._new.take()

    def _end(self, connection: RelayedConnection, result: str, denied: bool = False) -> None:
        if connection.ended:
            result, denied = connection.ended, False
        elif result == traffic.OK:
            connection.mark_whole()
        with self._lock:
            if state := self._open.pop(connection, None):
                self._reporter.count(connection.outlet, connection.sent - state.counted)
                self._log(connection, result, denied, connection.sent, connection.received)

    def _log(
        self,
        connection: RelayedConnection,
        result: str,
        denied: bool = False,
        sent: int = 0,
        received: int = 0,
    ) -> None:
        detail = traffic.INBOUND if isinstance(connection, Inbound) else ""
        self._reporter.log(
            "connect", connection.host, connection.port, result, denied, sent, received, detail
        )

    def _connections(self) -> list[RelayedConnection]:
        with self._lock:
            return list(self._open)

    def _tick(self) -> None:
        with self._lock:
            for connection, state in self._open.items():
                sent = connection.sent
                self._reporter.count(connection.outlet, sent - state.counted)
                state.counted = sent
                if state.due and state.due < time.monotonic():
                    state.due = None
                    self._log(connection, traffic.OPEN)
        for report in self._reporter.drain():
            self._channel.send(report)
        self._loop.call_in(_TICK, self._tick)

    def _finish(self) -> None:
        """The agent is gone. Take what it left in the queues, pass on its last bytes, and log the rest."""
        self._loop.unwatch(self._channel.fileno())
        deadline = time.monotonic() + _LAST_BYTES
        queues = select.poll()
        for sock in (self._dns, *self._listeners):
            queues.register(sock, select.POLLIN)
        while time.monotonic() < deadline:
            if queues.poll(0):
                self._loop.step()
            elif all(connection.delivered for connection in self._connections()):
                break
            else:
                time.sleep(0.002)
        for connection in self._connections():
            self._end(connection, traffic.OK if connection.delivered else "closed: the session ended")
        for report in self._reporter.drain(last=True):
            self._channel.send(report)
        self._running = False


def _sockets(fds: list[int]) -> list[socket.socket]:
    socks = [socket.socket(fileno=fd) for fd in fds]
    for sock in socks:
        sock.setblocking(False)
    return socks


def _turn_away(client: socket.socket) -> None:
    connections.reset(client)
    client.close()
