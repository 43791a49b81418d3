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
    from agentuser.protect.protection import ProtectResult
    from agentuser.tree.classify import Classifier, PathKind
    from agentuser.tree.state import WalkConfig, WalkResult

MAX_ASKED = 50  # repositories in one tree, the shallowest first; the branches of the others do not count


def follow(
    store: Store,
    rows: list[Grant],
    found: Mapping[str, str],
    classifier: Callable[[], "Classifier"],
    running: Collection[int],
) -> bool:
    """Learn the protected files on the owner's branches, for as long as no agent can have written them.

    `found` has each git folder's path and identity. Returns whether git may track more than was known.
    """
    unended = [session for session in sessions.every(store) if session.ended is None]
    starting = {session.agent for session in unended if session.pid == os.getpid()}
    at_work = {*running, *(session.agent for session in unended if session.pid != os.getpid())}
    started = reviews.unfinished(store).keys()
    written, quiet, to_be_written = (
        [],
        {},
        [],
    )  # each kind is stored at once, since a write waits for the disk
    for number, folder in enumerate(sorted(found, key=len)):
        over = [row for row in rows if row.rights & W and names.inside(folder, row.path)]
        identity, so_far = found[folder], {row.agent for row in over if row.state != "adding"}
        if not over or os.path.lexists(f"{folder}/commondir") or versions.is_made(store, identity):
            continue
        is_known = versions.repository(store, identity) is not None
        if so_far & at_work or (so_far & started and not is_known):
            written.append(identity)
        if number < MAX_ASKED and not so_far & at_work:
            quiet[folder] = identity
        if any(row.agent in at_work | starting or row.traverse for row in over if row.state != "dropping"):
            to_be_written.append(identity)
    history.expose(store, written)
    is_news = history.learn(store, quiet, _matcher(functools.cache(classifier)))
    history.expose(store, to_be_written)
    return is_news


def named_paths(found: Iterable[Guard]) -> set[str]:
    return {guard.path for guard in found if guard.kind == guards.NAMED}


def leading_into(root: str, paths: Iterable[str]) -> list[str]:
    """The real paths of those that end beneath the root."""
    return [real for path in paths if (real := opening.real_path_inside(path, root)) and real != root]


def configs_naming_more(known: Iterable[Guard], root: str, home: str) -> set[str]:
    """The git configs that have come to point at more in the tree, through a file that they include."""
    from agentuser.git import named_paths as pointed_at

    named = named_paths(known := list(known))
    folders = sorted({guard.path for guard in known if guard.kind == guards.GIT}, key=len)[:MAX_ASKED]
    return {
        f"{folder}/config"
        for folder in folders
        if not named.issuperset(leading_into(root, pointed_at.of_repository(folder, home)))
    }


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


def save_versions(config: "WalkConfig", result: "WalkResult", noted: "ProtectResult") -> None:
    """The owner's version of a file that has gone is kept for as long as an agent could put another there."""
    store = config.ctx.store
    versions.add_from_disk(store, noted.versions)
    versions.keep(store, noted.kept)
    versions.add_stuck(store, noted.stuck)
    writers = {row.agent for row in config.former if row.rights & W}
    if writers & config.parties.running:
        return
    watched = {guard.path for guard in result.guards if guard.kind in guards.CHECKED_BY_CONTENT}
    others = [
        f for f in versions.kept_files(store) if names.inside(f.path, config.root) and f.path not in watched
    ]
    for file in others:
        if file.is_own and opening.is_gone(file.path):
            for agent in writers & reviews.unfinished(store).keys():
                result.find(agent, file.path, "deleted")
    versions.forget_kept(store, (file.path for file in others))


def _matcher(classifier: Callable[[], "Classifier"]) -> Callable[[str, str], bool]:
    """Says, for a git folder, whether a path in one of its commits is protected."""

    @functools.lru_cache(1000)
    def kind_of(top: str, path: str, mode: int) -> "PathKind":
        from agentuser.tree.classify import ORDINARY  # most launches find no new commit

        above = path.rpartition("/")[0]
        parent = kind_of(top, above, stat.S_IFDIR) if above else ORDINARY
        return classifier().classify(f"{top}/{path}", mode, parent, lambda _: False)

    def is_protected(folder: str, path: str) -> bool:
        is_sane = 0 < len(path) < 1000 and path.count("/") < 100
        return is_sane and kind_of(folder.removesuffix("/.git"), path, stat.S_IFREG).protected

    return is_protected
