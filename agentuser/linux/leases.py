"""Telling, through a read lease, whether anyone has a file open for writing."""

import fcntl
import signal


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


def is_held(fd: int) -> bool:
    """False too once a writer is waiting."""
    return fcntl.fcntl(fd, fcntl.F_GETLEASE) == fcntl.F_RDLCK
