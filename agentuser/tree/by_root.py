"""Changes that only root can make, to an agent's inodes.

They reach the monitor in batches, and it works on one while the walk gathers the next.
"""

import os
import stat
from collections.abc import Callable

from agentuser.errors import Error
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import ChangeInodes, InodeChange
from agentuser.protocol.wire import MAX_FDS
from agentuser.tree.facts import Write

_Batch = list[tuple[int, str, Write]]  # each with a descriptor of its own, and its path


class ByRoot:
    def __init__(self, monitor: Monitor, failed: Callable[[int, str, Write, int], object]) -> None:
        """`failed` gets what `later` was given for a change that failed, and the errno."""
        self._monitor, self._failed = monitor, failed
        self._waiting: _Batch = []
        self._failure: Exception | None = None  # of the last batch, whose reply may be heard anywhere

    def later(self, fd: int, path: str, write: Write) -> None:
        """In the order of these calls."""
        self._waiting.append((os.dup(fd), path, write))
        if len(self._waiting) == MAX_FDS:
            self._send()

    def flush(self) -> None:
        self._send()
        self._finish()

    def discard(self) -> None:
        self._monitor.finish()
        while self._waiting:
            os.close(self._waiting.pop()[0])

    def _finish(self) -> None:
        self._monitor.finish()
        if self._failure:
            raise self._failure

    def _send(self) -> None:
        if self._waiting:
            self._finish()
            batch, self._waiting = self._waiting, []
            distinct = {id(write): write for _, _, write in batch}  # few, since decisions are remembered
            places = {key: place for place, key in enumerate(distinct)}
            chosen = [places[id(write)] for _, _, write in batch]
            operation = ChangeInodes([*map(_change_of, distinct.values())], chosen)
            self._monitor.start(operation, [fd for fd, _, _ in batch], lambda: self._hear(operation, batch))

    def _hear(self, operation: ChangeInodes, batch: _Batch) -> None:
        try:
            try:
                codes = self._monitor.reply(operation).values
            except Error:  # root refuses them all for one
                codes = [_ask(self._monitor, fd, _change_of(write)) for fd, _, write in batch]
            for waiting, code in zip(batch, codes, strict=True):
                if code:
                    self._failed(*waiting, code)
        except (Error, OSError) as error:
            self._failure = error
        finally:
            for fd, _, _ in batch:
                os.close(fd)


def change_now(monitor: Monitor, fd: int, path: str, change: InodeChange) -> None:
    if code := _ask(monitor, fd, change):
        raise OSError(code, os.strerror(code), path)


def _ask(monitor: Monitor, fd: int, change: InodeChange) -> int:
    """A session's event reader takes no lock, and may just have made the file the owner's."""
    try:
        return monitor.ask(ChangeInodes([change], [0]), fd).values[0]
    except Error:
        if (found := os.fstat(fd)).st_uid == os.geteuid() and stat.S_ISREG(found.st_mode):
            return 0
        raise


def _change_of(write: Write) -> InodeChange:
    assert write.by_root
    return write.by_root
