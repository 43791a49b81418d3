"""The agent's own package store, at the path of the owner's. pnpm records that path in node_modules."""

import os
from contextlib import ExitStack, suppress

from agentuser.git.stand_ins import PRIVATE
from agentuser.grants.plan import MountPlan
from agentuser.linux import files
from agentuser.model import names, view
from agentuser.model.view import COVER, READ_ONLY, Mount
from agentuser.running.mounts import Mounts

_NAME = "store"


def added(plan: MountPlan, path: str) -> MountPlan:
    """The plan with the store's mount, unless a grant or deny names the store, or makes it writable."""
    around = view.serving(plan.mounts, path)
    if (around and around.kind != READ_ONLY) or any(names.inside(g.path, path) for g in plan.grants):
        return plan
    mounts = {other: mount for other, mount in plan.mounts.items() if not names.inside(other, path)}
    return plan.with_mounts(mounts | {path: Mount(path, COVER, stand_in=PRIVATE + _NAME)})


def prepare(mounts: Mounts, private: int, path: str) -> None:
    """Make the agent's store ready. Call it before the grants are mounted."""
    with suppress(OSError), ExitStack() as opened:
        with suppress(FileExistsError):
            os.mkdir(_NAME, dir_fd=private)
        opened.callback(os.close, source := files.open_exact(_NAME, os.O_RDONLY, dir_fd=private))
        os.chmod(source, 0o777)
        os.close(mounts.place(path, source))
