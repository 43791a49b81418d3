"""The gateway's entry point. The monitor has forked it, and has given up root for the gateway's own uid."""

import os
import socket
from collections.abc import Callable
from typing import NoReturn

from agentuser.errors import Error
from agentuser.gateway.server import Gateway
from agentuser.protocol.gateway import Start
from agentuser.protocol.wire import Channel, failure


def main(channel: Channel, make_inside: Callable[[int], socket.socket]) -> NoReturn:
    """`channel` leads to the service. `make_inside(family)` makes a socket in the session's network."""
    try:
        if start := channel.receive(Start):
            Gateway(channel, start, make_inside).run()
    except BaseException as error:
        channel.tell(failure(Error(f"{type(error).__name__}: {error}")))
    os._exit(0)
