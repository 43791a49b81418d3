"""Reading one file or folder into a snapshot's entry, and its content into a pack."""

import errno
import os
import stat
import time
import zlib
from collections.abc import Collection
from typing import Literal, NamedTuple

from agentuser.context import Context
from agentuser.copies.store import snapshot_store, snapshots
from agentuser.copies.store.closed import ClosedFiles
from agentuser.copies.store.reading import FILE, OwnPermissions, open_by_force
from agentuser.copies.store.snapshot_store import SMALL, Extents, Pack
from agentuser.copies.store.snapshots import Fields, FileEntry
from agentuser.tree import survey

UNLIMITED = 1 << 62
ALWAYS = UNLIMITED + 1  # as a file's size limit: it is read anew, and kept even over the budget
NEVER = -1  # as that limit: only its size and time are noted

_SECOND = 10**9
_ATTEMPTS = 3  # at a file that changes while it is read
_LONGEST_TICK = 11  # milliseconds, of the clock that stamps files


class OverBudget(Exception):
    def __init__(self, limit: Literal["files", "size"]) -> None:
        self.limit = limit


class ReadOptions(NamedTuple):
    """The fields are those of `ScanOptions`."""

    max_size: int = UNLIMITED
    closed_files: ClosedFiles | None = None
    after_session: bool = False
    opens_folders: bool = False
    only_counts: bool = False


