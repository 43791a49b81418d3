"""Changing a tree as its owner, through no symlink. A kill leaves each file either old or new."""

import errno
import os
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentuser.context import Context
from agentuser.copies.store import snapshot_store
from agentuser.copies.store.reading import ProgressMeter
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import overlap
from agentuser.grants import granting
from agentuser.linux import descriptors, files
from agentuser.model import acl

CHANGED = "it has changed since"
DAMAGED = "its copy is damaged"
TEMPORARY = ".agentuser-"  # how the name of a file begins while it is written


class WriteRefused(Exception):
    """Its argument says why one path stays as it is."""


class Writer:
    """Each step names the entry that it expects to find there, and raises WriteRefused otherwise."""

    def __init__(self, top: int, salt: str, meter: ProgressMeter, durably: bool = False) -> None:
        self._top, self._meter, self._durably, self._steps = top, meter, durably, 0
        # A file is written under this name first. It is the same at each attempt, so that the next attempt
        # clears what a kill has left.
        self._temporary = f"{TEMPORARY}{zlib.crc32(os.fsencode(salt)):08x}"
        self._folder: tuple[str, int] | None = None
        self._modes: list[tuple[str, FileEntry]] = []

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: object) -> None:
        """Folders get their modes last, since one may be read-only."""
        for path, entry in reversed(self._modes):
            try:
                _set_permissions(self._open(path), entry)
            except OSError:
                pass
        self._close()

    def remove(self, path: str, is_folder: bool, expected: FileEntry) -> None:
        try:
            folder, name = self._place(path)
            if is_folder:
                os.rmdir(name, dir_fd=folder)
            else:
                _expect(folder, name, expected)
                os.unlink(name, dir_fd=folder)
        except OSError as error:
            raise _refused(error) from None

    def put_folder(self, path: str, entry: FileEntry, exists: bool) -> None:
        writable = entry._replace(mode=entry.mode | stat.S_IRWXU)
        try:
            if exists:
                _keep_only_attributes(self._open(path), entry)
                _set_permissions(self._open(path), writable)
            else:
                self.put(path, writable, b"", None)
        except OSError as error:
            raise _refused(error) from None
        if ~entry.mode & stat.S_IRWXU:
            self._modes.append((path, entry))

    def put(self, path: str, entry: FileEntry, source: Snapshot | bytes, expected: FileEntry | None) -> None:
        """An entry without an mtime gets the present one."""
        self.put_together([(path, entry, expected)], source)

    def put_together(
        self, changes: Sequence[tuple[str, FileEntry | None, FileEntry | None]], source: Snapshot | bytes
    ) -> None:
        """Each is a path in the same folder, its new entry or None, and what is expected there.

        None of them changes until all are written and checked.
        """
        with self._staging(changes[0][0], len(changes)) as (folder, temporaries):
            for (_, entry, _), temporary in zip(changes, temporaries, strict=True):
                if entry:
                    self._make(folder, temporary, entry, source)
            for path, _, expected in changes:
                _expect(folder, path.rpartition("/")[2], expected)
            for (path, entry, _), temporary in zip(changes, temporaries, strict=True):
                if entry:
                    os.rename(temporary, path.rpartition("/")[2], src_dir_fd=folder, dst_dir_fd=folder)
                else:
                    os.unlink(path.rpartition("/")[2], dir_fd=folder)

    def link(self, path: str, other: str, expected: FileEntry | None) -> None:
        """Make the path another name of the file at `other`."""
        with self._staging(path, 1) as (folder, (temporary,)):
            above, _, name = other.rpartition("/")
            source = files.open_exact(above or ".", dir_fd=self._top, resolve=files.RESOLVE_NO_XDEV)
            try:
                os.link(name, temporary, src_dir_fd=source, dst_dir_fd=folder, follow_symlinks=False)
            finally:
                os.close(source)
            _expect(folder, path.rpartition("/")[2], expected)
            os.rename(temporary, path.rpartition("/")[2], src_dir_fd=folder, dst_dir_fd=folder)
            _clear(folder, [temporary])  # which is still there if both were names of one file already

    @contextmanager
    def _staging(self, path: str, count: int) -> Iterator[tuple[int, list[str]]]:
        """The path's folder, and free names in it."""
        temporaries = [self._temporary + "+" * number for number in range(count)]
        try:
            _clear(folder := self._place(path)[0], temporaries)
            try:
                yield folder, temporaries
            except BaseException:
                _clear(folder, temporaries)
                raise
        except OSError as error:
            raise _refused(error) from None

    def overwrite(self, name: str, entry: FileEntry, source: Snapshot) -> None:
        """Write in place. That is for a file that is granted by itself, since the grant is for its inode."""
        try:
            fd = files.open_exact(name, os.O_WRONLY | os.O_NONBLOCK, dir_fd=self._top)
            try:
                _fill(fd, entry, source)
                _keep_only_attributes(fd, entry)
                _set_permissions(fd, entry)
            finally:
                os.close(fd)
        except OSError as error:
            raise _refused(error) from None

    def _make(self, folder: int, name: str, entry: FileEntry, source: Snapshot | bytes) -> None:
        if entry.is_link:
            os.symlink(entry.text, name, dir_fd=folder)
        elif stat.S_ISDIR(entry.mode):
            os.mkdir(name, 0o700, dir_fd=folder)
            fd = files.open_exact(name, os.O_PATH | os.O_DIRECTORY, dir_fd=folder)
            try:
                _set_permissions(fd, entry)
            finally:
                os.close(fd)
        elif not entry.is_file:
            os.mknod(name, entry.mode, dir_fd=folder)
        else:
            fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            try:
                _fill(fd, entry, source)
                _set_permissions(fd, entry)
                if entry.mtime:
                    os.utime(fd, ns=(entry.mtime, entry.mtime))
                if self._durably:
                    os.fsync(fd)
            finally:
                os.close(fd)

    def _place(self, path: str) -> tuple[int, str]:
        folder, _, name = path.rpartition("/")
        self._steps += 1
        self._meter.at(self._steps)
        return self._open(folder), name

    def _open(self, path: str) -> int:
        if self._folder is None or self._folder[0] != path:
            self._close()
            flags, resolve = os.O_PATH | os.O_DIRECTORY, files.RESOLVE_NO_XDEV
            self._folder = path, files.open_exact(path or ".", flags, dir_fd=self._top, resolve=resolve)
        return self._folder[1]

    def _close(self) -> None:
        if self._folder:
            os.close(self._folder[1])
        self._folder = None


