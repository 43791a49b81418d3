"""A checkpoint's life: taken before a session, and sealed with a second snapshot when that has ended."""

import json
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from agentuser import layout
from agentuser.context import Context
from agentuser.copies.store import closed, scan, snapshots
from agentuser.copies.store import snapshot_store as shelves
from agentuser.copies.store.closed import Closer
from agentuser.copies.store.scan import OverBudget, Terms
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.snapshots import Snapshot
from agentuser.errors import Error, explain
from agentuser.model import display, names, rules, view
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import W
from agentuser.running import control
from agentuser.store import copies, reviews, sessions
from agentuser.store.copies import Checkpoint

UNASKED = "it ran with --no-checkpoint"

_OVER = "it is over the budget of"
_SLACK = 64 << 20


class Standing(NamedTuple):
    """An agent's grants and denies, with those that the run is about to make, and its known guards."""

    grants: Sequence[Grant]
    guards: Sequence[Guard]


def shelf_of(ctx: Context, root: str) -> SnapshotStore:
    return SnapshotStore(ctx.places, shelves.name_for(root))


def take(
    ctx: Context, name: str, command: str, standing: Standing, wanted: bool | None, undoes: int | None = None
) -> list[Checkpoint]:
    """Of each writable grant. `wanted` is None by default, when one that fails is no reason to stop."""
    roots = [grant.path for grant in standing.grants if grant.rights & W]
    outer = rules.outermost(roots)
    # A scan stays on its mount, so a grant on another inside it needs one of its own.
    roots = [
        r for r in dict.fromkeys(roots) if r in outer or _device(r) not in map(_device, _above(r, roots))
    ]
    rows: list[Checkpoint] = []
    for root in roots:
        row = Checkpoint(0, None, name, command, root, time.time(), undoes=undoes)
        try:
            if wanted is not False:
                rows.append(_take(ctx, row, standing, bool(wanted)))
                continue
            row = row._replace(missing=UNASKED)
        except (OSError, Error) as error:
            why = (error.strerror or "").lower() if isinstance(error, OSError) else error.message
            _sweep(ctx, root)
            if wanted:
                copies.delete_checkpoints(ctx.store, rows)
                hint = f"free space in {layout.STATE_DIR} (`agentuser gc`), or leave out --checkpoint"
                raise Error(f"cannot take a checkpoint of {root}: {why}", hint) from None
            hint = "--checkpoint takes one anyway" if why.startswith(_OVER) else "see `agentuser gc`"
            ctx.notice(f"there will be no undo for {root}: {why}", hint)
            row = row._replace(missing=why)
        rows.append(copies.add_checkpoint(ctx.store, row))
    return rows


def _take(ctx: Context, row: Checkpoint, standing: Standing, forced: bool) -> Checkpoint:
    policy, root = ctx.policy, row.root
    terms = Terms(
        max_file_size=policy.checkpoint_file_size,
        closed=closed.covered(root, *standing),
        closer=Closer(ctx, *standing),
    )
    if not forced:
        terms = terms._replace(max_files=policy.checkpoint_files, max_size=policy.checkpoint_size)
    over = {
        "files": f"{_OVER} {display.count(policy.checkpoint_files, 'file')}",
        "size": f"{_OVER} {display.show_size(policy.checkpoint_size)}",
    }
    with shelf_of(ctx, root) as shelf:
        earlier = copies.checkpoints(ctx.store, root)
        for lost in unsealed(ctx, earlier):
            seal(ctx, shelf, lost)
            earlier = copies.checkpoints(ctx.store, root)
        previous = _latest(shelf, earlier)
        afresh = previous is not None and previous.pack.end > 2 * previous.size + _SLACK
        try:
            if (
                not forced and earlier and earlier[0].missing in over.values()
            ):  # likely again, so copy nothing
                scan.of_path(ctx, shelf, root, previous, terms._replace(only_counts=True))
            taken = scan.of_path(ctx, shelf, root, previous, terms, afresh)
        except OverBudget as error:
            raise Error(over[error.args[0]]) from None
        taken.save(shelf)
        return copies.add_checkpoint(ctx.store, row._replace(before=taken.name, packs=taken.pack.name))


