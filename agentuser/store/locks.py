"""Named locks. The kernel drops one when its last holder dies, so none is ever stale."""

import fcntl
import os

from agentuser.linux.credentials import AsService
from agentuser.store.places import Places

_FREE, _HELD, _BROKEN = range(3)  # the file's size


class Lock:
    """Re-entrant within one object. A forked child holds it too, until it closes `fd`."""

    def __init__(self, places: Places, name: str) -> None:
        self.path = f"{places.run}/{name}.lock"
        self.fd = -1
        self._depth = 0

    def acquire(self, wait: bool = True) -> bool:
        if not self._depth:
            with AsService():
                self.fd = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
            try:
                fcntl.flock(self.fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                os.close(self.fd)
                return False
            os.ftruncate(self.fd, _BROKEN if os.fstat(self.fd).st_size else _HELD)
        self._depth += 1
        return True

    def release(self) -> None:
        self._depth -= 1
        if not self._depth:
            if not self.is_broken():
                os.ftruncate(self.fd, _FREE)
            fcntl.flock(self.fd, fcntl.LOCK_UN)
            os.close(self.fd)

    def is_broken(self) -> bool:
        """Whether a holder has died with it since the last `mend`. Both are for the holder."""
        return os.fstat(self.fd).st_size == _BROKEN

    def mend(self) -> None:
        os.ftruncate(self.fd, _HELD)

    def __enter__(self) -> None:
        self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()
