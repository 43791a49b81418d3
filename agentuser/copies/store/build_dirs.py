"""Which folders hold only dependencies or build output."""

import functools
import os
import stat
from collections.abc import Collection

from agentuser import layout
from agentuser.git import gitindex
from agentuser.linux import files
from agentuser.model import names, tomlfile

_MAX_SHARED = 8  # parts of a split index


@functools.cache
def lists() -> dict[str, frozenset[str]]:
    path = f"{layout.DATA_DIR}/left_out.toml"
    with open(path, "rb") as file:
        return {key: frozenset(value) for key, value in tomlfile.parse(file.read(), path).items()}


def looks_rebuilt(name: str, holds: Collection[str]) -> bool:
    known = lists()
    return name in known["names"] or (
        not known["markers"].isdisjoint(holds) and known["sources"].isdisjoint(holds)
    )


class Tracked:
    """The folders in which one repository tracks a file. Its index is read at the first question."""

    def __init__(self, fd: int, top: str) -> None:
        self._fd, self._top = fd, top  # the working tree, which stays open meanwhile
        self._indexes: list[bytes] | None = None
        self._folders: set[bytes] | None = None
        self._mentioned: dict[bytes, bool] = {}

    def holds(self, path: str) -> bool:
        """For an absolute path. Where the index makes no sense, every folder may be tracked."""
        relative = os.fsencode(path[len(self._top) + 1 :])
        try:
            if self._indexes is None:
                self._indexes = self._read()
            if not self._mentions(relative.rpartition(b"/")[2], self._indexes):
                return False
            if self._folders is None:
                self._folders = _folders(self._indexes)
        except (OSError, ValueError):
            return True
        return relative in self._folders

    def _mentions(self, name: bytes, indexes: list[bytes]) -> bool:
        """A quick way to rule a name out, in the versions that spell out each path."""
        if name not in self._mentioned:
            self._mentioned[name] = any(raw[7:8] == b"\4" or name in raw for raw in indexes)
        return self._mentioned[name]

    def _read(self) -> list[bytes]:
        try:
            pointer = _read(self._fd, ".git", 4096)  # a worktree's or a submodule's
            place = os.fsdecode(pointer).removeprefix("gitdir: ").rstrip("\n") or ".git"
            folder = os.open(place, os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._fd)
        except FileNotFoundError:
            return []
        try:
            present = os.listdir(folder)
            parts = [name for name in present if name.startswith("sharedindex.")][:_MAX_SHARED]
            return [
                _read(folder, name, gitindex.MAX_SIZE) for name in ["index"] * ("index" in present) + parts
            ]
        finally:
            os.close(folder)


def repository_above(path: str) -> str | None:
    return next((above for above in names.ancestors(path) if os.path.lexists(f"{above}/.git")), None)


def _read(folder: int, name: str, most: int) -> bytes:
    """Nothing, unless it is a regular file."""
    fd = files.open_exact(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        found = os.fstat(fd)
        return os.read(fd, min(found.st_size, most)) if stat.S_ISREG(found.st_mode) else b""
    finally:
        os.close(fd)


def _folders(indexes: list[bytes]) -> set[bytes]:
    found: set[bytes] = set()
    for raw in indexes:
        for path, staged in gitindex.entries(raw, gitindex.hash_size(raw)):
            if staged[2] >> 4 == 0o16:  # a submodule
                found.add(path)
            while (path := path.rpartition(b"/")[0]) and path not in found:
                found.add(path)
    return found
