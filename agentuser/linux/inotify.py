"""Hearing which names change in a folder."""

import os
import struct
from collections.abc import Iterator

from agentuser.linux.descriptors import link_to
from agentuser.linux.libc import check, libc

OVERFLOW = -1  # in place of a watch number

IN_ATTRIB, IN_CLOSE_WRITE, IN_CREATE, IN_DELETE = 0x4, 0x8, 0x100, 0x200
IN_MOVED_FROM, IN_MOVED_TO = 0x40, 0x80
IN_Q_OVERFLOW, IN_IGNORED, IN_ISDIR = 0x4000, 0x8000, 0x40000000

_EVENTS = IN_ATTRIB | IN_CLOSE_WRITE | IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
_HEADER = struct.Struct("iIII")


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
        number, mask, _, length = _HEADER.unpack_from(data, offset)
        offset += _HEADER.size + length
        yield number, mask, data[offset - length : offset].rstrip(b"\0")


def changed(queue: int) -> set[int]:
    """The watches that had events; OVERFLOW when events were lost."""
    return {number for number, _, _ in events(queue)}
