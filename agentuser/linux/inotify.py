"""Hearing which names change in a folder."""

import ctypes
import os
from collections.abc import Iterator

from agentuser.linux.descriptors import link_to
from agentuser.linux.libc import S32, U32, check, libc

OVERFLOW = -1  # in place of a watch number

IN_ATTRIB, IN_CLOSE_WRITE, IN_CREATE, IN_DELETE = 0x4, 0x8, 0x100, 0x200
IN_MOVED_FROM, IN_MOVED_TO = 0x40, 0x80
IN_Q_OVERFLOW, IN_IGNORED, IN_ISDIR = 0x4000, 0x8000, 0x40000000

_EVENTS = IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE


class _InotifyEvent(ctypes.Structure):
    """struct inotify_event, which `len` bytes of a name follow."""

    _fields_ = (("wd", S32), ("mask", U32), ("cookie", U32), ("len", U32))


def start() -> int:
    return check(libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK), "inotify_init")


def watch(queue: int, folder: int) -> int:
    """The folder's watch number. ENOSPC at the kernel's limit."""
    return check(libc.inotify_add_watch(queue, link_to(folder).encode(), _EVENTS), "inotify_add_watch")


def events(queue: int) -> Iterator[tuple[int, int, bytes]]:
    """Each one's watch number, mask and name, as far as one read goes."""
    try:
        data = os.read(queue, 1 << 20)
    except BlockingIOError:
        return
    offset = 0
    while offset < len(data):
        event = _InotifyEvent.from_buffer_copy(data, offset)
        name = offset + ctypes.sizeof(event)
        offset = name + event.len
        yield event.wd, event.mask, data[name:offset].rstrip(b"\0")


def changed(queue: int) -> set[int]:
    """The watches that had events; OVERFLOW when events were lost."""
    return {number for number, _, _ in events(queue)}
