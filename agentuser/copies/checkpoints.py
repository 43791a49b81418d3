"""Taking a checkpoint: one snapshot before a session, and a second that records how the session left it."""

import json
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from agentuser import layout
from agentuser.context import Context
from agentuser.copies.history import journal
from agentuser.copies.marks import Marks
from agentuser.copies.store import scan, snapshot_store, snapshots
from agentuser.copies.store.closed import AgentAccess, ClosedFiles
from agentuser.copies.store.entry_reader import OverBudget
from agentuser.copies.store.scan import ScanOptions
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.snapshots import Snapshot
from agentuser.errors import Error, explain
from agentuser.linux import opening
from agentuser.model import guards, names, rules, units, view
from agentuser.model.records import Grant
from agentuser.model.rights import W
from agentuser.protocol.recorder import Seal
from agentuser.running import control
from agentuser.store import copies, reviews, sessions
from agentuser.store.copies import Checkpoint

if TYPE_CHECKING:
    from agentuser.copies.history.history import Evidence

_NAMED = 3
_WITHOUT_UNDO = (snapshots.LARGE, snapshots.TORN, snapshots.UNREADABLE, snapshots.TOO_DEEP)
_SLACK = 64 << 20  # bytes of old contents that a pack may hold, beyond the size of its tree


def storage_of(ctx: Context, root: str) -> SnapshotStore:
    return SnapshotStore(ctx.places, snapshot_store.name_for(root))


def take(
    ctx: Context,
    name: str,
    command: str,
    access: AgentAccess,
    wanted: bool | None,
    undoes: int | None = None,
    marks: Marks | None = None,
) -> list[Checkpoint]:
    """A checkpoint of each writable grant, or a row that says why there is none.

    `wanted` is True for --checkpoint, with which a failure is an error, and False for --no-checkpoint.
    Without `marks`, every change until the second snapshot will count as the session's.
    """
    roots = [grant.path for grant in access.grants if grant.rights & W]
    outer = rules.outermost(roots)
    # A scan stays on its mount, so a grant on another inside it needs one of its own.
    roots = [
        r for r in dict.fromkeys(roots) if r in outer or _device(r) not in map(_device, _above(r, roots))
    ]
    rows: list[Checkpoint] = []
    for root in roots:
        row = Checkpoint(0, None, name, command, root, time.time(), undoes=undoes)
        try:
            rows.append(take_one(ctx, row, access, wanted, marks))
        except Error:
            copies.delete_checkpoints(ctx.store, rows)
            raise
    return rows


def take_one(
    ctx: Context,
    row: Checkpoint,
    access: AgentAccess,
    wanted: bool | None,
    marks: Marks | None,
    inner: Sequence[str] = (),
) -> Checkpoint:
    """`inner` are roots inside this one, of which the session has checkpoints already."""
    if wanted is False:
        return copies.add_checkpoint(ctx.store, row.without_copy("it ran with --no-checkpoint"))
    try:
        return _take(ctx, row, access, bool(wanted), marks, inner)
    except (OSError, Error, OverBudget) as error:
        why, is_over = _why_none(ctx, error), isinstance(error, OverBudget)
    with suppress(OSError):
        sweep(ctx, snapshot_store.name_for(row.root))
    if wanted:
        hint = f"free space in {layout.STATE_DIR} (`agentuser gc`), or leave out --checkpoint"
        raise Error(f"cannot take a checkpoint of {row.root}: {why}", hint)
    hint = "--checkpoint takes one anyway" if is_over else "see `agentuser gc`"
    ctx.notice(f"there will be no undo for {row.root}: {why}", hint)
    return copies.add_checkpoint(ctx.store, row.without_copy(why, is_over))


def listed(paths: Sequence[tuple[str, str]], cwd: str) -> str:
    """The first few, each with its reason."""
    shown = ", ".join(
        f"{path.removeprefix(cwd + '/') if cwd else path} ({why})" for path, why in paths[:_NAMED]
    )
    return shown + f" and {len(paths) - _NAMED:,} more" * (len(paths) > _NAMED)


def _why_none(ctx: Context, error: OSError | Error | OverBudget) -> str:
    if not isinstance(error, OverBudget):
        return error.message if isinstance(error, Error) else (error.strerror or "").lower()
    if error.limit == "files":
        return f"it is over the budget of {units.count(ctx.policy.checkpoint_files, 'file')}"
    return f"it is over the budget of {units.show_size(ctx.policy.checkpoint_size)}"