class EntryReader:
    """`room` is how many bytes the pack may grow by. `size` counts those of all the entries so far."""

    def __init__(self, ctx: Context, root: str, pack: Pack, room: int, options: ReadOptions) -> None:
        self._root, self._pack, self._owner, self._options = root, pack, ctx.owner, options
        self._permissions, self._last_offset = OwnPermissions(ctx), pack.end + room
        self._began = int(survey.now() * _SECOND) - 1000  # a float is not exact
        self.size = 0

    def stamp(self, found: os.stat_result) -> int:
        """0 for an inode that has only just changed: a second change in that tick would leave no trace."""
        ctime = found.st_ctime_ns
        if ctime >= self._began or (not ctime % _SECOND and ctime >= self._began - _SECOND):
            return 0
        return found.st_ino << 64 | ctime

    def open(self, folder: int, name: str, flags: int) -> int:
        try:
            return os.open(name, flags, dir_fd=folder)
        except PermissionError:
            if not (self._options.opens_folders if flags & os.O_DIRECTORY else self._options.after_session):
                raise
        return open_by_force(folder, name, flags)

    def folder(self, fd: int, found: os.stat_result) -> FileEntry:
        mode, own_acl, attributes = self._permissions.with_attributes(fd, found.st_mode)
        default = self._permissions.default(fd)
        return FileEntry(
            mode, 0, 0, self.stamp(found), -1, "", found.st_gid, own_acl, default, xattrs=attributes
        )

    def is_closed(self, path: str, fd: int, mode: int) -> bool:
        closed_files = self._options.closed_files
        return closed_files is not None and closed_files.is_closed(f"{self._root}/{path}", fd, mode)

    def suspects(self, path: str, names: Collection[str]) -> Collection[str]:
        """Those names in a folder that may be closed whatever their modes, for `file`."""
        closed_files = self._options.closed_files
        return closed_files.suspects(f"{self._root}/{path}".rstrip("/"), names) if closed_files else ()

    def file(
        self,
        folder: int,
        path: str,
        name: str,
        found: os.stat_result,
        old: Fields | None,
        most: int,
        may_be_closed: bool | None = None,
    ) -> Fields:
        """For anything but a folder, in the folder `path`. `old` is its last entry; `most` limits its size.

        `may_be_closed` says whether its name is among the `suspects`. None leaves it open whatever its mode.
        """
        stamp, mode, was = self.stamp(found), found.st_mode, FileEntry(*old) if old else None
        if old and was and most != ALWAYS:
            is_too_large = was.text == snapshots.LARGE and was.size > most
            if stamp and was.stamp == stamp and (is_too_large or not was.left_out):
                self.size += was.stored_size
                return old
            is_untouched = (was.size, was.mtime) == (found.st_size, found.st_mtime_ns)
            if self._options.after_session and was.text == snapshots.LARGE and is_untouched:
                most = NEVER
        if not stat.S_ISREG(mode):
            target = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(mode) else ""
            return FileEntry(mode, 0, found.st_mtime_ns, stamp, -1, target).fields()
        fd = self.open(folder, name, FILE)
        try:
            mode, own_acl, attributes = self._permissions.with_attributes(fd, mode)
            is_suspect = may_be_closed or (may_be_closed is not None and not mode & 0o077)
            if is_suspect and self.is_closed(f"{path}/{name}" if path else name, fd, mode):
                return left_out(snapshots.CLOSED)
            for _ in range(_ATTEMPTS):
                if not stamp:
                    _await_next_tick(found)
                counted, end = self.size, self._pack.end
                offset, why, digest, extents = self._keep(fd, found, was, most)
                again = os.fstat(fd)
                if again.st_ino != found.st_ino:  # replaced just now, so all must be read anew
                    mode, own_acl, attributes = self._permissions.with_attributes(fd, again.st_mode)
                elif why or (again.st_mtime_ns == found.st_mtime_ns and again.st_size == found.st_size):
                    break
                self._pack.flush()
                self._pack.cut(end)
                if not stat.S_ISREG(again.st_mode):
                    raise OSError(errno.ESTALE, "")
                found, stamp, self.size = again, 0, counted
            else:
                offset, why, digest, extents = -1, snapshots.TORN, -1, None
        finally:
            os.close(fd)
        if found.st_uid != self._owner.uid:  # as handback will leave it
            mode &= ~self._owner.umask
        entry = mode, found.st_size, found.st_mtime_ns, stamp, offset, why, found.st_gid, own_acl, b"", digest
        if why or attributes or extents is not None or found.st_nlink > 1:
            return FileEntry(*entry, found.st_ino * (found.st_nlink > 1), attributes, extents).fields()
        return entry  # a plain tuple, since this runs for every file

    def _keep(
        self, fd: int, found: os.stat_result, old: FileEntry | None, most: int
    ) -> tuple[int, str, int, Extents | None]:
        """The content's offset, why it was left out if it was, its digest, and its extents."""
        options, pack, size = self._options, self._pack, found.st_size
        if size > most:
            return -1, snapshots.LARGE, -1, None
        extents = snapshot_store.extents(fd, found) if size > SMALL else None
        stored = size if extents is None else sum(length for _, length in extents)
        self.size += stored
        if options.only_counts:
            return -1, snapshots.OVER_BUDGET, -1, None
        data, parts = (
            os.pread(fd, size, 0) if size <= SMALL else None,
            ((0, size),) if extents is None else extents,
        )
        if old and old.offset >= 0 and (old.size, old.extents) == (size, extents):
            # Each grant and revoke moves every ctime.
            if data is None:
                if (digest := pack.digest_if_same(old.offset, fd, parts)) is not None:
                    return old.offset, "", digest, extents
            elif data == os.pread(pack.fd, size, old.offset):
                return old.offset, "", zlib.crc32(data), None
        is_full = stored > 0 and pack.end + stored > self._last_offset
        if is_full or (self.size > options.max_size and most != ALWAYS):
            self.size -= stored
            if not options.after_session:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if is_full else OverBudget("size")
            return -1, snapshots.OVER_BUDGET, -1, None
        if data is not None:
            return pack.add(data), "", zlib.crc32(data), None
        offset, digest = pack.add_file(fd, parts)
        return offset, "", digest, extents


def left_out(why: str, stamp: int = 0) -> Fields:
    """The entry for what was not looked at."""
    return 0, 0, 0, stamp, -1, why


def _await_next_tick(found: os.stat_result) -> None:
    """After that, a write to a file that has only just been written moves its time."""
    for _ in range(_LONGEST_TICK if found.st_mtime_ns == found.st_ctime_ns else 0):
        if survey.now() > found.st_mtime:
            return
        time.sleep(0.001)