def _clear(folder: int, names: Sequence[str]) -> None:
    for name in names:
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            os.rmdir(name, dir_fd=folder)
        except FileNotFoundError:
            pass


def _fill(fd: int, entry: FileEntry, source: Snapshot | bytes) -> None:
    """Nothing is written unless the copy is intact."""
    if isinstance(source, bytes):
        return snapshot_store.write_all(fd, source, 0)
    if entry.offset < 0 or not source.is_intact(entry):
        raise WriteRefused(DAMAGED)
    pack, offset = source.locate(entry)
    if os.fstat(fd).st_size:
        os.ftruncate(fd, 0)
    for start, length in ((0, entry.size),) if entry.extents is None else entry.extents:
        snapshot_store.copy_range(pack.fd, offset, fd, start, length)
        offset += length
    if entry.extents is not None:
        os.ftruncate(fd, entry.size)


def _set_permissions(fd: int, entry: FileEntry) -> None:
    """An entry with no group of its own keeps what its folder hands down, a default ACL included."""
    link = descriptors.link_to(fd)
    for name, value in entry.xattrs:
        os.setxattr(link, name, value)
    if entry.gid >= 0:
        try:
            if os.fstat(fd).st_gid != entry.gid:
                os.chown(link, -1, entry.gid)
        except PermissionError:
            pass
        try:
            os.setxattr(link, acl.ACCESS, entry.acl or acl.encode(acl.from_mode(entry.mode)))
            if stat.S_ISDIR(entry.mode):
                os.setxattr(link, acl.DEFAULT, entry.default)
        except OSError as error:
            if error.errno != errno.EOPNOTSUPP:
                raise
    os.chmod(link, stat.S_IMODE(entry.mode))


def _keep_only_attributes(fd: int, entry: FileEntry) -> None:
    link, wanted = descriptors.link_to(fd), dict(entry.xattrs)
    for name in os.listxattr(link):
        if name.startswith("user.") and name not in wanted:
            os.removexattr(link, name)


def _expect(folder: int, name: str, expected: FileEntry | None) -> None:
    """Refuse unless the file is as the snapshot has it: the owner's editor may have saved it since."""
    try:
        found = os.lstat(name, dir_fd=folder)
    except FileNotFoundError:
        if expected is None:
            return
        raise WriteRefused(CHANGED) from None
    if expected is None:
        raise WriteRefused("something else is in its place")
    if found.st_mtime_ns != expected.mtime or (expected.is_file and found.st_size != expected.size):
        raise WriteRefused(CHANGED)


def _refused(error: OSError) -> WriteRefused:
    reasons = {
        errno.ENOTEMPTY: "it is not empty",
        errno.EEXIST: "something else is in its place",
        **dict.fromkeys((errno.ENOENT, errno.ENOTDIR, errno.ELOOP), "its folder is gone"),
    }
    return WriteRefused(reasons.get(error.errno or 0) or os.strerror(error.errno or 0).lower())


def reapply_grants(ctx: Context, root: str) -> None:
    """Call it after writing in the owner's tree: new files lack the entries of the grants in force."""
    trees = granting.trees(ctx)
    for top in trees.roots(row for row in trees.rows if overlap(row.path, root)):
        trees.walk(top)
    granting.remount(ctx, trees.remount)
