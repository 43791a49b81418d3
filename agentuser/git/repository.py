"""Recognising a git folder."""

import os
from collections.abc import Callable

# The names by which git tells that a folder is one of its own.
SIGNS = frozenset({"HEAD", "refs", "objects", "commondir"})


def is_git_folder(name: str, has: Callable[[str], bool]) -> bool:
    """By the signs that git goes by, whatever the folder's name. `has` says whether it holds a name.

    The folder that worktrees share needs no HEAD.
    """
    return name.lower() == ".git" or (has("refs") and has("objects")) or (has("commondir") and has("HEAD"))


def entries_of(folder: int) -> Callable[[str], bool]:
    """The `has` of an open folder."""
    return lambda name: os.access(name, os.F_OK, dir_fd=folder, effective_ids=True, follow_symlinks=False)


def parse_gitfile(content: bytes) -> str | None:
    """The git folder that the `.git` file of a worktree or a submodule names. None if it is no such file.

    A relative path starts from the folder that holds the file. As in git, only line ends are taken off.
    """
    key, _, path = content.rstrip(b"\r\n").partition(b": ")
    return os.fsdecode(path) if key == b"gitdir" and path and b"\0" not in path else None