def _take(
    ctx: Context,
    row: Checkpoint,
    access: AgentAccess,
    forced: bool,
    marks: Marks | None,
    inner: Sequence[str],
) -> Checkpoint:
    policy, root = ctx.policy, row.root
    options = ScanOptions(
        max_file_size=policy.checkpoint_file_size,
        closed=access.covered(root) | {path[len(root) + 1 :] for path in inner},
        closed_files=ClosedFiles(ctx, access),
    )
    if not forced:
        options = options._replace(max_files=policy.checkpoint_files, max_size=policy.checkpoint_size)
    with storage_of(ctx, root) as storage:
        earlier = copies.checkpoints(ctx.store, root)
        for lost in unfinished(ctx, earlier):
            record_end(ctx, storage, lost)
            earlier = copies.checkpoints(ctx.store, root)
        previous = _latest(storage, earlier)
        afresh = previous is not None and (
            previous.pack.end > 2 * previous.size + _SLACK or not previous.can_be_built_on()
        )
        if not forced and earlier and earlier[0].was_over_budget:  # likely again, so count before copying
            scan.of_path(ctx, storage, root, previous, options._replace(only_counts=True))
        marked = marks.new_tree() if marks else None
        options = options._replace(on_folder=marked.mark if marked else None)
        taken = scan.of_path(ctx, storage, root, previous, options, afresh)
        taken.save(storage)
        needed = [taken.pack.name, *(journal.fresh_names() if marked else ())]
        row = row.noting({"identity": opening.identity(root), "is_file": bool(taken.only)})
        row = copies.add_checkpoint(ctx.store, row._replace(before=taken.name, packs=" ".join(needed)))
    if marks and marked:
        left_out, top = dict(taken.left_out()), names.parent(root) if taken.only else root
        marked.row, marked.left_out = row, set(left_out)
        marks.trees.append(marked)
        if missed := [(f"{top}/{path}", why) for path, why in left_out.items() if why in _WITHOUT_UNDO]:
            is_budget = (
                snapshots.LARGE in left_out.values() and policy.checkpoint_file_size > policy.checkpoint_size
            )
            ctx.notice(
                f"there will be no undo for {listed(missed, ctx.cwd)}",
                "--checkpoint lifts the budget" * is_budget,
            )
    return row


def _latest(storage: SnapshotStore, rows: list[Checkpoint]) -> Snapshot | None:
    name = next((row.after or row.before for row in rows if row.before), "")
    try:
        return snapshots.load(storage, name) if name else None
    except Error:
        return None


