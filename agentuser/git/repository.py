"""Recognising a git folder, finding a work tree's, and running git on it."""

import os
import re
from collections.abc import Callable

from agentuser.git import program
from agentuser.linux import opening
from agentuser.model import names

# The names by which git tells that a folder is one of its own.
SIGNS = frozenset({"HEAD", "refs", "objects", "commondir"})
CONFIGS = ("config", "config.worktree")  # a git folder's files of settings

MAX_POINTER = 4096  # bytes of a `.git` file; git opens no longer path

_OWN_NAMES = frozenset({"HEAD", "ORIG_HEAD", "FETCH_HEAD", "index", "logs", "objects", "packed-refs", "refs"})
_MAX_TEXT = 64 << 10
_MAX_ALTERNATES = 8


def is_git_folder(name: str, has: Callable[[str], bool]) -> bool:
    """By the signs that git goes by, whatever the folder's name. `has` says whether it holds a name.

    The folder that worktrees share needs no HEAD.
    """
    return name.lower() == ".git" or (has("refs") and has("objects")) or (has("commondir") and has("HEAD"))


def is_repository(name: str, has: Callable[[str], bool]) -> bool:
    """Whether it is a git folder that git would open by itself, which takes a HEAD.

    What runs as the owner is guarded in every git folder. Only in these are the files taken for git's
    history: a project's sources may well have a folder with both `refs` and `objects` in it.
    """
    return is_git_folder(name, has) and (name.lower() == ".git" or has("HEAD"))


def completes_a_repository(name: str, in_git_folder: bool) -> bool:
    """Whether an entry of that name would have git read a config that lies in it, or beside it."""
    return name.lower() == ".git" or (in_git_folder and name.lower() == "head")


def entries_of(folder: int) -> Callable[[str], bool]:
    """The `has` of an open folder."""
    return lambda name: os.access(name, os.F_OK, dir_fd=folder, effective_ids=True, follow_symlinks=False)


def parse_gitfile(content: bytes) -> str | None:
    """The git folder that the `.git` file of a worktree or a submodule names. None if it is no such file.

    A relative path starts from the folder that holds the file. As in git, only line ends are taken off.
    """
    key, _, path = content.rstrip(b"\r\n").partition(b": ")
    return os.fsdecode(path) if key == b"gitdir" and path and b"\0" not in path else None


def is_gits_own(git: str, inner: str) -> bool:
    """Whether the path `inner`, inside the git folder `git`, is git's business and not the project's.

    An agent can make any folder look like a bare repository, so outside `.git` only git's own names count.
    """
    return is_dot_git(git) or inner.partition("/")[0] in _OWN_NAMES


def is_dot_git(git: str) -> bool:
    """Whether a git folder is a work tree's `.git` or lies in one, as a submodule's does."""
    return ".git" in git.split("/")


def is_object_file(path: str) -> bool:
    """For a path inside `objects`: whether it is a loose object, a pack or a pack's index."""
    return bool(re.fullmatch(r"[0-9a-f]{2}/[0-9a-f]{38,62}|pack/pack-[0-9a-f]{40,64}\.(?:pack|idx)", path))


def is_left_by_fetch(inner: str) -> bool:
    """For a path inside a git folder: whether git writes it without changing the owner's own history."""
    return inner in ("FETCH_HEAD", "ORIG_HEAD") or inner.startswith(("refs/remotes", "logs/refs/remotes"))


def is_work_tree(folder: str) -> bool:
    """Whether it is the top of one."""
    return os.path.lexists(f"{folder}/.git")


def work_tree_above(path: str) -> str | None:
    return next(filter(is_work_tree, names.ancestors(path)), None)


def read_text(path: str) -> str:
    """One of git's small files, up to any NUL. Empty if it is missing or no regular file."""
    try:
        return os.fsdecode((opening.read_small(path) or b"")[:_MAX_TEXT].partition(b"\0")[0])
    except OSError:
        return ""


def alternates(objects: str) -> list[str]:
    """The real paths of the object folders that this one borrows from directly."""
    lines = read_text(f"{objects}/info/alternates").splitlines()[:_MAX_ALTERNATES]
    return [os.path.realpath(os.path.join(objects, line)) for line in lines]


class Repository:
    """A git folder on disk. An agent may have written all in it but its config and hooks.

    So a path that one of its files names is only a claim, which the caller must check before it relies on it.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @classmethod
    def of_work_tree(cls, top: str) -> "Repository | None":
        """The owner's `.git` folder there, or the folder that a `.git` file names."""
        if (found := opening.lstat(path := f"{top}/.git")) is None:
            return None
        if (content := opening.read_plain(path, MAX_POINTER)) is None:
            return cls(path) if os.path.isdir(path) and found.st_uid == os.geteuid() else None
        named = parse_gitfile(content)
        return None if named is None else cls(os.path.normpath(os.path.join(top, named)))

    def common(self) -> str:
        """The real path of the folder with its objects and branches: for a linked worktree, the main one."""
        return os.path.realpath(self._named_in("commondir"))

    def gitfile(self) -> str:
        """For the git folder of a linked worktree, the path of that worktree's `.git` file."""
        return os.path.normpath(self._named_in("gitdir"))

    def worktrees(self, most: int) -> list["Repository"]:
        """The git folders of its linked worktrees."""
        try:
            with os.scandir(f"{self.folder}/worktrees") as entries:
                return [Repository(entry.path) for _, entry in zip(range(most), entries, strict=False)]
        except OSError:
            return []

    def object_folders(self) -> list[str]:
        """The real paths of the places from which git reads its objects."""
        objects = f"{self.common()}/objects"
        return [os.path.realpath(objects), os.path.realpath(f"{objects}/pack"), *alternates(objects)]

    def ask(self, *words: str, given: bytes = b"", seconds: float = 10, most: int = 64 << 20) -> bytes | None:
        """Run a plumbing command. None if git is missing, fails, takes too long or prints too much."""
        return program.output(self.folder, words, given, seconds, most)

    def _named_in(self, name: str) -> str:
        return os.path.join(self.folder, read_text(f"{self.folder}/{name}").rstrip("\r\n"))
