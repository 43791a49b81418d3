"""Opening paths without following symlinks, and telling inodes apart."""

import ctypes
import os
import struct

from agentuser.linux.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, check, libc, syscall

RESOLVE_NO_XDEV, RESOLVE_NO_SYMLINKS, RESOLVE_BENEATH = 0x01, 0x04, 0x08
PROC_SUPER_MAGIC, OVERLAYFS_SUPER_MAGIC = 0x9FA0, 0x794C7630
EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, TMPFS_MAGIC = 0xEF53, 0x58465342, 0x01021994
SYS_OPENAT2 = 437

_PATH_MAX = 4000
_STATX_INO, _STATX_BTIME, _STATX_MNT_ID = 0x100, 0x800, 0x1000


def open_exact(path: str, flags: int = os.O_PATH, *, dir_fd: int = AT_FDCWD, resolve: int = 0) -> int:
    """openat2 through no symlink. With O_PATH | O_NOFOLLOW a final symlink is opened as itself."""
    raw = os.fsencode(path)
    if len(raw) > _PATH_MAX and (cut := raw.rfind(b"/", 1, _PATH_MAX)) > 0:
        return _open_long(raw, cut, flags, dir_fd, resolve)
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, resolve | RESOLVE_NO_SYMLINKS)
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


def born(fd: int) -> tuple[int, int]:
    """An inode's number and its birth time in nanoseconds (0 where the filesystem keeps none)."""
    buffer = ctypes.create_string_buffer(256)
    check(libc.statx(fd, b"", AT_EMPTY_PATH, _STATX_INO | _STATX_BTIME, buffer), "statx")
    mask, number, seconds, nanos = struct.unpack_from("=I28xQ40xqI", buffer)
    return number, seconds * 10**9 + nanos if mask & _STATX_BTIME else 0


def mount_id(fd: int, name: str = "") -> int:
    """Of the mount that holds the descriptor's inode, or an entry in that folder."""
    buffer, flags = ctypes.create_string_buffer(256), AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW
    check(libc.statx(fd, os.fsencode(name), flags, _STATX_MNT_ID, buffer), "statx")
    return int(struct.unpack_from("=144xQ", buffer)[0])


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


def chown(fd: int, uid: int, gid: int) -> None:
    """Works on O_PATH descriptors, and so on symlinks themselves."""
    check(libc.fchownat(fd, b"", ctypes.c_uint(uid), ctypes.c_uint(gid), AT_EMPTY_PATH), "chown")


def link_to(fd: int) -> str:
    """A path that leads to exactly this descriptor's inode, for calls that refuse O_PATH."""
    return f"/proc/self/fd/{fd}"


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


def filesystem(fd: int) -> int:
    """The magic number of the filesystem's type."""
    buffer = (ctypes.c_long * 32)()
    check(libc.fstatfs(fd, buffer), "fstatfs")
    return int(buffer[0]) & 0xFFFFFFFF