def unfinished(ctx: Context, rows: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those whose session is over and handed back, but that lack their second snapshot.

    Their supervisor has yet to take it, or was killed.
    """
    waiting = [row for row in rows if row.session and row.ended is None]
    started = sessions.every(ctx.store) if waiting else []
    attended = {one.id for one in started if one.ended is not None or control.is_alive(ctx, one.id)}
    return [
        row for row in waiting if not (row.session in attended or control.is_attended(ctx, row.session or 0))
    ]


def look_again(
    ctx: Context,
    storage: SnapshotStore,
    root: str,
    before: Snapshot,
    access: AgentAccess | None = None,
    needed: frozenset[str] = frozenset(),
) -> Snapshot:
    """A snapshot of the tree as it is now. Without `access`, it leaves out what a plain grant would close."""
    policy = ctx.policy
    options = ScanOptions(
        max_files=max(policy.checkpoint_files, 2 * before.count),
        max_size=before.size + policy.checkpoint_size,
        max_file_size=policy.checkpoint_file_size,
        closed={path for path, why in before.left_out() if why == snapshots.CLOSED},
        closed_if_new=access.covered(root) if access else frozenset(),
        closed_files=None if access else ClosedFiles(ctx, AgentAccess([_plain_grant(root, before)])),
        needed=needed,
        after_session=True,
    )
    return scan.of_path(ctx, storage, root, before, options)


def record_end(
    ctx: Context,
    storage: SnapshotStore,
    row: Checkpoint,
    access: AgentAccess | None = None,
    findings: Sequence[tuple[str, str, str]] = (),
    seals: Callable[[], dict[str, Seal]] = dict,
) -> Checkpoint:
    """Take the second snapshot, and store what changed. If the tree or its copy is gone, no change is known.

    `findings` are the risks that handback noted. The caller holds `storage`.
    """
    current = copies.checkpoint(ctx.store, row.id)
    if current is None or current.ended is not None:
        return current or row
    row = current._replace(ended=time.time())
    if access is None and not row.undoes:  # we stand in for a supervisor that was killed
        review = reviews.latest(ctx.store, row.name)
        noted = reviews.findings(ctx.store, review.agent) if review else []
        findings = [one for one in noted if names.inside(one[0], row.root)]
    try:
        if row.before:
            before = snapshots.load(storage, row.before)
            after = look_again(ctx, storage, row.root, before, access)
            after.save(storage)
            row = row._replace(after=after.name)
            row = with_notes(row, seals().get(row.root), access, findings)
            if findings or row.notes.get("records") or not after.is_alike(before):
                row = _summed_up(ctx, storage, row, before, after, findings)
    except (FileNotFoundError, NotADirectoryError, Error):
        pass
    copies.record_end(ctx.store, row)
    return row


def with_notes(
    row: Checkpoint, seal: Seal | None, access: AgentAccess | None, findings: Sequence[tuple[str, str, str]]
) -> Checkpoint:
    named = [guard.path for guard in access.guards if guard.kind == guards.NAMED] if access else []
    disarmed = [kept for _, kind, kept in findings if kind == guards.DISARMED]
    row = row.noting({"named": named, "disarmed": disarmed})
    return row.noting({"records": seal.records, "known_by": seal.known_by}) if seal else row


def evidence(storage: SnapshotStore, row: Checkpoint) -> "Evidence | None":
    from agentuser.copies.history.history import Evidence

    if not journal.name_of(row):
        return None
    notes = row.notes
    records = journal.read(storage, row, notes.get("records"))
    known_by = notes.get("known_by", "") if len(records) == notes.get("records") else ""
    disarmed = {path[len(row.root) + 1 :] for path in notes.get("disarmed", ())}
    return Evidence(records, journal.pack_of(storage, row), known_by, disarmed)


def _summed_up(
    ctx: Context,
    storage: SnapshotStore,
    row: Checkpoint,
    before: Snapshot,
    after: Snapshot,
    findings: Sequence[tuple[str, str, str]],
) -> Checkpoint:
    from agentuser.copies.history import history, take_out  # none of this is loaded if nothing changed
    from agentuser.copies.store import summary

    if (known := evidence(storage, row)) is None:
        count, found = summary.of_session(ctx, row.root, before, after, findings)
    else:
        plan = take_out.to_show(history.TreeHistory(before, after, known))
        count, found = summary.of_session(
            ctx, row.root, plan.target, after, findings, refs=plan.refs, others_commits=plan.others_commits
        )
    return row._replace(changes=count, summary=json.dumps(found)).noting(row.notes)


def damaged(ctx: Context) -> list[Checkpoint]:
    """Those of which a snapshot cannot be read."""
    found = []
    for row in copies.checkpoints(ctx.store):
        if row.before and row.ended is not None:
            with storage_of(ctx, row.root) as storage:
                try:
                    snapshots.load(storage, row.after or row.before, snapshots.load(storage, row.before))
                except snapshots.Damaged:
                    found.append(row)
    return found


def finish(
    ctx: Context,
    rows: Sequence[Checkpoint],
    access: AgentAccess,
    findings: Sequence[tuple[str, str, str]],
    seals: Callable[[], dict[str, Seal]] = dict,
) -> list[Checkpoint]:
    """JournalRecord the end of a session, after handback. If that fails, a later command tries again."""
    finished = []
    for row in rows:
        try:
            with storage_of(ctx, row.root) as storage:
                inside = [one for one in findings if names.inside(one[0], row.root)]
                finished.append(record_end(ctx, storage, row, access, inside, seals))
        except OSError as error:
            message = f"cannot note what the session changed in {row.root}: {explain(error).message}"
            ctx.notice(message, "`agentuser diff` tries again, but cannot tell who made the last changes")
    return finished


def sweep(ctx: Context, name: str) -> None:
    """Delete a snapshot store's files that no checkpoint needs. One in use is left for later."""
    storage = SnapshotStore(ctx.places, name)
    if storage.acquire(wait=False):
        try:
            rows = [row for row in copies.checkpoints(ctx.store) if snapshot_store.name_for(row.root) == name]
            storage.sweep({file for row in rows for file in row.files})
        finally:
            storage.release()


def _plain_grant(root: str, before: Snapshot) -> Grant:
    top = before.entries("").values()
    return view.plain_grant(root)._replace(
        private_tree=all(one.is_link or not one.mode & 0o077 for one in top)
    )


def _above(root: str, roots: list[str]) -> list[str]:
    return [other for other in roots if other != root and names.inside(root, other)]


def _device(path: str) -> int:
    try:
        return os.lstat(path).st_dev
    except OSError:
        return 0
