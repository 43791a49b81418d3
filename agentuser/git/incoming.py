"""A scratch repository, in which objects that nobody vouches for are checked and merged.

It borrows the objects of one of the owner's repositories, and has a config of our own. So no merge driver
runs, and the owner's repository gets nothing until `deliver`.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from agentuser.errors import Error
from agentuser.git import lfs, program
from agentuser.git.branches import Branches
from agentuser.git.index import SUBMODULE
from agentuser.git.objects import Objects, TreeEntry, lines
from agentuser.linux import opening

_SCRATCH = "/var/tmp"
_SHA256 = b"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n"


class TreeMerge(NamedTuple):
    tree: str  # with conflict markers
    conflicts: dict[str, list[str]]  # by path, its stages as `git update-index --index-info` takes them


@contextmanager
def beside(owners: Branches, key: str, is_sha256: bool) -> Iterator["Incoming"]:
    """`key` names the scratch folder, so that a later call clears what a kill has left."""
    prefix = f"agentuser-{key}-"
    with suppress(OSError):
        for entry in os.scandir(_SCRATCH):
            if entry.name.startswith(prefix) and entry.stat(follow_symlinks=False).st_uid == os.geteuid():
                shutil.rmtree(entry.path)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=_SCRATCH) as scratch:
        os.mkdir(f"{scratch}/refs")
        _write(f"{scratch}/HEAD", b"ref: refs/heads/none\n")
        _write(f"{scratch}/config", _SHA256 * is_sha256)
        _write(f"{scratch}/shallow", opening.read_small(f"{owners.common}/shallow") or b"")
        yield Incoming(scratch, owners)


class Incoming(Objects):
    def __init__(self, folder: str, owners: Branches) -> None:
        super().__init__(folder)
        self._owners, self._had = owners, owners.tips()
        self._empty()

    def take(self, tips: Sequence[str], optional: Sequence[str], copy: Callable[[str], object]) -> bool:
        """Take objects with all that they lead to, and those of `optional` that exist. False if any lack.

        `copy` puts object files into a folder. They are packed, and git then takes that pack as it would a
        stranger's: it names each object by its content, and checks every one.
        """
        if self.holds([*tips, *optional], self._had):
            return True
        copy(f"{self.folder}/objects")
        tips = [*tips, *self._sizes(optional, "commit")]
        pack = self._pack(tips)
        self._empty()
        if pack:
            _feed(self.folder, pack)
        return bool(pack) and self.holds(tips, self._had)

    def deliver(self, tips: Sequence[str]) -> None:
        """Give the owner's repository these objects, with all that they lead to."""
        if not self._owners.holds(tips, self._had):
            if pack := self._pack(tips):
                _feed(self._owners.folder, pack)
            if not self._owners.holds(tips, self._had):
                raise Error("git cannot copy them")
        self._had += tips

    def not_reached(self, commits: Sequence[str], tips: Sequence[str]) -> list[str]:
        """Those of the commits that exist, and to which neither these tips nor the owner's refs lead."""
        present = list(self._sizes(commits, "commit"))
        listed = set(self._new(present, tips).split()) if present else ()
        return [commit for commit in present if commit in listed]

    def submodule_commits(self, tips: Sequence[str]) -> dict[str, list[str]]:
        """For each submodule's path, the commits that the new ones name there."""
        options = ("--stdin", "-r", "-c", "-z", "--raw", "--root", "--no-renames", "--no-commit-id")
        said = self._must("diff-tree", *options, "--no-abbrev", given=self._new(tips) + "\n")
        found: dict[str, list[str]] = {}
        for path, (_, new) in self._parse_changes(said):
            if new and new.mode == SUBMODULE:
                found.setdefault(path, []).append(new.id)
        return found

    def lfs_objects(self, tips: Sequence[str], besides: Sequence[str] = ()) -> set[str]:
        """The Git LFS objects that the new commits point to, but for the commits that `besides` lead to."""
        listed = self._new(tips, besides, "--objects", "--no-object-names").split()
        small = [blob for blob, size in self._sizes(listed, "blob").items() if size <= lfs.MAX_POINTER]
        said, found, at = os.fsencode(self._must("cat-file", "--batch", given=lines(small))), set[str](), 0
        for _ in small:  # each is a line that ends with its size, its content, and a newline
            start = said.index(b"\n", at) + 1
            at = start + int(said[at:start].split()[2]) + 1
            found.update(filter(None, [lfs.pointed_to(said[start : at - 1])]))
        return found

    def merge(self, ours: str, theirs: str) -> TreeMerge | None:
        """None if git cannot merge the two commits."""
        for name, commit in (("ours", ours), ("theirs", theirs)):  # which the conflict markers then say
            _write(f"{self.folder}/refs/{name}", f"{commit}\n".encode())
        words = ("merge-tree", "--write-tree", "--no-messages", "-z", "ours", "theirs")
        if not (said := self._ask(*words, codes=(0, 1))):
            return None
        tree, *stages = said.removesuffix("\0").split("\0")
        if not stages and self._ask(*words) is None:
            return None  # a conflict of no one file, as when both have renamed a folder
        conflicts: dict[str, list[str]] = {}
        for stage in stages:
            conflicts.setdefault(stage.partition("\t")[2], []).append(stage)
        return TreeMerge(tree, conflicts)

    def tree_with(self, tree: str, entries: Mapping[str, TreeEntry | None]) -> str:
        """The tree, with other entries at those paths."""
        gone = TreeEntry(0, "0" * len(tree))
        given = "".join(
            f"{(one or gone).mode:o} {(one or gone).id}\t{path}\0" for path, one in entries.items()
        )
        self._must("read-tree", tree)
        self._must("update-index", "-z", "--index-info", given=given)
        return self._must("write-tree")

    def commit_tree(self, tree: str, parents: Sequence[str], message: str, author: tuple[str, str]) -> str:
        who = ("-c", f"user.name={author[0]}", "-c", f"user.email={author[1]}")
        return self._must(*who, "commit-tree", *(f"-p{one}" for one in parents), "-m", message, tree)

    def _new(self, tips: Sequence[str], besides: Sequence[str] = (), *options: str) -> str:
        known = (*self._had, *self._sizes(besides))
        return self._must(
            "rev-list", *options, "--stdin", given=lines([*tips, *(f"^{one}" for one in known)])
        )

    def _sizes(self, objects: Sequence[str], kind: str = "") -> dict[str, int]:
        """Of those that exist, and are of that kind if one is given."""
        said = self._must("cat-file", "--batch-check", given=lines(objects)) if objects else ""
        found = (words for line in said.split("\n") if len(words := line.split()) == 3)
        return {name: int(size) for name, its_kind, size in found if kind in ("", its_kind)}

    def _pack(self, tips: Sequence[str]) -> str | None:
        """The path of a pack with all that the owner lacks of these objects."""
        given = lines([*tips, *(f"^{one}" for one in self._had)])
        name = self._ask("pack-objects", "--revs", "--quiet", f"{self.folder}/bundle", given=given)
        return name and f"{self.folder}/bundle-{name}.pack"

    def _empty(self) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(f"{self.folder}/objects")
        os.makedirs(f"{self.folder}/objects/info")
        _write(f"{self.folder}/objects/info/alternates", os.fsencode(f"{self._owners.common}/objects\n"))

    def _must(self, *words: str, given: str = "") -> str:
        if (said := self._ask(*words, given=given)) is None:
            raise Error("git cannot read them, or has no room to work in " + _SCRATCH)
        return said


def _feed(folder: str, pack: str) -> None:
    with open(pack, "rb") as file:
        refusal = program.feed(folder, file.fileno(), "index-pack", "--strict", "--stdin")
    os.unlink(pack)
    if refusal is not None:
        raise Error(f"git refuses them: {refusal}")


def _write(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
