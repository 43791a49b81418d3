"""Working out what a tree would be without the agent's changes, for `undo` to write or for `diff` to show."""

import os
from collections.abc import Callable

from agentuser.copies.history import database_files, git_folders
from agentuser.copies.history.git_folders import RepositoryUndo, common_of
from agentuser.copies.history.history import Chain, TreeHistory
from agentuser.copies.history.plan import Place, Plan
from agentuser.copies.store import compare
from agentuser.copies.store.compare import GitFolders
from agentuser.copies.store.snapshots import Snapshot
from agentuser.copies.store.tree_paths import absolute
from agentuser.git import repository
from agentuser.git.repository import Repository


def to_show(history: TreeHistory) -> Plan:
    plan = Plan(history, None)
    in_git, pointers = _plain_files(plan, GitFolders(history.before, history.after))
    for git, changed in in_git.items():
        git_folders.show(plan, git, changed)
    for place, chain in pointers.items():
        plan.file(place, chain)
    plan.finish()
    return plan


def to_undo(
    history: TreeHistory, now: Snapshot, top: str, is_wanted: Callable[[str, bool], bool], asks_git: bool
) -> Plan:
    """`is_wanted` gets each relative path, and whether it is a folder's."""
    plan, repositories = Plan(history, now, is_wanted), GitFolders(history.before, history.after, now)
    in_git, pointers = _plain_files(plan, repositories)
    since: dict[str, list[Place]] = {}
    for change in compare.changes(history.after, now) if in_git else ():
        if not change.is_folder and (inside := repositories.split(change.path)):
            since.setdefault(inside[0], []).append(Place.of(change.path))
    families: dict[str, dict[str, dict[Place, Chain]]] = {}
    for git, changed in in_git.items():
        common = common_of(git)
        families.setdefault(common if common in repositories.folders else git, {})[git] = changed
    kept: set[str] = set()
    for common, family in families.items():
        undo = RepositoryUndo(
            plan, common, family, since, Repository(absolute(top, common)) if asks_git else None
        )
        undo.take_out()
        kept.update(absolute(top, git) for git in undo.kept)
    for place, chain in pointers.items():
        named = repository.parse_gitfile(
            history.contents.read(plan.current(place), repository.MAX_POINTER) or b""
        )
        if not named or os.path.normpath(os.path.join(top, place.folder, named)) not in kept:
            plan.file(place, chain)
    plan.finish()
    return plan


def _plain_files(
    plan: Plan, repositories: GitFolders
) -> tuple[dict[str, dict[Place, Chain]], dict[Place, Chain]]:
    """Returns what it leaves: the files of each git folder, and the `.git` files that point to one."""
    in_git: dict[str, dict[Place, Chain]] = {}
    pointers: dict[Place, Chain] = {}
    for folder in plan.history.folders():
        changed = plan.history.chains(folder)
        if folder in repositories.folders or repositories.split(folder):
            for place in [Place(folder, name) for name in changed]:
                if inside := repositories.split(place.path):
                    in_git.setdefault(inside[0], {})[place] = changed.pop(place.name)
        elif ".git" in changed:
            pointers[Place(folder, ".git")] = changed.pop(".git")
        database_files.take_out(plan, folder, changed)
        for name, chain in sorted(changed.items()):
            plan.file(Place(folder, name), chain)
    return in_git, pointers
