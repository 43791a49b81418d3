"""An owner's granted trees: choosing what to walk, and storing what the walk found.

A tree is changed only under its lock, which `walk` takes. `holding` keeps it for several steps.
"""

import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agentuser.context import Context
from agentuser.grants import validity
from agentuser.linux import inodes, opening
from agentuser.model import budget, guards, names, rules
from agentuser.model.owner import Owner
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import W
from agentuser.protect import repositories
from agentuser.running import control
from agentuser.store import agents, grants, reviews, versions
from agentuser.store.locks import Lock
from agentuser.tree import index, name_lists, shortcut, survey
from agentuser.tree.survey import Focus

if TYPE_CHECKING:
    from agentuser.model.lists import Lists
    from agentuser.tree.state import WalkConfig, WalkResult

# A change to one of these moves no folder's ctime, and may yet change what it needs.
_CHECKED_AT_LAUNCH = guards.JUDGED | {guards.PRIVATE, guards.PROTECTED, guards.SEARCHED}


class Trees:
    def __init__(self, ctx: Context, proposed: Iterable[Grant] = ()) -> None:
        self.ctx = ctx
        self.owner = ctx.owner
        self.store = ctx.store
        self.remount: set[int] = set()  # agents whose guards changed
        self._proposed = list(proposed)
        self._mounts: list[str] = []
        self._lists: Lists | None = None
        self.read_state()

    def read_state(self) -> None:
        self.running = frozenset(session.agent for session in control.running(self.ctx))
        self.rows = [*grants.every(self.store), *self._proposed]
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
        for row in self.rows:
            if row.state != "dropping" and (row.expires is None or row.expires > now):
                by_agent.setdefault(row.agent, {})[row.path, row.session] = row
        return [
            g for rows in by_agent.values() for g in rules.merge(rules.reachable(rows.values(), self.stale))
        ]

    def root_of(self, path: str) -> str | None:
        """The outermost grant over `path` on its mount. Walks start there, so all agree on every inode."""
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

    def lists(self) -> "Lists":
        if self._lists is None:
            self._lists = name_lists.load(self.ctx)
        return self._lists

    def walk(
        self, root: str, focus: Focus | None = None, subject: Grant | None = None, dry_run: bool = False
    ) -> "WalkResult":
        """Bring the tree, or the part in focus, in line with the grants."""
        from agentuser.tree.state import WalkResult  # most launches walk nothing

        with self.holding(root) as outermost:
            if outermost is None:
                return WalkResult()
            tally = None if focus or dry_run else self._by_shortcut(outermost, subject)
            return tally or self._walk(outermost, focus, subject, dry_run)

    def _by_shortcut(self, root: str, subject: Grant | None) -> "WalkResult | None":
        """For a grant that comes or goes. `sync`, and the same grant again, always walk it all."""
        mine = [row for row in self.rows if self._holds(root, row.path)]
        if all(row.state == "live" for row in mine) or any(row.rights & W for row in mine):
            return None
        began, known = survey.now(), shortcut.load(self._job(root, None))
        if known is None or (folders := index.load(self.store, root)) is None:
            return None
        (changed, replaced, gone), stamps = index.compare(folders, root), index.stamps_of(folders, root)
        for path in replaced | gone:
            stamps.pop(path, None)
        from agentuser.tree.apply_rules import secret_places

        secrets = {
            p for p in secret_places(self.owner.home, self.lists().home_secret) if names.inside(p, root)
        }
        alone = frozenset({root, *known.paths, *secrets})
        focus = Focus(frozenset(changed | known.folders), 0.0, True, frozenset(replaced), alone, stamps)
        tally = self._walk(root, focus, subject, False)
        with self.store:
            self._index(
                root, folders.began, tally, {p: stamp for p, stamp in stamps.items() if p not in changed}
            )
            self.mark(root, began, checked=False)
        tally.opened, tally.skipped = known.opened, tally.skipped | Counter(known.skipped)
        return tally

    def _walk(self, root: str, focus: Focus | None, subject: Grant | None, dry_run: bool) -> "WalkResult":
        began = survey.now()
        job = self._job(root, focus, subject, dry_run)
        tally = self._run(job)
        before, named = _named(job.known), _named(tally.guards)
        if before != named:  # where git settings and symlinks point is known only once they have been read
            self._again(job._replace(newly_named=frozenset(named - before)), tally, before ^ named)
        if dry_run:
            return tally
        if repositories.follow(self.store, job.former, tally.repositories, named, self.lists, self.running):
            learnt = job._replace(repositories=job.repositories.union(tally.repositories.values()))
            self._again(
                learnt, tally, repositories.now_tracked(self.store, tally.guards, learnt.repositories)
            )
        self._save(job, tally, began)
        return tally

    def _again(self, job: "WalkConfig", tally: "WalkResult", paths: set[str]) -> None:
        """Walk these paths once more, with what the first walk has found."""
        if paths:
            focus = Focus(frozenset(map(names.parent, paths)), deep=frozenset(paths))
            tally.add(self._run(job._replace(known=list(tally.guards), focus=focus)))

    def hurry(self, root: str, focus: Focus, agent: int) -> "WalkResult":
        """For the agent's sentry, without the tree's lock: deal with protected files alone."""
        from agentuser.tree.state import WalkResult
        from agentuser.tree.walk import reconcile

        self.read_state()
        if agent not in self.running or self.root_of(root) != root:
            return WalkResult()
        tally = reconcile(self._job(root, focus)._replace(hurried=True, progress=None))
        if tally.findings or tally.kept:
            with self.store:
                reviews.add(self.store, tally.findings)
                versions.keep(self.store, tally.kept)
        return tally

    def traverse(self, grant: Grant, dry_run: bool = False) -> int:
        """Bring the folders above a grant in line; the number of ACLs written."""
        above = [(path, opening.lstat(path)) for path in names.ancestors(grant.path)]
        own = [path for path, found in above if found and found.st_uid == self.owner.uid]
        written = 0
        for path in own:
            with self.holding(path) as root:
                job = self._job(root or path, Focus(frozenset(), names_only=True, alone=frozenset({path})))
                written += self._run(job._replace(former=job.former or [grant], dry_run=dry_run)).written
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
        changed, replaced, gone = index.compare(known, root)
        every = self._guards(row for row in self.rows if self._holds(root, row.path))
        inside = [guard for guard in every if names.inside(guard.path, root)]
        replaced |= repositories.now_tracked(self.store, inside, _repositories(every))
        alone = {guard.path for guard in inside if _needs_a_look(guard, since)}
        if not (changed or replaced or alone):
            return
        stamps = index.stamps_of(known, root)
        for path in replaced | gone:
            stamps.pop(path, None)
        older = known.began if known.began <= began else 0.0
        focus = Focus(frozenset(changed), older, False, frozenset(replaced), frozenset(alone), stamps)
        with self.holding(root) as outermost:
            tally = self.walk(root, focus if outermost == root else None)
            if outermost == root:
                unchanged = {path: stamp for path, stamp in stamps.items() if path not in changed}
                with self.store:
                    self._index(root, began, tally, unchanged)
                    self.mark(root, began, checked=False)

    def check_before_launch(self, agent: int) -> None:
        """What was added since the last session gets its entries and its guards before this one starts."""
        mine = [row for row in self.rows if row.agent == agent and row.state == "live" and row.rights]
        self._follow_repositories(grants.guards(self.store, agent))
        for root in self.roots(mine):
            self.catch_up(root)

    def hand_back(self, root: str, agent: int) -> None:
        """A ref that was written in place moves no folder's ctime, so every repository gets a look."""
        self.catch_up(root)
        self._follow_repositories([g for g in grants.guards(self.store, agent) if names.inside(g.path, root)])

    def _follow_repositories(self, known: list[Guard]) -> None:
        folders = {guard.path: guard.identity for guard in known if guard.kind == guards.GIT}
        if there := {path: same for path, same in folders.items() if opening.identity(path) == same}:
            repositories.follow(self.store, self.rows, there, _named(known), self.lists, self.running)

    def note_edits(self, agent: int, started: float) -> None:
        """Build files that were edited in place, which no look at folders can show."""
        watched = [guard.path for guard in grants.guards(self.store, agent) if guard.kind == guards.BUILD]
        edited = [path for path in watched if (found := opening.lstat(path)) and found.st_mtime >= started]
        if edited:
            reviews.add(self.store, [(agent, path, guards.BUILD, "") for path in edited])

    def writable(self, agent: int) -> list[Grant]:
        return [row for row in self.rows if row.agent == agent and row.rights & W]

    def _job(
        self, root: str, focus: Focus | None, subject: Grant | None = None, dry_run: bool = False
    ) -> "WalkConfig":
        from agentuser.tree.state import WalkConfig  # most launches walk nothing

        in_force = self.in_force()
        traverse: dict[str, set[int]] = {}
        for grant in in_force:
            for path in closed_ancestors(grant.path) if grant.traverse else ():
                traverse.setdefault(path, set()).add(grant.agent)
        former = [row for row in self.rows if self._holds(root, row.path)]
        known = self._guards(former)
        return WalkConfig(
            owner=self.owner,
            store=self.store,
            monitor=self.ctx.monitor,
            lists=self.lists(),
            root=root,
            grants=[grant for grant in in_force if self._holds(root, grant.path)],
            former=former,
            traverse=traverse,
            known=[
                g
                for g in known
                if self._holds(root, names.parent(g.path) if g.kind == guards.MOUNT else g.path)
            ],
            agents=frozenset(agents.uids_ever(self.store) | {row.agent for row in former}),
            running=self.running,
            started=reviews.unfinished(self.store),
            inheriting=frozenset(grant.id for grant in in_force if inherits(grant, self.owner)),
            repositories=_repositories(known),
            judging=Lock(self.ctx.places, "judging"),
            focus=focus,
            subject=subject,
            dry_run=dry_run,
            progress=self.ctx.progress,
        )

    def _run(self, job: "WalkConfig") -> "WalkResult":
        """The tally's guards are complete: those that the walk did not look at again are carried over."""
        from agentuser.tree.walk import reconcile  # most launches walk nothing

        tally = reconcile(job)
        if job.focus:
            seen = {(guard.agent, guard.path) for guard in tally.guards}

            def still_holds(guard: Guard) -> bool:
                if guard.kind in (guards.NAMED, guards.CROWDED):  # only a whole walk can tell
                    return guard.kind == guards.NAMED or not opening.is_gone(guard.path)
                looked_at = names.parent(guard.path) in tally.examined or (guard.agent, guard.path) in seen
                return not looked_at and not opening.is_gone(guard.path)

            tally.guard(filter(still_holds, job.known))
            tally.trim()
        return tally

    def _save(self, job: "WalkConfig", tally: "WalkResult", began: float) -> None:
        old, new = set(job.known), tally.guards
        self._enforce_limits(job, tally, new - old)
        with self.store:
            grants.delete_guards(self.store, old - new)
            grants.add_guards(self.store, new - old)
            repositories.save_versions(job, tally)
            reviews.add(self.store, tally.findings)
            shortcut.save(job, tally)
            if job.focus is None:
                self.mark(job.root, began, checked=True)
                if job.grants:
                    self._index(job.root, began, tally, {})
        self.remount.update(guard.agent for guard in old ^ new if guard.kind not in guards.UNSEEN)
        for stuck in tally.stuck:
            self.ctx.notice_once(*stuck.explained)

    def _enforce_limits(self, job: "WalkConfig", tally: "WalkResult", added: set[Guard]) -> None:
        """A cover does not stop a process that is inside, and the guards beneath it are about to go."""
        too_deep = (
            f"more than {budget.MAX_DEPTH:,} levels deep, or with paths over {budget.MAX_PATH >> 10} KiB"
        )
        if tally.skipped["too_deep"] and job.subject:
            self.ctx.notice_once(f"folders in {job.root} that are {too_deep}, stay closed")
        for agent in tally.too_deep:
            control.halt(self.ctx, agent, f"it made folders in {job.root} that are {too_deep}")
        for guard in added:
            if guard.kind == guards.CROWDED:
                reason = f"{budget.shorten(guard.path)} is closed: {guards.WHY_CLOSED[guard.kind]}"
                self.ctx.notice_once(reason, "move some of them out of the grant, then run `agentuser sync`")
                if guard.agent in self.running and (holder := agents.by_uid(self.store, guard.agent)):
                    control.stop(self.ctx, holder, reason)

    def _index(self, root: str, began: float, tally: "WalkResult", unchanged: index.Stamps) -> None:
        """While an agent is at work, the older index stays: it shows handback every folder used."""
        writers = {row.agent for row in self.rows if row.rights & W and self._holds(root, row.path)}
        if not (writers & self.running or tally.skipped["unwritable"]):
            stamps = unchanged | tally.folders if unchanged and tally.folders is not None else tally.folders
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


def inherits(grant: Grant, owner: Owner) -> bool:
    """Whether its folders get default ACLs. They override the umask, so they are for jobs alone."""
    if grant.no_inherit or not grant.rights or grant.socket_user is not None:
        return False
    if grant.traverse or grant.session is not None:
        return bool(grant.traverse)
    return not names.inside(grant.path, os.path.realpath(owner.home)) and not closed_ancestors(grant.path)


def _named(found: Iterable[Guard]) -> set[str]:
    return {guard.path for guard in found if guard.kind == guards.NAMED}


def _repositories(found: Iterable[Guard]) -> frozenset[str]:
    return frozenset(guard.identity for guard in found if guard.kind == guards.GIT)


def _needs_a_look(guard: Guard, since: float) -> bool:
    if guard.kind not in _CHECKED_AT_LAUNCH:
        return guard.kind == guards.WITHHELD
    found = opening.lstat(guard.path)
    return found is not None and survey.newer(found.st_ctime, since)
