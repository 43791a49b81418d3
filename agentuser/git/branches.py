"""Moving the refs of one of the owner's repositories.

Only plumbing is run, so no file of the work tree is written and no hook runs.
"""

import glob
import itertools
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from agentuser.errors import Error
from agentuser.git import program
from agentuser.git.objects import Objects, lines
from agentuser.git.repository import Repository
from agentuser.linux import files, opening
from agentuser.model.owner import Owner

_LOCK_TIME = 10.0  # within which git takes a lock that it is asked to
_LOCKED = ("index", "HEAD", "reftable/tables.list", "refs/agent/*", "refs/*/agent/*")
_UNDER_WAY = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "rebase-merge", "rebase-apply")


def create(top: str, branch: str, is_sha256: bool, shallow: Sequence[str]) -> None:
    """Make an empty repository in a folder, with no hooks and with git's default config.

    For a shallow clone, `shallow` has the commits whose parents it will lack.
    """
    options = ("--quiet", "--template=", f"--object-format={'sha256' if is_sha256 else 'sha1'}")
    if Repository(f"{top}/.git").ask("init", *options, f"--initial-branch={branch}") is None:
        raise Error(f"git cannot make a repository in {top}")
    if shallow:
        fd = files.open_exact(f"{top}/.git")
        try:
            with open(
                os.open("shallow", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=fd), "w"
            ) as file:
                file.write(lines(shallow))
        finally:
            os.close(fd)


class Branches(Objects):
    def __init__(self, git: Repository) -> None:
        super().__init__(git.folder)
        self.common = git.common()

    def refs(self) -> dict[str, str]:
        """Each ref with its object."""
        if (said := self._ask("for-each-ref", "--format=%(refname) %(objectname)")) is None:
            raise Error(
                f"git cannot read {self.folder}" if program.is_installed() else "git is not installed"
            )
        return dict(line.rpartition(" ")[::2] for line in said.split("\n") if line)

    def tips(self) -> list[str]:
        """The objects that its refs and HEAD name."""
        return sorted({*self.refs().values(), self.commit("HEAD")} - {""})

    def current(self) -> str:
        """The ref that HEAD names. Empty if HEAD is detached."""
        return self._ask("symbolic-ref", "--quiet", "HEAD") or ""

    def checked_out(self) -> set[str]:
        listed = (self._ask("worktree", "list", "--porcelain") or "").split("\n")
        return {line.removeprefix("branch ") for line in listed if line.startswith("branch ")}

    def is_busy(self) -> bool:
        """Whether the owner is in the middle of a merge, a rebase or the like."""
        return any(os.path.lexists(f"{self.folder}/{name}") for name in _UNDER_WAY)

    def setting(self, name: str) -> str:
        """From the repository's own config."""
        return self._ask("config", name) or ""

    def author(self, owner: Owner) -> tuple[str, str]:
        """The name and the address under which the owner commits here."""

        def look_up(name: str) -> str:
            paths = (f"{owner.home}/.gitconfig", f"{owner.home}/.config/git/config")
            found = (self._ask("config", "--includes", "--file", path, name) for path in paths)
            return self.setting(name) or next(filter(None, found), "")

        return look_up("user.name") or owner.name, look_up("user.email") or f"{owner.name}@{os.uname()[1]}"

    def move(self, moves: Mapping[str, tuple[str, str]], why: str) -> bool:
        """Move each ref from its old object, if it had one, to its new one: all of them or none."""
        given = lines(f"update {ref} {new} {old or '0' * len(new)}" for ref, (old, new) in moves.items())
        return self._ask("update-ref", "--create-reflog", "-m", why, "--stdin", given=given) is not None

    def stage(self, old: str, new: str, dry_run: bool = False) -> bool:
        """Move the index from one commit to the other, and no file. What the owner has staged stays."""
        options = ("-m", "-i", *["--dry-run"] * dry_run)
        return self._ask("read-tree", *options, *map(self._or_empty_tree, (old, new))) is not None

    def begin_merge(self, theirs: str, message: str, conflicts: Mapping[str, Sequence[str]]) -> bool:
        """Leave git as a `git merge` with conflicts does. `conflicts` has each path's stages."""
        folder = files.open_exact(self.folder)
        try:
            for name, text in (("MERGE_MSG", message), ("MERGE_HEAD", theirs)):
                with suppress(FileNotFoundError):
                    os.unlink(name, dir_fd=folder)
                with open(
                    os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "w"
                ) as file:
                    file.write(f"{text}\n")
        finally:
            os.close(folder)
        removals = [f"0 {'0' * len(theirs)}\t{path}" for path in conflicts]
        given = "".join(f"{line}\0" for line in itertools.chain(removals, *conflicts.values()))
        return self._ask("update-index", "-z", "--index-info", given=given) is not None

    def clear_locks(self, taken: float) -> None:
        """Remove the locks of a git that was started at the time `taken`, and was killed with its caller."""
        patterns = (*_LOCKED, glob.escape(self.current() or "HEAD"))
        for folder in {self.folder, self.common}:
            for name in (name for one in patterns for name in glob.glob(f"{one}.lock", root_dir=folder)):
                found = opening.lstat(path := f"{folder}/{name}")
                if found and -1 < found.st_mtime - taken < _LOCK_TIME:
                    time.sleep(min(max(found.st_mtime + 1 - time.time(), 0), 1))  # a live git is done by then
                    if (again := opening.lstat(path)) and again.st_mtime_ns == found.st_mtime_ns:
                        os.unlink(path)
