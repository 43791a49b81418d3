"""A read-only look for what has changed in a tree, so that a walk can go straight there.

Nothing can be created, linked or renamed in a folder without moving its ctime, which no user can
set. So new names are found by looking at folders alone.
"""

import os
import stat
import time
from collections.abc import Callable, Container
from typing import NamedTuple

from agentuser.linux import descriptors, files, inodes, leases, walker
from agentuser.linux.walker import Folder

# Beneath a longer path, a walk takes everything: keeping a path for each level would take quadratic memory.
MAX_PATH = 4096

MAX_CHANGED = 20_000  # folders; a survey stops noting them here, and a walk must take everything

# An editor saves under a temporary name, closes the file and renames it. So a new file is left alone until
# it has been closed and unchanged for QUIET seconds. Logs and databases stay open, so that ends at age NEW.
QUIET, NEW = 0.03, 1.0
_QUIET_IF_PRIVATE = 0.5  # mkstemp's files are owner-only until their maker has done with them

_CLOCK_REALTIME_COARSE = 5
_COUNTS_SUBFOLDERS = frozenset({inodes.EXT4_SUPER_MAGIC, inodes.XFS_SUPER_MAGIC, inodes.TMPFS_MAGIC})


class Focus(NamedTuple):
    """Limits a walk to folders that are known to have changed."""

    folders: frozenset[str]
    since: float = 0.0  # the owner's ordinary files that are older than this are skipped
    names_only: bool = False  # no folder is walked whole for having had the wrong ACL
    deep: frozenset[str] = frozenset()  # walk all that lies beneath these
    alone: frozenset[str] = frozenset()  # and apply the rules to these, but nothing in them
    indexed: Container[str] | None = None  # if given, a folder that it lacks is new, and walked whole
    until: float = 0.0  # if given, the time at which the watcher looks: see `is_in_flux`


def now() -> float:
    """The clock that stamps files: no later change has an earlier time."""
    return time.clock_gettime(_CLOCK_REALTIME_COARSE)


def newer(stamp: float, since: float) -> bool:
    """Some filesystems keep whole seconds only."""
    return stamp >= since or stamp == int(since)


def is_in_flux(fd: int, found: os.stat_result, moment: float) -> bool:
    """Whether a new file's maker may yet write, chmod or rename it."""
    if found.st_ctime < moment - NEW or inodes.born(fd)[1] / 1e9 < moment - NEW:
        return False
    if found.st_ctime > moment - (QUIET if found.st_mode & 0o077 else _QUIET_IF_PRIVATE):
        return True
    if found.st_uid != os.geteuid() or not stat.S_ISREG(found.st_mode):  # only its owner can ask for a writer
        return False
    try:
        with open(os.open(descriptors.link_to(fd), os.O_RDONLY | os.O_NONBLOCK), "rb", 0) as file:
            return not leases.take(file.fileno())
    except OSError:
        return False


def changed_folders(
    root: str,
    since: float,
    *,
    on_folder: Callable[[Folder], bool] | None = None,
    on_file: Callable[[Folder, os.DirEntry[str]], bool] | None = None,
) -> set[str]:
    """Folders whose entries changed, and the parents of folders that cannot be opened.

    `on_folder` is asked whether to go into each. `on_file` sees all else, and can mark its folder changed.
    """
    changed: set[str] = set()
    try:
        top = files.open_exact(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return changed
    skip_leaves = on_file is None and descriptors.filesystem(top) in _COUNTS_SUBFOLDERS

    def visit(fd: int, path: str) -> Folder | None:
        folder = Folder(fd, path, os.fstat(fd))
        if on_folder and not on_folder(folder):
            os.close(fd)
            return None
        if newer(folder.stat.st_ctime, since):
            changed.add(path)
        if not (skip_leaves and folder.stat.st_nlink == 2):
            with os.scandir(fd) as entries:
                for entry in entries:
                    try:
                        if entry.is_dir(follow_symlinks=False):
                            folder.pending.append(entry.name)
                        elif on_file and on_file(folder, entry):
                            changed.add(path)
                    except OSError:
                        changed.add(path)
        return folder

    def enter(parent: Folder, name: str) -> Folder | None:
        if len(changed) >= MAX_CHANGED:
            return None
        if len(parent.path) > MAX_PATH:
            changed.add(parent.path)
            return None
        try:
            fd = walker.open_folder(parent.fd, name)
        except PermissionError:
            changed.add(parent.path)
            return None
        except OSError:
            return None
        return visit(fd, f"{parent.path}/{name}")

    if first := visit(top, root):
        walker.walk(first, enter)
    return changed
