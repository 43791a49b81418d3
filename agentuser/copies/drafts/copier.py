"""Copying a project for a draft, and deleting such a copy. Both run with the owner's rights."""

import errno
import marshal
import os
import stat
import time
import zlib
from collections.abc import Collection
from typing import Any

from agentuser.context import Context
from agentuser.copies.store import build_dirs
from agentuser.copies.store import snapshot_store as shelves
from agentuser.copies.store.closed import Closer
from agentuser.copies.store.reading import (
    CTIME_BITS,
    FILE,
    FOLDER,
    MAX_DEPTH,
    Meter,
    Permissions,
    open_by_force,
    stamp_of,
)
from agentuser.copies.store.snapshot_store import SMALL, Pack, SnapshotStore
from agentuser.copies.store.snapshots import OWN, FileEntry, Record, Snapshot, pack_entries
from agentuser.errors import Error
from agentuser.linux import process, walker
from agentuser.linux.walker import Folder

_MAX_WORKERS = 4
_ROOM_CHECK = 8 << 20  # bytes between two looks at the disk
_BLOCK = 4096
_TICK = 0.011  # of the clock that stamps files, at its slowest


class Copier:
    """Making inodes is the cost, so several processes share the folders. Each of them makes every folder.

    Small files go into a pack on the way, so that the copy's first snapshot need not open them again.
    """

    def __init__(
        self, ctx: Context, shelf: SnapshotStore, root: str, closer: Closer, closed: Collection[str]
    ) -> None:
        self._shelf, self._root, self._closer, self._closed = shelf, root, closer, closed
        self._owner, self._permissions, self._meter = ctx.owner, Permissions(ctx), Meter(ctx.progress)
        self._workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        self._me = self._device = self._files = self._pack = 0
        self._unchecked = _ROOM_CHECK
        self._records: dict[str, Record] = {}
        self.left: list[str] = []  # what was not copied
        self.configs: list[str] = []  # git's

    def copy(self, source: int, target: int) -> Snapshot:
        """Returns the plain folders among the copy's, for a scan to start from."""
        self._device, pack = os.fstat(source).st_dev, Pack(self._shelf).name
        self._closer.lists()
        self._permissions.agents()  # a forked child must not touch the state file
        umask, children = os.umask(0), []
        try:
            for number in range(1, self._workers):
                children.append(self._fork(number, source, target, pack))
            self._work(source, target, pack)
        finally:
            os.umask(umask)
            reports = [_report_of(*child) for child in children]
        while reports:
            if not (report := reports.pop()):
                raise Error(f"the copying of {self._root} was cut short", "try again")
            code, where, left, configs, records = marshal.loads(report)
            if code:
                raise OSError(code, os.strerror(code), where)
            self.left += left
            self.configs += configs
            self._records |= records
        time.sleep(_TICK)  # so that the next change to any of it has a later ctime
        known = Snapshot(Pack(self._shelf, pack))
        known.folders, self._records = self._records, {}
        return known

    def _fork(self, number: int, source: int, target: int, pack: str) -> tuple[int, int]:
        report = os.memfd_create("report")

        def work() -> None:
            process.die_with_parent()
            self._me, self._meter, failure = number, Meter(lambda _: None), (0, None)
            try:
                self._work(source, target, pack)
            except OSError as error:
                failure = error.errno or errno.EIO, error.filename
            shelves.write_all(report, marshal.dumps((*failure, self.left, self.configs, self._records)), 0)

        return process.fork(work, keep=[source, target, report, self._shelf.fd]), report

    def _work(self, source: int, target: int, pack: str) -> None:
        """Each process needs positions of its own."""
        self._pack = self._shelf.open(pack, os.O_WRONLY | os.O_APPEND)
        self._folder(self._shelf.keep(os.open(".", FOLDER, dir_fd=source)), target, "", 0, True)

    def _folder(self, source: int, target: int, path: str, depth: int, is_kept: bool) -> None:
        with os.scandir(source) as listing:
            found = {entry.name: entry for entry in listing}
        name, prefix = path.rpartition("/")[2], path and path + "/"
        is_git = name.lower() == ".git" or "HEAD" in found
        is_kept = is_kept and not is_git and not (path and build_dirs.looks_rebuilt(name, found))
        is_mine = zlib.crc32(os.fsencode(path)) % 251 % self._workers == self._me
        entries: dict[str, tuple[Any, ...]] = {}
        subfolders, is_whole = [], True
        for name in sorted(found):
            if found[name].is_dir(follow_symlinks=False):
                is_made = self._enter(source, target, name, prefix + name, depth + 1, is_kept)
                subfolders += [name] * is_made
            elif not is_mine:
                continue
            elif (entry := self._file(source, target, found[name], prefix + name, is_kept)) is None:
                is_made = False
            else:
                is_made, is_whole = True, is_whole and bool(entry)
                entries.update({name: entry} if entry else ())
            if is_mine and not is_made:
                self.left.append(prefix + name)
        if is_mine and is_kept:
            self._note(target, path, entries, tuple(subfolders), is_whole)
        self._files += len(found)
        self._meter.at(self._files)

    def _note(
        self,
        fd: int,
        path: str,
        entries: dict[str, tuple[Any, ...]],
        subfolders: tuple[str, ...],
        is_whole: bool,
    ) -> None:
        made = os.fstat(fd)
        stamp = stamp_of(made) if is_whole and all(entry[3] for entry in entries.values()) else 0
        ctimes = sum(entry[3] & CTIME_BITS for entry in entries.values())
        size, listed = sum(entry[1] for entry in entries.values()), "/".join(entries)
        own = FileEntry(made.st_mode, stamp=stamp, gid=made.st_gid)
        self._records[path] = (
            stamp,
            listed,
            ctimes,
            size,
            subfolders,
            pack_entries({OWN: tuple(own), **entries}),
        )

    def _enter(self, source: int, target: int, name: str, path: str, depth: int, is_kept: bool) -> bool:
        if depth > MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"folders are nested over {MAX_DEPTH} deep", path[:200])
        if (fd := self._open(source, name, path, FOLDER)) is None:
            return False
        try:
            found = os.fstat(fd)
            if found.st_dev != self._device or not (mode := self._mode(fd, path, found)):
                return False
            try:
                os.mkdir(name, mode & 0o777 | stat.S_IRWXU, dir_fd=target)
            except FileExistsError:
                pass
            made = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=target)
            try:
                self._folder(fd, made, path, depth, is_kept)
            finally:
                os.close(made)
        finally:
            os.close(fd)
        return True

    def _file(
        self, source: int, target: int, entry: os.DirEntry[str], path: str, is_kept: bool
    ) -> tuple[Any, ...] | None:
        """Its entry, or an empty one if that is left to the scan. None if it is not copied."""
        name = entry.name
        if not entry.is_file(follow_symlinks=False):
            if path in self._closed or not entry.is_symlink():
                return None
            os.symlink(os.readlink(name, dir_fd=source), name, dir_fd=target)
            return ()
        if (fd := self._open(source, name, path, FILE)) is None:
            return None
        try:
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode) or not (mode := self._mode(fd, path, found)):
                return None
            self._unchecked += found.st_size + _BLOCK
            if self._unchecked > _ROOM_CHECK:
                self._unchecked = 0
                if self._shelf.room() < found.st_size:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if name in ("config", "config.worktree") and is_in_git(path):
                self.configs.append(path)
            made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=target)
            try:
                return self._fill(fd, made, found, is_kept and found.st_size <= SMALL)
            finally:
                os.close(made)
        finally:
            os.close(fd)

    def _fill(self, fd: int, made: int, found: os.stat_result, is_kept: bool) -> tuple[Any, ...]:
        if not is_kept:
            shelves.copy_range(fd, 0, made, 0, found.st_size)
            os.utime(made, ns=(found.st_atime_ns, found.st_mtime_ns))
            return ()
        data = os.read(fd, found.st_size)
        if os.write(made, data) + os.write(self._pack, data) != 2 * len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        offset = os.lseek(self._pack, 0, os.SEEK_CUR) - len(data)
        os.utime(made, ns=(found.st_atime_ns, found.st_mtime_ns))
        copy = os.fstat(made)
        return copy.st_mode, len(data), copy.st_mtime_ns, stamp_of(copy), offset, "", copy.st_gid, b""

    def _open(self, folder: int, name: str, path: str, flags: int) -> int | None:
        try:
            return None if path in self._closed else os.open(name, flags, dir_fd=folder)
        except OSError as error:
            if error.errno in (*walker.GONE, errno.EACCES, errno.ENXIO):
                return None
            raise

    def _mode(self, fd: int, path: str, found: os.stat_result) -> int:
        """0 for what a grant would not open. The owner cannot pass on what others have let it alone read."""
        mode = self._permissions.access(fd, found.st_mode)[0]
        is_strangers = found.st_uid != self._owner.uid and found.st_uid not in self._permissions.agents()
        if is_strangers and not mode & stat.S_IROTH:
            return 0
        return 0 if self._closer.closes(f"{self._root}/{path}", fd, mode) else mode


