"""Keeping the record of the owner's versions in step with a tree's repositories and protected files."""

import functools
import os
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from agentuser.git import history
from agentuser.linux import opening
from agentuser.model import guards, names
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import W
from agentuser.store import reviews, sessions, versions
from agentuser.store.database import Store

if TYPE_CHECKING:
    from agentuser.model.lists import Lists
    from agentuser.tree.state import WalkConfig, WalkResult

MAX_ASKED = 50  # repositories in one tree, the shallowest first; the branches of the others do not count


def follow(
    store: Store,
    rows: list[Grant],
    found: Mapping[str, str],
    named: Collection[str],
    lists: Callable[[], "Lists"],
    running: Collection[int],
) -> bool:
    """`found` has each git folder's path and identity. Whether git may track more than was known."""
    unended = [session for session in sessions.every(store) if session.ended is None]
    starting = {session.agent for session in unended if session.pid == os.getpid()}
    at_work = {*running, *(session.agent for session in unended if session.pid != os.getpid())}
    started, is_news = reviews.unfinished(store).keys(), False
    for number, folder in enumerate(sorted(found, key=len)):
        over = [row for row in rows if row.rights & W and names.inside(folder, row.path)]
        identity, so_far = found[folder], {row.agent for row in over if row.state != "adding"}
        if not over or os.path.lexists(f"{folder}/commondir") or versions.is_made(store, identity):
            continue
        is_known = versions.repository(store, identity) is not None
        if so_far & at_work or (so_far & started and not is_known):
            history.expose(store, identity)
        if number < MAX_ASKED and not so_far & at_work:
            is_news |= history.learn(store, folder, identity, _matcher(lists, folder, named))
        if any(row.agent in at_work | starting or row.traverse for row in over if row.state != "dropping"):
            history.expose(store, identity)
    return is_news


def now_tracked(store: Store, known: Iterable[Guard], repositories: Collection[str]) -> set[str]:
    """The protected paths that have a mount, though git must be able to replace them."""
    mounted = [g.path for g in known if g.kind == guards.PROTECTED and "/.git/" not in f"{g.path}/"]
    if not (mounted and repositories):
        return set()
    from agentuser.protect import known_versions  # most projects have no such path

    record, found = known_versions.KnownVersions(store, repositories), set()
    for path in filter(record.is_tracked, mounted):
        now = opening.lstat(path)
        if now and (
            stat.S_ISDIR(now.st_mode)
            or (stat.S_ISREG(now.st_mode) and now.st_size <= known_versions.MAX_SIZE)
        ):
            found.add(path)
    return found


def save_versions(job: "WalkConfig", tally: "WalkResult") -> None:
    """The owner's version of a file that has gone is kept for as long as an agent could put another there."""
    store = job.store
    versions.add_from_disk(store, tally.versions)
    versions.keep(store, tally.kept)
    versions.add_stuck(store, tally.stuck)
    writers = {row.agent for row in job.former if row.rights & W}
    if writers & job.running:
        return
    watched = {guard.path for guard in tally.guards if guard.kind in guards.JUDGED}
    others = [
        f for f in versions.kept_files(store) if names.inside(f.path, job.root) and f.path not in watched
    ]
    for file in others:
        if file.is_own and opening.is_gone(file.path):
            for agent in writers & job.started.keys():
                tally.find(agent, file.path, "deleted")
    versions.forget_kept(store, (file.path for file in others))


def _matcher(lists: Callable[[], "Lists"], folder: str, named: Collection[str]) -> Callable[[str], bool]:
    """For paths relative to a worktree."""
    top = folder.removesuffix("/.git")

    def is_listed(path: str) -> bool:
        known = lists()
        is_match = known.may_match(path.rpartition("/")[2]) and known.protected.match(f"/{path}")
        return is_match or (bool(named) and f"{top}/{path}" in named)

    @functools.lru_cache(1000)
    def is_inside(above: str) -> bool:
        return any(is_listed(path[1:]) for path in (f"/{above}", *names.ancestors(f"/{above}")))

    def is_protected(path: str) -> bool:
        above = path.rpartition("/")[0]
        return 0 < len(path) < 1000 and (is_listed(path) or (bool(above) and is_inside(above)))

    return is_protected
