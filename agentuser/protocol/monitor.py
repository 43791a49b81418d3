"""Asking the monitor for an operation."""

from collections.abc import Callable, Sequence
from typing import Any, get_args

from agentuser.errors import Error
from agentuser.protocol.operations import Operation, R
from agentuser.protocol.wire import Channel, Done


class Monitor:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self._hear_earlier: Callable[[], object] | None = None

    def ask(self, operation: Operation[R], *fds: int) -> R:
        return self.ask_for_fds(operation, *fds)[0]

    def ask_for_fds(self, operation: Operation[R], *fds: int) -> tuple[R, list[int]]:
        self.start(operation, fds, None)
        return self.reply(operation), self.channel.take_fds()

    def open(self, operation: Operation[Done], *fds: int) -> list[int]:
        return self.ask_for_fds(operation, *fds)[1]

    def start(self, operation: Operation[R], fds: Sequence[int], hear: Callable[[], object] | None) -> None:
        """Without waiting. `hear` must take the reply, and is called before the next operation starts."""
        self.finish()
        self.channel.tell(operation, fds)
        self._hear_earlier = hear

    def finish(self) -> None:
        hear, self._hear_earlier = self._hear_earlier, None
        if hear:
            hear()

    def reply(self, operation: Operation[R]) -> R:
        declared: Any = type(operation)
        reply: R | None = self.channel.receive(get_args(declared.__orig_bases__[0])[0])
        if reply is None:
            raise Error("the monitor ended early", "run `agentuser gc` to finish or undo its work")
        return reply
