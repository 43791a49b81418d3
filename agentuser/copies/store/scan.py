"""Taking a snapshot, with the owner's rights and through no symlink.

What has the same inode and ctime as in the snapshot before is not read: no user can set a ctime.
"""

import errno
import itertools
import os
import stat
from collections.abc import Collection
from typing import Any, NamedTuple

from agentuser.context import Context
from agentuser.copies.store import build_dirs, snapshots
from agentuser.copies.store import snapshot_store as shelves
from agentuser.copies.store.build_dirs import Tracked
from agentuser.copies.store.closed import Closer
from agentuser.copies.store.reading import FILE, FOLDER, MAX_DEPTH, Meter, Permissions, open_by_force
from agentuser.copies.store.snapshot_store import SMALL, Pack, SnapshotStore
from agentuser.copies.store.snapshots import OWN, FileEntry, Record, Snapshot, join
from agentuser.linux import files, walker
from agentuser.model import names
from agentuser.tree import survey

UNLIMITED = 1 << 62

_GIT_SIGNS = ({"HEAD", "refs", "objects"}, {"HEAD", "commondir"})
_SECOND = 10**9


class OverBudget(Exception):
    """Its argument is "files" or "size"."""


class Terms(NamedTuple):
    max_files: int = UNLIMITED
    max_size: int = UNLIMITED
    max_file_size: int = UNLIMITED
    closed: Collection[str] = frozenset()
    closed_if_new: Collection[str] = frozenset()
    closer: Closer | None = None  # for what the snapshot before did not hold
    needed: Collection[str] = frozenset()  # kept whatever its size or kind
    # After an agent has been at work, a limit leaves out what is new instead of failing the snapshot,
    # and what the agent has made unreadable is read all the same.
    afterwards: bool = False
    only_counts: bool = False  # see whether it is within the limits, and keep nothing
    git_objects: bool = True  # whether their contents are kept


def open_top(root: str) -> tuple[int, str]:
    """The folder to scan and, if the root is one file, its name there."""
    try:
        return files.open_exact(root, os.O_RDONLY | os.O_DIRECTORY), ""
    except NotADirectoryError:
        return files.open_exact(names.parent(root), os.O_PATH | os.O_DIRECTORY), os.path.basename(root)


def of_path(
    ctx: Context,
    shelf: SnapshotStore,
    root: str,
    previous: Snapshot | None,
    terms: Terms,
    afresh: bool = False,
) -> Snapshot:
    top, only = open_top(root)
    above = None if only else build_dirs.repository_above(root)
    outer = -1
    try:
        outer = os.open(above, os.O_PATH) if above else -1
        scan = Scan(ctx, shelf, root, previous, terms, afresh)
        return scan.run(top, only, Tracked(outer, above) if above else None)
    finally:
        for fd in {top, outer} - {-1}:
            os.close(fd)


