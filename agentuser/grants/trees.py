"""An owner's granted trees: choosing what to walk, and storing what the walk found.

A tree is changed only under its lock, which `walk` takes. `holding` keeps it for several steps.
"""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agentuser.context import Context
from agentuser.grants import name_lists, opening, survey
from agentuser.grants.survey import Focus
from agentuser.linux import inodes
from agentuser.model import guards, names, rules
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import W
from agentuser.session import control
from agentuser.store import agents, grants, reviews

if TYPE_CHECKING:
    from agentuser.grants.job import Job, Tally
    from agentuser.model.lists import Lists

MAX_PRIVATE_COVERS = 2000  # for each agent and tree; beyond it, owner-only files have their mode alone
_CHECKED_AT_LAUNCH = 200


class Trees:
    def __init__(self, ctx: Context, proposed: Iterable[Grant] = ()) -> None:
        self.ctx = ctx
        self.owner = ctx.owner
        self.store = ctx.store
        self.remount: set[int] = set()  # agents whose guards changed
        self._proposed = list(proposed)
        self._mounts: list[str] = []
        self._lists: Lists | None = None
        self._read_state()

    def _read_state(self) -> None:
        self.running = frozenset(session.agent for session in control.running(self.ctx))
        self.rows = [*grants.every(self.store), *self._proposed]
        self._stale: set[int] | None = None

    @contextmanager
    def holding(self, path: str) -> Iterator[str | None]:
        """Lock the tree that holds `path`. Gives its root, or None if no grant is over it any more."""
        while True:
            locked = self.root_of(path) or path
            with self.ctx.tree_lock.of(locked):
                self._read_state()
                if (root := self.root_of(path)) is None or names.inside(root, locked):
                    yield root
                    return

    @property
    def stale(self) -> set[int]:
        if self._stale is None:
            self._stale = set(opening.stale(self.rows))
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
    ) -> "Tally":
        """Bring the tree, or the part in focus, in line with the grants."""
        from agentuser.grants.job import Tally  # most launches walk nothing

        with self.holding(root) as outermost:
            return self._walk(outermost, focus, subject, dry_run) if outermost else Tally()

    def _walk(self, root: str, focus: Focus | None, subject: Grant | None, dry_run: bool) -> "Tally":
        began = survey.now()
        job = self._job(root, focus, subject, dry_run)
        tally = self._run(job)
        named = {guard.path for guard in job.known if guard.kind == guards.NAMED}
        if changed := named ^ {guard.path for guard in tally.guards if guard.kind == guards.NAMED}:
            # Where git settings and symlinks point is known only once they have been read.
            again = Focus(frozenset(map(names.parent, changed)), deep=frozenset(changed))
            more = self._run(job._replace(known=list(tally.guards), focus=again))
            tally.guards = more.guards
            tally.findings += more.findings
            tally.written += more.written
        if not dry_run:
            with self.store:
                self._save(job, tally)
                if focus is None:
                    self.mark(root, began, checked=True)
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

    def hand_back(self, root: str, started: float) -> None:
        """After an agent's last session: look only at folders whose entries changed."""
        began, since = survey.now(), min(started, self.last_look(root)) if started <= time.time() else 0.0
        changed = survey.changed_folders(root, since)
        if changed:
            self.walk(root, Focus(frozenset(changed), since))
            self.mark(root, began, checked=False)

    def check_before_launch(self, agent: int) -> None:
        """Find secrets and protected files that have appeared in the likeliest places, without a walk."""
        mine = [row for row in self.rows if row.agent == agent and row.state == "live" and row.rights]
        likely = {row.path for row in mine} | {names.parent(g.path) for g in grants.guards(self.store, agent)}
        changed = []
        for path in sorted(likely, key=len)[: _CHECKED_AT_LAUNCH + len(mine)]:
            grant, found = rules.nearest(mine, path), opening.lstat(path)
            if grant and found and survey.newer(found.st_ctime, grant.scanned):
                changed.append(path)
        for root in {self.root_of(path) for path in changed}:
            if root:
                self.walk(
                    root,
                    Focus(frozenset(path for path in changed if self._holds(root, path)), names_only=True),
                )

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
    ) -> "Job":
        from agentuser.grants.job import Job  # most launches walk nothing

        in_force = self.in_force()
        traverse: dict[str, set[int]] = {}
        for grant in in_force:
            for path in closed_ancestors(grant.path) if grant.traverse else ():
                traverse.setdefault(path, set()).add(grant.agent)
        former = [row for row in self.rows if self._holds(root, row.path)]
        known = [g for agent in {row.agent for row in former} for g in grants.guards(self.store, agent)]
        return Job(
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
            focus=focus,
            subject=subject,
            dry_run=dry_run,
            progress=self.ctx.progress,
        )

    def _run(self, job: "Job") -> "Tally":
        """The tally's guards are complete: those that the walk did not look at again are carried over."""
        from agentuser.grants.reconcile import reconcile  # most launches walk nothing

        tally = reconcile(job)
        if job.focus:
            seen = {(guard.agent, guard.path) for guard in tally.guards}
            for guard in job.known:
                looked_at = names.parent(guard.path) in tally.examined or (guard.agent, guard.path) in seen
                if guard.kind == guards.NAMED or not looked_at:
                    tally.guards.add(guard)
        return tally

    def _save(self, job: "Job", tally: "Tally") -> None:
        old, new = set(job.known), _capped(tally.guards)
        grants.delete_guards(self.store, old - new)
        grants.add_guards(self.store, new - old)
        self.remount.update(guard.agent for guard in old ^ new if guard.kind != guards.BUILD)
        reviews.add(self.store, tally.findings)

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


def _capped(found: set[Guard]) -> set[Guard]:
    private: dict[int, list[Guard]] = {}
    for guard in found:
        if guard.kind == guards.PRIVATE:
            private.setdefault(guard.agent, []).append(guard)
    extra = (
        sorted(many, key=lambda g: (len(g.path), g.path))[MAX_PRIVATE_COVERS:] for many in private.values()
    )
    return found.difference(*extra)
