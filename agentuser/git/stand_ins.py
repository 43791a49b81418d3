"""Making what a session sees in place of git's config and hooks, and of tracked secrets.

How long this takes depends on the trees, so it never runs in the supervisor's loop.
"""

import os
import stat
import zlib
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from agentuser.context import Context
from agentuser.git import config_changes, gitconfig, tracked_secrets
from agentuser.git.private_copies import PrivateCopies
from agentuser.grants.plan import MountPlan
from agentuser.linux import opening
from agentuser.model import guards, names, view
from agentuser.model.records import Agent
from agentuser.model.view import COVER, READ_ONLY, WRITABLE
from agentuser.protocol.session import StandIns
from agentuser.running.files import SessionFiles

PRIVATE_DIR = "/run/agentuser-git"  # where a session has the agent's own copies
# A stand-in is one of the session's files, or with these in front a link to one, or one of those copies.
LINK, PRIVATE = "link:", "private:"

_MAX_PRIVATE = 200  # repositories; the deeper ones beyond have read-only copies
_MAX_TOP = 4096  # git opens no longer path
_MAX_WORKTREES = 1000
_CONFIGS = ("config", "config.worktree")


class ShownRepository(NamedTuple):
    folder: str  # the git folder
    identity: str
    configs: tuple[str, ...]  # the names of those that are guarded
    writable: bool
    has_hooks: bool

    @property
    def key(self) -> str:
        return _key(self.folder, self.identity)


def repositories(plan: MountPlan) -> list[ShownRepository]:
    """From the plan alone. What the owner has closed, unprotected or granted by itself is left as it is."""
    found: list[ShownRepository] = []
    for guard in sorted(
        (g for g in plan.guards if g.kind == guards.GIT), key=lambda g: (len(g.path), g.path)
    ):
        around = view.serving(plan.mounts, guard.path)
        if around is None or around.kind == COVER:
            continue
        mounts = {name: plan.mounts.get(f"{guard.path}/{name}") for name in (*_CONFIGS, "hooks")}
        guarded = [name for name, one in mounts.items() if one and one.kind == READ_ONLY and not one.granted]
        if around.kind == READ_ONLY:
            guarded += [name for name in _CONFIGS if mounts[name] is None]
        writable = around.kind == WRITABLE and len(found) < _MAX_PRIVATE
        configs = tuple(name for name in _CONFIGS if name in guarded)
        found.append(ShownRepository(guard.path, guard.identity, configs, writable, "hooks" in guarded))
    return found


def closed_files(plan: MountPlan) -> dict[str, str]:
    """With their identities. A deny is the owner's own word, and has no stand-in."""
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


class Maker:
    def __init__(
        self, ctx: Context, agent: Agent, files: SessionFiles, private: int, plan: MountPlan
    ) -> None:
        self._ctx, self._agent, self._files, self._private, self._plan = ctx, agent, files, private, plan
        self._repositories = repositories(plan)
        self._result = StandIns({}, [], {}, {})

    def make(self) -> StandIns:
        self.copies()
        self._secrets()
        for repository in self._repositories:
            self._result.places += self._worktrees(repository.folder)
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
        """The closed files that were as git had them, and that git would have changed outside."""
        if before:
            self._secrets()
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
            self._files.write(f"git/{repository.key}-{name}", os.fsencode(gitconfig.render(settings)))

    def _secrets(self) -> None:
        closed, folders = closed_files(self._plan), dict[str, str | None]()
        by_top: dict[str, list[str]] = {}
        # The watcher moves these to fresh inodes, which git must not take for a change either.
        watched = [guard.path for guard in self._plan.guards if guard.kind == guards.WATCHED]
        for path in (*closed, *watched):
            for top in names.ancestors(path[:_MAX_TOP]):
                if top not in folders:
                    found = tracked_secrets.git_folder(top)
                    folders[top] = (
                        found if found and self._plan.shows(top) else None
                    )  # the dearer question last
                if folder := folders[top]:
                    if path in closed:
                        by_top.setdefault(top, []).append(path)
                    elif not path.startswith(folder):
                        self._result.tracked.setdefault(folder, [])
                    break
        known = {repository.folder for repository in self._repositories}
        for top, paths in by_top.items():
            if (folder := folders[top]) not in known or not self._plan.shows(f"{folder}/index"):
                continue
            assert folder
            for version in tracked_secrets.versions(top, folder, paths, self._plan.shows):
                cover = next((p for p in (version.path, *names.ancestors(version.path)) if p in closed), None)
                if cover:
                    name = f"git/{_key(cover, closed[cover])}"
                    with suppress(OSError):
                        self._files.stand_in(name + version.path[len(cover) :], *version[1:])
                        self._result.shown[cover] = name
                        self._result.versions[version.path] = zlib.crc32(version.content)
                        self._result.tracked.setdefault(folder, []).append(version.path[len(top) :])

    def _worktrees(self, folder: str) -> list[str]:
        """The .git file of each that the session lacks. Without one, git would prune the worktree."""
        places = []
        with suppress(OSError), os.scandir(f"{folder}/worktrees") as entries:
            for _, entry in zip(range(_MAX_WORKTREES), entries, strict=False):
                pointer = os.fsdecode(opening.read_plain(f"{entry.path}/gitdir", 4096) or b"").strip("\n")
                place = os.path.normpath(os.path.join(entry.path, pointer.replace("\0", "")))
                real = os.path.realpath(place)
                found = opening.lstat(real) if not self._plan.shows(place) else None
                if found and stat.S_ISREG(found.st_mode) and os.path.basename(real) == ".git":
                    back = tracked_secrets.git_folder(names.parent(real))
                    places += [place] * bool(back and os.path.realpath(back) == entry.path)
        return places


def _key(path: str, identity: str) -> str:
    return f"{identity.replace(':', '-')}-{zlib.crc32(os.fsencode(path)):x}"
