"""Calls on a descriptor, which work with O_PATH too."""

import ctypes
import errno
import os

from agentuser.linux.libc import (
    AT_EMPTY_PATH,
    AT_SYMLINK_NOFOLLOW,
    S32,
    S64,
    U16,
    U32,
    U64,
    check,
    libc,
)

PROC_SUPER_MAGIC = 0x9FA0
STATX_INO, STATX_BTIME, _STATX_MNT_ID = 0x100, 0x800, 0x1000


class StatxTimestamp(ctypes.Structure):
    """struct statx_timestamp"""

    _fields_ = (("tv_sec", S64), ("tv_nsec", U32), ("reserved", S32))


class Statx(ctypes.Structure):
    """struct statx, as statx(2) describes it."""

    _fields_ = (
        ("stx_mask", U32),
        ("stx_blksize", U32),
        ("stx_attributes", U64),
        ("stx_nlink", U32),
        ("stx_uid", U32),
        ("stx_gid", U32),
        ("stx_mode", U16),
        ("spare0", U16),
        ("stx_ino", U64),
        ("stx_size", U64),
        ("stx_blocks", U64),
        ("stx_attributes_mask", U64),
        ("stx_atime", StatxTimestamp),
        ("stx_btime", StatxTimestamp),
        ("stx_ctime", StatxTimestamp),
        ("stx_mtime", StatxTimestamp),
        ("stx_rdev_major", U32),
        ("stx_rdev_minor", U32),
        ("stx_dev_major", U32),
        ("stx_dev_minor", U32),
        ("stx_mnt_id", U64),
        ("spare", U64 * 13),
    )


def statx(fd: int, wanted: int, name: str = "") -> Statx:
    """Of the descriptor's inode, or of an entry in that folder. It follows no symlink."""
    found, flags = Statx(), AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW
    check(libc.statx(fd, os.fsencode(name), flags, wanted, ctypes.byref(found)), "statx")
    return found


def mount_id(fd: int, name: str = "") -> int:
    """Of the mount that holds the descriptor's inode, or an entry in that folder."""
    return int(statx(fd, _STATX_MNT_ID, name).stx_mnt_id)


def chown(fd: int, uid: int, gid: int) -> None:
    """Works on O_PATH descriptors, and so on symlinks themselves."""
    check(libc.fchownat(fd, b"", uid, gid, AT_EMPTY_PATH), "chown")


def set_attribute(fd: int, name: str, value: bytes) -> None:
    """The way through /proc takes twice as long, so it is only for O_PATH descriptors."""
    try:
        os.setxattr(fd, name, value)
    except OSError as error:
        if error.errno != errno.EBADF:
            raise
        os.setxattr(link_to(fd), name, value)


def link_to(fd: int) -> str:
    """A path that leads to exactly this descriptor's inode, for calls that refuse O_PATH."""
    return f"/proc/self/fd/{fd}"


def filesystem(fd: int) -> int:
    """The magic number of the filesystem's type."""
    buffer = (ctypes.c_long * 32)()
    check(libc.fstatfs(fd, buffer), "fstatfs")
    return int(buffer[0]) & 0xFFFFFFFF
