"""Taking a snapshot, with the owner's rights and through no symlink.

What has the same inode and ctime as in the snapshot before is not read: no user can set a ctime.
"""

import errno
import itertools
import os
import stat
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from agentuser.context import Context
from agentuser.copies.store import build_dirs, snapshot_store, snapshots
from agentuser.copies.store.closed import ClosedFiles
from agentuser.copies.store.reading import (
    FILE,
    FOLDER,
    MAX_DEPTH,
    OwnPermissions,
    ProgressMeter,
    open_by_force,
)
from agentuser.copies.store.snapshot_store import SMALL, Pack, SnapshotStore
from agentuser.copies.store.snapshots import (
    CTIMES,
    FILES,
    OWN,
    SIZE,
    STAMP,
    SUBFOLDERS,
    FileEntry,
    FolderRecord,
    Snapshot,
    folder_record,
)
from agentuser.copies.store.tree_paths import absolute, join, upwards
from agentuser.git import repository
from agentuser.linux import files, walker
from agentuser.linux.walker import Folder
from agentuser.model import names
from agentuser.tree import survey

if TYPE_CHECKING:
    from agentuser.git.index import TrackedFolders

UNLIMITED = 1 << 62

_ALWAYS = UNLIMITED + 1  # as a file's size limit: it is kept even over the budget
_NEVER = -1  # as that limit: only its size and time are noted
_SECOND = 10**9


class OverBudget(Exception):
    def __init__(self, limit: Literal["files", "size"]) -> None:
        self.limit = limit


class ScanOptions(NamedTuple):
    max_files: int = UNLIMITED
    max_size: int = UNLIMITED
    max_file_size: int = UNLIMITED
    closed: Collection[str] = frozenset()  # paths to leave out as closed
    closed_if_new: Collection[str] = frozenset()  # the same, unless the previous snapshot has them
    closed_files: ClosedFiles | None = None  # asked about each path that the previous snapshot lacks
    needed: Collection[str] = frozenset()  # kept whatever its size or kind
    # After an agent has been at work, a limit leaves out what is new instead of failing the snapshot,
    # and what the agent has made unreadable is read all the same.
    after_session: bool = False
    only_counts: bool = False  # see whether it is within the limits, and keep nothing
    git_objects: bool = True  # whether their contents are kept


class _ScannedFolder(Folder):
    keeps_path = True

    relative: str
    depth: int
    work_tree: str | None  # the top of the innermost one around it
    git: str  # what its subfolders' paths inside a git folder start with: empty outside one


def open_top(root: str) -> tuple[int, str]:
    """The folder to scan and, if the root is one file, its name there."""
    try:
        return files.open_exact(root, os.O_RDONLY | os.O_DIRECTORY), ""
    except NotADirectoryError:
        return files.open_exact(names.parent(root), os.O_PATH | os.O_DIRECTORY), os.path.basename(root)


def of_path(
    ctx: Context,
    storage: SnapshotStore,
    root: str,
    previous: Snapshot | None,
    options: ScanOptions,
    afresh: bool = False,
) -> Snapshot:
    top, only = open_top(root)
    try:
        return Scanner(ctx, storage, root, previous, options, afresh).run(
            top, only, repository.work_tree_above(root)
        )
    finally:
        os.close(top)


