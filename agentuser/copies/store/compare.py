"""What differs between two snapshots. A file that became a folder is one deletion and one addition."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from agentuser.copies.store import snapshots
from agentuser.copies.store.snapshots import OWN, FileEntry, Snapshot, join, within
from agentuser.git import gitindex

_MAX_REFS = 16 << 20
_GITS_OWN = frozenset({"HEAD", "ORIG_HEAD", "FETCH_HEAD", "index", "logs", "objects", "packed-refs", "refs"})
_OBJECT = re.compile(r"[0-9a-f]{40}(?:[0-9a-f]{24})?")


class PathChange(NamedTuple):
    path: str
    is_folder: bool
    old: FileEntry | None
    new: FileEntry | None

    @property
    def is_unseen(self) -> bool:
        """One side was not looked into, so only its coming or going is known."""
        return any(entry and not entry.mode for entry in (self.old, self.new))


def changes(before: Snapshot, after: Snapshot, backwards: bool = False) -> Iterator[PathChange]:
    """A folder comes before all that is in it, or `backwards` after it."""
    differing = [
        folder
        for folder in before.folders.keys() | after.folders.keys()
        if folder not in before.folders
        or folder not in after.folders
        or before.folders[folder][5] != after.folders[folder][5]
    ]
    for folder in sorted(differing, reverse=backwards):
        if folder not in before.folders or folder not in after.folders:
            lacking = after if folder in before.folders else before
            if lacking.hidden(folder):
                continue
        old, new = before.entries(folder), after.entries(folder)
        is_unseen = any(OWN in side and not side[OWN].mode for side in (old, new))
        for name in [OWN] if is_unseen else sorted(old.keys() | new.keys(), reverse=backwards):
            one, other = old.get(name), new.get(name)
            if not same(before, one, after, other) and not (one and other and not one.mode):
                yield PathChange(join(folder, name), name == OWN, one, other)


def same(left: Snapshot, one: FileEntry | None, right: Snapshot, other: FileEntry | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.mode == other.mode and same_content(left, one, right, other)


def same_content(left: Snapshot, one: FileEntry, right: Snapshot, other: FileEntry) -> bool:
    """Where a file's content was not kept, its size and time stand in."""
    if not (one.is_file and other.is_file):
        return one.mode >> 12 == other.mode >> 12 and (not one.is_link or one.text == other.text)
    if one.size != other.size:
        return False
    if one.offset < 0 or other.offset < 0:
        return one.mtime == other.mtime
    if left.pack.name == right.pack.name and one.offset == other.offset:
        return True
    return all(map(bytes.__eq__, left.chunks(one), right.chunks(other)))


class Repositories:
    """The git folders of some snapshots."""

    def __init__(self, *taken: Snapshot) -> None:
        self.folders = {folder for snapshot in taken for folder in snapshot.repositories}

    def split(self, path: str) -> tuple[str, str] | None:
        """The innermost git folder that the path belongs to, and the path inside it.

        An agent can make any folder look like a bare repository, so there only git's own names count.
        """
        for above in (*snapshots.upwards(path), ""):
            if above in self.folders:
                inner = path[len(above) :].lstrip("/")
                if ".git" in above.split("/") or inner.partition("/")[0] in _GITS_OWN:
                    return above, inner
        return None


def only_refreshed(before: Snapshot, after: Snapshot, change: PathChange) -> bool:
    """For a path in a git folder: whether it is an index that stages the same as before."""
    return change.path.rpartition("/")[2] == "index" and gitindex.same(
        before.read(change.old, gitindex.MAX_SIZE), after.read(change.new, gitindex.MAX_SIZE)
    )


def refs(snapshot: Snapshot, git: str) -> dict[str, str]:
    """Branches, tags, the stash and HEAD, read from the files. HEAD may have a ref's name as its value."""
    found = {}
    for line in _text(snapshot, join(git, "packed-refs"), _MAX_REFS).splitlines():
        value, _, name = line.partition(" ")
        found[name] = value
    top = join(git, "refs")
    for folder in snapshot.folders:
        for name in snapshot.entries(folder) if within(folder, top) else ():
            if name:
                found[f"refs{folder[len(top) :]}/{name}"] = _text(snapshot, f"{folder}/{name}", 1024).strip()
    wanted = ("refs/heads/", "refs/tags/", "refs/stash")
    found = {name: value for name, value in found.items() if name.startswith(wanted) and is_object(value)}
    head = _text(snapshot, join(git, "HEAD"), 1024).strip().removeprefix("ref: ")
    return found | ({"HEAD": head} if is_object(head) or head.startswith("refs/") else {})


def is_object(value: str) -> bool:
    return _OBJECT.fullmatch(value) is not None


def _text(snapshot: Snapshot, path: str, most: int) -> str:
    return (snapshot.read(snapshot.get(path), most) or b"").decode(errors="surrogateescape")
