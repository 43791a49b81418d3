"""Reading a fanotify group's events, and answering them."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from agentuser.linux.libc import AT_EMPTY_PATH, check, libc

FAN_MODIFY, FAN_ATTRIB, FAN_CLOSE_WRITE, FAN_MOVED_FROM, FAN_MOVED_TO = 0x2, 0x4, 0x8, 0x40, 0x80
FAN_CREATE, FAN_DELETE, FAN_DELETE_SELF, FAN_EVENT_ON_CHILD = 0x100, 0x200, 0x400, 0x8000000
MOVING, WRITING = FAN_MOVED_FROM | FAN_MOVED_TO, FAN_MODIFY | FAN_CLOSE_WRITE
NAMING = MOVING | FAN_CREATE | FAN_DELETE

_FAN_ALLOW, _FAN_DENY = 1, 2
_VERSION, _FAN_EVENT_INFO_TYPE_DFID_NAME = 3, 2
_MAX_HANDLE_SZ = 128

# These are read for every open, and a ctypes structure would take several times as long.
_METADATA = struct.Struct("=IBBHQii")  # event_len, vers, reserved, metadata_len, mask, fd, pid
_RESPONSE = struct.Struct("=iI")  # fd, response
_FID_INFO = struct.Struct("=BBH8sI")  # info_type, pad, len, fsid, and then a file_handle's handle_bytes


class FanotifyEvent(NamedTuple):
    mask: int
    fd: int  # of the file, for reading; negative in a group that reports handles
    pid: int  # as the reader's PID namespace has it, so 0 for a process outside that
    info: bytes

    @property
    def handle(self) -> bytes:
        """In a group that reports them: as `handle_of` gives it."""
        *_, size = _FID_INFO.unpack_from(self.info)
        return self.info[_FID_INFO.size : _FID_INFO.size + 4 + size]

    @property
    def name(self) -> str:
        """In a group that reports them: the name in the folder that has that handle."""
        return os.fsdecode(self.info[_FID_INFO.size + len(self.handle) :].partition(b"\0")[0])

    @property
    def size(self) -> int:
        return _METADATA.size + len(self.info)


def read(group: int, size: int = 4096) -> Iterator[FanotifyEvent]:
    """Those that one read gives. The kernel itself denies an open whose file it cannot give us."""
    try:
        data = os.read(group, size)
    except OSError as error:
        if error.errno == errno.EBADF:
            raise
        return
    yield from parse(data)


def read_waiting(group: int) -> Iterator[FanotifyEvent]:
    """All that are in the queue of a group that reports handles, unless it grows as fast as it is read."""
    for _ in range(1000):
        if not (found := list(read(group, 1 << 18))):
            return
        yield from found


def made_up(mask: int, folder: int, name: str) -> bytes:
    """An event about a name in an open folder, as a reader sees one from its own PID namespace."""
    handle = handle_of(folder).ljust(4, b"\0")
    rest = handle + os.fsencode(name) + b"\0"
    size = _FID_INFO.size + len(rest)
    info = _FID_INFO.pack(_FAN_EVENT_INFO_TYPE_DFID_NAME, 0, size, b"", len(handle) - 4) + rest
    return _METADATA.pack(_METADATA.size + size, _VERSION, 0, _METADATA.size, mask, -1, 1) + info


def parse(data: bytes) -> Iterator[FanotifyEvent]:
    """Those that are whole."""
    offset = 0
    while offset + _METADATA.size <= len(data):
        length, _, _, start, mask, fd, pid = _METADATA.unpack_from(data, offset)
        if length < _METADATA.size or offset + length > len(data):
            return
        yield FanotifyEvent(mask, fd, pid, data[offset + start : offset + length])
        offset += length


def answer(group: int, fd: int, is_allowed: bool) -> None:
    try:
        os.write(group, _RESPONSE.pack(fd, _FAN_ALLOW if is_allowed else _FAN_DENY))
    except FileNotFoundError:
        pass  # the process has been killed meanwhile


def handle_of(fd: int) -> bytes:
    """An inode's file handle: its type, then its bytes. Empty on a filesystem that has none."""
    handle = ctypes.create_string_buffer(struct.pack("=I", _MAX_HANDLE_SZ), 8 + _MAX_HANDLE_SZ)
    try:
        check(libc.name_to_handle_at(fd, b"", handle, ctypes.byref(ctypes.c_int()), AT_EMPTY_PATH), "handle")
    except OSError:
        return b""
    return handle.raw[4 : 8 + struct.unpack_from("=I", handle)[0]]


def is_alive(pid: int) -> bool:
    """Whether the process of an event still lives."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True