class Scanner:
    """Takes one snapshot, which shares the pack of `previous`.

    With `afresh` it gets a pack of its own, and `previous` only says which folders were kept before.
    """

    def __init__(
        self,
        ctx: Context,
        storage: SnapshotStore,
        root: str,
        previous: Snapshot | None,
        options: ScanOptions,
        afresh: bool,
    ) -> None:
        self.root, self.options, self.owner = root, options, ctx.owner
        self.reuses = previous is not None and not afresh
        self.pack = previous.pack if previous and self.reuses else Pack(storage)
        self.previous = previous or Snapshot(self.pack)
        self.taken = Snapshot(self.pack)
        self.permissions, self.meter = OwnPermissions(ctx), ProgressMeter(ctx.progress)
        self.files = self.size = self.device = self._top = 0
        self._tracked: dict[str, TrackedFolders] = {}  # by the top of a work tree
        self.began = int(survey.now() * _SECOND) - 1000  # a float is not exact
        self.last_offset = self.pack.end + storage.room()
        special = (*options.closed, *options.closed_if_new, *options.needed)
        self.special_folders = {path.rpartition("/")[0] for path in special}
        self.needed_folders = {above for path in options.needed for above in upwards(path)}
        self.repositories = set(self.previous.repositories)

    def run(self, top: int, only: str = "", work_tree: str | None = None) -> Snapshot:
        """Returns the previous snapshot itself if nothing has changed.

        `only` names the one file to look at, if any. `work_tree` is the top of a repository around the root.
        """
        start, taken, previous = self.pack.end, self.taken, self.previous
        self.device, taken.only = os.fstat(top).st_dev, only
        try:
            if only:
                self._record(top, "", FileEntry(stat.S_IFDIR), [only], (), "")
            else:
                self._top = top
                if first := self._visit(os.dup(top), "", 0, work_tree, ""):
                    walker.walk(first, self._enter)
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

    def _enter(self, parent: _ScannedFolder, name: str) -> _ScannedFolder | None:
        options, path = self.options, join(parent.relative, name)
        is_new = path not in self.previous.folders
        if path in options.closed or (is_new and path in options.closed_if_new):
            self._leave_out(path, snapshots.CLOSED)
        elif parent.depth >= MAX_DEPTH:
            self._leave_out(path, snapshots.TOO_DEEP)
        elif is_new and self.files > options.max_files:
            self._leave_out(path, snapshots.OVER_BUDGET)
        else:
            try:
                fd = self._open(parent.fd, name, FOLDER)
            except PermissionError:
                self._leave_out(path, snapshots.UNREADABLE)
            except OSError as error:
                if error.errno not in walker.GONE:
                    raise
            else:
                return self._visit(
                    fd, path, parent.depth + 1, parent.work_tree, parent.git and parent.git + name
                )
        return None

    def _visit(
        self, fd: int, path: str, depth: int, work_tree: str | None, git: str
    ) -> _ScannedFolder | None:
        """Record an open folder, and close it unless it has subfolders to walk.

        `git` is its path inside a git folder, from "/", if it is in one.
        """
        folder = None
        try:
            found = os.fstat(fd)
            if not (contents := self._look(fd, found, path, work_tree, git)):
                return None
            listed, subfolders, is_git = contents
            self.taken.repositories += [path] * is_git
            self._count(len(listed) + 1)
            if subfolders:
                folder = _ScannedFolder(fd, absolute(self.root, path), found)
                folder.relative, folder.depth, folder.pending = path, depth, list(reversed(subfolders))
                folder.work_tree = folder.path if ".git" in subfolders or ".git" in listed else work_tree
                folder.git = "/" if is_git else git and f"{git}/"
            return folder
        finally:
            if folder is None:
                os.close(fd)

    def _look(
        self, fd: int, found: os.stat_result, path: str, work_tree: str | None, git: str
    ) -> tuple[list[str], tuple[str, ...], bool] | None:
        """A folder's files, its subfolders, and whether it is a repository. None if it is left out."""
        if found.st_dev != self.device:
            self._leave_out(path, snapshots.MOUNT)
            return None
        stamp, old = self._stamp(found), self.previous.folders.get(path)
        is_same = self.reuses and old is not None and stamp != 0 and old[STAMP] == stamp
        if old and is_same and path not in self.special_folders and self._reuse(fd, old):
            self.taken.folders[path] = old
            return old[FILES].split("/"), old[SUBFOLDERS], path in self.repositories
        was = self.previous.get(path, True)
        is_same = is_same or (was is not None and stamp != 0 and was.stamp == stamp)
        may_go = bool(path) and not git and not self._was_kept(path, old) and not self._is_needed(path)
        was_build_dir = is_same and was is not None and was.text == snapshots.BUILD_DIR
        if may_go and was_build_dir and not self._is_tracked(path, work_tree):  # which saves listing it
            self._leave_out(path, snapshots.BUILD_DIR, stamp)
            return None
        listed, subfolders, is_whole = self._names(fd, path, old)
        name, holds = (path or self.root).rpartition("/")[2], {*listed, *subfolders}
        is_git = repository.is_repository(name, holds.__contains__)
        is_build_dir = may_go and not is_git and build_dirs.is_build_dir(name, holds)
        if is_build_dir and not self._is_tracked(path, work_tree):
            self._leave_out(path, snapshots.BUILD_DIR, stamp)
            return None
        mode, own_acl = self.permissions.access(fd, found.st_mode)
        if path and not (was and was.mode) and self._is_closed(path, fd, mode):
            self._leave_out(path, snapshots.CLOSED)
            return None
        why = "" if is_whole else snapshots.OVER_BUDGET
        own = FileEntry(mode, 0, 0, stamp, -1, why, found.st_gid, own_acl, self.permissions.default(fd))
        self._record(fd, path, own, listed, subfolders, git)
        return listed, subfolders, is_git

    def _is_tracked(self, path: str, work_tree: str | None) -> bool:
        """Whether git tracks a file in the folder."""
        if work_tree is None:
            return False
        if work_tree not in self._tracked:
            from agentuser.git.index import TrackedFolders  # only a tree with build output needs it

            # A draft's files are not at the root's path, so what lies inside is opened from the top.
            is_inside = names.inside(work_tree, self.root)
            place = work_tree[len(self.root) + 1 :] if is_inside else work_tree
            self._tracked = {top: one for top, one in self._tracked.items() if names.inside(work_tree, top)}
            self._tracked[work_tree] = TrackedFolders(place, self._top)
        return self._tracked[work_tree].holds(absolute(self.root, path)[len(work_tree) + 1 :])

    def _reuse(self, fd: int, old: FolderRecord) -> bool:
        """For a folder whose names are the same: whether no file has changed.

        A ctime only grows, so their sum tells whether any has moved.
        """
        lstat = os.lstat
        try:
            if (
                old[FILES]
                and sum([lstat(name, dir_fd=fd).st_ctime_ns for name in old[FILES].split("/")]) != old[CTIMES]
            ):
                return False
        except OSError:
            return False
        self.size += old[SIZE]
        return True

    def _was_kept(self, path: str, old: FolderRecord | None) -> bool:
        """What the previous snapshot held never counts as build output: an agent can plant a marker."""
        return bool(old[FILES] or old[SUBFOLDERS]) if old else self.previous.get(path) is not None

    def _is_needed(self, path: str) -> bool:
        needed = self.options.needed
        return bool(needed) and (path in self.needed_folders or any(one in needed for one in upwards(path)))

    def _names(self, fd: int, path: str, old: FolderRecord | None) -> tuple[list[str], tuple[str, ...], bool]:
        """Its files, its subfolders, and whether that is all of them."""
        listed: list[str] = []
        subfolders: list[str] = []
        known = {*old[FILES].split("/"), *old[SUBFOLDERS]} - {""} if old else set()
        most = max(self.options.max_files - self.files, 0) + len(known)
        with os.scandir(fd) as entries:
            for entry in itertools.islice(entries, most + 1):
                (subfolders if entry.is_dir(follow_symlinks=False) else listed).append(entry.name)
        is_whole = len(listed) + len(subfolders) <= most
        if not is_whole:
            if not self.options.after_session:
                raise OverBudget("files")
            subfolders = [name for name in known if _is_folder(fd, name)]
            listed = list(known.difference(subfolders))
        return sorted(listed), tuple(sorted(subfolders)), is_whole

    def _record(
        self, fd: int, path: str, own: FileEntry, listed: list[str], subfolders: tuple[str, ...], git: str
    ) -> None:
        """Look at each of a folder's files, and add the folder to the snapshot."""
        options, before = self.options, self.previous.entries(path)
        entries: dict[str, tuple[Any, ...]] = {OWN: tuple(own)}
        is_special, is_plain = path in self.special_folders, not own.text
        largest = options.max_file_size
        if git:  # a repository is of no use without its packs, however large they are
            largest = UNLIMITED if options.git_objects or not git.startswith("/objects") else _NEVER
        ctimes = size = 0
        for name in listed:
            old, most = before.get(name), largest
            if is_special:
                inner = join(path, name)
                if inner in options.closed or (old is None and inner in options.closed_if_new):
                    entries[name], is_plain = _left_out(snapshots.CLOSED), False
                    continue
                most = _ALWAYS if inner in options.needed else most
            try:
                found = os.lstat(name, dir_fd=fd)
                entry = self._entry(fd, path, name, found, old, most)
            except PermissionError:
                entries[name], is_plain = _left_out(snapshots.UNREADABLE), False
                continue
            except OSError as error:
                if error.errno not in (*walker.GONE, errno.ENXIO, errno.EISDIR):
                    raise
                is_plain = False
                continue
            entries[name] = entry
            mode, length, _, stamp, offset, text = entry[:6]
            ctimes += found.st_ctime_ns
            size += length if offset >= 0 else 0
            if not stamp or (text and not stat.S_ISLNK(mode)):
                is_plain = False
        self.taken.folders[path] = folder_record(entries, subfolders, own.stamp * is_plain, ctimes, size)

    def _entry(
        self, folder: int, path: str, name: str, found: os.stat_result, old: FileEntry | None, most: int
    ) -> tuple[Any, ...]:
        """A FileEntry's fields, as a plain tuple since this runs for every file. `most` limits its size."""
        stamp, mode = self._stamp(found), found.st_mode
        is_new, old = not (old and old.mode), old if self.reuses else None
        if old and stamp and old.stamp == stamp:
            is_large = old.size > most or (self.options.after_session and most != _ALWAYS)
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
                return _left_out(snapshots.CLOSED)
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
        if self.options.only_counts:
            return -1, size, snapshots.OVER_BUDGET
        data = os.read(fd, size) if size <= SMALL else None
        if old and old.offset >= 0 and old.size == size:  # each grant and revoke moves every ctime
            if data is not None:
                if data == os.pread(self.pack.fd, size, old.offset):
                    return old.offset, size, ""
            elif all(map(bytes.__eq__, snapshot_store.chunks(fd, 0, size), self.previous.chunks(old))):
                return old.offset, size, ""
        is_full = size > 0 and self.pack.end + size > self.last_offset
        if is_full or (self.size > self.options.max_size and most != _ALWAYS):
            if not self.options.after_session:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) if is_full else OverBudget("size")
            self.size -= size
            return -1, size, snapshots.OVER_BUDGET
        if data is not None:
            return self.pack.add(data), len(data), ""
        self.meter.at(self.files)
        return *self.pack.add_file(fd, size), ""

    def _is_closed(self, path: str, fd: int, mode: int) -> bool:
        closed_files = self.options.closed_files
        return (
            closed_files is not None
            and not self.taken.only
            and closed_files.is_closed(f"{self.root}/{path}", fd, mode)
        )

    def _open(self, folder: int, name: str, flags: int) -> int:
        try:
            return os.open(name, flags, dir_fd=folder)
        except PermissionError:
            if not self.options.after_session:
                raise
        return open_by_force(folder, name, flags)

    def _stamp(self, found: os.stat_result) -> int:
        """0 for an inode that has only just changed: a second change in that tick would leave no trace."""
        ctime = found.st_ctime_ns
        if ctime >= self.began or (not ctime % _SECOND and ctime >= self.began - _SECOND):
            return 0
        return found.st_ino << 64 | ctime

    def _leave_out(self, path: str, why: str, stamp: int = 0) -> None:
        self.taken.folders[path] = folder_record({OWN: _left_out(why, stamp)})

    def _count(self, more: int) -> None:
        self.files += more
        if not self.options.after_session:
            if self.files > self.options.max_files:
                raise OverBudget("files")
            if self.size > self.options.max_size:
                raise OverBudget("size")
        self.meter.at(self.files)


def _left_out(why: str, stamp: int = 0) -> tuple[Any, ...]:
    """The fields of the entry for what was not looked at."""
    return 0, 0, 0, stamp, -1, why


def _is_folder(fd: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=fd).st_mode)
    except OSError:
        return False
