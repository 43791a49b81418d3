"""Hearing which folders change."""

import os
import struct

from agentuser.linux.descriptors import link_to
from agentuser.linux.libc import check, libc

OVERFLOW = -1

_IN_ATTRIB, _IN_CLOSE_WRITE, _IN_CREATE, _IN_DELETE = 0x4, 0x8, 0x100, 0x200
_IN_MOVED_FROM, _IN_MOVED_TO = 0x40, 0x80
_EVENTS = _IN_ATTRIB | _IN_CLOSE_WRITE | _IN_MOVED_FROM | _IN_MOVED_TO | _IN_CREATE | _IN_DELETE


def start() -> int:
    return check(libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK), "inotify_init")


def watch(queue: int, folder: int) -> int:
    """The folder's watch number. ENOSPC at the kernel's limit."""
    return check(libc.inotify_add_watch(queue, link_to(folder).encode(), _EVENTS), "inotify_add_watch")


def changed(queue: int) -> set[int]:
    """The watches that had events, as far as one read goes; OVERFLOW when events were lost."""
    watches: set[int] = set()
    try:
        data = os.read(queue, 1 << 21)
    except BlockingIOError:
        return watches
    offset = 0
    while offset < len(data):
        number, _, _, length = struct.unpack_from("iIII", data, offset)
        watches.add(number)
        offset += 16 + length
    return watches
