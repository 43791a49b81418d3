"""The log of what an owner's sessions have renamed.

A new file of the owner's gets an agent's ACL entry only after its name has been checked. An agent could
rename a new `.env` before that, and so have it pass for an ordinary file. The open checker therefore logs
each inode that its session renames. A file that was renamed before it had an entry stays closed, as does one
that lay in a renamed folder.
"""

import mmap
import os
import struct
import time
import weakref
import zlib
from collections.abc import Iterable

from agentuser.linux import fanotify_events

_ENTRY = struct.Struct("=8sd")  # a digest of the inode's file handle, and when it was renamed
_KEPT = 16 << 20  # bytes at the end of the log; the memory of all before is given back


class RenameLog:
    """A file in /run that all of the owner's sessions append to."""

    def __init__(self, fd: int, since: float) -> None:
        """It takes the descriptor over. Renames before `since` do not count."""
        weakref.finalize(self, os.close, fd)
        self._fd, self._since = fd, since
        self._map: mmap.mmap | None = None

    def add(self, events: Iterable[fanotify_events.FanotifyEvent]) -> None:
        now = time.time()
        if entries := b"".join(_ENTRY.pack(_digest(event.handle), now) for event in events):
            os.write(self._fd, entries)
            if (start := self._start(os.fstat(self._fd).st_size)) % (1 << 20) < len(entries) and start:
                with mmap.mmap(self._fd, start) as old:
                    old.madvise(mmap.MADV_REMOVE, 0, start - start % mmap.PAGESIZE)

    def renamed_at(self, fd: int, ctime: float) -> float:
        """When a session last renamed this inode, or 0. A rename moves the ctime."""
        if ctime < self._since - 2 or (log := self._current()) is None:
            return 0.0
        found = log.rfind(_digest(fanotify_events.handle_of(fd)), self._start(len(log)))
        return self._time(log, found) if found >= 0 and not found % _ENTRY.size else 0.0

    def known_since(self) -> float:
        """0, unless renames that count have been dropped. Then anything older may have been renamed."""
        log = self._current()
        return self._time(log, start) if log and (start := self._start(len(log))) else 0.0

    def has_any(self) -> bool:
        log = self._current()
        return log is not None and bool(self._time(log, len(log) - _ENTRY.size))

    def _current(self) -> mmap.mmap | None:
        size = os.fstat(self._fd).st_size
        if (size := size - size % _ENTRY.size) and (self._map is None or len(self._map) != size):
            self._map = mmap.mmap(self._fd, size, prot=mmap.PROT_READ)
        return self._map

    def _start(self, size: int) -> int:
        return max(0, size - _KEPT)

    def _time(self, log: mmap.mmap, offset: int) -> float:
        moment: float = _ENTRY.unpack_from(log, offset)[1]
        return moment if moment >= self._since else 0.0


def _digest(handle: bytes) -> bytes:
    """A collision can only keep a file closed."""
    return struct.pack("=II", zlib.crc32(handle), zlib.crc32(handle[::-1]))
