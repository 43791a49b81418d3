"""What a comparison amounts to: the changes worth showing, the risky ones, and the branches that moved."""

import itertools
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TypedDict

from agentuser.context import Context
from agentuser.copies.store import compare, snapshots
from agentuser.copies.store.closed import PathKinds
from agentuser.copies.store.compare import GitFolders, PathChange
from agentuser.copies.store.snapshots import (
    FILES,
    Snapshot,
)
from agentuser.copies.store.tree_paths import absolute, join
from agentuser.git import repository
from agentuser.git.refs import is_object
from agentuser.git.repository import Repository
from agentuser.linux import opening
from agentuser.model import budget, guards, names
from agentuser.protocol.copies import Branch
from agentuser.tree import name_lists

MAX_RISKS = 1000  # of each kind
FOUND_BY_COMPARING = ("symlink", "build", "executable")  # handback notes these too, but without comparing

_MAX_TEXT = 256 << 10  # of the risks' paths, which stay in the state file
_MAX_BRANCHES = 1000
_MAX_LOST = 100
_MAX_ASKED = 20  # branches for which git is asked what was lost

Refs = tuple[dict[str, str], dict[str, str]]


class Summary(TypedDict, total=False):
    risks: list[tuple[str, str, str]]  # path, kind and detail
    branches: list[Branch]
    changed: int
    deleted: int
    commits: int
    lost: list[tuple[str, str]]  # what was destroyed and cannot come back, and why


def top_of(root: str, snapshot: Snapshot) -> str:
    return names.parent(root) if snapshot.only else root


def shown(before: Snapshot, after: Snapshot) -> Iterator[PathChange]:
    """The changes to list: not git's own files, nor a folder that only came or went with its contents."""
    repositories = GitFolders(before, after)
    parents = [{folder.rpartition("/")[0] for folder in side.folders if folder} for side in (before, after)]
    for change in compare.changes(before, after):
        inside = repositories.split(change.path)
        if inside and not (change.is_folder and not inside[1] and (not change.old or not change.new)):
            continue
        if change.is_folder and not (change.old and change.new) and not inside:
            record = (before if change.old else after).folders[change.path]
            if record[FILES] or change.path in parents[not change.old]:
                continue
        if not (change.new and change.new.left_out == snapshots.CLOSED and not change.old):
            yield change


def of_session(
    ctx: Context,
    root: str,
    before: Snapshot,
    after: Snapshot,
    findings: Sequence[tuple[str, str, str]],
    asks_git: bool = True,
    refs: Mapping[str, Refs] | None = None,
    others_commits: Collection[str] = (),
) -> tuple[int, Summary]:
    """The number of changes that an undo could take back, and what `review` and `run` say of them.

    `refs` has those of a git folder without the session's changes and with them, where its files do not tell.
    """
    top, repositories = top_of(root, before), GitFolders(before, after)
    count = changed = deleted = commits = 0
    gone, refs = list[tuple[str, str]](), refs or {}
    touched = {
        git: False for git, (old, new) in refs.items() if old != new
    }  # git folders, and whether they lost an object
    for change in compare.changes(before, after):
        if inside := repositories.split(change.path):
            lost = change.old is not None and not change.is_folder and inside[1].startswith("objects/")
            touched[inside[0]] = touched.get(inside[0], False) or lost
            count += not _is_routine(before, after, change, inside[1])
        elif change.old or not change.is_unseen:
            count += 1
            deleted += change.new is None and not change.is_folder
            changed += change.new is not None and not change.is_folder
            if change.old and change.old.left_out and len(gone) < _MAX_LOST:
                gone.append((budget.shorten(absolute(top, change.path)), change.old.left_out))
    found: Summary = {}
    known_risks = [
        one for one in findings if one[1] not in FOUND_BY_COMPARING and not _in_build_dir(top, after, one)
    ]
    if risks := known_risks + (_risks(ctx, top, before, after) if count else []):
        sizes = itertools.accumulate(
            len(path) + len(detail) for path, _, detail in sorted(risks, key=_length)
        )
        found["risks"] = sorted(risks, key=_length)[: max(sum(size <= _MAX_TEXT for size in sizes), 1)]
    moved: list[Branch] = []
    for git, lost_objects in sorted(touched.items()):
        sides = refs.get(git) or (compare.refs(before, git), compare.refs(after, git))
        moved += _branches(absolute(top, git), before, after, git, sides, lost_objects, asks_git)
        if asks_git and sides[0] and "/worktrees/" not in f"/{git}":
            commits += len(_new_commits(absolute(top, git), sides).difference(others_commits))
    if moved:
        found["branches"] = moved[:_MAX_BRANCHES]
    if changed or deleted or commits or gone:
        found |= {"changed": changed, "deleted": deleted, "commits": commits, "lost": gone}
    return count, found


