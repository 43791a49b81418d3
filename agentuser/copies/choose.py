"""Which session `diff`, `undo` and `review` mean."""

import json
import time

from agentuser.context import Context
from agentuser.copies import checkpoints, moved
from agentuser.copies.history import take_out
from agentuser.copies.history.history import TreeHistory
from agentuser.copies.store import compare, snapshots, summary
from agentuser.copies.store.tree_paths import absolute, is_wanted, overlap, real_paths
from agentuser.errors import Error
from agentuser.model import names
from agentuser.protocol.requests import AboutSession
from agentuser.running import control
from agentuser.store import copies
from agentuser.store.copies import Checkpoint, Draft

_MAX_COMPARED = 30
_PATIENCE = 60.0


def choose(
    ctx: Context, request: AboutSession, anywhere: bool = False
) -> tuple[list[Checkpoint] | Draft, list[str]]:
    """A session's checkpoints or a draft, and the request's paths, resolved.

    With `anywhere`, the latest session in another folder will do, and so will one that had no checkpoint.
    """
    _await_last_snapshots(ctx)
    moved.follow(ctx, [request.cwd, *(path for path in request.paths if path.startswith("/"))])
    for lost in checkpoints.unfinished(ctx, copies.checkpoints(ctx.store)):
        with checkpoints.storage_of(ctx, lost.root) as storage:
            checkpoints.record_end(ctx, storage, lost)
    rows, drafts = (
        [row for row in copies.checkpoints(ctx.store) if row.session],
        [draft for draft in copies.drafts(ctx.store) if draft.session],
    )
    paths = real_paths(ctx, request.paths)
    agent = request.agent and names.check_name(request.agent)
    if request.session is not None:
        picked = _numbered(request.session, agent, rows, drafts)
    else:
        every: list[Checkpoint | Draft] = [*drafts, *(row for row in rows if not row.undoes)]
        mine = sorted((one for one in every if agent in (None, one.name)), key=_moment, reverse=True)
        near = [one for one in mine if any(overlap(one.root, path) for path in paths or [request.cwd])]
        if agent and not mine:
            ctx.existing(agent)
        if not (among := near or (mine if (agent or anywhere) and not paths else [])):
            return [], paths
        is_unknown = anywhere and isinstance(among[0], Checkpoint) and among[0].missing
        picked = among[0] if is_unknown else _latest(ctx, among, paths)
    if isinstance(picked, Draft):
        chosen: list[Checkpoint] | Draft = picked
        tops = [picked.root]
    else:
        chosen = [row for row in reversed(rows) if row.session == picked.session]
        tops = [row.root for row in chosen]
    for path in paths:
        if not any(overlap(path, top) for top in tops):
            message = f"{path} is not in what session {picked.session} could write: {', '.join(tops)}"
            raise Error(message, "see `agentuser checkpoints`")
    return chosen, paths


def _await_last_snapshots(ctx: Context) -> None:
    """A session whose processes have just ended is still being handed back."""
    deadline = time.monotonic() + _PATIENCE
    for number in {row.session for row in copies.checkpoints(ctx.store) if row.session and row.ended is None}:
        while (
            control.is_attended(ctx, number)
            and not control.is_alive(ctx, number)
            and time.monotonic() < deadline
        ):
            time.sleep(0.01)


def _numbered(
    number: int, agent: str | None, rows: list[Checkpoint], drafts: list[Draft]
) -> Checkpoint | Draft:
    matching: list[Checkpoint | Draft] = [
        one
        for one in drafts
        if number in (one.session, one.dropped) or str(number) in json.loads(one.notes)["undos"]
    ]
    matching += [row for row in rows if row.session == number]
    for one in matching:
        if agent in (None, one.name):
            return one
    whose = f" of {agent}" if agent else ""
    raise Error(f"there is no checkpoint of a session {number}{whose}", "see `agentuser checkpoints`")


def _latest(ctx: Context, among: list[Checkpoint | Draft], paths: list[str]) -> Checkpoint | Draft:
    """The first that changed one of the paths, or anything if none is given. Failing that, the first."""
    for number, one in enumerate(among):
        if isinstance(one, Draft):
            # Even once it is accepted, so that a repeated command does not fall on an older session.
            has_changes = one.state != copies.UNTOUCHED
        elif one.ended is None:
            has_changes = bool(one.before)
        else:
            has_changes = one.has_news
            has_changes = has_changes and (
                not paths or (number < _MAX_COMPARED and _touches(ctx, one, paths))
            )
        if has_changes:
            passed = next((p for p in among[:number] if isinstance(p, Checkpoint) and p.missing), None)
            if passed:
                ctx.notice(f"session {passed.session} came later, and has no checkpoint: {passed.missing}")
            return one
    return among[0]


def _touches(ctx: Context, row: Checkpoint, paths: list[str]) -> bool:
    with checkpoints.storage_of(ctx, row.root) as storage:
        try:
            before = snapshots.load(storage, row.before)
            after = snapshots.load(storage, row.after, before)
        except snapshots.Damaged:
            return True  # the owner is to hear of that, and not have an older session undone
        top = summary.top_of(row.root, before)
        own = take_out.to_show(TreeHistory(before, after, checkpoints.evidence(storage, row))).target
        return any(is_wanted(absolute(top, change.path), paths) for change in compare.changes(own, after))


def _moment(one: Checkpoint | Draft) -> float:
    return one.used if isinstance(one, Draft) else one.ended or float("inf")
