"""Questions about the commits and files in a git folder whose config is the owner's or our own."""

import hashlib
import os
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from agentuser.git import program

PATIENCE = 600.0

_MAX_OUTPUT = 256 << 20


class TreeEntry(NamedTuple):
    mode: int
    id: str


class EntryChange(NamedTuple):
    old: TreeEntry | None
    new: TreeEntry | None


def blob_id(size: int, chunks: Iterable[bytes], like: str) -> str:
    """The id that git gives this content, by the hash that made the id `like`."""
    digest = hashlib.new("sha256" if is_sha256(like) else "sha1", b"blob %d\0" % size, usedforsecurity=False)
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def is_sha256(object_id: str) -> bool:
    return len(object_id) == 64


def lines(values: Iterable[str]) -> str:
    return "".join(f"{value}\n" for value in values)


class Objects:
    """Where a commit is asked for, the empty text stands for the time before the first."""

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def commit(self, name: str) -> str:
        return self._ask("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}") or ""

    def is_ancestor(self, older: str, newer: str) -> bool:
        if older in ("", newer):
            return True
        return bool(newer) and self._ask("merge-base", "--is-ancestor", older, newer) is not None

    def count(self, old: str, new: str) -> int:
        """How many commits `new` has that `old` lacks."""
        return int(self._ask("rev-list", "--count", new, "--not", *filter(None, [old])) or 0)

    def holds(self, tips: Sequence[str], whole: Sequence[str]) -> bool:
        """Whether it has these objects, with all that they lead to. Those in `whole` are known to have."""
        given = lines([*tips, *(f"^{one}" for one in whole)])
        return self._ask("rev-list", "--objects", "--quiet", "--stdin", given=given) is not None

    def changes(self, old: str, new: str) -> dict[str, EntryChange] | None:
        """By path. None if git cannot tell."""
        said = self._ask("diff-tree", "-r", "-z", "--no-renames", *map(self._or_empty_tree, (old, new)))
        return None if said is None else dict(self._parse_changes(said))

    def blob(self, object_id: str) -> bytes | None:
        return program.output(self.folder, ("cat-file", "blob", object_id), b"", PATIENCE, _MAX_OUTPUT)

    def _parse_changes(self, said: str) -> Iterable[tuple[str, EntryChange]]:
        """Of git's raw diff format. A merge has a colon, a mode and an id for each of its parents."""
        fields = said.split("\0")
        for facts, path in zip(fields[::2], fields[1::2], strict=False):
            words, sides = facts.lstrip(":").split(), facts.count(":") + 1
            old, new = (TreeEntry(int(words[side], 8), words[sides + side]) for side in (0, sides - 1))
            yield path, EntryChange(old if old.mode else None, new if new.mode else None)

    def _or_empty_tree(self, commit: str) -> str:
        return commit or self._ask("hash-object", "-t", "tree", "--stdin") or ""

    def _ask(self, *words: str, given: str = "", codes: Container[int] = (0,)) -> str | None:
        said = program.output(self.folder, words, os.fsencode(given), PATIENCE, _MAX_OUTPUT, codes)
        return None if said is None else os.fsdecode(said).removesuffix("\n")
