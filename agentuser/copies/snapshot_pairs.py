"""The two snapshots between which a session's changes lie, whether it had a checkpoint or a draft."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.copies.drafts import lifecycle
from agentuser.copies.store import snapshots, summary
from agentuser.copies.store.closed import AgentAccess
from agentuser.copies.store.snapshots import Snapshot
from agentuser.copies.store.summary import Summary
from agentuser.errors import Error
from agentuser.protocol.copies import Chosen
from agentuser.store import grants, reviews
from agentuser.store.copies import Checkpoint, Draft


class SnapshotPair(NamedTuple):
    top: str
    before: Snapshot
    after: Snapshot
    summary: Summary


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


def usable(ctx: Context, rows: list[Checkpoint]) -> list[Checkpoint]:
    """Those that have their snapshots, with a notice for each other. Fails if there is none."""
    good = [row for row in rows if row.before and (row.after or row.ended is None)]
    for row in rows:
        if row not in good:
            why = row.missing or "the tree or its copy was gone when it ended"
            message = f"session {row.session} has no checkpoint of {row.root}: {why}"
            if not good:
                raise Error(message, "see `agentuser review`, and `agentuser checkpoints` for earlier ones")
            ctx.notice(message)
    return good


def each(ctx: Context, chosen: list[Checkpoint] | Draft) -> Iterator[SnapshotPair]:
    """One for each tree, readable until the next is asked for. A running session's ends at the present."""
    if isinstance(chosen, Draft):
        with lifecycle.opened(ctx, chosen) as draft:
            draft.look()
            draft.save()
            yield SnapshotPair(chosen.root, draft.base, draft.now, _of_draft(draft))
        return
    for row in usable(ctx, chosen):
        with checkpoints.storage_of(ctx, row.root) as storage:
            before = snapshots.load(storage, row.before)
            if row.after:
                after, found = snapshots.load(storage, row.after, before), json.loads(row.summary)
            else:
                agent = ctx.find(row.name)
                access = AgentAccess([], grants.guards(ctx.store, agent.uid) if agent else [])
                after = checkpoints.look_again(ctx, storage, row.root, before, access)
                findings = reviews.findings(ctx.store, agent.uid) if agent else []
                found = summary.of_session(ctx, row.root, before, after, findings)[1]
            yield SnapshotPair(summary.top_of(row.root, before), before, after, found)


def _of_draft(draft: lifecycle.OpenDraft) -> Summary:
    """No git runs in a draft, so lost commits are not counted. The owner's repository has lost none."""
    found = summary.of_session(draft.ctx, draft.row.root, draft.base, draft.now, [], asks_git=False)[1]
    found["branches"] = [one for one in found.get("branches", []) if one["new"] not in draft.notes["taken"]]
    return found
