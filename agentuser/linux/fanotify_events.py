"""Reading a fanotify group's events, and answering them."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from agentuser.linux.libc import AT_EMPTY_PATH, check, libc

_FAN_ALLOW, _FAN_DENY = 1, 2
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


def read(group: int, size: int = 4096) -> Iterator[FanotifyEvent]:
    """Those that one read gives. The kernel itself denies an open whose file it cannot give us."""
    try:
        data = os.read(group, size)
    except OSError as error:
        if error.errno == errno.EBADF:
            raise
        return
    offset = 0
    while offset < len(data):
        length, _, _, start, mask, fd, pid = _METADATA.unpack_from(data, offset)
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
