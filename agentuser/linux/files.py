"""Opening paths without following symlinks, and swapping two."""

import ctypes
import os

from agentuser.linux.libc import AT_FDCWD, U64, check, libc, syscall

RESOLVE_NO_XDEV, RESOLVE_NO_SYMLINKS = 0x01, 0x04
SYS_OPENAT2 = 437

_PATH_MAX = 4000


class _OpenHow(ctypes.Structure):
    """struct open_how"""

    _fields_ = (("flags", U64), ("mode", U64), ("resolve", U64))


def open_exact(path: str, flags: int = os.O_PATH, *, dir_fd: int = AT_FDCWD, resolve: int = 0) -> int:
    """openat2 through no symlink. With O_PATH | O_NOFOLLOW a final symlink is opened as itself."""
    raw = os.fsencode(path)
    if len(raw) > _PATH_MAX and (cut := raw.rfind(b"/", 1, _PATH_MAX)) > 0:
        return _open_long(raw, cut, flags, dir_fd, resolve)
    how = bytes(_OpenHow(flags | os.O_CLOEXEC, 0, resolve | RESOLVE_NO_SYMLINKS))
    return syscall(path, SYS_OPENAT2, dir_fd, raw, how, len(how))


def _open_long(raw: bytes, cut: int, flags: int, dir_fd: int, resolve: int) -> int:
    fd = os.dup(dir_fd) if dir_fd != AT_FDCWD else os.open("/", os.O_PATH)
    try:
        while len(raw) > _PATH_MAX and cut > 0:
            step = open_exact(os.fsdecode(raw[:cut]), dir_fd=fd, resolve=resolve)
            os.close(fd)
            fd, raw = step, raw[cut + 1 :]
            cut = raw.rfind(b"/", 1, _PATH_MAX)
        return open_exact(os.fsdecode(raw), flags, dir_fd=fd, resolve=resolve)
    finally:
        os.close(fd)


_RENAME_EXCHANGE = 2


def exchange(first: str, second: str, first_in: int = AT_FDCWD, second_in: int = AT_FDCWD) -> None:
    """Swap two paths in one step."""
    paths = first_in, os.fsencode(first), second_in, os.fsencode(second)
    check(libc.renameat2(*paths, _RENAME_EXCHANGE), second)
