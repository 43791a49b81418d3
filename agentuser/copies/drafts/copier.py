"""Copying a project for a draft, and deleting such a copy. Both run with the owner's rights."""

import errno
import functools
import os
import stat
import time
import zlib
from collections.abc import Collection, Sequence
from contextlib import suppress

from agentuser.context import Context
from agentuser.copies.store import build_dirs, snapshot_store, snapshots
from agentuser.copies.store.closed import ClosedFiles
from agentuser.copies.store.reading import (
    CTIME_BITS,
    FILE,
    FOLDER,
    MAX_DEPTH,
    OwnPermissions,
    ProgressMeter,
    open_by_force,
    stamp_of,
)
from agentuser.copies.store.snapshot_store import SMALL, Pack, SnapshotStore
from agentuser.copies.store.snapshots import OWN, FileEntry, FolderRecord, Snapshot
from agentuser.copies.store.tree_paths import absolute, join
from agentuser.errors import Error
from agentuser.git import config_changes, config_format, repository, setting_rules
from agentuser.linux import process, walker
from agentuser.linux.walker import Folder
from agentuser.protocol.child import Child
from agentuser.protocol.wire import MAX_REPLY, Channel, Message

_MAX_WORKERS = 4
_ROOM_CHECK = 8 << 20  # bytes between two looks at the disk
_BLOCK = 4096
_TICK = 0.011  # of the clock that stamps files, at its slowest


class CopyReport(Message, tag="CopyReport"):
    """From a child that has copied its share of the folders, or has failed to."""

    snapshot: str = ""  # the name under which it has saved the records of those folders
    not_copied: Sequence[str] = ()
    errno: int = 0
    failed_at: str | None = None


class _CopiedFolder(Folder):
    """A folder of the project, whose copy is open as `target`."""

    keeps_path = True

    relative: str
    depth: int
    target: int
    is_mine: bool  # this process copies its files; every process makes the folder itself
    is_packed: bool  # its small files go into the pack too
    is_git: bool
    entries: dict[str, FileEntry | None]  # of the files that were copied; None if left to the scan
    subfolders: list[str]  # those that were copied


