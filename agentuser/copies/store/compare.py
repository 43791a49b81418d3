"""What differs between two snapshots. A file that became a folder is one deletion and one addition."""

from collections.abc import Iterator
from typing import NamedTuple

from agentuser.copies.store.snapshots import ENTRIES, OWN, FileEntry, Snapshot
from agentuser.copies.store.tree_paths import join, upwards, within
from agentuser.git import repository
from agentuser.git.index import Index
from agentuser.git.refs import read as read_refs

MAX_INDEX = 64 << 20

_MAX_WITH_HOLES = 64 << 20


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
        or before.folders[folder][ENTRIES] != after.folders[folder][ENTRIES]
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
    return one.mode == other.mode and one.xattrs == other.xattrs and same_content(left, one, right, other)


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
    if one.extents != other.extents:  # reading all the holes of a huge file could take days
        return one.size <= _MAX_WITH_HOLES and all(map(bytes.__eq__, left.chunks(one), right.chunks(other)))
    if one.digest != other.digest and min(one.digest, other.digest) >= 0:
        return False
    # An agent can forge a digest, so equal ones decide only where a copy is damaged.
    return all(map(bytes.__eq__, left.stored(one), right.stored(other))) or (
        one.digest == other.digest >= 0 and not (left.is_intact(one) and right.is_intact(other))
    )


class GitFolders:
    """The git folders of some snapshots."""

    def __init__(self, *taken: Snapshot) -> None:
        self.folders = {folder for snapshot in taken for folder in snapshot.repositories}

    def split(self, path: str) -> tuple[str, str] | None:
        """For a path that is git's: the innermost git folder that it belongs to, and the path inside it."""
        for above in (*upwards(path), ""):
            if above in self.folders and repository.is_gits_own(
                above, inner := path[len(above) :].lstrip("/")
            ):
                return above, inner
        return None


def only_refreshed(before: Snapshot, after: Snapshot, path: str) -> bool:
    """For a path in a git folder: whether it is an index that stages the same in both snapshots."""
    git, _, name = path.rpartition("/")
    try:
        return name == "index" and _index(before, git).stages_the_same(_index(after, git))
    except ValueError:
        return False


def _index(snapshot: Snapshot, git: str) -> Index:
    def read(name: str) -> bytes:
        if not (content := snapshot.read(snapshot.get(join(git, name)), MAX_INDEX)):
            raise ValueError(f"the snapshot does not hold {name}")
        return content

    return Index(("index", *snapshot.entries(git)), read)


def refs(snapshot: Snapshot, git: str) -> dict[str, str]:
    """Those of one git folder, as `git.refs.read` gives them."""

    def text_of(name: str, most: int) -> str:
        return (snapshot.read(snapshot.get(join(git, name)), most) or b"").decode(errors="surrogateescape")

    top = join(git, "refs")
    folders = [folder for folder in snapshot.folders if within(folder, top)]
    loose = [f"refs{one[len(top) :]}/{name}" for one in folders for name in snapshot.entries(one) if name]
    return read_refs(loose, text_of)
