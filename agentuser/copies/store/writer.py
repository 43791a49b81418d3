"""Changing a tree as its owner, through no symlink. A kill leaves each file either old or new."""

import errno
import os
import stat
import zlib

from agentuser.context import Context
from agentuser.copies.store import snapshot_store
from agentuser.copies.store.reading import ProgressMeter
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import overlap
from agentuser.grants import granting
from agentuser.linux import descriptors, files
from agentuser.model import acl

CHANGED = "it has changed since"


class WriteRefused(Exception):
    """Its argument says why one path stays as it is."""


class Writer:
    """Each step names the entry that it expects to find there, and raises WriteRefused otherwise."""

    def __init__(self, top: int, salt: str, meter: ProgressMeter, durably: bool = False) -> None:
        self._top, self._meter, self._durably, self._steps = top, meter, durably, 0
        # A file is written under this name first. It is the same at each attempt, so that the next attempt
        # clears what a kill has left.
        self._temporary = f".agentuser-{zlib.crc32(os.fsencode(salt)):08x}"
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
                _set_permissions(self._open(path), writable)
            else:
                self.put(path, writable, b"", None)
        except OSError as error:
            raise _refused(error) from None
        if ~entry.mode & stat.S_IRWXU:
            self._modes.append((path, entry))

    def put(self, path: str, entry: FileEntry, source: Snapshot | bytes, expected: FileEntry | None) -> None:
        """An entry without an mtime gets the present one."""
        try:
            folder, name = self._place(path)
            self._clear(folder)
            try:
                self._make(folder, entry, source)
                _expect(folder, name, expected)
                os.rename(self._temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                self._clear(folder)
                raise
        except OSError as error:
            raise _refused(error) from None

    def overwrite(self, name: str, entry: FileEntry, source: Snapshot) -> None:
        """Write in place. That is for a file that is granted by itself, since the grant is for its inode."""
        try:
            fd = files.open_exact(name, os.O_WRONLY | os.O_NONBLOCK, dir_fd=self._top)
            try:
                _fill(fd, entry, source)
                os.ftruncate(fd, entry.size)
                _set_permissions(fd, entry)
            finally:
                os.close(fd)
        except OSError as error:
            raise _refused(error) from None

    def _make(self, folder: int, entry: FileEntry, source: Snapshot | bytes) -> None:
        if entry.is_link:
            os.symlink(entry.text, self._temporary, dir_fd=folder)
        elif stat.S_ISDIR(entry.mode):
            os.mkdir(self._temporary, 0o700, dir_fd=folder)
            fd = files.open_exact(self._temporary, os.O_PATH | os.O_DIRECTORY, dir_fd=folder)
            try:
                _set_permissions(fd, entry)
            finally:
                os.close(fd)
        elif not entry.is_file:
            os.mknod(self._temporary, entry.mode, dir_fd=folder)
        else:
            fd = os.open(self._temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
            try:
                _fill(fd, entry, source)
                _set_permissions(fd, entry)
                if entry.mtime:
                    os.utime(fd, ns=(entry.mtime, entry.mtime))
                if self._durably:
                    os.fsync(fd)
            finally:
                os.close(fd)

    def _clear(self, folder: int) -> None:
        try:
            os.unlink(self._temporary, dir_fd=folder)
        except IsADirectoryError:
            os.rmdir(self._temporary, dir_fd=folder)
        except FileNotFoundError:
            pass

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


def _fill(fd: int, entry: FileEntry, source: Snapshot | bytes) -> None:
    if isinstance(source, bytes):
        snapshot_store.write_all(fd, source, 0)
    elif snapshot_store.copy_range(source.pack.fd, entry.offset, fd, 0, entry.size) != entry.size:
        raise WriteRefused("its copy is damaged")


def _set_permissions(fd: int, entry: FileEntry) -> None:
    """An entry with no group of its own keeps what its folder hands down, a default ACL included."""
    link = descriptors.link_to(fd)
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
