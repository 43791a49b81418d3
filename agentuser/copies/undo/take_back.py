"""`undo`. It is recorded as a session is, with a checkpoint of its own, so that it can be undone in turn."""

import gc
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

from agentuser.context import Context
from agentuser.copies import checkpoints, choose, snapshot_pairs
from agentuser.copies.drafts import lifecycle
from agentuser.copies.history.history import TreeHistory, UndoScope
from agentuser.copies.store import scan, snapshots, summary
from agentuser.copies.store.closed import AgentAccess, PathKinds
from agentuser.copies.store.reading import ProgressMeter
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.tree_paths import overlap
from agentuser.copies.store.writer import Writer, reapply_grants
from agentuser.copies.undo.restore import Restore
from agentuser.errors import Error
from agentuser.git import repository
from agentuser.linux import opening
from agentuser.model import guards, names
from agentuser.model.records import NO_COMMAND
from agentuser.model.rights import W
from agentuser.protocol import requests
from agentuser.protocol.copies import UndoResult
from agentuser.running import control
from agentuser.store import agents, copies, grants
from agentuser.store.copies import Checkpoint, Draft
from agentuser.tree import name_lists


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
        "left_out": [],
        "dropped": False,
        "undo": None,
    }
    if isinstance(chosen, Draft):
        snapshot_pairs.scope_of(ctx, chosen, request)  # which refuses steps
        _undo_in_draft(ctx, chosen, paths, request, result)
        return result
    rows = snapshot_pairs.usable(ctx, chosen)
    for row in chosen:
        if not paths or any(overlap(row.root, path) for path in paths):
            if why := snapshot_pairs.why_unusable(row):
                result["skipped"].append({"path": row.root, "reason": f"it has no checkpoint: {why}"})
            else:
                snapshot_pairs.require_tree(row)
    rows = [row for row in rows if not paths or any(overlap(row.root, path) for path in paths)]
    at_work = {one.id for one in control.running(ctx) if one.command != NO_COMMAND}
    if (request.steps, request.since) == (None, None) and (number := chosen[0].session or 0) in at_work:
        raise _still_running(
            number, chosen[0].name, chosen[0].root, ", or go back part of the way with --steps"
        )
    with ExitStack() as resumed:
        paused = set[int]()
        for row in () if request.dry_run else rows:
            _pause_writers(ctx, row, paused, resumed)
        scope = snapshot_pairs.scope_of(ctx, chosen, request)
        if chosen[0].kind == "accept" and not request.dry_run:
            lifecycle.accept_undone(ctx, chosen[0].session or 0)
        for row in rows:
            if paused:  # the owner needs an entry on each folder that a running agent has just made
                reapply_grants(ctx, row.root)
            with checkpoints.storage_of(ctx, row.root) as storage:
                if not request.dry_run:
                    _pause_writers(ctx, row, paused, resumed)  # one may have started meanwhile
                tree = storage.keep(scan.open_top(row.root)[0])
                _undo(ctx, storage, row, tree, scope, paths, request.dry_run, result)
    result["changed"] = result["count"] > 0
    if not result["changed"]:
        earlier = (row for row in copies.checkpoints(ctx.store) if row.kind == "undo")
        done = [row.session for row in earlier if row.undoes == result["session"]]
        result["undo"] = done[0] if done else None
    return result


def _pause_writers(ctx: Context, row: Checkpoint, paused: set[int], resumed: ExitStack) -> None:
    """The checkpoint's own session if it is running, and any other that can write in the tree."""
    for running in control.running(ctx):
        agent = agents.by_uid(ctx.store, running.agent)
        held = [g for g in grants.in_force(ctx.store, running.agent, 0) if g.session in (None, running.id)]
        drafted = agent and any(
            names.inside(row.root, d.root) for d in copies.drafts_of(ctx.store, agent.name)
        )
        writes = not drafted and any(g.rights & W and overlap(g.path, row.root) for g in held)
        if agent and (running.id == row.session or writes) and running.id not in paused:
            if channel := control.pause(ctx, running.id):
                resumed.enter_context(closing(channel))
                paused.add(running.id)
            elif control.is_alive(ctx, running.id):
                raise _still_running(running.id, agent.name, row.root)


def _undo(
    ctx: Context,
    storage: SnapshotStore,
    row: Checkpoint,
    tree: int,
    scope: UndoScope,
    paths: Sequence[str],
    dry_run: bool,
    result: UndoResult,
) -> None:
    row = copies.checkpoint(ctx.store, row.id) or row
    history = snapshot_pairs.history_of(ctx, storage, row, scope)
    top = summary.top_of(row.root, history.before)
    now = checkpoints.look_again(ctx, storage, row.root, history.after) if row.after else history.after
    restore = Restore(top, tree, history, now, paths, asks_git=True)
    if unkept := frozenset(restore.unkept):  # whatever its size, what is about to be overwritten must be kept
        del restore
        now = checkpoints.look_again(ctx, storage, row.root, now, needed=unkept)
        restore = Restore(top, tree, history, now, paths, asks_git=True)
    restore.is_protected = _protection(ctx, row, restore)
    if dry_run or not restore.has_work:
        restore.carry_out(None, result)
        if not dry_run and any(one.undoes == row.session for one in copies.checkpoints(ctx.store, row.root)):
            reapply_grants(ctx, row.root)  # the last attempt may have been killed just before this
        return
    now.save(storage, durably=True)
    result["undo"] = number = result["undo"] or copies.next_number(ctx.store)
    own = Checkpoint(0, number, row.name, f"undo of {row.session}", row.root, time.time(), undoes=row.session)
    own = own.noting({"identity": opening.identity(row.root), "is_file": bool(now.only)})
    own = copies.add_checkpoint(ctx.store, own._replace(before=now.name, packs=now.pack.name))
    with Writer(tree, row.before, ProgressMeter(ctx.progress)) as writer:
        restore.carry_out(writer, result)
    del restore, history, now
    gc.collect()
    reapply_grants(ctx, row.root)
    checkpoints.record_end(ctx, storage, own, AgentAccess())


def _protection(ctx: Context, row: Checkpoint, restore: Restore) -> Callable[[str, int], bool]:
    """What undo writes counts as the owner's work, and a version from the session may be an agent's."""
    top, sides, agent = restore.top, (restore.target, restore.now), ctx.find(row.name)
    known = grants.guards(ctx.store, agent.uid) if agent else []
    named = {*row.notes.get("named", ()), *(guard.path for guard in known if guard.kind == guards.NAMED)}

    def look_into(path: str) -> Callable[[str], bool]:
        return lambda name: any(side.holds(path[len(top) + 1 :], name) for side in sides)

    kinds = PathKinds(name_lists.classifier(ctx).with_named(named), top, look_into)

    def is_protected(relative: str, mode: int) -> bool:
        above, _, name = f"{top}/{relative}".rpartition("/")
        is_new = not any(side.get(relative) for side in (restore.now, restore.history.before))
        completes = is_new and repository.completes_a_repository(name, kinds.of_folder(above).git_folder)
        return completes or kinds.of(f"{above}/{name}", mode).protected

    return is_protected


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
        restore = Restore(row.root, draft.tree, TreeHistory(before, after), draft.now, paths, asks_git=False)
        if request.dry_run or not restore.has_work:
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


def _still_running(session: int, name: str, root: str, more: str = "") -> Error:
    return Error(
        f"session {session} of {name} is still running in {root}",
        f"wait for it{more}, or end it with: agentuser stop -a {name}",
    )