class Scan:
    """With `afresh`, all goes into a new pack, and `previous` only says what was worth keeping before."""

    def __init__(
        self,
        ctx: Context,
        shelf: SnapshotStore,
        root: str,
        previous: Snapshot | None,
        terms: Terms,
        afresh: bool,
    ) -> None:
        self.root, self.terms, self.owner = root, terms, ctx.owner
        self.reuses = previous is not None and not afresh
        self.pack = previous.pack if previous and self.reuses else Pack(shelf)
        self.previous = previous or Snapshot(self.pack)
        self.taken = Snapshot(self.pack)
        self.permissions, self.meter = Permissions(ctx), Meter(ctx.progress)
        self.files = self.size = self.device = 0
        self.began = int(survey.now() * _SECOND) - 1000  # a float is not exact
        self.last_offset = self.pack.end + shelf.room()
        special = (*terms.closed, *terms.closed_if_new, *terms.needed)
        self.special_folders = {path.rpartition("/")[0] for path in special}
        self.needed_folders = {above for path in terms.needed for above in snapshots.upwards(path)}
        self.repositories = set(self.previous.repositories)

    def run(self, top: int, only: str = "", tracked: Tracked | None = None) -> Snapshot:
        """Returns the previous snapshot itself if nothing has changed."""
        start, taken, previous = self.pack.end, self.taken, self.previous
        self.device, taken.only = os.fstat(top).st_dev, only
        try:
            if only:
                self._list(top, "", FileEntry(stat.S_IFDIR), [only], (), "")
            else:
                self._folder(top, "", 0, tracked, "")
            self.pack.flush()
        except BaseException:
            self.pack.cut(start)
            raise
        return previous if self.reuses and taken.folders == previous.folders else taken

    def look_at(
        self, top: int, path: str, is_folder: bool, old: FileEntry | None, most: int
    ) -> FileEntry | None:
        """One path by itself. None if nothing of that kind is there."""
        folder, _, name = (path, "", "") if is_folder else path.rpartition("/")
        fd = -1
        try:
            fd = files.open_exact(folder or ".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=top)
            found = os.lstat(name or ".", dir_fd=fd)
            if is_folder:
                mode, own_acl = self.permissions.access(fd, found.st_mode)
                return FileEntry(mode, gid=found.st_gid, acl=own_acl, default=self.permissions.default(fd))
            return (
                None
                if stat.S_ISDIR(found.st_mode)
                else FileEntry(*self._entry(fd, folder, name, found, old, most))
            )
        except OSError as error:
            if error.errno in walker.GONE:
                return None
            raise
        finally:
            self.pack.flush()
            if fd >= 0:
                os.close(fd)

    def _folder(self, fd: int, path: str, depth: int, tracked: Tracked | None, git: str) -> None:
        """`git` is its path inside a git folder, from "/", if it is in one."""
        found, old = os.fstat(fd), self.previous.folders.get(path)
        if found.st_dev != self.device:
            return self._leave_out(path, snapshots.MOUNT)
        stamp = self._stamp(found)
        is_same = self.reuses and old is not None and stamp != 0 and old[0] == stamp
        if old and is_same and path not in self.special_folders and self._reuse(fd, old):
            self.taken.folders[path] = old
            listed, subfolders, is_git = old[1].split("/"), old[4], path in self.repositories
        else:
            was = self.previous.get(path, True)
            is_same = is_same or (was is not None and stamp != 0 and was.stamp == stamp)
            may_go = bool(path) and not git and not self._was_kept(path, old) and not self._is_needed(path)
            if may_go and is_same and was and was.text == snapshots.REBUILT:
                if not (tracked and tracked.holds(f"{self.root}/{path}")):
                    return self._leave_out(path, snapshots.REBUILT, stamp)
                may_go = False
            listed, subfolders, is_whole = self._names(fd, path, old)
            name, holds = (path or self.root).rpartition("/")[2], {*listed, *subfolders}
            is_git = name.lower() == ".git" or any(signs <= holds for signs in _GIT_SIGNS)
            is_rebuilt = may_go and not is_git and build_dirs.looks_rebuilt(name, holds)
            if is_rebuilt and not (tracked and tracked.holds(f"{self.root}/{path}")):
                return self._leave_out(path, snapshots.REBUILT, stamp)
            mode, own_acl = self.permissions.access(fd, found.st_mode)
            if path and not (was and was.mode) and self._is_closed(path, fd, mode):
                return self._leave_out(path, snapshots.CLOSED)
            why = "" if is_whole else snapshots.OVER_BUDGET
            own = FileEntry(mode, 0, 0, stamp, -1, why, found.st_gid, own_acl, self.permissions.default(fd))
            self._list(fd, path, own, listed, subfolders, git)
        if is_git:
            self.taken.repositories.append(path)
        if ".git" in subfolders or ".git" in listed:
            tracked = Tracked(fd, f"{self.root}/{path}".rstrip("/"))
        self._count(len(listed) + 1)
        for name in subfolders:
            inner = f"{path}/{name}" if path else name
            self._enter(
                fd, name, inner, depth + 1, tracked, f"/{name}" if is_git else git and f"{git}/{name}"
            )
        return None

    def _enter(
        self, parent: int, name: str, path: str, depth: int, tracked: Tracked | None, git: str
    ) -> None:
        terms, is_new = self.terms, path not in self.previous.folders
        if path in terms.closed or (is_new and path in terms.closed_if_new):
            return self._leave_out(path, snapshots.CLOSED)
        if depth > MAX_DEPTH:
            return self._leave_out(path, snapshots.TOO_DEEP)
        if is_new and self.files > terms.max_files:
            return self._leave_out(path, snapshots.OVER_BUDGET)
        try:
            fd = self._open(parent, name, FOLDER)
        except PermissionError:
            return self._leave_out(path, snapshots.UNREADABLE)
        except OSError as error:
            if error.errno in walker.GONE:
                return None
            raise
        try:
            self._folder(fd, path, depth, tracked, git)
        finally:
            os.close(fd)
        return None

    def _reuse(self, fd: int, old: Record) -> bool:
        """The folder has the same names. A ctime only grows, so their sum tells whether any has moved."""
        lstat = os.lstat
        try:
            if old[1] and sum([lstat(name, dir_fd=fd).st_ctime_ns for name in old[1].split("/")]) != old[2]:
                return False
        except OSError:
            return False
        self.size += old[3]
        return True

    def _was_kept(self, path: str, old: Record | None) -> bool:
        """An agent can plant a marker, so none counts in a folder that had something in it before."""
        return bool(old[1] or old[4]) if old else self.previous.get(path) is not None

    def _is_needed(self, path: str) -> bool:
        needed = self.terms.needed
        return bool(needed) and (
            path in self.needed_folders or any(one in needed for one in snapshots.upwards(path))
        )

    def _names(self, fd: int, path: str, old: Record | None) -> tuple[list[str], tuple[str, ...], bool]:
        """Its files, its subfolders, and whether that is all of them."""
        listed: list[str] = []
        subfolders: list[str] = []
        known = {*old[1].split("/"), *old[4]} - {""} if old else set()
        most = max(self.terms.max_files - self.files, 0) + len(known)
        with os.scandir(fd) as entries:
            for entry in itertools.islice(entries, most + 1):
                (subfolders if entry.is_dir(follow_symlinks=False) else listed).append(entry.name)
        is_whole = len(listed) + len(subfolders) <= most
        if not is_whole:
            if not self.terms.afterwards:
                raise OverBudget("files")
            subfolders = [name for name in known if _is_folder(fd, name)]
            listed = list(known.difference(subfolders))
        return sorted(listed), tuple(sorted(subfolders)), is_whole

    def _list(
        self, fd: int, path: str, own: FileEntry, listed: list[str], subfolders: tuple[str, ...], git: str
    ) -> None:
        terms, before = self.terms, self.previous.entries(path)
        entries: dict[str, tuple[Any, ...]] = {OWN: tuple(own)}
        is_special, is_plain = path in self.special_folders, not own.text
        largest = terms.max_file_size
        if git:  # a repository is nothing without its packs
            largest = UNLIMITED if terms.git_objects or not git.startswith("/objects") else -1
        ctimes = size = 0
        for name in listed:
            old, most = before.get(name), largest
            if is_special:
                inner = join(path, name)
                if inner in terms.closed or (old is None and inner in terms.closed_if_new):
                    entries[name], is_plain = (0, 0, 0, 0, -1, snapshots.CLOSED), False
                    continue
                most = UNLIMITED + 1 if inner in terms.needed else most
            try:
                found = os.lstat(name, dir_fd=fd)
                entry = self._entry(fd, path, name, found, old, most)
            except PermissionError:
                entries[name], is_plain = (0, 0, 0, 0, -1, snapshots.UNREADABLE), False
                continue
            except OSError as error:
                if error.errno not in (*walker.GONE, errno.ENXIO, errno.EISDIR):
                    raise
                is_plain = False
                continue
            entries[name] = entry
            ctimes += found.st_ctime_ns
            size += entry[1] if entry[4] >= 0 else 0
            if not entry[3] or (entry[5] and not stat.S_ISLNK(entry[0])):
                is_plain = False
        kept = "/".join(itertools.islice(entries, 1, None))
        stamp = own.stamp if is_plain else 0
        self.taken.folders[path] = (stamp, kept, ctimes, size, subfolders, snapshots.pack_entries(entries))

    def _entry(
        self, folder: int, path: str, name: str, found: os.stat_result, old: FileEntry | None, most: int
    ) -> tuple[Any, ...]:
        """As a plain tuple, since this runs for every file."""
        stamp, mode = self._stamp(found), found.st_mode
        is_new, old = not (old and old.mode), old if self.reuses else None
        if old and stamp and old.stamp == stamp:
            is_large = old.size > most or (self.terms.afterwards and most <= UNLIMITED)
            if not old.left_out or (old.text == snapshots.LARGE and is_large):
                self.size += old.size if old.offset >= 0 else 0
                return tuple(old)
        if stat.S_ISLNK(mode):
            return mode, 0, found.st_mtime_ns, stamp, -1, os.readlink(name, dir_fd=folder)
        if not stat.S_ISREG(mode):
            return mode, 0, found.st_mtime_ns, stamp, -1, ""
        fd = self._open(folder, name, FILE)
        try:
            if (opened := os.fstat(fd)).st_ino != found.st_ino:  # replaced just now
                if not stat.S_ISREG(opened.st_mode):
                    raise OSError(errno.ESTALE, "")
                found, mode, stamp = opened, opened.st_mode, 0
            mode, own_acl = self.permissions.access(fd, mode)
            if is_new and self._is_closed(f"{path}/{name}" if path else name, fd, mode):
                return 0, 0, 0, 0, -1, snapshots.CLOSED
            if found.st_uid != self.owner.uid:  # as handback will leave it
                mode &= ~self.owner.umask
            offset, size, why = self._keep(fd, found.st_size, old, most)
        finally:
            os.close(fd)
        return mode, size, found.st_mtime_ns, stamp, offset, why, found.st_gid, own_acl

    def _keep(self, fd: int, size: int, old: FileEntry | None, most: int) -> tuple[int, int, str]:
        """The content's offset and size, and why it was left out if it was."""
        if size > most:
            return -1, size, snapshots.LARGE
        self.size += size
        if self.terms.only_counts:
            return -1, size, snapshots.OVER_BUDGET
        data = os.read(fd, size) if size <= SMALL else None
        if old and old.offset >= 0 and old.size == size:  # each grant and revoke moves every ctime
            if data is not None:
                if data == os.pread(self.pack.fd, size, old.offset):
                    return old.offset, size, ""
            elif all(map(bytes.__eq__, shelves.chunks(fd, 0, size), self.previous.chunks(old))):
                return old.offset, size, ""
        is_full = size > 0 and self.pack.end + size > self.last_offset
        if is_full or (self.size > self.terms.max_size and most <= UNLIMITED):
            if not self.terms.afterwards:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if is_full else OverBudget("size")
            self.size -= size
            return -1, size, snapshots.OVER_BUDGET
        if data is not None:
            return self.pack.add(data), len(data), ""
        self.meter.at(self.files)
        return *self.pack.add_file(fd, size), ""

    def _is_closed(self, path: str, fd: int, mode: int) -> bool:
        closer = self.terms.closer
        return closer is not None and not self.taken.only and closer.closes(f"{self.root}/{path}", fd, mode)

    def _open(self, folder: int, name: str, flags: int) -> int:
        try:
            return os.open(name, flags, dir_fd=folder)
        except PermissionError:
            if not self.terms.afterwards:
                raise
        return open_by_force(folder, name, flags)

    def _stamp(self, found: os.stat_result) -> int:
        """A second change within the same tick of the clock would leave no trace."""
        ctime = found.st_ctime_ns
        if ctime >= self.began or (not ctime % _SECOND and ctime >= self.began - _SECOND):
            return 0
        return found.st_ino << 64 | ctime

    def _leave_out(self, path: str, why: str, stamp: int = 0) -> None:
        packed = snapshots.pack_entries({OWN: (0, 0, 0, stamp, -1, why)})
        self.taken.folders[path] = (0, "", 0, 0, (), packed)

    def _count(self, more: int) -> None:
        self.files += more
        if not self.terms.afterwards:
            if self.files > self.terms.max_files:
                raise OverBudget("files")
            if self.size > self.terms.max_size:
                raise OverBudget("size")
        self.meter.at(self.files)


def _is_folder(fd: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)
    except OSError:
        return False
