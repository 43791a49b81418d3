"""What fcntl(2) offers on files: read leases, which tell of any writer, and locks on ranges of bytes."""

import ctypes
import fcntl
import os
import signal
from contextlib import suppress

from agentuser.linux.libc import S16, S32, S64


class _Flock(ctypes.Structure):
    """struct flock"""

    _fields_ = (("l_type", S16), ("l_whence", S16), ("l_start", S64), ("l_len", S64), ("l_pid", S32))


def byte_range(kind: int, start: int, length: int) -> bytes:
    """The argument of F_OFD_SETLK. A length of 0 means up to the end."""
    return bytes(_Flock(l_type=kind, l_whence=os.SEEK_SET, l_start=start, l_len=length))


def take(fd: int) -> bool:
    """False if there is a writer. The lease lasts until `fd` is closed, and a new writer waits for that."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)  # which is ignored, where SIGIO would kill
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a filesystem without leases
    return True


def has_no_writer(fd: int) -> bool:
    """Asks without keeping a lease."""
    if not take(fd):
        return False
    with suppress(OSError):
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return True


def is_open_elsewhere(fd: int) -> bool:
    """Also true of another user's file, since only its owner can ask. Without leases, a lock must show it."""
    try:
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except (BlockingIOError, PermissionError):
        return True
    except OSError:
        return is_locked(fd, 0, 0)
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False


def is_locked(fd: int, start: int, length: int) -> bool:
    """Whether anybody else has a lock on those bytes."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, byte_range(fcntl.F_WRLCK, start, length))
    return bool(_Flock.from_buffer_copy(found).l_type != fcntl.F_UNLCK)


def is_held(fd: int) -> bool:
    """False too once a writer is waiting."""
    return fcntl.fcntl(fd, fcntl.F_GETLEASE) == fcntl.F_RDLCK
