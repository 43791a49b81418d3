"""Changing the mounts that back a session's grants: at its start, and while it runs.

Sources and places are both opened here, with the owner's rights and through no symlink.
"""

import errno
import os
import stat
from contextlib import ExitStack

from agentuser.errors import Error
from agentuser.grants import opening, walker
from agentuser.linux import files, inodes
from agentuser.model import names, view
from agentuser.model.view import COVER, READ_ONLY, Mount
from agentuser.session.mounts import Mounts


class Mounter:
    def __init__(self, mounts: Mounts, before: dict[str, Mount], after: dict[str, Mount]) -> None:
        self.mounts = mounts
        self.before = before
        self.after = after
        self.present = set(before)
        self.busy: list[str] = []

    def apply(self, narrowed: list[str], keep_running: bool) -> None:
        """Stops at the first busy mount that gives what is being taken away, unless `keep_running`."""
        for path in sorted(self.before, key=len, reverse=True):
            old, new = self.before[path], self.after.get(path)
            if new == old:
                continue
            same_inode = new and COVER not in (old.kind, new.kind) and new.identity == old.identity
            if not (new and same_inode and self._change_flags(new)):
                self._remove(path, old.kind != COVER and any(names.inside(path, lost) for lost in narrowed))
            if self.busy and not keep_running:
                return
        for path in sorted(self.after.keys() - self.present, key=len):
            self._add(self.after[path])
        for top, paths in view.pins(self.after).items():
            self._pin(top, paths)
        self.mounts.step("unpin")

    def _pin(self, top: str, paths: list[str]) -> None:
        """A name that is a mount point anywhere in the namespace cannot be renamed or removed.

        Pinning through a hidden copy of the grant leaves the visible one a single mount, where
        renames and hard links between folders keep working.
        """
        if top not in self.present:
            return
        with ExitStack() as opened:
            copy = _kept(opened, self.mounts.step("copy", _kept(opened, self.mounts.open(top)))[0])
            for path in paths:
                try:
                    place = files.open_exact(path, os.O_PATH | os.O_NOFOLLOW, dir_fd=copy)
                except OSError as error:
                    if error.errno in walker.GONE:
                        continue
                    raise
                try:
                    self.mounts.step("pin", place)
                finally:
                    os.close(place)

    def _add(self, mount: Mount) -> None:
        with ExitStack() as opened:
            source = None if mount.kind == COVER else _open_source(opened, mount)
            if source is None and mount.kind != COVER:
                return
            try:
                place = _kept(opened, self.mounts.place(mount.path, source if mount.granted else None))
            except OSError as error:
                if error.errno in walker.GONE and not mount.granted:
                    return
                message = f"cannot mount {mount.path} in the session: {error.strerror}"
                raise Error(message, "start a new session") from None
            if not (
                source is None or _is_owners(source) or mount.granted or os.path.sameopenfile(source, place)
            ):
                return  # replaced just now, which the watcher hears of
            inner = self._children(opened, mount.path)
            if source is None:
                self.mounts.cover(place, mount.stand_in)
            else:
                self.mounts.step("bind", source, place, read_only=mount.kind == READ_ONLY)
            self.present.add(mount.path)
            self._put_back(opened, inner)

    def _remove(self, path: str, must_be_idle: bool) -> None:
        with ExitStack() as opened:
            inner = self._children(opened, path)
            for fd in inner.values():
                self.mounts.step("park", fd)
            self.present.discard(path)
            folder, _, name = path.rpartition("/")
            try:
                parent = _kept(opened, self.mounts.open(folder))
                try:
                    self.mounts.step("unmount" if must_be_idle else "detach", parent, name=name)
                except OSError as error:
                    if error.errno != errno.EBUSY or not must_be_idle:
                        raise
                    self.busy.append(path)
                    self.mounts.step("detach", parent, name=name)
            except OSError as error:
                # The kernel drops a mount when the owner replaces its file. A guard in a folder that the
                # agent has closed can stay.
                if error.errno not in (*walker.GONE, errno.EINVAL, errno.ENOTEMPTY, errno.EACCES):
                    raise
                is_grant = self.before[path].granted or error.errno == errno.EACCES
                if must_be_idle and error.errno != errno.ENOTEMPTY and is_grant:
                    self.busy.append(path)  # it has moved: what cannot be unmounted counts as in use
            self._put_back(opened, inner)

    def _change_flags(self, mount: Mount) -> bool:
        """False if it must be mounted anew."""
        with ExitStack() as opened:
            if (source := _open_source(opened, mount)) is None:
                return True
            if mount.kind != READ_ONLY and not _is_owners(source):
                return False
            try:
                place = _kept(opened, self.mounts.open(mount.path))
                self.mounts.step("flag", place, source, read_only=mount.kind == READ_ONLY)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                self.busy.append(mount.path)
        return True

    def _children(self, opened: ExitStack, path: str) -> dict[str, int]:
        """Descriptors of the mounts directly beneath a path."""
        if not self.before:
            return {}
        below = {other for other in self.present if other != path and names.inside(other, path)}
        found = {}
        for child in (child for child in below if below.isdisjoint(names.ancestors(child))):
            try:
                fd = _kept(opened, self.mounts.open(child))
            except OSError:
                continue
            if not stat.S_ISLNK(os.fstat(fd).st_mode):
                found[child] = fd
        return found

    def _put_back(self, opened: ExitStack, inner: dict[str, int]) -> None:
        for path, fd in inner.items():
            self.mounts.step("move", fd, _kept(opened, self.mounts.place(path, fd)))


def _open_source(opened: ExitStack, mount: Mount) -> int | None:
    """None for a guard that has gone, and for a symlink, which needs its pin alone."""
    try:
        fd = _kept(opened, opening.open_path(mount.path))
        if not mount.granted or inodes.identity(fd) == mount.identity:
            return None if stat.S_ISLNK(os.fstat(fd).st_mode) else fd
    except OSError as error:
        if not mount.granted and error.errno in walker.GONE:
            return None
    raise Error(f"{mount.path} changed while the session was being set up", "try again")


def _is_owners(fd: int) -> bool:
    found = os.fstat(fd)
    return found.st_uid == os.geteuid() and (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode))


def _kept(opened: ExitStack, fd: int) -> int:
    opened.callback(os.close, fd)
    return fd
