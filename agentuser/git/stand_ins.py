"""Making what a session sees in place of git's config and hooks, and of tracked secrets.

How long this takes depends on the trees, so it never runs in the supervisor's loop.
"""

import os
import stat
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple, Protocol

from agentuser.context import Context
from agentuser.git import config_changes, config_format
from agentuser.git.private_copies import PrivateCopies
from agentuser.git.repository import CONFIGS, Repository
from agentuser.linux import opening
from agentuser.model import guards, names, view
from agentuser.model.records import Agent, Grant, Guard
from agentuser.model.view import COVER, READ_ONLY, WRITABLE, Mount
from agentuser.protocol.session import StandIns
from agentuser.running.files import SessionFiles

PRIVATE_DIR = "/run/agentuser-git"  # where a session has the agent's own copies
# A stand-in is named by its path among the session's files. With LINK in front it is a symlink to that file,
# and with PRIVATE in front it is a path among the agent's own copies.
LINK, PRIVATE = "link:", "private:"

_MAX_PRIVATE = 200  # repositories; the deeper ones beyond have read-only copies
_MAX_TOP = 4096  # git opens no longer path
_MAX_WORKTREES = 1000


class PlannedView(Protocol):
    """What a session is to see, before any stand-in is put in."""

    grants: list[Grant]
    guards: list[Guard]
    mounts: dict[str, Mount]

    def shows(self, path: str) -> bool: ...


class ShownRepository(NamedTuple):
    folder: str  # the git folder
    identity: str
    configs: tuple[str, ...]  # the names of those that are guarded
    writable: bool
    has_hooks: bool

    @property
    def key(self) -> str:
        return _key(self.folder, self.identity)


def repositories(plan: PlannedView) -> list[ShownRepository]:
    """The git folders in view. A config that is closed, unprotected or granted by itself gets no stand-in."""
    found: list[ShownRepository] = []
    for guard in sorted(
        (g for g in plan.guards if g.kind == guards.GIT), key=lambda g: (len(g.path), g.path)
    ):
        around = view.serving(plan.mounts, guard.path)
        if around is None or around.kind == COVER:
            continue
        mounts = {name: plan.mounts.get(f"{guard.path}/{name}") for name in (*CONFIGS, "hooks")}
        guarded = [name for name, one in mounts.items() if one and one.kind == READ_ONLY and not one.granted]
        if around.kind == READ_ONLY:
            guarded += [name for name in CONFIGS if mounts[name] is None]
        writable = around.kind == WRITABLE and len(found) < _MAX_PRIVATE
        configs = tuple(name for name in CONFIGS if name in guarded)
        found.append(ShownRepository(guard.path, guard.identity, configs, writable, "hooks" in guarded))
    return found


def closed_files(plan: PlannedView) -> dict[str, str]:
    """The closed paths that may get a stand-in, with their identities. A denied one gets none."""
    denied = {grant.path for grant in plan.grants}
    holders = {above for grant in plan.grants for above in names.ancestors(grant.path)}
    return {
        guard.path: guard.identity
        for guard in plan.guards
        if guard.kind in (guards.SECRET, guards.PRIVATE)
        and guard.path in plan.mounts
        and guard.path not in denied
        and guard.path not in holders
    }


