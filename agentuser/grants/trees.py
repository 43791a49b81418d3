"""An owner's granted trees: choosing what to walk, and storing what the walk found.

A tree is changed only under its lock, which `walk` takes. `holding` keeps it for several steps.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agentuser.context import Context
from agentuser.grants import validity
from agentuser.linux import inodes, opening
from agentuser.linux.fsuid import AsService
from agentuser.model import guards, names, rules
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import W
from agentuser.protect import repositories
from agentuser.running import control
from agentuser.store import agents, grants, reviews
from agentuser.tree import index, name_lists, survey
from agentuser.tree.survey import Focus

if TYPE_CHECKING:
    from agentuser.tree.classify import Classifier
    from agentuser.tree.renames import RenameLog
    from agentuser.tree.state import WalkConfig, WalkResult

# A change to one of these moves no folder's ctime, and may yet change what it needs.
_CHECKED_AT_LAUNCH = guards.CHECKED_BY_CONTENT | {guards.PRIVATE, guards.PROTECTED, guards.SEARCHED}


class Trees:
    def __init__(self, ctx: Context, proposed: Iterable[Grant] = ()) -> None:
        self.ctx = ctx
        self.owner = ctx.owner
        self.store = ctx.store
        self.remount: set[int] = set()  # agents whose guards changed
        self.is_suspended = False  # no grant counts as in force
        self._proposed = list(proposed)
        self._mounts: list[str] = []
        self._classifier: Classifier | None = None
        self.read_state()

    def read_state(self) -> None:
        self.running = frozenset(session.agent for session in control.running(self.ctx))
        every = [*grants.every(self.store), *self._proposed]
        self.rows = [row for row in every if not row.is_device]
        self._devices = {row.path for row in every if row.is_device}  # roots with nothing to walk
        self._stale: set[int] | None = None

    @contextmanager
    def holding(self, path: str) -> Iterator[str | None]:
        """Lock the tree that holds `path`. Gives its root, or None if no grant is over it any more."""
        while True:
            locked = self.root_of(path) or path
            with self.ctx.tree_lock.of(locked):
                self.read_state()
                if (root := self.root_of(path)) is None or names.inside(root, locked):
                    yield root
                    return

    @property
    def stale(self) -> set[int]:
        if self._stale is None:
            self._stale = set(validity.stale(self.rows))
        return self._stale

    def in_force(self) -> list[Grant]:
        """One for each agent and path. A grant that is being changed counts in its new form."""
        now, by_agent = time.time(), dict[int, dict[tuple[str, int | None], Grant]]()
        for row in () if self.is_suspended else self.rows:
            if row.state != "dropping" and (row.expires is None or row.expires > now):
                by_agent.setdefault(row.agent, {})[row.path, row.session] = row
        return [
            g for rows in by_agent.values() for g in rules.merge(rules.reachable(rows.values(), self.stale))
        ]

    def root_of(self, path: str) -> str | None:
        """The outermost grant over `path` on its mount. Walks start there, so all agree on every inode."""
        if path in self._devices:
            return path
        over = [
            r.path for r in self.rows if r.rights and names.inside(path, r.path) and r.id not in self.stale
        ]
        return min(
            (top for top in over if top == path or self._mount_of(top) == self._mount_of(path)),
            key=len,
            default=None,
        )

    def roots(self, rows: Iterable[Grant]) -> list[str]:
        return sorted({root for grant in rows if (root := self.root_of(grant.path))})

    def classifier(self, named: Collection[str] = ()) -> "Classifier":
        self._classifier = (self._classifier or name_lists.classifier(self.ctx)).with_named(named)
        return self._classifier

    def walk(
        self, root: str, focus: Focus | None = None, subject: Grant | None = None, dry_run: bool = False
    ) -> "WalkResult":
        """Bring the tree, or the part in focus, in line with the grants."""
        from agentuser.tree.state import WalkResult  # most launches walk nothing

        if root in self._devices:
            return WalkResult()
        with self.holding(root) as outermost:
            if outermost is None:
                return WalkResult()
            result = None if focus or dry_run else self._walk_by_acl_index(outermost, subject)
            return result or self._walk(outermost, focus, subject, dry_run)

    def _walk_by_acl_index(self, root: str, subject: Grant | None) -> "WalkResult | None":
        """For a read-only grant that comes or goes. `sync`, and the same grant again, always walk it all."""
        mine = [row for row in self.rows if self._holds(root, row.path)]
        if all(row.state == "live" for row in mine) or any(row.rights & W for row in mine):
            return None
        from agentuser.tree import acl_index

        began, known = survey.now(), acl_index.load(self.config(root))
        if known is None or (folders := index.load(self.store, root)) is None:
            return None
        found = index.compare(folders, root)
        stamps = index.still_there(folders, root, found)
        secrets = {path for path in self.classifier().secret_places if names.inside(path, root)}
        listed, alone = frozenset(found.changed | known.folders), frozenset({root, *known.paths, *secrets})
        result = self._walk(root, Focus(listed, 0.0, True, frozenset(found.replaced), alone, stamps), subject)
        with self.store:
            self._index(root, folders.began, result, stamps, found.changed)
            self.mark(root, began, checked=False)
        result.opened, result.skipped = known.opened, result.skipped | Counter(known.skipped)
        return result

    def _walk(
        self, root: str, focus: Focus | None, subject: Grant | None, dry_run: bool = False
    ) -> "WalkResult":
        from agentuser.grants.walks import TreeWalks  # most launches walk nothing

        began = survey.now()
        config = self.config(root)._replace(focus=focus, subject=subject, dry_run=dry_run)
        walks = TreeWalks(config, self.repositories(config))
        result = walks.run()
        if not dry_run:
            walks.enforce_limits(result)
            with self.store:
                walks.save(result)
                if focus is None:
                    self.mark(root, began, checked=True)
                    if config.grants:
                        self._index(root, began, result, {})
            changed = set(config.known) ^ result.guards
            self.remount.update(guard.agent for guard in changed if guard.kind not in guards.UNSEEN)
        return result

    def traverse(self, grant: Grant, dry_run: bool = False) -> int:
        """Bring the folders above a grant in line; the number of ACLs written."""
        from agentuser.grants.walks import TreeWalks

        above = [(path, opening.lstat(path)) for path in names.ancestors(grant.path)]
        own = [path for path, found in above if found and found.st_uid == self.owner.uid]
        written = 0
        for path in own:
            with self.holding(path) as root:
                config = self.config(root or path)
                focus = Focus(frozenset(), names_only=True, alone=frozenset({path}))
                config = config._replace(former=config.former or [grant], focus=focus, dry_run=dry_run)
                written += TreeWalks(config, self.repositories(config)).once(config).written
        return written

    def mark(self, root: str, began: float, checked: bool) -> None:
        """Note that the tree has been looked at. With no agent at work, that covers the walk's own writes."""
        moment = began if self.running or control.running(self.ctx) else time.time()
        grants.mark_scanned(self.store, (r for r in self.rows if self._holds(root, r.path)), moment, checked)

    def last_look(self, root: str, checked: bool = False) -> float:
        """0 if the clock has been set back since, so that everything counts as new."""
        rows = [row for row in self.rows if row.rights and self._holds(root, row.path)]
        moment = min((row.checked if checked else row.scanned for row in rows), default=0.0)
        return moment if moment <= time.time() else 0.0

    def catch_up(self, root: str) -> None:
        """Go through what has changed since the last walk: before a launch, and after a last session."""
        began, since, found = survey.now(), self.last_look(root), opening.lstat(root)
        if (known := index.load(self.store, root)) is None:
            if found is None or stat.S_ISDIR(found.st_mode) or survey.newer(found.st_ctime, since):
                self.walk(root)
            return
        changed, replaced, _ = difference = index.compare(known, root)
        every = self._guards(row for row in self.rows if self._holds(root, row.path))
        inside = [guard for guard in every if names.inside(guard.path, root)]
        replaced |= repositories.now_tracked(self.store, inside, _repositories(every))
        alone = {guard.path for guard in inside if _needs_a_look(guard, since)}
        alone |= repositories.configs_naming_more(inside, root, self.owner.home)
        if not (changed or replaced or alone):
            return
        stamps = index.still_there(known, root, difference)
        older = known.began if known.began <= began else 0.0
        focus = Focus(frozenset(changed), older, False, frozenset(replaced), frozenset(alone), stamps)
        with self.holding(root) as outermost:
            result = self.walk(root, focus if outermost == root else None)
            if outermost == root:
                with self.store:
                    self._index(root, began, result, stamps, changed)
                    self.mark(root, began, checked=False)

    def check_before_launch(self, agent: int) -> None:
        """What was added since the last session gets its entries and its guards before this one starts."""
        mine = [row for row in self.rows if row.agent == agent and row.state == "live" and row.rights]
        self._follow_repositories(grants.guards(self.store, agent))
        for root in self.roots(mine):
            self.catch_up(root)

    def hand_back(self, root: str, agent: int) -> None:
        """Hand the agent's files back. Every repository is read: writing a ref moves no folder's ctime."""
        self.catch_up(root)
        self._follow_repositories([g for g in grants.guards(self.store, agent) if names.inside(g.path, root)])

    def _follow_repositories(self, known: list[Guard]) -> None:
        folders = {guard.path: guard.identity for guard in known if guard.kind == guards.GIT}
        if there := {path: same for path, same in folders.items() if opening.identity(path) == same}:
            repositories.follow(
                self.store,
                self.rows,
                there,
                lambda: self.classifier(repositories.named_paths(known)),
                self.running,
            )

    def note_edits(self, agent: int, started: float) -> None:
        """Build files that were edited in place, which no look at folders can show."""
        watched = [guard.path for guard in grants.guards(self.store, agent) if guard.kind == guards.BUILD]
        edited = [path for path in watched if (found := opening.lstat(path)) and found.st_mtime >= started]
        if edited:
            reviews.add(self.store, [(agent, path, guards.BUILD, "") for path in edited])

    def writable(self, agent: int) -> list[Grant]:
        return [row for row in self.rows if row.agent == agent and row.rights & W]

    def config(self, root: str) -> "WalkConfig":
        """For a walk of the whole tree, as the state file has it."""
        from agentuser.tree.facts import Parties  # most launches walk nothing
        from agentuser.tree.state import WalkConfig

        in_force = self.in_force()
        traverse: dict[str, set[int]] = {}
        for grant in in_force:
            for path in closed_ancestors(grant.path) if grant.traverse else ():
                traverse.setdefault(path, set()).add(grant.agent)
        former = [row for row in self.rows if self._holds(root, row.path)]
        known = [
            guard
            for guard in self._guards(former)
            if self._holds(root, names.parent(guard.path) if guard.kind == guards.MOUNT else guard.path)
        ]
        renames = self._renames()
        parties = Parties(
            owner=self.owner,
            service=os.getuid(),
            agents=frozenset(agents.uids_ever(self.store) | {row.agent for row in former}),
            running=self.running,
            inheriting=frozenset(grant.id for grant in in_force if grant.inherit),
            have_renamed=renames is not None,
        )
        here = [grant for grant in in_force if self._holds(root, grant.path)]
        classifier = self.classifier(repositories.named_paths(known))
        return WalkConfig(self.ctx, parties, classifier, root, here, former, traverse, known, renames)

    def _renames(self) -> "RenameLog | None":
        """None unless a session that is not handed back yet has renamed something."""
        from agentuser.tree.renames import RenameLog

        if not (started := reviews.unfinished(self.store)):
            return None
        try:
            with AsService():
                log = RenameLog(os.open(self.ctx.places.renames, os.O_RDONLY), min(started.values()))
        except FileNotFoundError:
            return None
        return log if log.has_any() else None

    def repositories(self, config: "WalkConfig") -> frozenset[str]:
        """The git folders whose branches count. A worktree's may lie in another of the same agents' trees."""
        return _repositories(self._guards(config.former))

    def _index(
        self,
        root: str,
        began: float,
        result: "WalkResult",
        known: index.Stamps,
        changed: Collection[str] = (),
    ) -> None:
        """While an agent is at work, the older index stays: it shows handback every folder that was used."""
        writers = {row.agent for row in self.rows if row.rights & W and self._holds(root, row.path)}
        if writers & self.running or result.skipped["unwritable"]:
            return
        stamps = result.folders
        if known and stamps is not None:
            stamps = {path: stamp for path, stamp in known.items() if path not in changed} | stamps
        index.save(self.store, root, began, stamps)

    def _guards(self, rows: Iterable[Grant]) -> list[Guard]:
        return [guard for agent in {row.agent for row in rows} for guard in grants.guards(self.store, agent)]

    def _holds(self, root: str, path: str) -> bool:
        return path == root or (names.inside(path, root) and self._mount_of(path) == self._mount_of(root))

    def _mount_of(self, path: str) -> str:
        self._mounts = self._mounts or sorted({"/", *inodes.mount_table()}, key=len, reverse=True)
        return next(point for point in self._mounts if names.inside(path, point))


def closed_ancestors(path: str) -> list[str]:
    """The folders above `path` that a stranger cannot pass through."""
    return [
        above
        for above in names.ancestors(path)
        if (found := opening.lstat(above)) and not found.st_mode & os.X_OK
    ]


def _repositories(found: Iterable[Guard]) -> frozenset[str]:
    return frozenset(guard.identity for guard in found if guard.kind == guards.GIT)


def _needs_a_look(guard: Guard, since: float) -> bool:
    if guard.kind not in _CHECKED_AT_LAUNCH:
        return guard.kind == guards.WITHHELD
    found = opening.lstat(guard.path)
    return found is not None and survey.newer(found.st_ctime, since)
