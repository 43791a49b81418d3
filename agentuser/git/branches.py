"""Bringing commits into one of the owner's repositories, and moving its branches.

Only plumbing is run, so no file of the work tree is written and no hook runs.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from agentuser.errors import Error
from agentuser.git import program
from agentuser.git.repository import Repository
from agentuser.linux import opening

_SCRATCH = "/var/tmp"
_PATIENCE = 600.0
_LOCK_TIME = 10.0  # within which git takes a lock that it is asked to


class Branches:
    def __init__(self, git: Repository) -> None:
        self._git, self.folder = git, git.folder

    def current(self) -> str | None:
        """The ref that HEAD names. None if HEAD is detached."""
        return self._ask("symbolic-ref", "--quiet", "HEAD")

    def commit(self, name: str) -> str:
        return self._ask("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}") or ""

    def holds(self, tips: Sequence[str]) -> bool:
        """Whether the repository has these commits, with all that they lead to."""
        given = "".join(f"{tip}^{{commit}}\n" for tip in tips)
        return (
            self._ask("rev-list", "--objects", "--quiet", "--stdin", "--not", "--all", given=given)
            is not None
        )

    def is_ancestor(self, older: str, newer: str) -> bool:
        return self._ask("merge-base", "--is-ancestor", older, newer) is not None

    def checked_out(self) -> set[str]:
        lines = (self._ask("worktree", "list", "--porcelain") or "").split("\n")
        return {line.removeprefix("branch ") for line in lines if line.startswith("branch ")}

    def is_busy(self) -> bool:
        """Whether the owner is in the middle of a merge, a rebase or the like."""
        marks = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")
        return any(os.path.lexists(f"{self.folder}/{name}") for name in marks)

    def changed_paths(self, old: str, new: str) -> list[str] | None:
        said = self._ask(
            "diff-tree", "-r", "-z", "--name-only", "--no-renames", old or self._empty_tree(), new
        )
        return None if said is None else said.split("\0")[:-1]

    def move(self, ref: str, new: str, old: str, why: str) -> bool:
        return self._ask("update-ref", "--create-reflog", "-m", why, ref, new, old) is not None

    def stage(self, old: str, new: str) -> bool:
        """Move the index from one commit to the other, and no file. What the owner has staged stays."""
        return self._ask("read-tree", "-m", "-i", old or self._empty_tree(), new) is not None

    def clear_locks(self, taken: float, refs: Sequence[str]) -> None:
        """Remove the locks of a git that was started at the time `taken`, and was killed with its caller."""
        for name in ("index", "HEAD", *refs):
            found = opening.lstat(path := f"{self.folder}/{name}.lock")
            if found and -1 < found.st_mtime - taken < _LOCK_TIME:
                time.sleep(1)  # a git that is alive is done by then
                if (again := opening.lstat(path)) and again.st_mtime_ns == found.st_mtime_ns:
                    os.unlink(path)

    def receive(self, tips: Sequence[str], copy_objects: Callable[[str], object], key: str) -> bool:
        """Take commits from object files that nobody vouches for. Returns whether they have arrived whole.

        `copy_objects` puts the files into the objects folder of a scratch repository, where they are packed.
        The owner's git takes that pack as it would a stranger's: it names each object by its content, and
        checks every one. `key` names the scratch folder, so that a later call clears what a kill has left.
        """
        with self._scratch(key, is_sha256=len(tips[0]) > 40) as scratch:
            copy_objects(f"{scratch}/objects")
            had = (self._ask("for-each-ref", "--format=^%(objectname)") or "").split()
            given = "\n".join([*tips, *had, ""]).encode()
            words = ("pack-objects", "--revs", "--quiet", f"{scratch}/bundle")
            if not (name := Repository(scratch).ask(*words, given=given, seconds=_PATIENCE)):
                return False
            with open(f"{scratch}/bundle-{name.decode().strip()}.pack", "rb") as pack:
                refusal = program.feed(self.folder, pack.fileno(), "index-pack", "--strict", "--stdin")
        if refusal is not None:
            raise Error(f"git refuses them: {refusal}")
        return self.holds(tips)

    def _ask(self, *words: str, given: str = "") -> str | None:
        said = self._git.ask(*words, given=given.encode(), seconds=_PATIENCE)
        return None if said is None else os.fsdecode(said).removesuffix("\n")

    def _empty_tree(self) -> str:
        return self._ask("hash-object", "-t", "tree", "--stdin") or ""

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
