"""Depth-first traversal on descriptors: no recursion, no symlinks, no other mounts."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from agentuser.linux import files

# What opening a name gives when it has been swapped, or is not ours to enter.
GONE = frozenset({errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EXDEV, errno.ESTALE})

_OPEN_LEVELS = 64


class Folder:
    """An open folder, and the subfolders that the walk has yet to visit."""

    def __init__(self, fd: int, path: str, stat: os.stat_result) -> None:
        self.fd = fd
        self.path = path
        self.stat = stat
        self.pending: list[str] = []
        self.path_length = len(path)

    keeps_path = False  # its subfolders' paths are abridged, so its own cannot be had from theirs


F = TypeVar("F", bound=Folder)


def open_folder(parent: int, name: str) -> int:
    return files.open_exact(name, os.O_RDONLY | os.O_DIRECTORY, dir_fd=parent, resolve=files.RESOLVE_NO_XDEV)


def walk(
    top: F, enter: Callable[[F, str], F | None], leave: Callable[[F, F | None], object] | None = None
) -> None:
    """`enter` opens a pending name, or skips it; `leave` gets each finished folder and its parent.

    Only the deepest levels stay open, so depth costs neither descriptors nor a path for each level.
    The walk closes every folder, `top` too.
    """
    stack = [top]
    try:
        while stack:
            folder = stack[-1]
            if folder.pending:
                if (child := enter(folder, folder.pending.pop())) is not None:
                    stack.append(child)
                    if len(stack) > _OPEN_LEVELS + 1:
                        _close(stack[-_OPEN_LEVELS])
                continue
            parent = stack[-2] if len(stack) > 1 else None
            if parent and parent.fd < 0:
                _reopen(parent, folder, top)
            if leave and folder.fd >= 0:
                leave(folder, parent if parent and parent.fd >= 0 else None)
            _close(stack.pop())
    finally:
        for folder in stack:
            _close(folder)


def each_entry(
    top: int,
    path: str,
    visit: Callable[[Folder, os.DirEntry[str]], bool],
    leave: Callable[[Folder, Folder | None], object] | None = None,
) -> None:
    """Show `visit` all that lies beneath an open folder. For a subfolder, it says whether to go in.

    A folder that cannot be opened is skipped. `leave` is as for `walk`, and `top` stays open.
    """

    def enter(parent: Folder, name: str) -> Folder | None:
        try:
            fd = open_folder(parent.fd, name)
        except OSError:
            return None
        return listed(fd, f"{parent.path}/{name}")

    def listed(fd: int, path: str) -> Folder:
        folder = Folder(fd, path, os.fstat(fd))
        try:
            with os.scandir(fd) as entries:
                for entry in entries:
                    if visit(folder, entry) and entry.is_dir(follow_symlinks=False):
                        folder.pending.append(entry.name)
        except BaseException:
            os.close(fd)
            raise
        return folder

    walk(listed(open_folder(top, "."), path), enter, leave)


class _Emptied(Folder):
    name = ""  # in its parent


def delete(parent: int, name: str, open_inner: Callable[[int, str], int] = open_folder) -> None:
    """Delete a folder and all in it, at any depth. What another process deletes meanwhile is no error.

    It enters no mount, not even a bind mount of the same filesystem, and fails there with EXDEV or EBUSY.
    """

    def enter(above: _Emptied, inner: str) -> _Emptied | None:
        try:
            fd = open_inner(above.fd, inner)
        except FileNotFoundError:
            return None
        folder = _Emptied(fd, "", os.fstat(fd))
        folder.name = inner
        try:
            with os.scandir(fd) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        folder.pending.append(entry.name)
                    else:
                        with suppress(FileNotFoundError):
                            os.unlink(entry.name, dir_fd=fd)
        except BaseException:
            os.close(fd)
            raise
        return folder

    def leave(folder: _Emptied, above: _Emptied | None) -> None:
        if above:
            with suppress(FileNotFoundError):
                os.rmdir(folder.name, dir_fd=above.fd)

    top = _Emptied(os.dup(parent), "", os.fstat(parent))
    top.pending.append(name)
    walk(top, enter, leave)


def _close(folder: Folder) -> None:
    if folder.fd >= 0:
        os.close(folder.fd)
    folder.fd, folder.path = -1, folder.path if folder.keeps_path else ""


def _reopen(parent: Folder, child: Folder, top: Folder) -> None:
    """Through `..`, or by its path if the child has moved. If it has moved itself, the rest is skipped."""
    parent.path = parent.path or child.path[: parent.path_length]
    for start, route in ((child.fd, ".."), (top.fd, parent.path[top.path_length + 1 :])):
        try:
            fd = open_folder(start, route)
        except OSError:
            continue
        if os.path.samestat(os.fstat(fd), parent.stat):
            parent.fd = fd
            return
        os.close(fd)
    parent.pending.clear()
