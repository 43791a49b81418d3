"""The repositories in a draft, and their refs that the owner lacks. No git ever runs in the draft."""

import os
import posixpath
from collections.abc import Collection, Iterator
from typing import TypedDict

from agentuser.copies.store.snapshots import FILES, SUBFOLDERS, Snapshot
from agentuser.copies.store.tree_paths import absolute, join
from agentuser.git import refs, repository
from agentuser.git.refs import STASH, head_commit, is_object
from agentuser.model import names

HEAD = "HEAD"
WORKTREE = "worktrees/"  # in front of a linked worktree's name, as the key of its detached HEAD

_FETCHED = ("refs/remotes/", "refs/prefetch/")  # a fetch makes these again
_AUTOSTASHES = ("MERGE_AUTOSTASH", "rebase-merge/autostash", "rebase-apply/autostash")
_ANNEX = "annex/objects"
_MAX_REFS = 5000
_MAX_SHALLOW = 1 << 20  # bytes


class RepositoryNotes(TypedDict):
    branch: str  # the owner's, which the draft's commits are merged into; empty for a detached HEAD
    merged: str  # the draft's latest commit that this branch has got
    arrived: dict[
        str, tuple[str, str]
    ]  # for a key of `DraftRepository.refs`: the owner's ref, and its object
    committed: str  # names a snapshot of the files that the owner has got on a branch that is not merged


class DraftRepository:
    """`git` is its git folder's path in the draft, and `top` that of its work tree, if it has one.

    `refs` has an object for each ref's name, for HEAD, for each stash and for each detached worktree.
    `problem` says why not all that the agent made there can be brought.
    """

    def __init__(
        self, base: Snapshot, now: Snapshot, git: str, top: str | None, taken: Collection[str]
    ) -> None:
        self.git, self.top, self.problem = git, top, ""
        self.is_new = git not in base.repositories
        self.start: dict[str, str] = {}
        self.refs: dict[str, str] = {}
        self.branch = began_on = ""  # the one that the agent is on, and the one that it began on
        self.fetched: list[str] = []  # the objects of its remote-tracking branches
        self.shallow: list[str] = []  # in a new shallow clone, the commits whose parents it lacks
        try:
            if self.is_new:
                self.shallow = list(filter(is_object, _text(now, join(git, "shallow"), _MAX_SHALLOW).split()))
            began_on, self.start, _ = _read(base, git)
            self.branch, self.refs, self.fetched = _read(now, git)
        except ValueError as error:
            self.problem = f"its refs cannot be read: {error}"
        if any(folder not in base.folders for folder in beneath(now, join(git, _ANNEX))):
            self.problem = "the content of files in git-annex cannot be brought"
        # Before refs were noted one by one, `taken` alone said which commits had arrived.
        arrived = {key: ("", value) for key, value in self.refs.items() if value in taken}
        self.notes = RepositoryNotes(
            branch=began_on, merged=self.start.get(HEAD, ""), arrived=arrived, committed=""
        )
        if sum(self.start.get(key) != value for key, value in self.refs.items()) > _MAX_REFS:
            self.problem = f"it has over {_MAX_REFS:,} new refs"

    @property
    def tip(self) -> str:
        """Empty before its first commit."""
        return self.refs.get(HEAD, "")

    @property
    def place(self) -> str:
        """The path by which the owner names it."""
        return self.git if self.top is None else join(self.top, ".git")

    @property
    def has_moved(self) -> bool:
        """Whether its HEAD is at another commit than the one that the owner's branch has got."""
        return self.tip not in ("", self.notes["merged"])

    def waiting(self) -> dict[str, str]:
        """Those of `refs` that the agent has made or moved, and that have not arrived. HEAD comes first."""
        arrived, merged = self.notes["arrived"], self.notes["merged"]

        def is_waiting(key: str, value: str) -> bool:
            if value == self.start.get(key) or (key in arrived and arrived[key][1] == value):
                return False
            if key.startswith(WORKTREE):
                return value not in (merged, *self.start.values())
            is_main_line = key in (HEAD, self.notes["branch"])
            return not (is_main_line and value == merged) and key != self.branch  # which comes as HEAD

        return {key: value for key, value in self.refs.items() if is_waiting(key, value)}


