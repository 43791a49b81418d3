"""Changing the mounts that back a session's grants: at its start, and while it runs.

Sources are opened in the host's view with the owner's credentials. Inside the session only system
calls are made, targets are reached through no symlink, and nothing is created but on our own tmpfs.
"""

import errno
import os
import stat

from agentuser.errors import Error
from agentuser.grants import opening
from agentuser.linux import files, mounts, walker
from agentuser.model import names, view
from agentuser.model.owner import Owner
from agentuser.model.view import COVER, READ_ONLY, Mount
from agentuser.monitor.owners import AsOwner

HIDDEN = "/run/.hidden"  # root's alone

_SAFE = mounts.NO_SUID | mounts.NO_DEV


class Mounter:
    """Made in the host's view; `apply` is then called in the session's."""

    def __init__(self, owner: Owner, before: dict[str, Mount], after: dict[str, Mount]) -> None:
        self.before = before
        self.after = after
        self.present = set(before)
        self.busy: list[str] = []
        self._own_devices: set[int] = set()
        self._sources: dict[str, int] = {}
        self._pins: list[tuple[int, list[str]]] = []
        pins = view.pins(after)
        for path, mount in after.items():
            needed = mount.kind != COVER and before.get(path) != mount
            if (needed or path in pins) and (fd := _open_source(owner, mount)) is not None:
                if needed and not stat.S_ISLNK(os.fstat(fd).st_mode):  # a symlink needs its pin alone
                    self._sources[path] = mounts.clone(
                        fd, _SAFE | (mounts.READ_ONLY if mount.kind == READ_ONLY else 0)
                    )
                if path in pins:
                    self._pins.append((mounts.clone(fd, _SAFE | mounts.READ_ONLY), pins[path]))
                os.close(fd)

    def apply(self, narrowed: list[str], keep_running: bool) -> None:
        """Stops at the first busy mount that gives what is being taken away, unless `keep_running`."""
        self._own_devices = {os.stat(path).st_dev for path in ("/", "/dev/shm")}
        old_pins = [name for name in os.listdir(HIDDEN) if name.startswith("pins-")]
        for tree, paths in self._pins:
            self._pin(tree, paths)
        for path in sorted(self.before, key=len, reverse=True):
            old, new = self.before[path], self.after.get(path)
            if new == old:
                continue
            if new and COVER not in (old.kind, new.kind) and new.identity == old.identity:
                self._change_flags(new)
            else:
                self._remove(path, old.kind != COVER and any(names.inside(path, lost) for lost in narrowed))
            if self.busy and not keep_running:
                return
        for path in sorted(self.after.keys() - self.present, key=len):
            self._add(self.after[path])
        for name in old_pins:
            mounts.unmount(f"{HIDDEN}/{name}", lazy=True)
            os.rmdir(f"{HIDDEN}/{name}")

    def _pin(self, tree: int, paths: list[str]) -> None:
        """A name that is a mount point anywhere in the namespace cannot be renamed or removed.

        Pinning through a hidden copy of the grant leaves the visible one a single mount, where
        renames and hard links between folders keep working.
        """
        _attach(tree, opening.open_path(_fresh("pins", True)))
        for path in paths:
            try:
                target = files.open_exact(path, os.O_PATH | os.O_NOFOLLOW, dir_fd=tree)
            except OSError as error:
                if error.errno in walker.GONE:
                    continue
                raise
            _attach(pin := mounts.clone(target, _SAFE), target)
            os.close(pin)
        os.close(tree)

    def _add(self, mount: Mount) -> None:
        source = self._sources.pop(mount.path, None)
        if source is None and mount.kind != COVER:
            return
        try:
            target = self._target(mount.path, source if mount.granted else None)
        except OSError as error:
            if error.errno in walker.GONE and not mount.granted:
                return
            raise Error(
                f"cannot mount {mount.path} in the session: {error.strerror}", "start a new session"
            ) from None
        if source is None:
            blank = opening.open_path(_fresh("cover", _is_folder(target)))
            source = mounts.clone(blank, _SAFE | mounts.NO_EXEC)
            os.close(blank)
        inner = self._children(mount.path)
        _attach(source, target)
        os.close(source)
        self.present.add(mount.path)
        self._put_back(inner)

    def _remove(self, path: str, must_be_idle: bool) -> None:
        inner = self._children(path)
        for fd in inner.values():
            _attach(fd, opening.open_path(_fresh("parked", _is_folder(fd))))
        self.present.discard(path)
        folder, _, name = path.rpartition("/")
        try:
            parent = files.open_exact(folder or "/")
            os.fchdir(parent)
            os.close(parent)
            try:
                mounts.unmount(name, lazy=not must_be_idle)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                self.busy.append(path)
                mounts.unmount(name, lazy=True)
            if os.stat(".").st_dev in self._own_devices and not inner:
                (os.rmdir if os.path.isdir(name) else os.unlink)(name)
        except OSError as error:
            # The kernel drops a mount when the owner replaces its file.
            if error.errno not in (*walker.GONE, errno.EINVAL, errno.ENOTEMPTY):
                raise
            if must_be_idle and error.errno != errno.ENOTEMPTY and self.before[path].granted:
                self.busy.append(path)  # it has moved: what cannot be unmounted counts as in use
        finally:
            os.chdir("/")
        self._put_back(inner)

    def _change_flags(self, mount: Mount) -> None:
        """The source's own flag decides, so that what is read-only on the host stays so."""
        if (source := self._sources.pop(mount.path, None)) is None:
            return
        fd = opening.open_path(mount.path)
        try:
            mounts.set_read_only(fd, bool(os.fstatvfs(source).f_flag & os.ST_RDONLY))
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            self.busy.append(mount.path)
        finally:
            os.close(fd)
            os.close(source)

    def _children(self, path: str) -> dict[str, int]:
        """Descriptors of the mounts directly beneath a path."""
        if not self.before:
            return {}
        below = {other for other in self.present if other != path and names.inside(other, path)}
        found = {}
        for child in below:
            seen = opening.lstat(child) if below.isdisjoint(names.ancestors(child)) else None
            if seen and not stat.S_ISLNK(seen.st_mode):
                found[child] = opening.open_path(child)
        return found

    def _put_back(self, inner: dict[str, int]) -> None:
        for path, fd in inner.items():
            _attach(fd, self._target(path, fd))
            os.close(fd)

    def _target(self, path: str, like: int | None) -> int:
        """The place to mount on. It is made only if `like` says whether as a file or as a folder."""
        try:
            return opening.open_path(path)
        except FileNotFoundError:
            if like is None:
                raise
        fd = opening.open_path("/")
        parts = path.split("/")[1:]
        for number, name in enumerate(parts, 1):
            try:
                if not os.access(name, os.F_OK, dir_fd=fd, follow_symlinks=False):
                    if (found := os.fstat(fd)).st_dev not in self._own_devices:
                        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
                    if found.st_uid == 0 and not found.st_mode & 0o777:
                        os.chmod(".", 0o111, dir_fd=fd)  # a cover, with a grant inside it
                    _make(name, number < len(parts) or _is_folder(like), 0o755, fd)
                step = files.open_exact(name, dir_fd=fd)
            finally:
                os.close(fd)
            fd = step
        return fd


def _open_source(owner: Owner, mount: Mount) -> int | None:
    try:
        with AsOwner(owner):
            fd = opening.open_path(mount.path)
        if not mount.granted or files.identity(fd) == mount.identity:
            return fd
    except OSError as error:
        if not mount.granted and error.errno in walker.GONE:
            return None
    raise Error(f"{mount.path} changed while the session was being set up", "try again")


def _attach(tree: int, target: int) -> None:
    mounts.attach(tree, target)
    os.close(target)


def _fresh(purpose: str, is_folder: bool) -> str:
    """An empty file or folder that nobody can open."""
    path = f"{HIDDEN}/{purpose}-{os.urandom(6).hex()}"
    _make(path, is_folder, 0, None)
    return path


def _make(name: str, is_folder: bool, mode: int, folder: int | None) -> None:
    if is_folder:
        os.mkdir(name, mode, dir_fd=folder)
    else:
        os.mknod(name, stat.S_IFREG | mode, dir_fd=folder)


def _is_folder(fd: int) -> bool:
    return stat.S_ISDIR(os.fstat(fd).st_mode)
