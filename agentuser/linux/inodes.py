"""Telling inodes and filesystems apart."""

import os

from agentuser.linux.descriptors import STATX_BTIME, STATX_INO, filesystem, link_to, statx

EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, TMPFS_MAGIC = 0xEF53, 0x58465342, 0x01021994
OVERLAYFS_SUPER_MAGIC = 0x794C7630


def born(fd: int) -> tuple[int, int]:
    """An inode's number and its birth time in nanoseconds (0 where the filesystem keeps none)."""
    found = statx(fd, STATX_INO | STATX_BTIME)
    birth = found.stx_btime
    return found.stx_ino, birth.tv_sec * 10**9 + birth.tv_nsec if found.stx_mask & STATX_BTIME else 0


def identity(fd: int) -> str:
    """Names an inode across reboots. ext4 reuses numbers at once and device numbers can change."""
    return "{}:{}".format(*born(fd))


def lasting_identity(fd: int) -> str:
    """For an inode that is about to be changed. overlayfs gives it a new birth time at its first change."""
    if filesystem(fd) == OVERLAYFS_SUPER_MAGIC:
        found = os.fstat(fd)
        try:
            os.utime(link_to(fd), ns=(found.st_atime_ns, found.st_mtime_ns))
        except OSError:
            pass  # then no ACL can be written either
    return identity(fd)


def mount_table() -> dict[str, str]:
    """Mount point to filesystem type."""
    table = {}
    with open("/proc/self/mountinfo", "rb") as lines:
        for line in lines:
            fields = line.split(b" ")
            point = fields[4]
            for escape, char in ((b"\\040", b" "), (b"\\011", b"\t"), (b"\\012", b"\n"), (b"\\134", b"\\")):
                point = point.replace(escape, char)
            table[os.fsdecode(point)] = os.fsdecode(fields[fields.index(b"-", 6) + 1])
    return table
