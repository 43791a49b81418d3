"""The gateway as the service sees it: a process that may be slow, dead or taken over."""

import select
import socket
import time
from collections.abc import Callable, Sequence

from agentuser.errors import Error, printable
from agentuser.protocol.gateway import FromGateway, GatewayAnswer, GatewayStart, ToGateway, TrafficReport
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import StartGateway, StopGateway
from agentuser.protocol.wire import Channel

PATIENCE = 10  # seconds

_HURRIED = 2
_MAX_REPORT = 1 << 20
_MAX_REASON = 300


class _Buffered(Channel):
    """Reads only what has arrived, so that half a message cannot hold the supervisor; no descriptors."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, _MAX_REPORT)
        self._buffer = bytearray()

    def arrived(self) -> list[FromGateway | None]:
        """Call it when the socket is readable."""
        data = self.sock.recv(1 << 18)
        if not data:
            raise ConnectionResetError
        self._buffer += data
        messages = []
        while len(self._buffer) >= 4:
            if len(self._buffer) - 4 < int.from_bytes(self._buffer[:4], "big") <= self.limit:
                break
            messages.append(self.receive(FromGateway))
        return messages

    def _read(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


class GatewayLink:
    """Every method but `kill` raises Error, with the reason, once the gateway is of no more use."""

    def __init__(self, monitor: Monitor, on_report: Callable[[TrafficReport], None]) -> None:
        self._monitor = monitor
        self._on_report = on_report
        self._unanswered = 0
        self._answer = GatewayAnswer()
        sock = socket.socket(fileno=monitor.open(StartGateway())[0])
        sock.settimeout(PATIENCE)
        self._channel = _Buffered(sock)

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, message: GatewayStart | ToGateway, fds: Sequence[int] = ()) -> None:
        """The gateway answers each message, in order."""
        self._unanswered += 1
        try:
            self._channel.send(message, fds)
        except OSError as error:
            raise _lost(error) from None

    def wait(self, hurry: bool = False) -> GatewayAnswer:
        """The answer to the last message. An agent that keeps its gateway busy must not put off a revoke."""
        patience = _HURRIED if hurry and self._unanswered == 1 else PATIENCE
        deadline = time.monotonic() + patience
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        while self._unanswered:
            left = deadline - time.monotonic()
            if left <= 0 or not poll.poll(left * 1000):
                raise _lost(TimeoutError(), patience)
            self.read()
        return self._answer

    def read(self) -> None:
        """Call it when `fileno` is readable."""
        try:
            messages = self._channel.arrived()
        except OSError as error:
            raise _lost(error) from None
        except Error as error:  # its last word, or a complaint that quotes it
            raise Error(printable(error.message[:_MAX_REASON])[:_MAX_REASON]) from None
        for message in messages:
            if isinstance(message, TrafficReport):
                self._on_report(message)
            elif isinstance(message, GatewayAnswer) and self._unanswered:
                self._unanswered -= 1
                self._answer = message
            else:
                raise Error("it sent a malformed report")

    def kill(self) -> None:
        try:
            self._monitor.ask(StopGateway())
        except Error:
            pass  # the monitor is gone, and the gateway dies with it
        self._channel.close()


def _lost(error: OSError, waited: int = PATIENCE) -> Error:
    silent = isinstance(error, TimeoutError)
    return Error(f"it did not answer for {waited} s" if silent else "its process ended")
