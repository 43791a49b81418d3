"""Bringing a draft's commits into the owner's repository. No git ever runs in the draft.

Its object files are copied into a repository of our own making and bundled there. The owner's git then
takes the pack as it would a stranger's: it names each object by its content, and checks every one.
"""

import os
import re
import shutil
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from agentuser.copies.store import compare
from agentuser.copies.store import snapshot_store as shelves
from agentuser.copies.store.snapshots import Snapshot
from agentuser.errors import Error
from agentuser.git import program
from agentuser.linux import files, opening

_OBJECT_FILE = re.compile(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]{40,64}\.(?:pack|idx)")
_OBJECTS = ".git/objects/"
_SCRATCH = "/var/tmp"
_PATIENCE = 600.0
_MAX_BRANCHES = 100
_LOCK_TIME = 10.0  # within which git takes a lock that it is asked to


def tip_of(refs: Mapping[str, str]) -> str:
    head = refs.get("HEAD", "")
    return head if compare.is_object(head) else refs.get(head, "")


def waiting(now: Snapshot, start: Mapping[str, str], taken: Sequence[str]) -> dict[str, str]:
    """The commits that the owner has not got, by what follows `agent/NAME` in the branch for each."""
    if not start:
        return {}
    refs, known = compare.refs(now, ".git"), {*start.values(), *taken, ""}
    found = {} if (tip := tip_of(refs)) in known else {"": tip}
    for name, value in sorted(refs.items()):
        if name.startswith(("refs/heads/", "refs/stash")) and value not in known and value != tip:
            found["+" + re.sub(r"[^\w-]", "-", name.split("/", 2)[-1], flags=re.ASCII)[:80]] = value
    return dict(list(found.items())[:_MAX_BRANCHES])


class DraftCommits:
    """The owner's."""

    def __init__(self, root: str) -> None:
        self.folder = f"{root}/.git"
        if not _is_folder(self.folder):
            raise Error("the project has no git folder any more")

    def say(self, *words: str, given: str = "") -> str | None:
        said = program.ask(self.folder, *words, given=given.encode(), seconds=_PATIENCE)
        return None if said is None else os.fsdecode(said).removesuffix("\n")

    def commit(self, name: str) -> str:
        return self.say("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}") or ""

    def holds(self, tips: Sequence[str]) -> bool:
        """With all that they lead to."""
        given = "".join(f"{tip}^{{commit}}\n" for tip in tips)
        return (
            self.say("rev-list", "--objects", "--quiet", "--stdin", "--not", "--all", given=given) is not None
        )

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self.say("merge-base", "--is-ancestor", older, newer) is not None

    def checked_out(self) -> set[str]:
        lines = (self.say("worktree", "list", "--porcelain") or "").split("\n")
        return {line.removeprefix("branch ") for line in lines if line.startswith("branch ")}

    def is_busy(self) -> bool:
        marks = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
        return any(os.path.lexists(f"{self.folder}/{name}") for name in marks)

    def changed_paths(self, old: str, new: str) -> list[str] | None:
        said = self.say(
            "diff-tree", "-r", "-z", "--name-only", "--no-renames", old or self._empty_tree(), new
        )
        return None if said is None else said.split("\0")[:-1]

    def move(self, ref: str, new: str, old: str, why: str) -> bool:
        return self.say("update-ref", "--create-reflog", "-m", why, ref, new, old) is not None

    def stage(self, old: str, new: str) -> bool:
        """The index alone, since the files have been merged already. What the owner has staged stays."""
        return self.say("read-tree", "-m", "-i", old or self._empty_tree(), new) is not None

    def clear_locks(self, taken: float, refs: Sequence[str]) -> None:
        """Those of a git that was killed together with an earlier `accept`."""
        for name in ("index", "HEAD", *refs):
            found = opening.lstat(path := f"{self.folder}/{name}.lock")
            if found and -1 < found.st_mtime - taken < _LOCK_TIME:
                time.sleep(1)  # a git that is alive is done by then
                if (again := opening.lstat(path)) and again.st_mtime_ns == found.st_mtime_ns:
                    os.unlink(path)

    def fetch(self, tree: int, base: Snapshot, now: Snapshot, tips: Sequence[str], key: str) -> None:
        """First with the draft's new object files alone; the owner may have pruned some of the old."""
        for only_new in (True, False):
            with self._scratch(key, is_sha256=len(tips[0]) > 40) as scratch:
                for path in _object_files(now):
                    if not (only_new and base.get(_OBJECTS + path)):
                        _copy_object(tree, path, scratch)
                had = (self.say("for-each-ref", "--format=^%(objectname)") or "").split()
                given = "\n".join([*tips, *had, ""]).encode()
                words = ("pack-objects", "--revs", "--quiet", f"{scratch}/bundle")
                if name := program.ask(scratch, *words, given=given, seconds=_PATIENCE):
                    with open(f"{scratch}/bundle-{name.decode().strip()}.pack", "rb") as pack:
                        refusal = program.feed(
                            self.folder, pack.fileno(), "index-pack", "--strict", "--stdin"
                        )
                    if refusal is not None:
                        raise Error(f"git refuses them: {refusal}")
                    if self.holds(tips):
                        return
        raise Error("they are damaged or incomplete in the draft")

    def _empty_tree(self) -> str:
        return self.say("hash-object", "-t", "tree", "--stdin") or ""

    @contextmanager
    def _scratch(self, key: str, is_sha256: bool) -> Iterator[str]:
        prefix = f"agentuser-{key}-"
        with suppress(OSError):
            for entry in os.scandir(_SCRATCH):  # what a kill has left
                if entry.name.startswith(prefix) and entry.stat(follow_symlinks=False).st_uid == os.geteuid():
                    shutil.rmtree(entry.path)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=_SCRATCH) as scratch:
            os.makedirs(f"{scratch}/objects/info")
            os.mkdir(f"{scratch}/refs")
            config = "[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n" * is_sha256
            contents = {
                "HEAD": b"ref: refs/heads/none\n",
                "config": config.encode(),
                "objects/info/alternates": os.fsencode(f"{self.folder}/objects\n"),
                "shallow": opening.read_small(f"{self.folder}/shallow") or b"",
            }
            for name, content in contents.items():
                with open(f"{scratch}/{name}", "wb") as file:
                    file.write(content)
            yield scratch


def _object_files(now: Snapshot) -> Iterator[str]:
    for folder in now.folders:
        for name, entry in now.entries(folder).items() if folder.startswith(_OBJECTS) else ():
            if entry.is_file and _OBJECT_FILE.fullmatch(path := f"{folder[len(_OBJECTS) :]}/{name}"):
                yield path


def _copy_object(tree: int, path: str, scratch: str) -> None:
    try:
        fd = files.open_exact(_OBJECTS + path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=tree)
    except OSError:
        return  # then git finds it missing
    try:
        if stat.S_ISREG((found := os.fstat(fd)).st_mode):
            os.makedirs(f"{scratch}/objects/{os.path.dirname(path)}", exist_ok=True)
            with open(f"{scratch}/objects/{path}", "wb") as copy:
                shelves.copy_range(fd, 0, copy.fileno(), 0, found.st_size)
    finally:
        os.close(fd)


def _is_folder(path: str) -> bool:
    found = opening.lstat(path)
    return found is not None and stat.S_ISDIR(found.st_mode)
