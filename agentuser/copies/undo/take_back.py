"""`undo`. It is recorded as a session is, with a checkpoint of its own, so that it can be undone in turn."""

import os
import time
from collections.abc import Sequence

from agentuser.context import Context
from agentuser.copies import checkpoints, choose, snapshot_pairs
from agentuser.copies.drafts import lifecycle
from agentuser.copies.store import scan, snapshots, summary
from agentuser.copies.store.closed import AgentAccess
from agentuser.copies.store.reading import ProgressMeter
from agentuser.copies.store.tree_paths import overlap
from agentuser.copies.store.writer import Writer, reapply_grants
from agentuser.copies.undo.restore import Restore
from agentuser.errors import Error
from agentuser.model import names
from agentuser.model.rights import W
from agentuser.protocol import requests
from agentuser.protocol.copies import UndoResult
from agentuser.running import control
from agentuser.store import agents, copies, grants
from agentuser.store.copies import Checkpoint, Draft


def undo(ctx: Context, request: requests.Undo) -> UndoResult:
    chosen, paths = choose.choose(ctx, request)
    if not chosen:
        raise Error(
            f"no session with a checkpoint has worked in {paths[0] if paths else request.cwd}",
            "cd to the project, or see `agentuser checkpoints`",
        )
    result: UndoResult = {
        **snapshot_pairs.describe(chosen),
        "changed": False,
        "restored": [],
        "removed": [],
        "count": 0,
        "skipped": [],
        "dropped": False,
        "undo": None,
    }
    if isinstance(chosen, Draft):
        _undo_in_draft(ctx, chosen, paths, request, result)
        return result
    rows = snapshot_pairs.usable(ctx, chosen)
    for row in rows:
        refuse_while_written(ctx, row.root, row.session)
    if rows[0].kind == "accept" and rows[0].session and not request.dry_run:
        lifecycle.accept_undone(ctx, rows[0].session)
    for row in rows:
        _undo(ctx, row, paths, request.dry_run, result)
    result["changed"] = result["count"] > 0
    if not result["changed"]:
        earlier = (row for row in copies.checkpoints(ctx.store) if row.kind == "undo")
        done = [row.session for row in earlier if row.undoes == result["session"]]
        result["undo"] = done[0] if done else None
    return result


def refuse_while_written(ctx: Context, root: str, session: int | None) -> None:
    """Fail while that session is running, or any other that can write in the tree."""
    for running in control.running(ctx):
        agent = agents.by_uid(ctx.store, running.agent)
        held = [g for g in grants.in_force(ctx.store, running.agent, 0) if g.session in (None, running.id)]
        drafted = agent and any(names.inside(root, d.root) for d in copies.drafts_of(ctx.store, agent.name))
        writes = not drafted and any(g.rights & W and overlap(g.path, root) for g in held)
        if agent and (running.id == session or writes):
            raise _still_running(running.id, agent.name, root)


def _undo(ctx: Context, row: Checkpoint, paths: Sequence[str], dry_run: bool, result: UndoResult) -> None:
    with checkpoints.storage_of(ctx, row.root) as storage:
        refuse_while_written(ctx, row.root, row.session)
        row = checkpoints.record_end(ctx, storage, row)
        before = snapshots.load(storage, row.before)
        after = snapshots.load(storage, row.after, before)
        if after is before:
            return
        top = summary.top_of(row.root, before)
        restore = Restore(top, before, after, checkpoints.look_again(ctx, storage, row.root, after), paths)
        # Whatever its size, what is about to be overwritten must be kept.
        unkept = frozenset(
            change.path
            for change, current, _ in restore.steps()
            if current
            and current.is_file
            and current.offset < 0
            and not _is_large_and_new(change.old, current)
        )
        if unkept:
            restore.now = checkpoints.look_again(ctx, storage, row.root, restore.now, needed=unkept)
        if dry_run or all(why for _, _, why in restore.steps()):
            restore.carry_out(None, result)
            if not dry_run and any(
                one.undoes == row.session for one in copies.checkpoints(ctx.store, row.root)
            ):
                reapply_grants(ctx, row.root)  # the last attempt may have been killed just before this
            return
        restore.now.save(storage, durably=True)
        result["undo"] = number = result["undo"] or copies.next_number(ctx.store)
        own = Checkpoint(
            0, number, row.name, f"undo of {row.session}", row.root, time.time(), undoes=row.session
        )
        own = copies.add_checkpoint(ctx.store, own._replace(before=restore.now.name, packs=before.pack.name))
        fd, _ = scan.open_top(row.root)
        try:
            with Writer(fd, row.before, ProgressMeter(ctx.progress)) as writer:
                restore.carry_out(writer, result)
        finally:
            os.close(fd)
        del restore, before, after
        reapply_grants(ctx, row.root)
        checkpoints.record_end(ctx, storage, own, AgentAccess())


def _undo_in_draft(
    ctx: Context, row: Draft, paths: Sequence[str], request: requests.Undo, result: UndoResult
) -> None:
    """Take back some of a draft's paths, or drop it whole. A dropped one is kept as long as a checkpoint."""
    with ctx.agent_lock(row.name):
        if running := lifecycle.running_in(ctx, row):
            raise _still_running(running[0], row.name, row.root)
        if row.dropped and request.session == row.dropped:
            if any(overlap(one.root, row.root) for one in copies.drafts_of(ctx.store, row.name)):
                raise Error(
                    f"{row.name} has a new draft there", f"drop it first: agentuser undo -a {row.name}"
                )
            if not request.dry_run:
                copies.set_dropped(ctx.store, row, None, time.time())
            result["changed"] = True
            return
        is_whole = not paths and request.session in (None, row.session)
        if row.dropped or is_whole:
            result["dropped"], result["changed"], result["undo"] = True, not row.dropped, row.dropped
            if not (row.dropped or request.dry_run):
                result["undo"] = copies.next_number(ctx.store)
                copies.set_dropped(ctx.store, row, result["undo"], time.time())
            return
    with lifecycle.opened(ctx, row) as draft:
        draft.look()
        before, after = draft.base, draft.now
        if pair := draft.notes["undos"].get(str(request.session)):
            before, after = (snapshots.load(draft.storage, name, draft.now) for name in pair)
        restore = Restore(row.root, before, after, draft.now, paths)
        if request.dry_run or all(why for _, _, why in restore.steps()):
            restore.carry_out(None, result)
        else:
            draft.now.save(draft.storage, durably=True)
            result["undo"] = copies.next_number(ctx.store)
            pair = draft.notes["undos"][str(result["undo"])] = [draft.now.name, draft.base.name]
            draft.save()
            with Writer(draft.tree, row.shelf, ProgressMeter(ctx.progress)) as writer:
                restore.carry_out(writer, result)
            draft.look()
            draft.now.save(draft.storage)
            pair[1] = draft.now.name
            draft.save()
        result["changed"] = result["count"] > 0


def _still_running(session: int, name: str, root: str) -> Error:
    return Error(
        f"session {session} of {name} is still running in {root}",
        f"wait for it, or end it with: agentuser stop -a {name}",
    )


def _is_large_and_new(old: snapshots.FileEntry | None, current: snapshots.FileEntry) -> bool:
    return old is None and current.left_out == snapshots.LARGE
