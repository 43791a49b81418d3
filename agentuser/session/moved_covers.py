"""Following closed files that a container renames.

The kernel pins a cover and the folders above it only in the namespace that holds the mounts, so a container
can rename them. The cover goes along, but the next session would find the file under an open name.
"""

import os
from contextlib import nullcontext, suppress

from agentuser.grants.plan import MountPlan
from agentuser.linux import descriptors, opening
from agentuser.linux.fsuid import AsService
from agentuser.model import guards, names, view


def closed_by_mode(plan: MountPlan) -> set[str]:
    """The covered paths whose owner-only mode keeps every user out, under any name."""
    private = {guard.path for guard in plan.guards if guard.kind == guards.PRIVATE}
    others = {guard.path for guard in plan.guards if guard.kind in guards.COVERED - {guards.PRIVATE}}
    return private - others - {grant.path for grant in plan.grants}


class CoveredFiles:
    """Holds each file and folder that is covered inside a writable grant. Raises OSError if it cannot."""

    def __init__(self, plan: MountPlan) -> None:
        self._held: dict[int, tuple[str, str, str]] = {}  # its path, its grant's, and where that really is
        left_out = closed_by_mode(plan)
        for path, mount in plan.mounts.items():
            above = (plan.mounts.get(folder) for folder in names.ancestors(path))
            writable = [one for one in above if one and one.kind == view.WRITABLE]
            if mount.kind != view.COVER or path in left_out or not writable:
                continue
            top = next((one for one in writable if one.draft), writable[-1])
            with suppress(FileNotFoundError, NotADirectoryError), AsService() if top.draft else nullcontext():
                real = os.path.realpath(top.draft) if top.draft else top.path
                self._held[opening.open_path(real + path[len(top.path) :])] = path, top.path, real

    def moved(self) -> dict[str, str]:
        """The old and the new path of each that now has another name in its grant."""
        found = {}
        for fd, (path, top, real) in self._held.items():
            try:
                now = os.readlink(descriptors.link_to(fd))
            except OSError:  # too long to name, and so too deep for any walk to open
                continue
            is_there = not now.endswith(" (deleted)") or os.fstat(fd).st_nlink
            if is_there and names.inside(now, real) and (new := top + now[len(real) :]) != path:
                found[path] = new
        return found

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[0])
