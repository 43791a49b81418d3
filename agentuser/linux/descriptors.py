"""Calls on a descriptor, which work with O_PATH too."""

import ctypes
import os
import struct

from agentuser.linux.libc import AT_EMPTY_PATH, AT_SYMLINK_NOFOLLOW, check, libc

PROC_SUPER_MAGIC = 0x9FA0
_STATX_MNT_ID = 0x1000


def mount_id(fd: int, name: str = "") -> int:
    """Of the mount that holds the descriptor's inode, or an entry in that folder."""
    buffer, flags = ctypes.create_string_buffer(256), AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW
    check(libc.statx(fd, os.fsencode(name), flags, _STATX_MNT_ID, buffer), "statx")
    return int(struct.unpack_from("=144xQ", buffer)[0])


def chown(fd: int, uid: int, gid: int) -> None:
    """Works on O_PATH descriptors, and so on symlinks themselves."""
    check(libc.fchownat(fd, b"", ctypes.c_uint(uid), ctypes.c_uint(gid), AT_EMPTY_PATH), "chown")


def link_to(fd: int) -> str:
    """A path that leads to exactly this descriptor's inode, for calls that refuse O_PATH."""
    return f"/proc/self/fd/{fd}"


def filesystem(fd: int) -> int:
    """The magic number of the filesystem's type."""
    buffer = (ctypes.c_long * 32)()
    check(libc.fstatfs(fd, buffer), "fstatfs")
    return int(buffer[0]) & 0xFFFFFFFF
