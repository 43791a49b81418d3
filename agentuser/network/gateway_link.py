"""The gateway as the service sees it: a process that may be slow, dead or taken over."""

import select
import socket
from collections.abc import Callable, Sequence

from agentuser.errors import Error, printable
from agentuser.linux.loop import Loop, now
from agentuser.protocol.gateway import FromGateway, GatewayAnswer, GatewayStart, ToGateway, TrafficReport
from agentuser.protocol.loop_channel import LoopChannel
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import StartGateway, StopGateway

PATIENCE = 10  # seconds

_MAX_REPORT = 1 << 20
_MAX_REASON = 300


class GatewayLink:
    """Every method but `kill` raises Error, with the reason, once the gateway is of no more use."""

    def __init__(self, monitor: Monitor, loop: Loop, on_report: Callable[[TrafficReport], None]) -> None:
        self._monitor = monitor
        self._on_report = on_report
        self.unanswered = 0  # the gateway answers each message, in order
        self.certificates = ""  # of its swap's authorities; untrusted
        self._channel = LoopChannel(socket.socket(fileno=monitor.open(StartGateway())[0]), loop, _MAX_REPORT)

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, message: GatewayStart | ToGateway, fds: Sequence[int] = ()) -> None:
        self.unanswered += 1
        try:
            self._channel.send(message, fds)
        except OSError:
            raise Error("it does not read what it is sent") from None

    def wait(self) -> None:
        """Block until all is answered. Only for before the command starts, and after it has ended."""
        deadline = now() + PATIENCE
        poll = select.poll()
        while self.unanswered:
            self._channel.flush()
            poll.register(self.fileno(), select.POLLIN | (select.POLLOUT if self._channel.has_queued else 0))
            left = deadline - now()
            if left <= 0 or not (ready := poll.poll(left * 1000)):
                raise Error(f"it did not answer for {PATIENCE} s")
            if ready[0][1] != select.POLLOUT:
                self.read()

    def read(self) -> None:
        """Call it when `fileno` is readable."""
        try:
            messages = self._channel.arrived(FromGateway)
        except OSError:
            raise Error("its process ended") from None
        except Error as error:  # its last word, or a complaint that quotes it
            raise Error(printable(error.message[:_MAX_REASON])[:_MAX_REASON]) from None
        for message in messages:
            if isinstance(message, TrafficReport):
                self._on_report(message)
            elif isinstance(message, GatewayAnswer) and self.unanswered:
                self.unanswered -= 1
                self.certificates = message.certificates or self.certificates
            else:
                raise Error("it sent a malformed report")

    def kill(self) -> None:
        try:
            self._monitor.ask(StopGateway())
        except Error:
            pass  # the monitor is gone, and the gateway dies with it
        self._channel.close()
