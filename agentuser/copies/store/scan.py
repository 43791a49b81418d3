"""Taking a snapshot, with the owner's rights and through no symlink.

What has the same inode and ctime as in the snapshot before is not read: no user can set a ctime.
"""

import errno
import itertools
import os
import stat
from collections.abc import Callable, Collection
from typing import NamedTuple

from agentuser.context import Context
from agentuser.copies.store import build_dirs, databases, snapshots
from agentuser.copies.store.build_dirs import BuildDirs
from agentuser.copies.store.closed import ClosedFiles
from agentuser.copies.store.entry_reader import (
    ALWAYS,
    NEVER,
    UNLIMITED,
    EntryReader,
    OverBudget,
    ReadOptions,
    left_out,
)
from agentuser.copies.store.reading import FOLDER, MAX_DEPTH, ProgressMeter, holds_folder
from agentuser.copies.store.snapshot_store import Pack, SnapshotStore
from agentuser.copies.store.snapshots import (
    CTIMES,
    FILES,
    OWN,
    SIZE,
    STAMP,
    SUBFOLDERS,
    Fields,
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

_BIG = 32 << 20  # such files are copied last, and only as far as the budget goes
_PLAIN_FILE = FileEntry._fields.index("digest") + 1  # how many fields a file has that is kept, and no more


class ScanOptions(NamedTuple):
    max_files: int = UNLIMITED
    max_size: int = UNLIMITED
    max_file_size: int = UNLIMITED
    closed: Collection[str] = frozenset()  # paths to leave out as closed
    closed_if_new: Collection[str] = frozenset()  # the same, unless the previous snapshot has them
    closed_files: ClosedFiles | None = None  # asked about each path that the previous snapshot lacks
    needed: Collection[str] = frozenset()  # kept whatever its size or kind
    # After an agent has been at work, a limit leaves out what is new instead of failing the snapshot,
    # and a file that its owner may not read is read all the same.
    after_session: bool = False
    opens_folders: bool = False  # gives u+rwx to those that are shut. Only in a draft can an agent shut one
    only_counts: bool = False  # see whether it is within the limits, and keep nothing
    git_objects: bool = True  # whether their contents are kept, and those of Git LFS
    ignored_in: Snapshot | None = (
        None  # after a session, whose ignore files count. By default the previous one
    )
    on_folder: Callable[[int, str], object] | None = None  # gets each that is kept, before its files are read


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
        self.root, self.options = root, options
        self.reuses = previous is not None and not afresh
        self.pack = previous.pack if previous and self.reuses else Pack(storage)
        self.previous = previous or Snapshot(self.pack)
        self.taken = Snapshot(self.pack)
        reading = ReadOptions(
            options.max_size,
            options.closed_files,
            options.after_session,
            options.opens_folders,
            options.only_counts,
        )
        self.reader = EntryReader(ctx, root, self.pack, storage.room(), reading)
        self.meter = ProgressMeter(ctx.progress)
        self.files = self.device = 0
        self._build_dirs: BuildDirs
        is_strict = options.max_size < UNLIMITED and not options.after_session
        self._put_off_above = min(_BIG, options.max_size // 16) if is_strict else UNLIMITED
        self._put_off: list[tuple[int, str]] = []  # the room that each takes, and its path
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
                self._tell(top, "")
                self._record(top, "", FileEntry(stat.S_IFDIR), [only], (), "")
            else:
                before = (self.options.ignored_in or previous) if self.options.after_session else None
                self._build_dirs = BuildDirs(self.root, top, before)
                if first := self._visit(os.dup(top), "", 0, work_tree, ""):
                    walker.walk(first, self._enter)
            self.pack.flush()
            for _, path in () if self.options.only_counts else sorted(self._put_off):
                self._add_big(top, path)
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
                return self.reader.folder(fd, found)
            if stat.S_ISDIR(found.st_mode):
                return None
            return FileEntry(*self.reader.file(fd, folder, name, found, old if self.reuses else None, most))
        except OSError as error:
            if error.errno in walker.GONE:
                return None
            raise
        finally:
            self.pack.flush()
            if fd >= 0:
                os.close(fd)

    def _add_big(self, top: int, path: str) -> None:
        """Copy a file that was put off. If it does not fit, it stays left out."""
        (folder, _, name), end, size = path.rpartition("/"), self.pack.end, self.reader.size
        try:
            entry = self.look_at(top, path, False, self.previous.get(path), self.options.max_file_size)
            self._count(0)
            fd = files.open_exact(folder or ".", dir_fd=top)
        except (OSError, OverBudget):
            self.pack.cut(end)
            self.reader.size = size
            return
        self.taken.put(path, False, entry)
        self.taken.update(folder, databases.torn(fd, self.taken.fields(folder), [name]))
        os.close(fd)

    def _tell(self, fd: int, path: str) -> None:
        if self.options.on_folder:
            self.options.on_folder(fd, path)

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
                fd = self.reader.open(parent.fd, name, FOLDER)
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
        stamp, old = self.reader.stamp(found), self.previous.folders.get(path)
        is_same = self.reuses and old is not None and stamp != 0 and old[STAMP] == stamp
        if old and is_same and path not in self.special_folders:
            self._tell(fd, path)
            if self._reuse(fd, old):
                self.taken.folders[path] = old
                return old[FILES].split("/"), old[SUBFOLDERS], path in self.repositories
        was = self.previous.get(path, True)
        is_same = is_same or (was is not None and stamp != 0 and was.stamp == stamp)
        may_go = bool(path) and not git and not self._was_kept(path, old) and not self._is_needed(path)
        name = (path or self.root).rpartition("/")[2]
        was_build_dir = may_go and is_same and was is not None and was.text == snapshots.BUILD_DIR
        is_certain = was_build_dir and name not in build_dirs.lists()["names_if_ignored"]
        if is_certain and not self._build_dirs.is_tracked(path, work_tree):  # which saves listing it
            self._leave_out(path, snapshots.BUILD_DIR, stamp)
            return None
        listed, subfolders, is_whole = self._names(fd, old)
        holds = {*listed, *subfolders}
        is_git = repository.is_repository(name, holds.__contains__)
        if may_go and not is_git and self._build_dirs.has(path, holds, work_tree):
            self._leave_out(path, snapshots.BUILD_DIR, stamp)
            return None
        own = self.reader.folder(fd, found)
        if path and not (was and was.mode) and self.reader.is_closed(path, fd, own.mode):
            self._leave_out(path, snapshots.CLOSED)
            return None
        self._tell(fd, path)
        self._record(
            fd, path, own if is_whole else own._replace(text=snapshots.OVER_BUDGET), listed, subfolders, git
        )
        return listed, subfolders, is_git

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
        self.reader.size += old[SIZE]
        return True

    def _was_kept(self, path: str, old: FolderRecord | None) -> bool:
        """What the previous snapshot held never counts as build output: an agent can plant a marker."""
        return bool(old[FILES] or old[SUBFOLDERS]) if old else self.previous.get(path) is not None

    def _is_needed(self, path: str) -> bool:
        needed = self.options.needed
        return bool(needed) and (path in self.needed_folders or any(one in needed for one in upwards(path)))

    def _names(self, fd: int, old: FolderRecord | None) -> tuple[list[str], tuple[str, ...], bool]:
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
            subfolders = [name for name in known if holds_folder(fd, name)]
            listed = list(known.difference(subfolders))
        return sorted(listed), tuple(sorted(subfolders)), is_whole

    def _record(
        self, fd: int, path: str, own: FileEntry, listed: list[str], subfolders: tuple[str, ...], git: str
    ) -> None:
        """Look at each of a folder's files, and add the folder to the snapshot."""
        options, before, read = self.options, self.previous.fields(path), self.reader.file
        entries: dict[str, Fields] = {OWN: own.fields()}
        is_special, is_plain, counted = path in self.special_folders, not own.text, self.reader.size
        largest, put_off_above = options.max_file_size, self._put_off_above
        if git:  # a repository is of no use without its packs, however large they are
            is_kept = options.git_objects or not git.startswith(("/objects", "/lfs"))
            largest, put_off_above = (
                UNLIMITED if is_kept else NEVER,
                put_off_above if "/lfs" in git else UNLIMITED,
            )
        new = set() if self.taken.only else {name for name in listed if not before.get(name, (0,))[0]}
        suspects = self.reader.suspects(path, new) if new else ()
        before, ctimes, unsettled = before if self.reuses else {}, 0, []
        for name in listed:
            old, most = before.get(name), largest
            if is_special:
                inner = join(path, name)
                if inner in options.closed or (old is None and inner in options.closed_if_new):
                    entries[name], is_plain = left_out(snapshots.CLOSED), False
                    continue
                most = ALWAYS if inner in options.needed else most
            try:
                found = os.lstat(name, dir_fd=fd)
                if is_put_off := put_off_above < found.st_size <= most:
                    old, most = None, NEVER
                entries[name] = entry = read(
                    fd, path, name, found, old, most, name in suspects if name in new else None
                )
            except PermissionError:
                entries[name], is_plain = left_out(snapshots.UNREADABLE), False
                continue
            except OSError as error:
                if error.errno not in (*walker.GONE, errno.ENXIO, errno.EISDIR, errno.ESPIPE):
                    raise
                is_plain = False
                continue
            ctimes += found.st_ctime_ns
            if len(entry) != _PLAIN_FILE or found.st_size > _BIG or not entry[3]:
                whole = FileEntry(*entry)
                is_plain = is_plain and bool(whole.stamp) and not whole.left_out and whole.size <= _BIG
                unsettled += [name] * (not whole.stamp)
                self._put_off += [(found.st_blocks, join(path, name))] * (is_put_off and bool(whole.mode))
                self.meter.at(self.files)
        unsettled += [name for name in listed if name.endswith(databases.SIDE_ENDINGS)]
        for name, torn in databases.torn(fd, entries, unsettled).items():
            entries[name], is_plain = torn.fields(), False
        size = self.reader.size - counted
        self.taken.folders[path] = folder_record(
            entries, subfolders, own.stamp * is_plain, ctimes * is_plain, size
        )

    def _leave_out(self, path: str, why: str, stamp: int = 0) -> None:
        self.taken.folders[path] = folder_record({OWN: left_out(why, stamp)})

    def _count(self, more: int) -> None:
        self.files += more
        if not self.options.after_session:
            if self.files > self.options.max_files:
                raise OverBudget("files")
            if self.reader.size > self.options.max_size:
                raise OverBudget("size")
        self.meter.at(self.files)
