"""One line of the network log, as the gateway reports it."""

from typing import NamedTuple

from agentuser.errors import Error, printable

ACTIONS = ("connect", "lookup", "request")

OK = "ok"
OPEN = "open"
RESET = "reset"
NOT_GRANTED = "not granted"
FORBIDDEN = "forbidden by host policy"
NEEDS_LOCAL = "needs --local"
FAILED = "failed"

INBOUND = "published port"  # the detail of a connection that came from the host
OTHERS = "(others)"  # the host of what was only counted, to keep the log bounded

MAX_TEXT = 253


class TrafficEvent(NamedTuple):
    action: str
    host: str
    port: int  # 0 for a look-up
    detail: str
    result: str
    denied: bool
    sent: int  # bytes from the agent
    received: int
    times: int  # how many alike this stands for


def checked(event: TrafficEvent) -> TrafficEvent:
    """An event from a gateway, which handles an agent's bytes and so is not trusted."""
    counts = (event.sent, event.received, event.times)
    if not (event.action in ACTIONS and 0 <= event.port < 65536 and all(map(is_count, counts))):
        raise Error("it sent a malformed record")
    return TrafficEvent._make(printable(field)[:MAX_TEXT] if type(field) is str else field for field in event)


def is_count(value: int) -> bool:
    return 0 <= value < 1 << 56
