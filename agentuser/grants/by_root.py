"""Changes that only root can make, to an agent's inodes. They reach the monitor in batches."""

import os
import stat
from collections.abc import Callable
from itertools import groupby

from agentuser.errors import Error
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import Change, ChangeInodes
from agentuser.protocol.wire import MAX_FDS


class ByRoot:
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._waiting: list[tuple[int, Change, Callable[[int, int], object]]] = []

    def now(self, fd: int, path: str, change: Change) -> None:
        if code := self._ask([change], [fd])[0]:
            raise OSError(code, os.strerror(code), path)

    def later(self, fd: int, change: Change, failed: Callable[[int, int], object]) -> None:
        """In the order of these calls. `failed` gets a descriptor and the errno."""
        self._waiting.append((os.dup(fd), change, failed))
        if len(self._waiting) == MAX_FDS:
            self.flush()

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        fds = [fd for fd, _, _ in waiting]
        try:
            if waiting:
                codes = self._ask([change for _, change, _ in waiting], fds)
                for (fd, _, failed), code in zip(waiting, codes, strict=True):
                    if code:
                        failed(fd, code)
        finally:
            for fd in fds:
                os.close(fd)

    def _ask(self, changes: list[Change], fds: list[int]) -> list[int]:
        """A sentry takes no lock, and may just have withheld one of the files. Root then refuses them all."""
        runs = [list(alike) for _, alike in groupby(changes, id)]
        try:
            return self._monitor.ask(ChangeInodes([(run[0], len(run)) for run in runs]), *fds).values
        except Error:
            if len(fds) > 1:
                return [self._ask([change], [fd])[0] for change, fd in zip(changes, fds, strict=True)]
            if (found := os.fstat(fds[0])).st_uid == os.geteuid() and stat.S_ISREG(found.st_mode):
                return [0]
            raise

    def discard(self) -> None:
        while self._waiting:
            os.close(self._waiting.pop()[0])
