"""Which folders hold only dependencies or build output."""

import functools
import os
import stat
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING

from agentuser import layout
from agentuser.copies.store.snapshots import Snapshot
from agentuser.copies.store.tree_paths import absolute
from agentuser.git import ignore
from agentuser.linux import files
from agentuser.model import names, tomlfile

if TYPE_CHECKING:
    from agentuser.git.index import TrackedFolders


@functools.cache
def lists() -> dict[str, frozenset[str]]:
    path = f"{layout.DATA_DIR}/left_out.toml"
    with open(path, "rb") as file:
        return {key: frozenset(value) for key, value in tomlfile.parse(file.read(), path).items()}


def is_build_dir(name: str, holds: Collection[str], is_ignored: Callable[[], bool] | None = None) -> bool:
    """By its name, or by a marker among the names that it holds.

    Without `is_ignored`, the answer for a name such as `build` is only that it may be one.
    """
    known = lists()
    if name in known["names"] or (
        not known["markers"].isdisjoint(holds) and known["sources"].isdisjoint(holds)
    ):
        return True
    return name in known["names_if_ignored"] and (is_ignored is None or is_ignored())


class BuildDirs:
    """The whole rule, for the folders of one tree, which is open as `top`. A draft's is not at `root`.

    An agent can edit an ignore file. So once one has been at work, those of the snapshot `before` count.
    """

    def __init__(self, root: str, top: int, before: Snapshot | None) -> None:
        self._root, self._top, self._before = root, top, before
        self._tracked: dict[str, TrackedFolders] = {}  # by the top of a work tree

    def has(self, path: str, holds: Collection[str], work_tree: str | None) -> bool:
        """`work_tree` is the absolute path of the top of the innermost one around the folder."""
        return is_build_dir(
            path.rpartition("/")[2],
            holds,
            lambda: work_tree is not None and ignore.names_folder(self._ignore_files(path, work_tree)),
        ) and not self.is_tracked(path, work_tree)

    def is_tracked(self, path: str, work_tree: str | None) -> bool:
        """Whether git tracks a file in the folder."""
        if work_tree is None:
            return False
        if work_tree not in self._tracked:
            from agentuser.git.index import TrackedFolders  # only a tree with build output needs it

            self._tracked = {top: one for top, one in self._tracked.items() if names.inside(work_tree, top)}
            self._tracked[work_tree] = TrackedFolders(self._from_top(work_tree), self._top)
        return self._tracked[work_tree].holds(absolute(self._root, path)[len(work_tree) + 1 :])

    def _ignore_files(self, path: str, work_tree: str) -> Iterator[tuple[str, bytes]]:
        folder = absolute(self._root, path)
        yield folder[len(work_tree) + 1 :], self._read(f"{work_tree}/.git/info/exclude")
        for above in reversed([one for one in names.ancestors(folder) if names.inside(one, work_tree)]):
            yield folder[len(above) + 1 :], self._read(f"{above}/.gitignore")

    def _read(self, path: str) -> bytes:
        if self._before and names.inside(path, self._root):
            return self._before.read(self._before.get(self._from_top(path)), ignore.MAX_SIZE) or b""
        try:
            flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
            with open(files.open_exact(self._from_top(path), flags, dir_fd=self._top), "rb", 0) as file:
                found = os.fstat(file.fileno())
                return (
                    file.read() if stat.S_ISREG(found.st_mode) and found.st_size <= ignore.MAX_SIZE else b""
                )
        except OSError:
            return b""

    def _from_top(self, path: str) -> str:
        """A path outside the tree stays absolute."""
        return path[len(self._root) + 1 :] if names.inside(path, self._root) else path
