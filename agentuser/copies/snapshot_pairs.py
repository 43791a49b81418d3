"""The two snapshots between which a session's own changes lie, whether it had a checkpoint or a draft."""

import json
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.copies.drafts import lifecycle
from agentuser.copies.history import journal, steps, take_out
from agentuser.copies.history.history import TreeHistory, UndoScope
from agentuser.copies.history.plan import Plan
from agentuser.copies.store import snapshots, summary
from agentuser.copies.store.closed import AgentAccess
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.snapshots import Snapshot
from agentuser.copies.store.summary import Summary
from agentuser.errors import Error, usage
from agentuser.protocol.copies import Chosen
from agentuser.protocol.recorder import NoteAuthors, SaveVersions
from agentuser.protocol.requests import PartOfSession
from agentuser.running import control
from agentuser.store import grants, reviews
from agentuser.store.copies import Checkpoint, Draft


class SnapshotPair(NamedTuple):
    top: str
    before: Snapshot  # `after` without the agent's changes
    after: Snapshot
    summary: Summary
    plan: Plan | None = None  # from which `before` comes. A draft has none, since all in it is the agent's


def describe(chosen: list[Checkpoint] | Draft) -> Chosen:
    if isinstance(chosen, Draft):
        return {"session": chosen.session, "agent": chosen.name, "draft": True}
    first = chosen[0] if chosen else None
    return {
        "session": first.session if first else None,
        "agent": first.name if first else None,
        "draft": False,
    }


def times(chosen: list[Checkpoint] | Draft) -> tuple[float | None, float | None]:
    if isinstance(chosen, Draft):
        return chosen.started, chosen.used
    return (chosen[0].started, chosen[-1].ended) if chosen else (None, None)


def why_unusable(row: Checkpoint) -> str:
    if row.before and (row.after or row.ended is None):
        return ""
    return row.missing or "the tree or its copy was gone when it ended"


def usable(ctx: Context, rows: list[Checkpoint]) -> list[Checkpoint]:
    """Those that have their snapshots, with a notice for each other. Fails if there is none."""
    good = [row for row in rows if not why_unusable(row)]
    for row in rows:
        if row not in good:
            message = f"session {row.session} has no checkpoint of {row.root}: {why_unusable(row)}"
            if not good:
                raise Error(message, "see `agentuser review`, and `agentuser checkpoints` for earlier ones")
            ctx.notice_once(message)
    return good


def require_tree(row: Checkpoint) -> None:
    if not os.path.lexists(row.root) and not (
        row.notes.get("is_file") and os.path.isdir(os.path.dirname(row.root))
    ):
        hint = (
            "if you have moved it, run this in its new place. Or put it back, or make an empty folder there"
        )
        raise Error(f"session {row.session} worked in {row.root}, which is no longer there", hint)


def history_of(ctx: Context, storage: SnapshotStore, row: Checkpoint, scope: UndoScope) -> TreeHistory:
    """A running session's goes up to the present. The caller holds `storage`."""
    before = snapshots.load(storage, row.before)
    if row.after:
        after = snapshots.load(storage, row.after, before)
        return TreeHistory(before, after, checkpoints.evidence(storage, row), scope)
    require_tree(row)
    agent = ctx.find(row.name)
    access = AgentAccess([], grants.guards(ctx.store, agent.uid) if agent else [])
    control.ask_recorder(ctx, row.session or 0, SaveVersions())
    after = checkpoints.look_again(ctx, storage, row.root, before, access)
    seal = control.ask_recorder(ctx, row.session or 0, NoteAuthors()).seals.get(row.root)
    findings = reviews.findings(ctx.store, agent.uid) if agent else []
    return TreeHistory(
        before,
        after,
        checkpoints.evidence(storage, checkpoints.with_notes(row, seal, access, findings)),
        scope,
    )


def steps_of(ctx: Context, rows: list[Checkpoint]) -> list[steps.Step]:
    """Oldest first. Only one tree's snapshots are in memory at a time."""
    rows, records = [row for row in rows if journal.name_of(row) and not why_unusable(row)], []
    for row in rows:
        if row.ended is None:
            control.ask_recorder(ctx, row.session or 0, SaveVersions())
        with checkpoints.storage_of(ctx, row.root) as storage:
            records += [record._replace(folders={}) for record in journal.read(storage, row)]
    found = steps.bursts(records)
    for row in rows if found else ():
        with checkpoints.storage_of(ctx, row.root) as storage:
            steps.count(history_of(ctx, storage, row, UndoScope()), found)
    return [step for step in found if not step.is_empty]


def scope_of(ctx: Context, chosen: list[Checkpoint] | Draft, request: PartOfSession) -> UndoScope:
    """It begins with a step, since in the middle of one the tree may make no sense."""
    if request.steps is not None and request.since is not None:
        raise usage("--steps and --since both say how far to go back", "give only one of them")
    if (amount := request.since if request.steps is None else request.steps) is None or not chosen:
        return UndoScope(0.0, request.everyones)
    if amount < 1:
        raise usage("--steps and --since must be more than zero", "see `agentuser checkpoints --session N`")
    if isinstance(chosen, Draft):
        raise Error("a draft has no steps", "name the paths to go back instead")
    if request.since and time.time() - request.since <= min(row.started for row in chosen):
        return UndoScope(0.0, request.everyones)
    if not (found := steps_of(ctx, usable(ctx, chosen))):
        raise Error(
            f"session {chosen[0].session} has no steps", "leave out --steps and --since to take all of it"
        )
    if request.steps:
        return UndoScope(found[-amount].started if amount < len(found) else 0.0, request.everyones)
    recent = (step.started for step in found if step.ended >= time.time() - amount)
    return UndoScope(next(recent, float("inf")), request.everyones)


def each(
    ctx: Context, chosen: list[Checkpoint] | Draft, scope: UndoScope | None = None
) -> Iterator[SnapshotPair]:
    """One for each tree, readable until the next is asked for."""
    scope = scope or UndoScope()
    if isinstance(chosen, Draft):
        with lifecycle.opened(ctx, chosen) as draft:
            draft.look()
            draft.save()
            yield SnapshotPair(chosen.root, draft.base, draft.now, _of_draft(draft))
        return
    for row in usable(ctx, chosen):
        with checkpoints.storage_of(ctx, row.root) as storage:
            plan = take_out.to_show(history_of(ctx, storage, row, scope))
            if row.after and scope == UndoScope():
                found = json.loads(row.summary)
            else:
                agent = None if row.after else ctx.find(row.name)
                findings = reviews.findings(ctx.store, agent.uid) if agent else []
                found = summary.of_session(ctx, row.root, plan.target, plan.now, findings, refs=plan.refs)[1]
            yield SnapshotPair(summary.top_of(row.root, plan.now), plan.target, plan.now, found, plan)


def _of_draft(draft: lifecycle.OpenDraft) -> Summary:
    """No git runs in a draft, so lost commits are not counted. The owner's repository has lost none."""
    found = summary.of_session(draft.ctx, draft.row.root, draft.base, draft.now, [], asks_git=False)[1]
    found["branches"] = [one for one in found.get("branches", []) if one["new"] not in draft.notes["taken"]]
    return found
