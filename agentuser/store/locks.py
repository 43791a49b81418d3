"""The owner's locks. The kernel drops one when its last holder dies, so none is ever stale.

An agent's lock comes before a tree's, and nobody waits for a second of either kind.
"""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from agentuser.errors import Error
from agentuser.linux.fsuid import AsService
from agentuser.linux.leases import byte_range
from agentuser.model import names
from agentuser.store.places import Places

_HELD, _BROKEN = 1, 2  # the file's size


class Busy(Error):
    """Raised in place of waiting."""


class Lock:
    """Re-entrant within one object. A forked child holds it too, until it closes `fd`.

    Its file exists only while it is held, or after a holder has died with it.
    """

    def __init__(self, places: Places, name: str) -> None:
        self.path = f"{places.run}/{name}.lock"
        self.fd = -1
        self._depth = 0

    def acquire(self, wait: bool = True) -> bool:
        while not self._depth:
            with AsService():
                self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                os.close(self.fd)
                return False
            if (found := os.fstat(self.fd)).st_nlink:
                os.ftruncate(self.fd, _BROKEN if found.st_size else _HELD)
                break
            os.close(self.fd)
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            if not self.is_broken():
                with AsService():
                    os.unlink(self.path)
            fcntl.flock(self.fd, fcntl.LOCK_UN)
            os.close(self.fd)

    def exists(self) -> bool:
        with AsService():
            return os.path.exists(self.path)

    def is_taken(self) -> bool:
        """Whether another holder has it."""
        if self._depth or not self.exists():
            return False
        if is_free := self.acquire(wait=False):
            self.release()
        return not is_free

    def is_broken(self) -> bool:
        """Whether an earlier holder died with the lock, since the last `mend`. Call both while holding it."""
        return os.fstat(self.fd).st_size == _BROKEN

    def mend(self) -> None:
        os.ftruncate(self.fd, _HELD)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()


class TreeLock:
    """Shuts out work on the same tree, on one inside it and on one around it, and on no other.

    Each path stands for one byte of a file. A holder shares those of the folders above its tree.
    """

    def __init__(self, places: Places) -> None:
        self.path = f"{places.run}/trees.lock"
        self.held: str | None = None
        self._fd = -1
        self._waits = True

    def descriptors(self) -> list[int]:
        """For a child that is to share the lock."""
        return [] if self.held is None else [self._fd]

    @contextmanager
    def of(self, root: str) -> Iterator[None]:
        """Re-entrant, for the tree that is held and those inside it."""
        if self.held is not None:
            assert names.inside(root, self.held)
            yield
            return
        with AsService():
            fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            for path in [*reversed(list(names.ancestors(root))), root]:
                kind = fcntl.F_WRLCK if path == root else fcntl.F_RDLCK
                command = fcntl.F_OFD_SETLKW if self._waits else fcntl.F_OFD_SETLK
                try:
                    fcntl.fcntl(fd, command, byte_range(kind, path.count("/") << 32 | _hash(path), 1))
                except BlockingIOError:
                    raise Busy(f"another command is at work in {root}", "try again") from None
            self.held, self._fd = root, fd
            yield
        finally:
            self.held = None
            fcntl.fcntl(fd, fcntl.F_OFD_SETLK, byte_range(fcntl.F_UNLCK, 0, 0))  # for forked children too
            os.close(fd)

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        before, self._waits = self._waits, False
        try:
            yield
        finally:
            self._waits = before


def _hash(path: str) -> int:
    return zlib.crc32(os.fsencode(path))
