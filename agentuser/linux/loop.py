"""A minimal event loop, since asyncio alone would take a third of the launch time."""

import select
import time
from collections.abc import Callable

Callback = Callable[[], object]


class Loop:
    """Single-threaded: a callback that blocks stops the session's deadlines from being enforced."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._timers: dict[Callback, float] = {}

    def watch(self, fd: int, callback: Callback) -> None:
        """Call back whenever `fd` is readable or hung up."""
        self._readers[fd] = callback
        self._poll.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poll.unregister(fd)

    def call_at(self, moment: float | None, callback: Callback) -> None:
        """Call back once at a wall-clock time. This replaces the callback's earlier time; None cancels."""
        self._timers.pop(callback, None)
        if moment is not None:
            self._timers[callback] = moment

    def call_in(self, seconds: float, callback: Callback) -> None:
        self.call_at(time.time() + seconds, callback)

    def step(self) -> None:
        # poll's clock stands still while the machine sleeps, so never trust it for long.
        wait = min([1.0, *(moment - time.time() for moment in self._timers.values())])
        for fd, callback in [(fd, self._readers[fd]) for fd, _ in self._poll.poll(max(wait, 0) * 1000)]:
            if self._readers.get(fd) == callback:
                callback()
        for callback in list(self._timers):
            if self._timers.get(callback, float("inf")) <= time.time():
                del self._timers[callback]
                callback()
