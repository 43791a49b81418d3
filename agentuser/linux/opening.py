"""The one way to open a user's path. All of this runs with the owner's credentials."""

import errno
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from agentuser.linux import files, inodes

_MAX_LINKS, _PATH_MAX = 40, 4096  # as the kernel has them


def open_path(path: str) -> int:
    """An O_PATH descriptor, reached through no symlink. A final symlink is opened as itself."""
    return files.open_exact(path, os.O_PATH | os.O_NOFOLLOW)


def lstat(path: str) -> os.stat_result | None:
    try:
        fd = open_path(path)
    except OSError:
        return None
    try:
        return os.fstat(fd)
    finally:
        os.close(fd)


def is_gone(path: str) -> bool:
    """False for what is only out of reach."""
    try:
        os.close(open_path(path))
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
    return False


def identity(path: str) -> str:
    """Empty when the path cannot be reached."""
    try:
        fd = open_path(path)
    except OSError:
        return ""
    try:
        return inodes.identity(fd)
    finally:
        os.close(fd)


class PathStep(NamedTuple):
    """One name that the kernel looks up on its way along a path."""

    path: str  # with no symlink before its last name; "" is the root
    is_link: bool


def resolve(
    path: str, root: int | None = None, readlink: Callable[[str], str] | None = None
) -> list[PathStep]:
    """Each step on the way to an absolute path, through every symlink. The last is where it leads.

    Names that are missing are taken as written. With `root`, the path is looked up under that open folder.
    With `readlink`, it is looked up in whatever that reads. Raises OSError (ELOOP) where the kernel would.
    """
    steps, reached, pending, links = [], "", path.split("/")[::-1], 0
    while pending:
        here = os.path.normpath(f"{reached}/{pending.pop() or '.'}").rstrip("/")
        try:
            target = (
                readlink(here) if readlink else os.readlink(here if root is None else here[1:], dir_fd=root)
            )
        except (OSError, ValueError):
            steps.append(PathStep(here, False))
            reached = here
            continue
        if (links := links + 1) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
        steps.append(PathStep(here, True))
        reached = "" if target.startswith("/") else reached
        pending += target.split("/")[::-1]
    return steps


def real_path_inside(path: str, folder: str) -> str | None:
    """Where a path that an agent may have chosen ends, after every symlink, if that is in the folder."""
    try:
        real = os.path.realpath(path) if len(path) <= _PATH_MAX else ""
    except (OSError, RecursionError, ValueError):
        return None
    return real if f"{real}/".startswith(folder.rstrip("/") + "/") else None


def spellings(path: str) -> list[str]:
    """A granted folder may have been replaced by a symlink, so the path as it is written comes first."""
    folder, name = os.path.split(path)
    return [os.path.join(os.path.realpath(folder), name), os.path.realpath(path)]


def read_plain(path: str, most: int, anyones: bool = False) -> bytes | None:
    """Through no symlink, all of a regular file: the owner's or one that is open to all, unless `anyones`."""
    try:
        fd = files.open_exact(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return None
    try:
        found = os.fstat(fd)
        is_open = anyones or found.st_uid == os.geteuid() or found.st_mode & stat.S_IROTH
        is_fit = stat.S_ISREG(found.st_mode) and is_open and found.st_size <= most
        return os.read(fd, found.st_size) if is_fit else None
    finally:
        os.close(fd)


# Reading a file that might be anything, without blocking.


MAX_SMALL = 1 << 20


def read_small(path: str) -> bytes | None:
    """A regular file's first bytes, one more than any settings file may have; None if there is none."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        return os.read(fd, MAX_SMALL + 1) if stat.S_ISREG(os.fstat(fd).st_mode) else None
    finally:
        os.close(fd)
