"""fanotify(7): making groups and marks, which takes root. `fanotify_events.py` reads the events."""

import ctypes
import os

from agentuser.linux.libc import AT_FDCWD, check, libc

FAN_MOVE_SELF, FAN_OPEN_PERM, FAN_ONDIR = 0x800, 0x10000, 0x40000000

FAN_CLASS_NOTIF, FAN_CLASS_CONTENT, FAN_REPORT_FID, FAN_REPORT_DFID_NAME = 0x0, 0x4, 0x200, 0xC00
_FAN_CLOEXEC, _FAN_NONBLOCK, _FAN_UNLIMITED_QUEUE, _FAN_UNLIMITED_MARKS = 0x1, 0x2, 0x10, 0x20

FAN_MARK_ADD, FAN_MARK_MOUNT, FAN_MARK_FILESYSTEM = 0x1, 0x10, 0x100
FAN_MARK_IGNORED_MASK, FAN_MARK_EVICTABLE = 0x20, 0x200

libc.fanotify_mark.argtypes = (ctypes.c_int, ctypes.c_uint, ctypes.c_uint64, ctypes.c_int, ctypes.c_char_p)


def group(kind: int) -> int:
    """Its queue has no limit, since the kernel allows an open whose event does not fit."""
    flags = kind | _FAN_CLOEXEC | _FAN_NONBLOCK | _FAN_UNLIMITED_QUEUE | _FAN_UNLIMITED_MARKS
    return check(libc.fanotify_init(flags, os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC), "fanotify_init")


def mark(group: int, flags: int, events: int, target: int | str) -> None:
    """`target` is a path, or a descriptor that is not O_PATH."""
    fd, path = (target, None) if isinstance(target, int) else (AT_FDCWD, os.fsencode(target))
    check(libc.fanotify_mark(group, FAN_MARK_ADD | flags, events, fd, path), "fanotify_mark")