def find(root: str, base: Snapshot, now: Snapshot, taken: Collection[str]) -> list[DraftRepository]:
    """Each before those inside it. A bare repository is none of them: its files come as files."""
    folders = [
        git for git in now.repositories if repository.is_dot_git(git) and not now.holds(git, "commondir")
    ]
    tops = {git: git.rpartition("/")[0] for git in folders if git.rpartition("/")[2] == ".git"}
    for top, named in gitfiles(root, now) if len(tops) < len(folders) else ():
        if names.inside(named, root):
            tops.setdefault(named[len(root) + 1 :], top)
    found = (DraftRepository(base, now, git, tops.get(git), taken) for git in folders)
    return sorted(found, key=lambda one: (one.top is None, one.top or ""))


def gitfiles(root: str, snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    """Each work tree whose `.git` is a file, and the absolute path of the git folder that this names."""
    for top, record in snapshot.folders.items():
        if "/.git/" in f"/{record[FILES]}/" and not repository.is_dot_git(top):
            content = snapshot.read(snapshot.get(join(top, ".git")), repository.MAX_POINTER)
            if named := repository.parse_gitfile(content or b""):
                yield top, posixpath.normpath(os.path.join(absolute(root, top), named))


def beneath(snapshot: Snapshot, top: str) -> Iterator[str]:
    """A folder in a git folder, and all the folders in it."""
    pending = [top]
    while pending:
        if (folder := pending.pop()) in snapshot.folders:
            pending += [join(folder, name) for name in snapshot.folders[folder][SUBFOLDERS]]
            yield folder


def _read(snapshot: Snapshot, git: str) -> tuple[str, dict[str, str], list[str]]:
    """The current branch, the refs, and what was fetched."""
    found = _refs_in(snapshot, git)
    branch, tip = found.get(HEAD, ""), head_commit(found)
    kept = {HEAD: tip} if tip else {}
    stashes = [value for name, value in found.items() if name.partition("@{")[0] == STASH]
    stashes += filter(is_object, (_text(snapshot, join(git, name), 100).strip() for name in _AUTOSTASHES))
    for name, value in sorted(found.items()):
        if name != HEAD and name.partition("@{")[0] != STASH and not name.startswith(_FETCHED):
            kept[name] = value
    kept |= {f"{STASH}@{{{value}}}": value for value in stashes}  # by id, since their numbers shift
    linked = join(git, "worktrees")
    for name in snapshot.folders[linked][SUBFOLDERS] if linked in snapshot.folders else ():
        if is_object(head := _refs_in(snapshot, join(linked, name)).get(HEAD, "")):
            kept[WORKTREE + name] = head
    fetched = [value for name, value in found.items() if name.startswith(_FETCHED)]
    return "" if is_object(branch) else branch, kept, fetched


def _refs_in(snapshot: Snapshot, git: str) -> dict[str, str]:
    top = join(git, "refs")
    folders = beneath(snapshot, top)
    loose = [f"refs{one[len(top) :]}/{name}" for one in folders for name in snapshot.entries(one) if name]
    return refs.read_all(loose, lambda name, most: _text(snapshot, join(git, name), most))


def _text(snapshot: Snapshot, path: str, most: int) -> str:
    """Empty for a missing file. One that is there but cannot be read may be all that names a commit."""
    if (entry := snapshot.get(path)) is None:
        return ""
    if (content := snapshot.read(entry, most)) is None:
        raise ValueError(f"{path} is {entry.left_out or 'too large, or no regular file'}")
    return content.decode(errors="surrogateescape")