def _length(risk: tuple[str, str, str]) -> int:
    return len(risk[0])


def _is_routine(before: Snapshot, after: Snapshot, change: PathChange, inner: str) -> bool:
    """Whether it is a change that `git status`, `git log` or `git fetch` makes in a git folder."""
    if repository.is_left_by_fetch(inner):
        return change.new is not None
    is_new_object = change.old is None and inner.startswith("objects/")
    return is_new_object or compare.only_refreshed(before, after, change.path)


def _in_build_dir(top: str, after: Snapshot, finding: tuple[str, str, str]) -> bool:
    """Whether it is a new repository in a build folder. That is no news: builds clone their dependencies."""
    return finding[1] == "repository" and after.hidden(finding[0][len(top) + 1 :]) == snapshots.BUILD_DIR


def _risks(ctx: Context, top: str, before: Snapshot, after: Snapshot) -> list[tuple[str, str, str]]:
    kinds = PathKinds(
        name_lists.classifier(ctx), top, lambda path: partial(after.holds, path[len(top) + 1 :])
    )
    found: dict[str, list[tuple[str, str, str]]] = {kind: [] for kind in FOUND_BY_COMPARING}
    repositories = GitFolders(before, after)
    for change in compare.changes(before, after):
        old, new, path = change.old, change.new, absolute(top, change.path)
        if change.is_folder or new is None or path.endswith((guards.DISARMED_SUFFIX, ".sample")):
            continue
        is_other = not (old and compare.same_content(before, old, after, new))
        if new.is_link:
            kind = "symlink" * (not _stays_inside(top, after, change.path))
        elif new.is_file and is_other and kinds.of(path, new.mode).build:
            kind = "build"
        else:
            is_new = new.is_file and new.mode & stat.S_IXUSR and not (old and old.mode & stat.S_IXUSR)
            kind = "executable" if is_new and not repositories.split(change.path) else ""
        if kind and len(found[kind]) < MAX_RISKS:
            found[kind].append((path, kind, new.text if new.is_link else ""))
    return [risk for risks in found.values() for risk in risks]


def _stays_inside(top: str, snapshot: Snapshot, path: str) -> bool:
    """Whether a symlink leads to a place in the tree, by way of the snapshot's own symlinks."""

    def readlink(step: str) -> str:
        entry = snapshot.get(step[len(top) + 1 :]) if step != top and names.inside(step, top) else None
        if not (entry and entry.is_link):
            raise ValueError(f"{step} is no symlink")
        return entry.text

    try:
        return names.inside(opening.resolve(absolute(top, path), readlink=readlink)[-1].path, top)
    except OSError:  # a loop
        return False


def _new_commits(folder: str, sides: Refs) -> set[str]:
    old, new = (
        {value for name, value in side.items() if is_object(value) and name != "refs/stash"} for side in sides
    )
    given = "".join([*(f"{value}\n" for value in new - old), *(f"^{value}\n" for value in old)]).encode()
    asked = "rev-list", "--ignore-missing", "--max-count=100000", "--stdin"
    said = Repository(folder).ask(*asked, given=given, seconds=5) if new - old else None
    return set((said or b"").decode().split())


def _branches(
    folder: str, before: Snapshot, after: Snapshot, git: str, sides: Refs, lost_objects: bool, asks_git: bool
) -> Iterator[Branch]:
    old, new = sides
    kept = {value for value in new.values() if is_object(value)}
    others = "".join(f"^{value}\n" for value in kept)
    asked = 0
    for name in sorted(old.keys() | new.keys()):
        was, now = old.get(name), new.get(name)
        lost: int | None = 0
        if was and is_object(was) and name != "refs/stash":
            if join(git, "objects") in before.folders and join(git, "objects") not in after.folders:
                lost = None
            elif asks_git and (was not in kept or lost_objects) and (asked := asked + 1) <= _MAX_ASKED:
                given = f"{was}\n{others}".encode()
                said = Repository(folder).ask("rev-list", "--count", "--stdin", given=given, seconds=5)
                lost = int(said) if said and said.strip().isdigit() else None
        if (was != now or lost != 0) and not (name == "HEAD" and not (was and now) and lost == 0):
            yield {"repository": folder, "name": name, "old": was, "new": now, "lost": lost}
