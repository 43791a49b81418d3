"""Moving bytes both ways between two sockets, without copying them out of the kernel."""

import errno
import fcntl
import os
import select
import socket
from collections.abc import Callable

SMALL_PIPE = 1 << 16
LARGE_PIPE = 1 << 20  # the kernel caps a user's total (fs.pipe-user-pages-soft), so it is for bulk only

_BULK = 8 << 20
_PAGE = 4096
_TURN = 16  # splices before the other direction has its turn
_LAST_WORDS = 1000  # milliseconds of silence after which a broken connection is given up
_TROUBLE = select.POLLERR | select.POLLHUP
_BROKEN = (
    errno.ECONNRESET,
    errno.EPIPE,
    errno.ENOTCONN,
    errno.ETIMEDOUT,
    errno.EHOSTUNREACH,
    errno.ENETUNREACH,
)


class Flow:
    """One direction. The end of its input is passed on, and leaves the other direction open."""

    def __init__(self, source: socket.socket, sink: socket.socket, count: Callable[[int], None]) -> None:
        self.source, self.sink = source, sink
        self.done = False
        self._count = count
        self._pending = 0
        self._pipe: tuple[int, int] | None = None
        self._room = SMALL_PIPE
        self._until_bulk = _BULK

    @property
    def writing(self) -> bool:
        return self._pending > 0

    def advance(self) -> None:
        """Move what can be moved without waiting."""
        self._pipe = self._pipe or os.pipe()
        outlet, inlet = self._pipe
        try:
            for _ in range(_TURN):
                self._pending = self._pending or self._fill(inlet)
                if not self._pending:
                    self.done = True
                    return
                moved = os.splice(outlet, self.sink.fileno(), self._pending, flags=os.SPLICE_F_NONBLOCK)
                self._pending -= moved
                self._count(moved)
                if 0 < self._until_bulk <= moved:
                    self._grow(inlet)
                self._until_bulk -= moved
                if moved < _PAGE:
                    return  # most likely all there was; poll is cheaper than an exception
        except BlockingIOError:
            pass

    def close(self) -> None:
        for fd in self._pipe or ():
            os.close(fd)
        self._pipe = None

    def _fill(self, pipe: int) -> int:
        try:
            size = os.splice(self.source.fileno(), pipe, self._room, flags=os.SPLICE_F_NONBLOCK)
        except BlockingIOError:
            size = 0
        # splice never gets past TCP's urgent mark, which telnet and Oracle clients set; recv does.
        return size or os.write(pipe, self.source.recv(_PAGE))

    def _grow(self, pipe: int) -> None:
        try:
            self._room = fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, LARGE_PIPE)
        except OSError:
            pass


def run(*flows: Flow) -> socket.socket | None:
    """Relay until every flow has ended or a side has broken off. Returns that side, if any."""
    for flow in flows:
        flow.source.setblocking(False)
        flow.sink.setblocking(False)
    broken = None
    try:
        while active := [flow for flow in flows if not flow.done]:
            due = _wait(active, patient=not broken)
            if not due:
                return broken or active[0].sink
            for flow in due:
                try:
                    flow.advance()
                    if flow.done and not broken:
                        flow.sink.shutdown(socket.SHUT_WR)
                except OSError as error:
                    if error.errno not in _BROKEN:
                        raise
                    if broken or not (flow.writing or flow.done):
                        return broken or flow.source
                    # A server may answer and hang up in the middle of an upload. Its answer still counts.
                    flow.done, broken = True, flow.sink
        return broken
    finally:
        for flow in flows:
            flow.close()


def _wait(active: list[Flow], patient: bool) -> list[Flow]:
    """The flows that can advance. None of them, if the only one left has lost its sink."""
    needs = [
        (f.sink.fileno(), select.POLLOUT) if f.writing else (f.source.fileno(), select.POLLIN) for f in active
    ]
    wanted = {active[0].sink.fileno(): 0} if len(active) == 1 and patient else {}
    for fd, events in needs:
        wanted[fd] = wanted.get(fd, 0) | events
    poll = select.poll()
    for fd, events in wanted.items():
        poll.register(fd, events)
    ready = dict(poll.poll(None if patient else _LAST_WORDS))
    return [
        flow
        for flow, (fd, events) in zip(active, needs, strict=True)
        if ready.get(fd, 0) & (events | _TROUBLE)
    ]
