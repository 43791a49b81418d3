"""Removing folders' default ACLs in threads.

A default ACL often has a disk block to itself, and on some filesystems freeing one waits a millisecond
for the disk. That wait would be most of a revoke.
"""

import os
import queue
import threading

from agentuser.linux import descriptors
from agentuser.model import acl

_THREADS = 4
_START_AFTER = 8


class Removals:
    def __init__(self) -> None:
        self._asked = 0
        self._folders: queue.Queue[int | None] = queue.Queue(16 * _THREADS)
        self._threads: list[threading.Thread] = []
        self._failures: list[OSError] = []

    def offer(self, folder: int) -> bool:
        """False if the caller is to do it itself."""
        self._asked += 1
        if self._asked == _START_AFTER:
            self._threads = [threading.Thread(target=self._work, daemon=True) for _ in range(_THREADS)]
            for thread in self._threads:
                thread.start()
        if self._threads:
            self._folders.put(os.dup(folder))
        return bool(self._threads)

    def finish(self) -> int:
        """Wait for them all; the number that failed."""
        for _ in self._threads:
            self._folders.put(None)
        while self._threads:
            self._threads.pop().join()
        return len(self._failures)

    def _work(self) -> None:
        while (folder := self._folders.get()) is not None:
            try:
                os.removexattr(descriptors.link_to(folder), acl.DEFAULT)
            except OSError as error:
                self._failures.append(error)
            finally:
                os.close(folder)
