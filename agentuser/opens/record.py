"""Adding to an agent's record of the granted files that it has opened; see `store/opened_files.py`."""

import os
from collections.abc import Callable

MAX_RECORD = 8 << 20  # bytes


class OpenRecord:
    def __init__(self, fd: int | None, on_full: Callable[[], object]) -> None:
        self._fd, self._on_full = fd, on_full
        known = b"" if fd is None else os.pread(fd, MAX_RECORD, 0)
        self._paths, self._room = set(known.split(b"\0")), MAX_RECORD - len(known)

    def __contains__(self, path: bytes) -> bool:
        return path in self._paths

    def add(self, path: bytes) -> None:
        """Call it before the open is allowed: the checker is killed with its session."""
        if path in self._paths or self._fd is None:
            return
        self._room -= len(path) + 1
        try:
            if self._room >= 0 and os.write(self._fd, path + b"\0") == len(path) + 1:
                return self._paths.add(path)
        except OSError:
            pass  # a full disk must not stop the session
        self._fd = None
        self._on_full()
