"""Reading a file that might be anything, without blocking."""

import os
import stat

MAX_SMALL = 1 << 20


def read_small(path: str) -> bytes | None:
    """A regular file's first bytes, one more than any settings file may have; None if there is none."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        return os.read(fd, MAX_SMALL + 1) if stat.S_ISREG(os.fstat(fd).st_mode) else None
    finally:
        os.close(fd)