class Copier:
    """Making inodes is the cost, so several processes share the folders.

    Small files go into a pack on the way, so that the copy's first snapshot need not open them again.
    `closed` are paths to leave out, besides those that `closed_files` finds.
    """

    def __init__(
        self,
        ctx: Context,
        storage: SnapshotStore,
        root: str,
        closed_files: ClosedFiles,
        closed: Collection[str],
    ) -> None:
        self._storage, self._root, self._closed_files, self._closed = storage, root, closed_files, closed
        self._owner, self._permissions = ctx.owner, OwnPermissions(ctx)
        self._meter = ProgressMeter(ctx.progress)
        self._workers = min(len(os.sched_getaffinity(0)), _MAX_WORKERS)
        self._number = self._device = self._files = self._pack = 0
        self._unchecked = _ROOM_CHECK
        self._records: dict[str, FolderRecord] = {}
        self._targets: set[int] = set()  # the open folders of the copy
        self.not_copied: list[str] = []

    def copy(self, source: int, target: int) -> Snapshot:
        """Returns a snapshot of those folders whose files went into the pack, for a scan to start from."""
        self._device, pack = os.fstat(source).st_dev, Pack(self._storage).name
        # A forked child must not touch the state file, so these read it now.
        self._closed_files.load()
        self._permissions.agents()
        umask, children = os.umask(0), []
        try:
            for number in range(1, self._workers):
                work = functools.partial(self._work_as_child, number, source, target, pack)
                children.append(Child("agentuser-copy", work, [source, target, self._storage.fd], MAX_REPLY))
            self._work(source, target, pack)
            for child in children:
                self._take(child.channel.receive(CopyReport))
        finally:
            os.umask(umask)
            for child in children:
                child.stop()
                child.wait()
        time.sleep(_TICK)  # so that the next change to any of it has a later ctime
        return self._snapshot(pack)

    def _work_as_child(self, number: int, source: int, target: int, pack: str, channel: Channel) -> None:
        process.die_with_parent()
        self._number, self._meter = number, ProgressMeter(lambda _: None)
        try:
            self._work(source, target, pack)
            (share := self._snapshot(pack)).save(self._storage)
            report = CopyReport(share.name, self.not_copied)
        except OSError as error:
            report = CopyReport(
                errno=error.errno or errno.EIO, failed_at=error.filename and str(error.filename)
            )
        channel.send(report)

    def _take(self, report: CopyReport | None) -> None:
        if report is None:
            raise Error(f"the copying of {self._root} was cut short", "try again")
        if report.errno:
            raise OSError(report.errno, os.strerror(report.errno), report.failed_at)
        self.not_copied += report.not_copied
        self._records |= snapshots.load(self._storage, report.snapshot).folders
        self._storage.remove(report.snapshot)

    def _snapshot(self, pack: str) -> Snapshot:
        known = Snapshot(Pack(self._storage, pack))
        known.folders, self._records = self._records, {}
        return known

    def _work(self, source: int, target: int, pack: str) -> None:
        """The pack and the source are opened afresh, since each process needs its own position in them."""
        self._pack = self._storage.open(pack, os.O_WRONLY | os.O_APPEND)
        try:
            fd = self._storage.keep(os.open(".", FOLDER, dir_fd=source))
            top = self._copy_files(fd, os.fstat(fd), os.dup(target), "", None)
            top.fd = os.dup(fd)  # for the walk to close
            walker.walk(top, self._enter, self._leave)
        finally:
            while self._targets:
                os.close(self._targets.pop())

    def _enter(self, parent: _CopiedFolder, name: str) -> _CopiedFolder | None:
        path, folder = join(parent.relative, name), None
        if parent.depth >= MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"folders are nested over {MAX_DEPTH} deep", path[:200])
        if (fd := self._open(parent.fd, name, path, FOLDER)) is not None:
            try:
                found = os.fstat(fd)
                if found.st_dev == self._device and (mode := self._mode(fd, path, found)):
                    try:
                        os.mkdir(name, mode & 0o777 | stat.S_IRWXU, dir_fd=parent.target)
                    except FileExistsError:  # another process came first
                        pass
                    target = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent.target)
                    folder = self._copy_files(fd, found, target, path, parent)
            finally:
                if folder is None:
                    os.close(fd)
        if folder:
            parent.subfolders.append(name)
        elif parent.is_mine:
            self.not_copied.append(path)
        return folder

    def _copy_files(
        self, fd: int, found: os.stat_result, target: int, path: str, parent: _CopiedFolder | None
    ) -> _CopiedFolder:
        """Copy a folder's files, if they are this process's share, and leave its subfolders pending."""
        self._targets.add(target)
        with os.scandir(fd) as listing:
            listed = {entry.name: entry for entry in listing}
        folder = _CopiedFolder(fd, absolute(self._root, path), found)
        folder.relative, folder.depth, folder.target = path, parent.depth + 1 if parent else 0, target
        folder.entries, folder.subfolders, own_name = {}, [], folder.path.rpartition("/")[2]
        folder.is_mine = zlib.crc32(os.fsencode(path)) % 251 % self._workers == self._number
        folder.is_git = repository.is_git_folder(own_name, listed.__contains__)
        folder.is_packed = not folder.is_git and (
            parent is None or (parent.is_packed and not build_dirs.is_build_dir(own_name, listed))
        )
        for name in sorted(listed):
            if listed[name].is_dir(follow_symlinks=False):
                folder.pending.append(name)
            elif folder.is_mine and not self._copy_file(folder, listed[name]):
                self.not_copied.append(join(path, name))
        folder.pending.reverse()
        self._files += len(listed)
        self._meter.at(self._files)
        return folder

    def _leave(self, folder: _CopiedFolder, _: _CopiedFolder | None) -> None:
        """Record the copy of a folder, now that all its subfolders are there and its ctime is final."""
        if folder.is_mine and folder.is_packed:
            made = os.fstat(folder.target)
            entries = {name: entry for name, entry in folder.entries.items() if entry}
            stamp = stamp_of(made) if all(entry and entry.stamp for entry in folder.entries.values()) else 0
            own = FileEntry(made.st_mode, stamp=stamp, gid=made.st_gid)
            self._records[folder.relative] = snapshots.folder_record(
                {OWN: tuple(own), **{name: tuple(entry) for name, entry in entries.items()}},
                tuple(folder.subfolders),
                stamp,
                sum(entry.stamp & CTIME_BITS for entry in entries.values()),
                sum(entry.size for entry in entries.values()),
            )
        self._targets.remove(folder.target)
        os.close(folder.target)

    def _copy_file(self, folder: _CopiedFolder, entry: os.DirEntry[str]) -> bool:
        """Returns whether it was copied."""
        name, path = entry.name, join(folder.relative, entry.name)
        if not entry.is_file(follow_symlinks=False):
            if path in self._closed or not entry.is_symlink():
                return False
            os.symlink(os.readlink(name, dir_fd=folder.fd), name, dir_fd=folder.target)
            folder.entries[name] = None
            return True
        if (fd := self._open(folder.fd, name, path, FILE)) is None:
            return False
        try:
            found = os.fstat(fd)
            if not stat.S_ISREG(found.st_mode) or not (mode := self._mode(fd, path, found)):
                return False
            self._check_room(min(found.st_size, found.st_blocks * 512))
            made = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=folder.target)
            try:
                folder.entries[name] = self._fill(folder, name, fd, made, found)
            finally:
                os.close(made)
        finally:
            os.close(fd)
        return True

    def _fill(
        self, folder: _CopiedFolder, name: str, fd: int, made: int, found: os.stat_result
    ) -> FileEntry | None:
        """Write a file's content. Returns its entry if that went into the pack too."""
        data = None
        if folder.is_git and name in repository.CONFIGS:  # as any session sees it: without credentials
            settings = config_format.parse(os.fsdecode(os.read(fd, config_changes.MAX_CONFIG)))
            snapshot_store.write_all(
                made, os.fsencode(config_format.render(setting_rules.for_agent(settings))), 0
            )
        elif folder.is_packed and found.st_size <= SMALL:
            data = os.read(fd, found.st_size)
            if os.write(made, data) + os.write(self._pack, data) != 2 * len(data):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        else:
            snapshot_store.copy_range(fd, 0, made, 0, found.st_size)
        os.utime(made, ns=(found.st_atime_ns, found.st_mtime_ns))
        if data is None:
            return None
        offset, copy = os.lseek(self._pack, 0, os.SEEK_CUR) - len(data), os.fstat(made)
        return FileEntry(copy.st_mode, len(data), copy.st_mtime_ns, stamp_of(copy), offset, "", copy.st_gid)

    def _check_room(self, size: int) -> None:
        self._unchecked += size + _BLOCK
        if self._unchecked > _ROOM_CHECK:
            self._unchecked = 0
            if self._storage.room() < size:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _open(self, folder: int, name: str, path: str, flags: int) -> int | None:
        try:
            return None if path in self._closed else os.open(name, flags, dir_fd=folder)
        except OSError as error:
            if error.errno in (*walker.GONE, errno.EACCES, errno.ENXIO):
                return None
            raise

    def _mode(self, fd: int, path: str, found: os.stat_result) -> int:
        """The mode of the copy, or 0 for what a grant would not open.

        That includes another user's file that the owner may read and others may not.
        """
        mode = self._permissions.access(fd, found.st_mode)[0]
        is_strangers = found.st_uid != self._owner.uid and found.st_uid not in self._permissions.agents()
        if is_strangers and not mode & stat.S_IROTH:
            return 0
        return 0 if self._closed_files.is_closed(f"{self._root}/{path}", fd, mode) else mode


def room_taken(top: int, without: Collection[str] = (), has_reflinks: bool = False) -> int:
    """The bytes that a copy of an open folder's files takes. Holes and reflinks take none."""
    taken, device = 0, os.fstat(top).st_dev
    for folder, subfolders, listed, fd in os.fwalk(dir_fd=top):
        if os.fstat(fd).st_dev != device or folder.count("/") > MAX_DEPTH:
            subfolders[:] = listed = []
        subfolders[:] = [name for name in subfolders if join(folder[2:], name) not in without]
        for name in listed:
            with suppress(OSError):
                found = os.lstat(name, dir_fd=fd)
                if not (has_reflinks and found.st_size > SMALL) and join(folder[2:], name) not in without:
                    taken += found.st_blocks * 512
    return taken


def delete(parent: int, name: str) -> None:
    """A folder and all in it, whatever depth and modes an agent has given it."""
    walker.delete(parent, name, lambda above, inner: open_by_force(above, inner, FOLDER))