def is_in_git(path: str) -> bool:
    """Whether it lies directly in a git folder, or in one of its submodules' or worktrees'."""
    _, git, inner = f"/{path}".rpartition("/.git/")
    is_ref = "/refs/" in inner or "/logs/" in inner
    return bool(git) and ("/" not in inner or (inner.startswith(("modules/", "worktrees/")) and not is_ref))


def _report_of(pid: int, fd: int) -> bytes:
    with open(fd, "rb") as report:
        return b"" if os.waitpid(pid, 0)[1] else report.read()


def delete(parent: int, name: str) -> None:
    """A folder and all in it, whatever depth and modes an agent has given it."""
    names = []

    def enter(above: Folder, inner: str) -> Folder:
        names.append(inner)
        fd = open_by_force(above.fd, inner, FOLDER)
        folder = Folder(fd, "", os.fstat(fd))
        with os.scandir(fd) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folder.pending.append(entry.name)
                else:
                    os.unlink(entry.name, dir_fd=fd)
        return folder

    def leave(_: Folder, above: Folder | None) -> None:
        if above:
            os.rmdir(names.pop(), dir_fd=above.fd)

    top = Folder(os.dup(parent), "", os.fstat(parent))
    top.pending.append(name)
    walker.walk(top, enter, leave)
