"""What a comparison amounts to: the changes worth showing, the risky ones, and the branches that moved."""

import itertools
import os
import stat
from collections.abc import Iterator, Sequence
from typing import TypedDict

from agentuser.context import Context
from agentuser.copies.store import compare, snapshots
from agentuser.copies.store.compare import PathChange, Repositories
from agentuser.copies.store.snapshots import Snapshot, join
from agentuser.model import names
from agentuser.protocol.copies import Branch
from agentuser.tree import name_lists

MAX_RISKS = 1000  # of each kind
JUDGED_HERE = ("symlink", "build", "executable")  # handback notes these too, but without comparing

_MAX_TEXT = 256 << 10  # of the risks' paths, which stay in the state file
_MAX_BRANCHES = 1000
_MAX_ASKED = 20  # branches for which git is asked what was lost


class Summary(TypedDict, total=False):
    risks: list[tuple[str, str, str]]  # path, kind and detail
    branches: list[Branch]
    deleted: int


def top_of(root: str, snapshot: Snapshot) -> str:
    return names.parent(root) if snapshot.only else root


def absolute(top: str, path: str) -> str:
    return f"{top}/{path}" if path else top


def shown(before: Snapshot, after: Snapshot) -> Iterator[PathChange]:
    """Not git's own files, nor a folder that only came or went with what is in it."""
    repositories = Repositories(before, after)
    for change in compare.changes(before, after):
        inside = repositories.split(change.path)
        if inside and not (change.is_folder and not inside[1] and (not change.old or not change.new)):
            continue
        if change.is_folder and not (change.old and change.new) and not inside:
            record = (before if change.old else after).folders[change.path]
            if record[1] or record[4]:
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
) -> tuple[int, Summary]:
    """The number of changes that an undo could take back, and what `review` and `run` say of them."""
    top, repositories = top_of(root, before), Repositories(before, after)
    count = deleted = 0
    touched: dict[str, bool] = {}  # git folders, and whether they lost an object
    for change in compare.changes(before, after):
        if inside := repositories.split(change.path):
            lost = change.old is not None and not change.is_folder and inside[1].startswith("objects/")
            touched[inside[0]] = touched.get(inside[0], False) or lost
            count += not _is_routine(before, after, change, inside[1])
        elif change.old or not change.is_unseen:
            count += 1
            deleted += change.new is None and not change.is_folder
    found: Summary = {}
    judged = [one for one in findings if one[1] not in JUDGED_HERE and not _in_rebuilt(top, after, one)]
    if risks := judged + (_risks(ctx, top, before, after) if count else []):
        sizes = itertools.accumulate(
            len(path) + len(detail) for path, _, detail in sorted(risks, key=_length)
        )
        found["risks"] = sorted(risks, key=_length)[: max(sum(size <= _MAX_TEXT for size in sizes), 1)]
    moved = [
        branch
        for git, lost_objects in sorted(touched.items())
        for branch in _branches(absolute(top, git), before, after, git, lost_objects, asks_git)
    ]
    if moved:
        found["branches"] = moved[:_MAX_BRANCHES]
    if deleted:
        found["deleted"] = deleted
    return count, found


def _length(risk: tuple[str, str, str]) -> int:
    return len(risk[0])


def _is_routine(before: Snapshot, after: Snapshot, change: PathChange, inner: str) -> bool:
    """What `git status`, `git log` or `git fetch` leave behind."""
    if inner in ("FETCH_HEAD", "ORIG_HEAD") or inner.startswith(("refs/remotes", "logs/refs/remotes")):
        return change.new is not None
    return (change.old is None and inner.startswith("objects/")) or compare.only_refreshed(
        before, after, change
    )


def _in_rebuilt(top: str, after: Snapshot, finding: tuple[str, str, str]) -> bool:
    """A build may clone its dependencies. A disarmed file is always news."""
    return finding[1] == "repository" and after.hidden(finding[0][len(top) + 1 :]) == snapshots.REBUILT


def _risks(ctx: Context, top: str, before: Snapshot, after: Snapshot) -> list[tuple[str, str, str]]:
    lists = name_lists.load(ctx)
    found: dict[str, list[tuple[str, str, str]]] = {kind: [] for kind in JUDGED_HERE}
    repositories = Repositories(before, after)
    for change in compare.changes(before, after):
        old, new, path = change.old, change.new, absolute(top, change.path)
        if change.is_folder or new is None or path.endswith((".disarmed", ".sample")):
            continue
        is_other = not (old and compare.same_content(before, old, after, new))
        if new.is_link:
            kind = "symlink" * (not _stays_inside(top, after, change.path))
        elif new.is_file and is_other and lists.may_match(os.path.basename(path)) and lists.build.match(path):
            kind = "build"
        else:
            is_new = new.is_file and new.mode & stat.S_IXUSR and not (old and old.mode & stat.S_IXUSR)
            kind = "executable" if is_new and not repositories.split(change.path) else ""
        if kind and len(found[kind]) < MAX_RISKS:
            found[kind].append((path, kind, new.text if new.is_link else ""))
    return [risk for risks in found.values() for risk in risks]


def _stays_inside(top: str, snapshot: Snapshot, path: str) -> bool:
    """Followed through the snapshot's own symlinks, as the kernel would."""
    reached, pending = top, path.split("/")[::-1]
    for _ in range(2000):
        if not pending:
            return names.inside(reached, top)
        step = os.path.normpath(f"{reached}/{pending.pop()}").rstrip("/")
        entry = snapshot.get(step[len(top) + 1 :]) if step != top and names.inside(step, top) else None
        if entry and entry.is_link:
            reached = "" if entry.text.startswith("/") else reached
            pending += entry.text.split("/")[::-1]
        else:
            reached = step
    return False


def _branches(
    folder: str, before: Snapshot, after: Snapshot, git: str, lost_objects: bool, asks_git: bool
) -> Iterator[Branch]:
    old, new = compare.refs(before, git), compare.refs(after, git)
    kept = {value for value in new.values() if compare.is_object(value)}
    others = "".join(f"^{value}\n" for value in kept)
    asked = 0
    for name in sorted(old.keys() | new.keys()):
        was, now = old.get(name), new.get(name)
        lost: int | None = 0
        if was and compare.is_object(was) and name != "refs/stash":
            if join(git, "objects") in before.folders and join(git, "objects") not in after.folders:
                lost = None
            elif asks_git and (was not in kept or lost_objects) and (asked := asked + 1) <= _MAX_ASKED:
                from agentuser.git import program  # most sessions move no branch

                given = f"{was}\n{others}".encode()
                said = program.ask(folder, "rev-list", "--count", "--stdin", given=given, seconds=5)
                lost = int(said) if said and said.strip().isdigit() else None
        if (was != now or lost != 0) and not (name == "HEAD" and not (was and now) and lost == 0):
            yield {"repository": folder, "name": name, "old": was, "new": now, "lost": lost}
