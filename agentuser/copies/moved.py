"""Finding a project's checkpoints again after its folder has been moved."""

import json
import os
from collections.abc import Sequence

from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.linux import opening
from agentuser.linux.fsuid import AsService
from agentuser.model import names
from agentuser.store import copies
from agentuser.store.copies import Checkpoint


def follow(ctx: Context, places: Sequence[str], ending: int | None = None) -> dict[str, str]:
    """Give the checkpoints of a folder that now lies at or above one of these places its new path.

    Of running sessions, only the one that is `ending` counts. Returns the old and the new paths.
    """
    known = [row for row in copies.checkpoints(ctx.store) if row.notes.get("identity")]
    ended, moved = [row for row in known if row.ended or (ending and row.session == ending)], {}
    around = {path for place in places for path in (place, *names.ancestors(place))} if ended else set()
    now_at = {opening.identity(path): path for path in around}
    for row in ended:
        new = now_at.get(identity := row.notes["identity"], row.root)
        # Without a birth time, an inode's number may have gone to another folder.
        if new != row.root and not identity.endswith(":0") and opening.identity(row.root) != identity:
            _move(ctx, row, new)
            ctx.notice_once(f"{row.root} has moved to {new}, and its checkpoints have followed")
            moved[row.root] = new
    return moved


def _move(ctx: Context, row: Checkpoint, new: str) -> None:
    """A store is named for its tree's path. The old one loses these files at its next sweep."""
    old = checkpoints.storage_of(ctx, row.root)
    with checkpoints.storage_of(ctx, new) as storage:
        for name in row.files:
            try:
                with AsService():
                    os.link(f"{old.path}/{name}", name, dst_dir_fd=storage.fd)
            except (FileExistsError, FileNotFoundError):
                pass
        text = row.summary
        for end in ('"', "/"):
            text = text.replace(json.dumps(row.root)[:-1] + end, json.dumps(new)[:-1] + end)
        copies.move_checkpoint(ctx.store, row._replace(root=new, summary=text))
