"""Paths in a copied tree. Those in a snapshot are relative to its top, which is the empty path."""

import os
from collections.abc import Iterator, Sequence

from agentuser.context import Context
from agentuser.errors import usage
from agentuser.model import names
from agentuser.store import copies


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder and name else folder or name


def within(path: str, folder: str) -> bool:
    return not folder or path == folder or path.startswith(folder + "/")


def upwards(path: str) -> Iterator[str]:
    """The path, and each folder above it but the top."""
    while path:
        yield path
        path = path.rpartition("/")[0]


def absolute(top: str, path: str) -> str:
    return f"{top}/{path}" if path else top


def overlap(one: str, other: str) -> bool:
    """For absolute paths: whether either lies in the other."""
    return names.inside(one, other) or names.inside(other, one)


def is_wanted(path: str, asked: Sequence[str]) -> bool:
    """Whether a command that names those absolute paths, or none, covers this one."""
    return not asked or any(names.inside(path, one) for one in asked)


def real_paths(ctx: Context, asked: Sequence[str]) -> list[str]:
    """A command's paths, with symlinks followed only on the way to a tree that has a checkpoint or a draft.

    Inside such a tree, an agent may have made the symlink.
    """
    trees = {row.root for row in copies.checkpoints(ctx.store)} | {
        row.root for row in copies.drafts(ctx.store)
    }
    found = []
    for path in asked:
        if not path.startswith("/"):
            raise usage(f"'{path}' is not an absolute path")
        reached = ""
        for name in path.split("/"):
            is_inside = any(names.inside(reached, tree) for tree in trees)
            reached = (os.path.normpath if is_inside else os.path.realpath)(f"{reached}/{name}").rstrip("/")
        found.append(reached or "/")
    return found
