"""Freeing old checkpoints, by the age and the size that host policy sets."""

import os
import time

from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.copies.store import snapshot_store
from agentuser.linux.fsuid import AsService
from agentuser.store import copies, sessions
from agentuser.store.copies import Checkpoint

_MAX_KEPT = 500
_SETTING_UP = 3600.0  # the longest that a launch is taken to need after its checkpoint


def expire(ctx: Context, everything: bool = False) -> list[Checkpoint]:
    """Returns the deleted ones. The latest that changed something is never deleted to make room."""
    rows, now = copies.checkpoints(ctx.store), time.time()
    running = {session.id for session in sessions.every(ctx.store)}
    latest = next((row for row in rows if row.changes and not row.undoes), None)
    gone, counted, seen, size = [], set[str](), set[tuple[str, bool]](), 0
    for number, row in enumerate(rows):
        is_idle = row.ended is not None and not row.has_news
        is_due = everything or (row.ended or row.started) + ctx.policy.checkpoint_ttl <= now
        is_due = is_due or row.session is None or (is_idle and (row.root, bool(row.before)) in seen)
        more = {name: _size(ctx, row, name) for name in row.files - counted}
        is_over = size + sum(more.values()) > ctx.policy.checkpoint_store_size or number >= _MAX_KEPT
        is_needed = row.session in running or (row.session is None and now < row.started + _SETTING_UP)
        if (everything or not is_needed) and (is_due or (is_over and row is not latest)):
            gone.append(row)
        else:
            counted.update(more)
            size += sum(more.values())
            # An older checkpoint that changed nothing is of no use beside this one.
            seen.update({(row.root, False), (row.root, bool(row.before))})
    if gone:
        copies.delete_checkpoints(ctx.store, gone)
    for name in {snapshot_store.name_for(row.root) for row in gone}:
        checkpoints.sweep(ctx, name)
    return gone


def drop_damaged(ctx: Context) -> list[Checkpoint]:
    copies.delete_checkpoints(ctx.store, rows := checkpoints.damaged(ctx))
    return rows


def sweep_all(ctx: Context) -> None:
    """Delete all that no checkpoint needs, such as what a crash has left."""
    for name in snapshot_store.every(ctx.places, "checkpoints"):
        checkpoints.sweep(ctx, name)


def _size(ctx: Context, row: Checkpoint, name: str) -> int:
    try:
        with AsService():
            return os.stat(f"{ctx.places.snapshot_store(snapshot_store.name_for(row.root))}/{name}").st_size
    except FileNotFoundError:
        return 0
