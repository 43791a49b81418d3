"""The gateway's entry point. The monitor has forked it, and has given up root for the gateway's own uid."""

import functools
import os
import queue
import socket
from collections.abc import Callable
from typing import NoReturn

from agentuser.errors import Error
from agentuser.gateway.server import Gateway
from agentuser.protocol.gateway import GatewayStart
from agentuser.protocol.wire import Channel, failure

RunInside = Callable[[Callable[[], None]], None]


def main(channel: Channel, run_inside: RunInside) -> NoReturn:
    """`channel` leads to the service. `run_inside` queues work for a thread in the session's network."""
    try:
        if start := channel.receive(GatewayStart):
            Gateway(channel, start, functools.partial(_make_inside, run_inside)).run()
    except BaseException as error:
        channel.tell(failure(Error(f"{type(error).__name__}: {error}")))
    os._exit(0)


def _make_inside(run_inside: RunInside, family: int) -> socket.socket:
    made: queue.SimpleQueue[socket.socket | OSError] = queue.SimpleQueue()

    def make() -> None:
        try:
            made.put(socket.socket(family))
        except OSError as error:
            made.put(error)

    run_inside(make)
    result = made.get()
    if isinstance(result, OSError):
        raise result
    return result
