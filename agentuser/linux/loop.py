"""A minimal event loop, since asyncio alone would take a third of the launch time."""

import select
import time
from collections.abc import Callable

Callback = Callable[[], object]


def now() -> float:
    """Seconds on the clock for timers and waits: nobody can set it, and it runs while the machine sleeps."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)


class Loop:
    """Single-threaded: a callback that blocks stops the session's deadlines from being enforced."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._readers: dict[int, Callback] = {}
        self._timers: dict[Callback, tuple[Callable[[], float], float]] = {}  # a clock, and a time on it

    def watch(self, fd: int, callback: Callback) -> None:
        """Call back whenever `fd` is readable or hung up."""
        self._readers[fd] = callback
        self._poll.register(fd, select.POLLIN)

    def unwatch(self, fd: int) -> None:
        if self._readers.pop(fd, None):
            self._poll.unregister(fd)

    def call_in(self, seconds: float, callback: Callback) -> None:
        """Call back once, whatever is done to the wall clock. This replaces the callback's earlier time."""
        self._timers[callback] = now, now() + seconds

    def call_at(self, moment: float | None, callback: Callback) -> None:
        """Like `call_in`, for a stored expiry time, which is on the wall clock. None cancels."""
        self._timers.pop(callback, None)
        if moment is not None:
            self._timers[callback] = time.time, moment

    def step(self) -> None:
        # poll's clock stands still while the machine sleeps, so never trust it for long.
        wait = min([1.0, *(moment - clock() for clock, moment in self._timers.values())])
        for fd, callback in [(fd, self._readers[fd]) for fd, _ in self._poll.poll(max(wait, 0) * 1000)]:
            if self._readers.get(fd) == callback:
                callback()
        for callback in list(self._timers):
            if callback in self._timers:  # an earlier callback may have cancelled it
                clock, moment = self._timers[callback]
                if moment <= clock():
                    del self._timers[callback]
                    callback()