class StandInMaker:
    def __init__(
        self, ctx: Context, agent: Agent, files: SessionFiles, private: int, plan: PlannedView
    ) -> None:
        self._ctx, self._agent, self._files, self._private, self._plan = ctx, agent, files, private, plan
        self._repositories = repositories(plan)
        self._git_folders: dict[str, str] = {}  # by the top of a work tree; empty for any other folder
        self._result = StandIns({}, [], {}, {})

    def make(self) -> StandIns:
        self.copies()
        self._make_tracked_secrets()
        for repository in self._repositories:
            self._result.places += self._hidden_worktrees(repository.folder)
        return self._result

    def copies(self) -> None:
        for repository in self._repositories:
            if not (repository.configs or repository.has_hooks):
                continue
            try:
                if repository.writable and self._private >= 0:
                    self._writable(repository)
                    continue
            except OSError:  # a full disk, or the agent has put a folder in a file's place
                pass
            for name in repository.configs:
                self._read_only(repository, name)

    def left_behind(self, before: dict[str, int]) -> list[str]:
        """The closed files that the owner had not edited, and that git would have updated if it could.

        `before` has the checksums of git's versions at the start of the session.
        """
        if before:
            self._make_tracked_secrets()
        moved = (path for path, now in self._result.versions.items() if before.get(path, now) != now)
        return [
            path for path in moved if zlib.crc32(opening.read_plain(path, 1 << 20) or b"") == before[path]
        ]

    def _writable(self, repository: ShownRepository) -> None:
        key, hooks, mounts = repository.key, f"{repository.folder}/hooks", self._plan.mounts
        with PrivateCopies(self._ctx, self._agent, self._private, key, repository.identity) as copies:
            for name in repository.configs:
                copies.config(f"{repository.folder}/{name}")
                self._files.link(f"git/{key}-{name}", f"{PRIVATE_DIR}/{key}/own/{name}")
            is_mixed = any(names.inside(path, hooks) and path != hooks for path in self._opened_again())
            if repository.has_hooks and not is_mixed and not os.fstatvfs(self._private).f_flag & os.ST_NOEXEC:
                with suppress(OSError):  # as when it is a symlink. They then stay read-only
                    if copies.hooks(hooks, lambda path: path in mounts and mounts[path].kind == COVER):
                        self._result.shown[hooks] = f"{PRIVATE}{key}/hooks"

    def _opened_again(self) -> Iterable[str]:
        yield from (grant.path for grant in self._plan.grants if grant.rights)
        yield from (guard.path for guard in self._plan.guards if guard.kind == guards.UNPROTECTED)

    def _read_only(self, repository: ShownRepository, name: str) -> None:
        settings = config_changes.parsed(f"{repository.folder}/{name}")
        if name == "config" and not repository.writable and opening.lstat(f"{repository.folder}/lfs"):
            settings["lfs.storage"] = [f"{self._agent.home}/.cache/lfs"]  # even `git status` writes there
        if settings or name == "config":
            self._files.write(f"git/{repository.key}-{name}", os.fsencode(config_format.render(settings)))

    def _make_tracked_secrets(self) -> None:
        """Show git's version in the place of each closed file that git tracks."""
        closed, by_top = closed_files(self._plan), dict[tuple[str, str], list[str]]()
        for path in closed:
            if place := self._work_tree_of(path):
                by_top.setdefault(place, []).append(path)
        # The watcher moves watched files to fresh inodes, which git must not take for a change either.
        for path in (guard.path for guard in self._plan.guards if guard.kind == guards.WATCHED):
            if (place := self._work_tree_of(path)) and not path.startswith(place[1]):
                self._result.tracked.setdefault(place[1], [])
        known = {repository.folder for repository in self._repositories}
        for (top, folder), paths in by_top.items():
            if folder not in known or not self._plan.shows(f"{folder}/index"):
                continue
            from agentuser.git import tracked_secrets  # a project with no closed file does without it

            for version in tracked_secrets.versions(top, Repository(folder), paths, self._plan.shows):
                cover = next((p for p in (version.path, *names.ancestors(version.path)) if p in closed), None)
                if cover:
                    name = f"git/{_key(cover, closed[cover])}"
                    with suppress(OSError):
                        self._files.stand_in(name + version.path[len(cover) :], *version[1:])
                        self._result.shown[cover] = name
                        self._result.versions[version.path] = zlib.crc32(version.content)
                        self._result.tracked.setdefault(folder, []).append(version.path[len(top) :])

    def _work_tree_of(self, path: str) -> tuple[str, str] | None:
        """The top and the git folder of the innermost work tree around the path that the session sees."""
        for top in names.ancestors(path[:_MAX_TOP]):
            if top not in self._git_folders:
                git = Repository.of_work_tree(top)
                self._git_folders[top] = git.folder if git and self._plan.shows(top) else ""
            if folder := self._git_folders[top]:
                return top, folder
        return None

    def _hidden_worktrees(self, folder: str) -> list[str]:
        """The `.git` file of each linked worktree that the session lacks. Without one, git would prune it."""
        places = []
        for worktree in Repository(folder).worktrees(_MAX_WORKTREES):
            real = os.path.realpath(place := worktree.gitfile())
            found = opening.lstat(real) if not self._plan.shows(place) else None
            if found and stat.S_ISREG(found.st_mode) and os.path.basename(real) == ".git":
                back = Repository.of_work_tree(names.parent(real))
                if back and os.path.realpath(back.folder) == worktree.folder:
                    places.append(place)
        return places


def _key(path: str, identity: str) -> str:
    return f"{identity.replace(':', '-')}-{zlib.crc32(os.fsencode(path)):x}"
