"""What both the scanner and the copier need to read a tree."""

import errno
import os
import stat
import time
from collections.abc import Callable

from agentuser.context import Context
from agentuser.copies.store.snapshots import Attributes
from agentuser.linux import descriptors
from agentuser.model import acl, targets
from agentuser.store import agents

MAX_DEPTH = 200
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
CTIME_BITS = (1 << 64) - 1  # of a stamp

_NO_ACL = (errno.ENODATA, errno.EOPNOTSUPP)
_MAX_ATTRIBUTES = 64 << 10  # bytes, of one inode


class ProgressMeter:
    """Reports progress, once the work has proved long."""

    def __init__(self, report: Callable[[int], object]) -> None:
        self._report, self._due = report, time.monotonic() + 0.5

    def at(self, done: int) -> None:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + 0.1
            self._report(max(done, 1))


class OwnPermissions:
    """An inode's mode and ACLs, without the entries that grants have added."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._agents: set[int] | None = None
        self._known: dict[bytes, tuple[int, bytes]] = {}

    def access(self, fd: int, mode: int) -> tuple[int, bytes]:
        return self._without_agents(mode, _attribute(fd, acl.ACCESS))

    def with_attributes(self, fd: int, mode: int) -> tuple[int, bytes, Attributes]:
        """As `access`, and the extended attributes that a user can set."""
        if not (listed := _attribute_names(fd)):
            return mode, b"", ()
        values = {name: _value(fd, name) for name in listed if name == acl.ACCESS or name.startswith("user.")}
        own = self._without_agents(mode, values.pop(acl.ACCESS, b""))
        return *own, tuple(sorted(values.items())) if sum(
            map(len, values.values())
        ) <= _MAX_ATTRIBUTES else ()

    def _without_agents(self, mode: int, raw: bytes) -> tuple[int, bytes]:
        if not raw:
            return mode, b""
        if raw not in self._known:
            own = acl.strip(acl.decode(raw), self.agents(), self._ctx.owner.uid)
            self._known[raw] = own.mode, b"" if own.mask is None else acl.encode(own)
        bits, own_acl = self._known[raw]
        return mode & ~0o777 | bits, own_acl

    def default(self, fd: int) -> bytes:
        raw = _attribute(fd, acl.DEFAULT)
        own = raw and targets.strip_default(acl.decode(raw), self.agents(), self._ctx.owner.uid)
        return acl.encode(own) if own else b""

    def agents(self) -> set[int]:
        if self._agents is None:
            self._agents = agents.uids_ever(self._ctx.store)
        return self._agents


def stamp_of(found: os.stat_result) -> int:
    """A number that changes whenever the inode does, for one that stays as it is until the clock has ticked.

    It is 0 on a filesystem that keeps whole seconds, where that tick is too long to wait for.
    """
    return found.st_ino << 64 | found.st_ctime_ns if found.st_ctime_ns % 10**9 else 0


def open_by_force(folder: int, name: str, flags: int) -> int:
    """Open one of the owner's inodes, whatever its mode. A file gets its mode back; a folder keeps u+rwx."""
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW | flags & os.O_DIRECTORY, dir_fd=folder)
    try:
        mode, link = os.fstat(handle).st_mode, descriptors.link_to(handle)
        if stat.S_ISLNK(mode):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        os.chmod(link, stat.S_IMODE(mode) | (stat.S_IRWXU if stat.S_ISDIR(mode) else stat.S_IRUSR))
        try:
            return os.open(link, flags & ~os.O_NOFOLLOW)
        finally:
            if not stat.S_ISDIR(mode):
                os.chmod(link, stat.S_IMODE(mode))
    finally:
        os.close(handle)


def holds_folder(fd: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)
    except OSError:
        return False


def _attribute(fd: int, name: str) -> bytes:
    return _value(fd, name) if name in _attribute_names(fd) else b""  # an exception costs more


def _attribute_names(fd: int) -> list[str]:
    try:
        return os.listxattr(fd)
    except OSError as error:
        if error.errno in _NO_ACL:
            return []
        raise


def _value(fd: int, name: str) -> bytes:
    try:
        return os.getxattr(fd, name)
    except OSError as error:
        if error.errno in _NO_ACL:
            return b""
        raise
