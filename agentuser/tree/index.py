"""A tree's folders as a walk last left them. One stat of each then shows where names have changed.

Nothing can be created, linked or renamed in a folder without moving its ctime, which no user can set.
"""

import marshal
import os
from typing import NamedTuple

from agentuser.linux import files
from agentuser.store import grants
from agentuser.store.database import Store

MAX_PATH = 1024  # a folder with a longer path is walked whole every time
MAX_SIZE = 32 << 20  # in characters; a larger tree has no index, and is walked whole

UNKNOWN = (0, 0)

Stamps = dict[str, tuple[int, int]]  # a folder's path to its inode number and ctime


class FolderIndex(NamedTuple):
    began: float  # files with an earlier ctime were in line with the grants
    paths: list[bytes]  # relative to the root, and kept as they are given to the kernel
    inodes: list[int]
    times: list[int]


class Difference(NamedTuple):
    changed: set[str]
    replaced: set[str]  # all that they hold is new
    gone: set[str]


def load(store: Store, root: str) -> FolderIndex | None:
    raw = grants.folder_index(store, root)
    try:
        return FolderIndex(*marshal.loads(raw)) if raw else None
    except (ValueError, EOFError, TypeError):  # written by another Python
        return None


def save(store: Store, root: str, began: float, stamps: Stamps | None) -> None:
    if not stamps or sum(map(len, stamps)) > MAX_SIZE:
        grants.set_folder_index(store, root, None)
        return
    paths = [os.fsencode(path[len(root) + 1 :] or ".") for path in stamps]
    inodes, times = ([one[part] for one in stamps.values()] for part in (0, 1))
    raw = marshal.dumps((began, paths, inodes, times), 2)  # later versions keep a table of every number
    del paths, inodes, times  # SQLite makes two more copies
    grants.set_folder_index(store, root, raw)


def still_there(index: FolderIndex, root: str, difference: Difference) -> Stamps:
    paths = (_whole(root, path) for path in index.paths)
    stamps = dict(zip(paths, zip(index.inodes, index.times, strict=True), strict=True))
    for path in difference.replaced | difference.gone:
        stamps.pop(path, None)
    return stamps


def stamp(found: os.stat_result, began: float) -> tuple[int, int]:
    """Where times are in whole seconds, a later change may still get this one."""
    is_vague = found.st_ctime_ns % 10**9 == 0 and found.st_ctime >= began - 2
    return found.st_ino, 0 if is_vague else found.st_ctime_ns


def compare(index: FolderIndex, root: str) -> Difference:
    """A path may lead through a symlink here. That harms nothing, and its folder shows as changed."""
    found = Difference(set(), set(), set())
    top, stat = files.open_exact(root), os.lstat
    try:
        for path, inode, ctime in zip(index.paths, index.inodes, index.times, strict=True):
            try:
                now = stat(path, dir_fd=top)
            except OSError:
                found.gone.add(_whole(root, path))
                continue
            if now.st_ino != inode:
                found.replaced.add(_whole(root, path))
            elif now.st_ctime_ns != ctime:
                found.changed.add(_whole(root, path))
    finally:
        os.close(top)
    return found


def _whole(root: str, path: bytes) -> str:
    return root if path == b"." else f"{root}/{os.fsdecode(path)}"
