"""Finding a draft's commits, and bringing them into the owner's repository. No git ever runs in the draft."""

import functools
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence

from agentuser.copies.store import compare, snapshot_store
from agentuser.copies.store.snapshots import Snapshot
from agentuser.errors import Error
from agentuser.git import repository
from agentuser.git.branches import Branches
from agentuser.git.refs import head_commit
from agentuser.git.repository import Repository
from agentuser.linux import files, opening

_OBJECTS = ".git/objects/"
_MAX_BRANCHES = 100


def waiting(now: Snapshot, start: Mapping[str, str], taken: Sequence[str]) -> dict[str, str]:
    """The commits that the owner has not got, by what follows `agent/NAME` in the branch for each."""
    if not start:
        return {}
    refs, known = compare.refs(now, ".git"), {*start.values(), *taken, ""}
    found = {} if (tip := head_commit(refs)) in known else {"": tip}
    for name, value in sorted(refs.items()):
        if name.startswith(("refs/heads/", "refs/stash")) and value not in known and value != tip:
            found["+" + re.sub(r"[^\w-]", "-", name.split("/", 2)[-1], flags=re.ASCII)[:80]] = value
    return dict(list(found.items())[:_MAX_BRANCHES])


def branches_of(root: str) -> Branches:
    """Those of the owner's project."""
    found = opening.lstat(f"{root}/.git")
    if found is None or not stat.S_ISDIR(found.st_mode):
        raise Error("the project has no git folder any more")
    return Branches(Repository(f"{root}/.git"))


def fetch(git: Branches, tree: int, base: Snapshot, now: Snapshot, tips: Sequence[str], key: str) -> None:
    """Bring commits from the draft at `tree` into the owner's repository.

    The draft's new object files are enough, unless the owner has pruned some of the old ones since.
    """
    every = list(_object_files(now))
    for paths in ([path for path in every if not base.get(_OBJECTS + path)], every):
        if git.receive(tips, functools.partial(_copy_objects, tree, paths), key):
            return
    raise Error("they are damaged or incomplete in the draft")


def _object_files(now: Snapshot) -> Iterator[str]:
    for folder in now.folders:
        for name, entry in now.entries(folder).items() if folder.startswith(_OBJECTS) else ():
            path = f"{folder[len(_OBJECTS) :]}/{name}"
            if entry.is_file and repository.is_object_file(path):
                yield path


def _copy_objects(tree: int, paths: Sequence[str], target: str) -> None:
    for path in paths:
        try:
            fd = files.open_exact(_OBJECTS + path, os.O_RDONLY | os.O_NONBLOCK, dir_fd=tree)
        except OSError:
            continue  # then git finds it missing
        try:
            if stat.S_ISREG((found := os.fstat(fd)).st_mode):
                os.makedirs(f"{target}/{os.path.dirname(path)}", exist_ok=True)
                with open(f"{target}/{path}", "wb") as copy:
                    snapshot_store.copy_range(fd, 0, copy.fileno(), 0, found.st_size)
        finally:
            os.close(fd)
