"""The gateway's log: collected from all its threads, and kept within bounds before it is sent."""

import threading
import time

from agentuser.model import traffic
from agentuser.model.traffic import TrafficEvent
from agentuser.protocol.gateway import TrafficReport

BURST = 2000  # records; denials have an allowance of their own
PER_SECOND = 20

_OVERFLOW_KINDS = 20
_OVERFLOW_SECONDS = 5
_PER_MESSAGE = 100


class Allowance:
    """A token bucket."""

    def __init__(self, burst: int, per_second: int) -> None:
        self._burst, self._per_second = burst, per_second
        self._left, self._then = float(burst), time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._burst, self._left + (now - self._then) * self._per_second)
        self._then = now
        allowed = self._left >= 1
        self._left -= allowed
        return allowed


class Reporter:
    """Beyond the allowance, events are summed by host, and beyond that under one heading. None is lost."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._allowances = {denied: Allowance(BURST, PER_SECOND) for denied in (False, True)}
        self._events: dict[object, TrafficEvent] = {}
        self._overflow: dict[object, TrafficEvent] = {}
        self._overflow_due = 0.0
        self._sent: dict[str, int] = {}

    def log(
        self,
        action: str = "request",
        host: str = "",
        port: int = 0,
        result: str = traffic.OK,
        denied: bool = False,
        sent: int = 0,
        received: int = 0,
        detail: str = "",
        times: int = 1,
    ) -> None:
        most = traffic.MAX_TEXT
        event = TrafficEvent(
            action, host[:most], port, detail[:most], result[:most], denied, sent, received, times
        )
        with self._lock:
            key: object = event[:6] if denied else object()
            table = self._events
            if key not in table and not self._allowances[denied].take():
                table, event = self._overflow, event._replace(detail="")
                if event[:6] not in table and len(table) >= _OVERFLOW_KINDS:
                    event = event._replace(host=traffic.OTHERS, port=0, result="too many to list")
                key = event[:6]
            if old := table.get(key):
                event = old._replace(
                    sent=old.sent + sent, received=old.received + received, times=old.times + times
                )
            table[key] = event

    def count(self, outlet: str, sent: int) -> None:
        if sent:
            with self._lock:
                self._sent[outlet] = self._sent.get(outlet, 0) + sent

    def drain(self, last: bool = False) -> list[TrafficReport]:
        with self._lock:
            events, sent = list(self._events.values()), self._sent
            self._events, self._sent = {}, {}
            if last or time.monotonic() >= self._overflow_due:
                events += self._overflow.values()
                self._overflow, self._overflow_due = {}, time.monotonic() + _OVERFLOW_SECONDS
        events = [event._replace(times=event.times or 1) for event in events]
        starts = range(0, max(len(events), bool(sent)), _PER_MESSAGE)
        return [TrafficReport(events[at : at + _PER_MESSAGE], {} if at else sent) for at in starts]