def _latest(shelf: SnapshotStore, rows: list[Checkpoint]) -> Snapshot | None:
    name = next((row.after or row.before for row in rows if row.before), "")
    try:
        return snapshots.load(shelf, name) if name else None
    except Error:
        return None


def unsealed(ctx: Context, rows: Sequence[Checkpoint]) -> list[Checkpoint]:
    """Those whose session is over and handed back, but whose supervisor has not come to them, or is lost."""
    waiting = [row for row in rows if row.session and row.ended is None]
    started = sessions.every(ctx.store) if waiting else []
    attended = {one.id for one in started if one.ended is not None or control.is_alive(ctx, one.id)}
    return [row for row in waiting if row.session not in attended]


def look_again(
    ctx: Context,
    shelf: SnapshotStore,
    root: str,
    before: Snapshot,
    standing: Standing | None = None,
    needed: frozenset[str] = frozenset(),
) -> Snapshot:
    """The tree as it is now. Without the agent's standing, a new file is closed as a plain grant would."""
    policy = ctx.policy
    terms = Terms(
        max_files=max(policy.checkpoint_files, 2 * before.count),
        max_size=before.size + policy.checkpoint_size,
        max_file_size=policy.checkpoint_file_size,
        closed={path for path, why in before.left_out() if why == snapshots.CLOSED},
        closed_if_new=closed.covered(root, *standing) if standing else frozenset(),
        closer=None if standing else Closer(ctx, [_plain_grant(root, before)]),
        needed=needed,
        afterwards=True,
    )
    return scan.of_path(ctx, shelf, root, before, terms)


def seal(
    ctx: Context,
    shelf: SnapshotStore,
    row: Checkpoint,
    standing: Standing | None = None,
    findings: Sequence[tuple[str, str, str]] = (),
) -> Checkpoint:
    """With the shelf held. One whose tree or copy is gone is sealed as having no changes that are known."""
    current = copies.checkpoint(ctx.store, row.id)
    if current is None or current.ended is not None:
        return current or row
    row = current._replace(ended=time.time())
    if standing is None and not row.undoes:  # in its supervisor's place
        review = reviews.latest(ctx.store, row.name)
        noted = reviews.findings(ctx.store, review.agent) if review else []
        findings = [one for one in noted if names.inside(one[0], row.root)]
    try:
        if row.before:
            before = snapshots.load(shelf, row.before)
            after = look_again(ctx, shelf, row.root, before, standing)
            after.save(shelf)
            row = row._replace(after=after.name)
            if after is not before or findings:
                from agentuser.copies.store import (
                    summary,  # a session that changed nothing does not wait for it
                )

                count, found = summary.of_session(ctx, row.root, before, after, findings)
                row = row._replace(changes=count, summary=json.dumps(found))
    except (FileNotFoundError, NotADirectoryError, Error):
        pass
    copies.seal(ctx.store, row)
    return row


def finish(
    ctx: Context, rows: Sequence[Checkpoint], standing: Standing, findings: Sequence[tuple[str, str, str]]
) -> list[Checkpoint]:
    """After handback. What cannot be sealed now is tried again by the next command that needs it."""
    sealed = []
    for row in rows:
        try:
            with shelf_of(ctx, row.root) as shelf:
                inside = [one for one in findings if names.inside(one[0], row.root)]
                sealed.append(seal(ctx, shelf, row, standing, inside))
        except OSError as error:
            message = f"cannot note what the session changed in {row.root}: {explain(error).message}"
            ctx.notice(message, "`agentuser diff` tries again, and then takes later changes for its own")
    return sealed


def _sweep(ctx: Context, root: str) -> None:
    from agentuser.copies.undo import expiry

    try:
        expiry.sweep(ctx, shelves.name_for(root))
    except OSError:
        pass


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
