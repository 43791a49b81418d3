"""Asking the monitor for an operation."""

from typing import Any, get_args

from agentuser.errors import Error
from agentuser.protocol.operations import Operation, R
from agentuser.protocol.wire import Channel, Done


class Monitor:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel

    def ask(self, operation: Operation[R], *fds: int) -> R:
        return self.ask_for_fds(operation, *fds)[0]

    def ask_for_fds(self, operation: Operation[R], *fds: int) -> tuple[R, list[int]]:
        self.channel.tell(operation, fds)
        declared: Any = type(operation)
        reply: R | None = self.channel.receive(get_args(declared.__orig_bases__[0])[0])
        if reply is None:
            raise Error("the monitor ended early", "run `agentuser gc` to finish or undo its work")
        return reply, self.channel.take_fds()

    def open(self, operation: Operation[Done], *fds: int) -> list[int]:
        return self.ask_for_fds(operation, *fds)[1]
