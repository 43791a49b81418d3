"""Changing the mounts that back a session's grants: at its start, and while it runs.

Sources and places are both opened here, with the owner's rights and through no symlink.
"""

import errno
import os
import stat
from bisect import bisect_left, insort
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from agentuser.errors import Error
from agentuser.linux import descriptors, files, inodes, opening, walker
from agentuser.linux.fsuid import AsService
from agentuser.model import names, rules, view
from agentuser.model.records import DEVICE
from agentuser.model.view import COVER, READ_ONLY, WRITABLE, Mount
from agentuser.protocol.operations import Step
from agentuser.running.mounts import Mounts

_AT_ONCE = 200  # mounts that are removed one by one, to learn whether a path is in use
_FOLLOWED = 200  # of the latest guards, which are found again if the owner renames their files


class Mounter:
    def __init__(self, mounts: Mounts) -> None:
        self.mounts = mounts
        self.present: dict[str, Mount] = {}
        self._paths: list[str] = []  # the same, sorted
        self._busy: list[str] = []
        self._wanted: dict[str, Mount] = {}
        self._followed: dict[str, int] = {}  # a guard's path, and a descriptor of its mount
        # A renamed file keeps its mount, and gets another on top. For each path, the number of earlier ones.
        self._beneath: dict[str, int] = {}
        self.has_skipped = False  # a path was out of reach, so `follow` is due again, with a new plan
        self._is_running = False  # the first mounts have been made
        self._still_open: set[str] = set()  # devices that were in use when their node was replaced

    def take_away(self, after: dict[str, Mount], narrowed: list[str], keep_running: bool) -> list[str]:
        """Returns the busy mounts, and stops at the first unless `keep_running`.

        An agent decides how many guards there are, so past a number this does not go through them.
        """
        self._busy, self._wanted = [], after
        for top in rules.outermost(narrowed):
            changed = [p for p in (top, *self._below(top)) if self.present.get(p) not in (None, after.get(p))]
            if len(changed) > _AT_ONCE and top in after and after[top].kind != COVER:
                changed = [path for path in changed if self.present[path].kind == WRITABLE]
            elif len(changed) > _AT_ONCE:
                for path in self._below(top):
                    self._forget(path)
                changed = [top] if top in self.present else []
            for path in reversed(changed):
                self._change(path, after.get(path), must_be_idle=self.present[path].kind != COVER)
                if self._busy and not keep_running:
                    return self._busy
        for path in narrowed:
            if path in after and path not in self.present:
                self._add(after[path])
        return self._busy

    def follow(self, after: dict[str, Mount]) -> Generator[None, None, None]:
        """All other changes, one at each step. It may be given up between any two."""
        self._wanted, self.has_skipped = after, False
        for path in self._paths[::-1]:
            if self.present[path] != after.get(path):
                self._change(path, after.get(path), must_be_idle=False)
                yield
        for path in sorted(after.keys() - self.present.keys()):
            self._add(after[path])
            yield
        for top, paths in view.pins(after).items():
            yield from self._pin(top, paths)
        self.mounts.step("unpin")
        self._is_running = True

    def relocate(self, moved: dict[str, str]) -> None:
        """Move mounts, with all that is in them, from old paths to new. The processes in them go along."""
        with ExitStack() as opened:
            tops = [old for old in rules.outermost(moved) if old in self.present]
            # In a system folder, a mount has gone along with the name that it is on.
            parked = {old: _kept(opened, self.mounts.open(old)) for old in tops if self.mounts.has(old)}
            for fd in parked.values():
                self.mounts.step("park", fd)
            for old, fd in parked.items():
                self.mounts.step("move", fd, _kept(opened, self.mounts.place(moved[old], fd)))
        for mount in [self._forget(path) for top in tops for path in (top, *self._below(top))]:
            path = names.after_moves(mount.path, moved)
            self.present[path] = mount._replace(path=path)
            insort(self._paths, path)

    def _change(self, path: str, new: Mount | None, must_be_idle: bool) -> None:
        old = self.present[path]
        if old.identity == DEVICE:
            return self._change_device(path, new, must_be_idle)
        same_inode = new and COVER not in (old.kind, new.kind) and new.identity == old.identity
        if new and same_inode and self._change_flags(new):
            self.present[path] = new
        else:
            self._remove(path, must_be_idle)
            if new:
                self._add(new)

    def _change_device(self, path: str, new: Mount | None, must_be_idle: bool) -> None:
        """A node's mode holds its rights, so other rights take a new node.

        A descriptor of the old one lives on unseen, so such a device counts as in use from then on.
        """
        before = len(self._busy)
        self._remove(path, must_be_idle=True)
        if len(self._busy) > before:
            self._still_open.add(self._busy.pop())
        if must_be_idle and path in self._still_open:
            self._busy.append(path)
        if new:
            self._add(new)

    def _below(self, path: str) -> list[str]:
        return self._paths[bisect_left(self._paths, path + "/") : bisect_left(self._paths, path + "0")]

    def _forget(self, path: str) -> Mount:
        if path in self._followed:
            os.close(self._followed.pop(path))
        del self._paths[bisect_left(self._paths, path)]
        return self.present.pop(path)

    def _pin(self, top: str, paths: list[str]) -> Iterator[None]:
        """A name that is a mount point anywhere in the namespace cannot be renamed or removed.

        Pinning through a hidden copy of the grant leaves the visible one a single mount, where
        renames and hard links between folders keep working.
        """
        if top not in self.present:
            return
        with ExitStack() as opened:
            if (visible := self._reach(lambda: self.mounts.open(top))) is None:
                return
            copy = _kept(opened, self.mounts.step("copy", _kept(opened, visible))[0])
            for path in paths:
                self._pin_one(copy, path)
                yield

    def _pin_one(self, copy: int, path: str) -> None:
        """A pin goes along when the owner renames its file or folder, and the monitor puts none on another.

        So a path that crosses a mount is skipped. The rename brings a new plan.
        """
        flags, resolve = os.O_PATH | os.O_NOFOLLOW, files.RESOLVE_NO_XDEV
        place = self._reach(partial(files.open_exact, path, flags, dir_fd=copy, resolve=resolve))
        if place is not None:
            with ExitStack() as opened, _unless_deleted(_kept(opened, place)):
                self.mounts.step("pin", place)

    def _reach(self, open_it: Callable[[], int]) -> int | None:
        """None if the path has gone since it was planned, or a folder above it was shut with chmod."""
        try:
            return open_it()
        except PermissionError:  # opening the folder again changes no guard, so nothing else would tell us
            self.has_skipped = True
        except OSError as error:
            if error.errno not in walker.GONE:
                raise
        return None

    def _add(self, mount: Mount) -> None:
        with ExitStack() as opened:
            source = None if mount.kind == COVER else self._open_source(opened, mount)
            if source is None and mount.kind != COVER:
                return
            if (place := self._open_place(opened, mount, source)) is None:
                return
            if not (
                source is None or _is_owners(source) or mount.granted or os.path.sameopenfile(source, place)
            ):
                return  # replaced just now, which the watcher hears of
            inner = self._children(opened, mount.path)
            with _unless_deleted(place, source):
                if source is None:
                    self.mounts.cover(place, mount.stand_in)
                else:
                    step: Step = "map" if mount.draft else "device" if mount.identity == DEVICE else "bind"
                    read_only, is_checked = mount.kind == READ_ONLY, not names.inside(mount.path, "/sys")
                    self.mounts.step(step, source, place, read_only=read_only, check_opens=is_checked)
                self.present[mount.path] = mount
                insort(self._paths, mount.path)
                if self._is_running and not mount.granted:
                    self._keep_track(mount.path, place)
            self._put_back(inner if mount.path in self.present else {})

    def _open_place(self, opened: ExitStack, mount: Mount, source: int | None) -> int | None:
        find = partial(self.mounts.place, mount.path, source if mount.granted else None)
        try:
            place = self._reach(find)
            if place is None and mount.granted and opening.identity(mount.path):
                place = find()  # the host shows it, so this is no race, and is not to pass in silence
        except OSError as error:
            message = f"cannot mount {mount.path} in the session: {error.strerror}"
            raise Error(message, "start a new session") from None
        return None if place is None else _kept(opened, place)

    def _keep_track(self, path: str, place: int) -> None:
        """A mount goes with its file. Many a file is made as 0600, and then opened up and renamed."""
        with suppress(OSError):
            # In a mount that the kernel has just dropped, a path starts at that mount.
            if view.enclosing(self.present, now := os.readlink(descriptors.link_to(place))):
                self._followed[path] = self.mounts.open(now)
        if len(self._followed) > _FOLLOWED:
            os.close(self._followed.pop(next(iter(self._followed))))

    def _whereabouts(self, path: str) -> str:
        """Where the mount that was made at `path` is now, unless the place of another is there."""
        with suppress(OSError, KeyError), ExitStack() as opened:
            now = os.readlink(descriptors.link_to(own := self._followed[path]))
            is_same = descriptors.mount_id(_kept(opened, self.mounts.open(now))) == descriptors.mount_id(own)
            if is_same and now not in self.present:
                return now
        return path

    def _remove(self, path: str, must_be_idle: bool) -> None:
        with ExitStack() as opened:
            inner = self._children(opened, path)
            for child, fd in list(inner.items()):
                if not self._move("park", child, fd):
                    del inner[child]
            now, beneath = self._whereabouts(path), self._beneath.pop(path, 0)
            old = self._forget(path)
            if now != path and now in self._wanted:  # it stays, so that its file is never bare
                self._beneath[now] = beneath + 1
                return self._put_back(inner)
            folder, _, name = now.rpartition("/")
            try:
                parent = _kept(opened, self.mounts.open(folder))
                try:
                    self.mounts.step("unmount" if must_be_idle else "detach", parent, name=name)
                except OSError as error:
                    if error.errno != errno.EBUSY or not must_be_idle:
                        raise
                    self._busy.append(now)
                    self.mounts.step("detach", parent, name=name)
                with suppress(OSError):  # the kernel has dropped them if the file was replaced
                    for _ in range(beneath):
                        self.mounts.step("detach", parent, name=name)
            except OSError as error:
                # The kernel drops a mount when the owner replaces its file. A guard in a folder that the
                # agent has closed can stay.
                if error.errno not in (*walker.GONE, errno.EINVAL, errno.ENOTEMPTY, errno.EACCES):
                    raise
                is_grant = old.granted or error.errno == errno.EACCES
                if must_be_idle and error.errno != errno.ENOTEMPTY and is_grant:
                    self._busy.append(now)  # it has moved: what cannot be unmounted counts as in use
            self._put_back(inner)

    def _change_flags(self, mount: Mount) -> bool:
        """False if it must be mounted anew."""
        with ExitStack() as opened:
            if (source := self._open_source(opened, mount)) is None:
                return False
            if mount.kind != READ_ONLY and not _is_owners(source):
                return False
            try:
                place = _kept(opened, self.mounts.open(mount.path))
                self.mounts.step("flag", place, source, read_only=mount.kind == READ_ONLY)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    return False
                self._busy.append(mount.path)
        return True

    def _children(self, opened: ExitStack, path: str) -> dict[str, int]:
        """Descriptors of the mounts directly beneath a path."""
        below = set(self._below(path))
        found = {}
        for child in (child for child in below if below.isdisjoint(names.ancestors(child))):
            try:
                fd = _kept(opened, self.mounts.open(child))
            except OSError:
                continue
            if not stat.S_ISLNK(os.fstat(fd).st_mode):
                found[child] = fd
        return found

    def _put_back(self, inner: dict[str, int]) -> None:
        for path, fd in inner.items():
            self._move("move", path, fd)

    def _move(self, step: Step, path: str, fd: int) -> bool:
        """False for a guard whose file has gone. The kernel has dropped it, or it stays parked."""
        try:
            with ExitStack() as opened:
                places = [_kept(opened, self.mounts.place(path, fd))] if step == "move" else []
                self.mounts.step(step, fd, *places)
        except OSError:
            mount = self.present[path]
            if mount.granted or opening.identity(path) == mount.identity:
                raise
            return False
        return True

    def _open_source(self, opened: ExitStack, mount: Mount) -> int | None:
        """None for what has gone since it was planned, and for a symlink, which needs its pin alone."""
        if mount.draft:
            with AsService():
                return _kept(opened, opening.open_path(os.path.realpath(mount.draft)))
        if (fd := self._reach(partial(opening.open_path, mount.path))) is not None:
            opened.callback(os.close, fd)
            if not mount.granted or mount.identity in (DEVICE, inodes.identity(fd)):
                return None if stat.S_ISLNK(os.fstat(fd).st_mode) else fd
        if mount.granted and not self._is_running:
            raise Error(f"{mount.path} changed while the session was being set up", "try again")
        self.has_skipped |= mount.granted
        return None


@contextmanager
def _unless_deleted(*fds: int | None) -> Iterator[None]:
    """Nothing can be mounted on or from a name that the owner has just removed. The watcher hears of that.

    If that name had a mount, the kernel has dropped it, and the path of a descriptor of its top is then "/".
    """
    try:
        yield
    except OSError as error:  # an agent can end a name in "(deleted)", so the errno must say so too
        paths = [os.readlink(descriptors.link_to(fd)) for fd in fds if fd is not None]
        is_deleted = error.errno == errno.ENOENT and any(path.endswith(" (deleted)") for path in paths)
        is_dropped = error.errno in (errno.ENOENT, errno.EINVAL) and "/" in paths
        if not (is_deleted or is_dropped):
            raise


def _is_owners(fd: int) -> bool:
    found = os.fstat(fd)
    return found.st_uid == os.geteuid() and (stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode))


def _kept(opened: ExitStack, fd: int) -> int:
    opened.callback(os.close, fd)
    return fd
