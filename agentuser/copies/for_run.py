"""What `run` does about copies: checkpoints and drafts before its session, and a report on them after it."""

import json
import os
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting, validity
from agentuser.model import guards, names, rights, risks, rules, units, view
from agentuser.model.records import Agent, Grant, Guard
from agentuser.protocol.copies import Branch
from agentuser.protocol.recorder import Seal
from agentuser.protocol.requests import Run
from agentuser.quoting import quote
from agentuser.running import control
from agentuser.store import copies, grants, reviews
from agentuser.store.copies import Checkpoint, Draft

if TYPE_CHECKING:
    from agentuser.copies.drafts.starting import DraftStart
    from agentuser.copies.marks import Marks

_NAMED = 3


class RunCopies:
    """The copies are made under no lock, before the session counts as running, so they delay no revoke."""

    def __init__(self, ctx: Context, request: Run, name: str) -> None:
        self.ctx, self.name = ctx, name
        self.rows: list[Checkpoint] = []
        self.wanted, self._is_bare = request.checkpoint, request.bare
        self.marks: Marks | None = None
        self._session, self._attending = 0, -1
        self._guards: list[Guard] = []
        self.drafts: list[Draft] = []
        self._start: DraftStart | None = None
        agent = ctx.find(name)
        if request.read_all or not self._will_start(request, agent):
            return
        held = self._grants(request, agent)
        self.drafts = copies.drafts_of(ctx.store, name)
        if not (request.draft or self.drafts or any(grant.rights & rights.W for grant in held)):
            return
        from agentuser.copies import checkpoints  # a launch with nothing to write does not need it
        from agentuser.copies.store.closed import AgentAccess

        access = AgentAccess(held, grants.guards(ctx.store, agent.uid) if agent else [])
        if request.bare and (request.draft or self.drafts):
            raise Error(
                "a draft needs the mounts that --bare does without", "leave out --bare, or use another agent"
            )
        if request.draft or self.drafts:
            from agentuser.copies.drafts import starting

            self._start = starting.DraftStart(ctx, name, agent.uid if agent else 0, access)
            self.drafts = self._start.prepare(request.cwd if request.draft else None)
            if self.is_drafted(request.cwd):
                request.needs = starting.still_needed(request.needs)
        outside = access._replace(grants=[grant for grant in held if not self.is_drafted(grant.path)])
        command = os.path.basename(request.argv[0])[:100]
        if any(grant.rights & rights.W for grant in outside.grants):
            self.begin_marks()
        self.rows = checkpoints.take(ctx, name, command, outside, self.wanted, marks=self.marks)

    def begin_marks(self) -> None:
        from agentuser.copies.marks import Marks

        self.marks = Marks(self.ctx, has_events=not self._is_bare and self.wanted is not False)

    def is_drafted(self, path: str) -> bool:
        """Whether the session sees a draft there. The real tree is then hidden, and gets no grant."""
        return any(names.inside(path, draft.root) for draft in self.drafts)

    def begin(self, agent: Agent, session: int) -> None:
        """Under the agent's lock, before the session's view is planned."""
        if self._start:
            self._start.begin(agent, session)

    def announced(self, session: int) -> None:
        self._session, self._attending = session, control.attend(self.ctx, session)
        if self._start:
            self._start.announce(session)
        if self.rows:
            copies.assign(self.ctx.store, self.rows, session)

    def abandon(self) -> None:
        if self.rows:
            copies.delete_checkpoints(self.ctx.store, self.rows)
        for draft in self.drafts:
            if (row := copies.draft(self.ctx.store, draft.id)) and not row.first_session:
                from agentuser.copies.drafts import lifecycle

                lifecycle.delete(self.ctx, row)

    def before_handback(self, agent: Agent) -> None:
        """Keep the agent's guards for the second snapshot, since handback deletes a throwaway agent's."""
        if self.marks:  # the recorder has taken one for each grant that came meanwhile
            self.rows = [
                row for row in copies.checkpoints(self.ctx.store)[::-1] if row.session == self._session
            ]
        self._guards = grants.guards(self.ctx.store, agent.uid) if self.rows else []

    def finish(self, agent: Agent, seals: Callable[[], dict[str, Seal]], moved_to: list[str]) -> None:
        """`moved_to` has the new paths of the granted folders that were renamed during the session."""
        ctx = self.ctx
        findings = reviews.findings(ctx.store, agent.uid)
        finished = []
        for draft in self.drafts:
            from agentuser.copies.drafts import lifecycle

            try:
                lifecycle.after_session(ctx, draft, bool(agent.throwaway))
            except (OSError, Error) as error:
                ctx.notice(f"the draft is kept, but cannot be looked at: {ctx.explain(error).message}")
        if self.rows:
            from agentuser.copies import checkpoints, moved
            from agentuser.copies.store.closed import AgentAccess
            from agentuser.copies.undo import expiry

            new = moved.follow(ctx, moved_to, self._session) if moved_to else {}
            finished = checkpoints.finish(
                ctx,
                [row._replace(root=new.get(row.root, row.root)) for row in self.rows],
                AgentAccess([], self._guards),
                findings,
                lambda: {new.get(root, root): seal for root, seal in seals().items()},
            )
            expiry.expire(ctx)
        os.close(self._attending)
        compared = [row.root for row in finished if row.after]
        summaries = [json.loads(row.summary) for row in finished]
        if findings:
            from agentuser.copies.review import not_compared

            findings = not_compared(findings, compared)
        findings += [risk for one in summaries for risk in one.get("risks", ())]
        if findings and agent.uid not in reviews.unfinished(ctx.store):
            found = Counter(kind for _, kind, _ in findings)
            withheld = sorted(path for path, kind, _ in findings if kind == guards.DISARMED)[:_NAMED]
            take = f"; once you have read it: agentuser accept {' '.join(map(quote, withheld))}" * bool(
                withheld
            )
            ctx.notice(f"{risks.summary(found)}; see: agentuser review -a {agent.name}{take}")
        if any(row.changes or "branches" in one for row, one in zip(finished, summaries, strict=True)):
            self._sum_up(summaries)

    def _sum_up(self, summaries: list[Any]) -> None:
        from agentuser.copies import checkpoints

        changed, deleted, commits = (
            sum(one.get(key, 0) for one in summaries) for key in ("changed", "deleted", "commits")
        )
        branches = [branch for one in summaries for branch in one.get("branches", ())]
        parts = [f"{units.count(changed, 'file')} changed"] * bool(changed)
        parts += [f"{f'{deleted:,}' if changed else units.count(deleted, 'file')} deleted"] * bool(deleted)
        parts += [units.count(commits, "commit")] * bool(commits) + (losses := _lost_commits(branches))
        if lost := [item for one in summaries for item in one.get("lost", ())]:
            self.ctx.notice(f"undo cannot bring back {checkpoints.listed(lost, self.ctx.cwd)}")
        other = "git's branches changed" if branches else "folders or git's files changed"
        self.ctx.notice(
            f"{', '.join(parts) or other}; see agentuser diff" + ", or agentuser undo" * bool(losses)
        )

    def _will_start(self, request: Run, agent: Agent | None) -> bool:
        if agent is None:
            return request.rm or request.create or request.draft or self.name == names.DEFAULT_AGENT
        return set(agent.profiles.split()) <= set(request.profiles)

    def _grants(self, request: Run, agent: Agent | None) -> list[Grant]:
        """The grants that the session will have. One that cannot be made is reported later."""
        ctx, uid = self.ctx, agent.uid if agent else 0
        held = view.in_session(grants.in_force(ctx.store, uid, time.time()), None)
        held = rules.reachable(held, validity.stale(held))
        asked = {path: rights.parse(letters) for path, letters in request.grants.items()}
        if request.here and not rules.nearest(held, request.cwd):
            asked.setdefault(request.cwd, rights.RWX)
        if not request.draft:
            offered = request.offered.items()
            asked = {
                path: rights.parse(some) for path, some in offered if not rules.nearest(held, path)
            } | asked
        for path, letters in asked.items():
            try:
                held.append(granting.draft(ctx, uid, granting.check(ctx, path, letters), letters))
            except Error:
                continue
        by_path = {grant.path: grant for grant in held}
        return [
            g
            for g in by_path.values()
            if not (g.rights and validity.forbidden_by(ctx.policy, ctx.owner, g.path))
            if g.socket_user is None and not g.is_device
        ]


def _lost_commits(branches: list[Branch]) -> list[str]:
    losing = [branch for branch in branches if branch["lost"] != 0]
    if not losing:
        return []
    first = losing[0]["name"].split("/", 2)[-1][:60]
    where = first + (
        f" and {units.count(len(losing) - 1, 'other branch', 'other branches')}" if losing[1:] else ""
    )
    number = losing[0]["lost"] if len(losing) == 1 else None
    return [f"lost {units.count(number, 'commit') if number else 'commits'} of {where}"]
