"""A session's view, as the service reaches it: it finds each place, and the monitor mounts there."""

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from agentuser.linux import descriptors, files, opening
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import ChangeMounts, Step


class Mounts:
    def __init__(self, monitor: Monitor, root: int) -> None:
        self._monitor = monitor
        self.root = root
        self.open_stand_in: Callable[[str], tuple[int, bool]] | None = None  # also whether it is read-only
        # A session's container engine must hear of these first.
        self.before_cover: Callable[[int], None] = lambda place: None
        self.before_step: Callable[[Step], None] = lambda step: None
        self._own_devices = {os.stat(path, dir_fd=root).st_dev for path in (".", "dev/shm")}

    def step(
        self, step: Step, *fds: int, read_only: bool = False, name: str = "", check_opens: bool = False
    ) -> list[int]:
        self.before_step(step)
        code, given = self._monitor.ask_for_fds(ChangeMounts(step, read_only, name, check_opens), *fds)
        if code.value:
            raise OSError(code.value, os.strerror(code.value))
        return given

    def open(self, path: str) -> int:
        """Open a path of the session's through no symlink. A final symlink is opened as itself."""
        return files.open_exact(path[1:] or ".", os.O_PATH | os.O_NOFOLLOW, dir_fd=self.root)

    def place(self, path: str, like: int | None = None) -> int:
        """Where to mount. It is made, on the session's own tmpfs, if `like` says as a file or as a folder."""
        try:
            return self.open(path)
        except (FileNotFoundError, PermissionError):  # a cover is closed until it holds a grant
            if like is None:
                raise
        fd, parts = self.open("/"), path.split("/")[1:]
        for number, name in enumerate(parts, 1):
            try:
                if os.fstat(fd).st_dev in self._own_devices:
                    is_folder = number < len(parts) or stat.S_ISDIR(os.fstat(like).st_mode)
                    (inner,) = self.step("folder" if is_folder else "file", fd, name=name)
                else:
                    inner = files.open_exact(name, dir_fd=fd)
            finally:
                os.close(fd)
            fd = inner
        return fd

    def cover(self, place: int, stand_in: str = "") -> None:
        """Hide a place under its stand-in, or under an empty file or folder if that is missing or unfit."""
        self.before_cover(place)
        if stand_in and stat.S_ISLNK(os.fstat(place).st_mode):
            return
        if stand_in and self.open_stand_in:
            with suppress(OSError), ExitStack() as opened:
                source, read_only = self.open_stand_in(stand_in)
                opened.callback(os.close, source)
                self.step("bind", source, place, read_only=read_only)
                return
        self.step("cover", place)

    def cover_again(self, path: str, stand_in: str) -> None:
        """Cover a file anew if it has been replaced, which makes the kernel drop the mount on it."""
        with suppress(OSError), ExitStack() as opened:
            opened.callback(os.close, folder := self.open(path.rpartition("/")[0]))
            opened.callback(os.close, place := self.open(path))
            if descriptors.mount_id(place) == descriptors.mount_id(folder):
                self.cover(place, stand_in)

    def hold_place(self, path: str) -> None:
        """Make an empty file at the path, if the session has nothing there."""
        with suppress(OSError), open(os.devnull, "rb", 0) as like:
            os.close(self.place(self._resolved(path), like.fileno()))

    def link(self, source: int, path: str) -> None:
        """Mount one of the session's symlinks where it has nothing."""
        with suppress(OSError), ExitStack() as opened:
            if not self.has(path):
                opened.callback(os.close, place := self.place(path, source))
                self.step("bind", source, place, read_only=True)

    def show(self, source: int, path: str, read_only: bool = True) -> None:
        """Mount one of the session's files where `path` leads. resolv.conf is often a symlink."""
        target = self.place(self._resolved(path), source)
        try:
            self.step("bind", source, target, read_only=read_only)
        finally:
            os.close(target)

    def has(self, path: str) -> bool:
        folder, _, name = path.rpartition("/")
        try:
            there = f"{self._resolved(folder)}/{name}"[1:]
        except OSError:  # a loop of symlinks
            return False
        return os.access(there, os.F_OK, dir_fd=self.root, effective_ids=True, follow_symlinks=False)

    def _resolved(self, path: str) -> str:
        """Where a path leads in the session's view."""
        return opening.resolve(path, self.root)[-1].path
