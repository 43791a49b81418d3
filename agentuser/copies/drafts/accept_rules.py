"""Which of a draft's paths may come into the owner's tree: those that a grant would let the agent write."""

import stat
import time
from collections.abc import Mapping, Sequence
from enum import Enum

from agentuser.context import Context
from agentuser.copies.store.closed import PathKinds
from agentuser.copies.store.snapshots import Snapshot
from agentuser.copies.store.tree_paths import absolute, upwards
from agentuser.git import repository
from agentuser.grants import granting
from agentuser.model import guards, names, rights, rules, view
from agentuser.store import grants
from agentuser.store.copies import Draft
from agentuser.tree import name_lists
from agentuser.tree.classify import Has

_RUN_AS_OWNER = (guards.PROTECTED, *guards.CHECKED_BY_CONTENT, guards.NAMED)


class Obstacle(Enum):
    """Why a path stays in the draft, in the words of a message."""

    READ_ONLY = "it is read-only to the agent"
    DENIED = "it is closed to the agent by `agentuser deny`"
    CLOSED = "your version is closed to the agent"
    IN_GIT = "it is in a git folder"
    PROTECTED = "it is protected: it would run as you"


class AcceptRules:
    """`limits` has the agent's rights at paths inside the draft. `named` are the command's paths."""

    def __init__(
        self, ctx: Context, row: Draft, limits: Mapping[str, int], now: Snapshot, named: Sequence[str]
    ) -> None:
        self.root, self.named, self._now = row.root, named, now
        agent = ctx.find(row.name)
        held = grants.in_force(ctx.store, agent.uid, time.time()) if agent else []
        self._limits = [view.plain_grant(path)._replace(rights=bits) for path, bits in limits.items()]
        self._limits += [one for one in held if one.path != row.root and names.inside(one.path, row.root)]
        if view.rights_at(held, row.root) & rights.W:  # which may have been granted since
            self._limits.append(view.plain_grant(row.root))
        target = granting.check(ctx, row.root, rights.RWX, for_copy=True)
        grant = granting.draft(ctx, row.agent, target, rights.RWX)
        if (around := rules.nearest(held, row.root)) and around.path == row.root:
            grant = grant._replace(include_private=around.include_private, unprotect=around.unprotect)
        self._grant = grant
        found = [one for one in granting.walk(ctx, grant, dry_run=True).guards if one.agent == row.agent]
        self._closed = {one.path for one in found if one.kind in guards.COVERED}
        # What is protected in the owner's tree stays so, whatever the agent has made of it in the draft.
        classifier = name_lists.classifier(ctx, {one.path for one in found if one.kind in _RUN_AS_OWNER})
        self._kinds = PathKinds(classifier, row.root, self._look_into)

    def obstacle(self, relative: str, by_name: bool = True) -> Obstacle | None:
        """Without `by_name`, a protected path stays even if the command names it."""
        path = f"{self.root}/{relative}"
        way = [f"{self.root}/{above}" for above in upwards(relative)]
        if (limit := rules.nearest(self._limits, path)) and not limit.rights & rights.W:
            return Obstacle.READ_ONLY if limit.rights else Obstacle.DENIED
        if not self._closed.isdisjoint(way):
            return Obstacle.CLOSED
        if repository.is_dot_git(relative.lower().rpartition("/")[0]):
            return Obstacle.IN_GIT
        if (
            not rules.protects(self._grant, path)
            or (outermost := self._outermost_protected(relative)) is None
        ):
            return None
        is_named = by_name and any(one in way and names.inside(one, outermost) for one in self.named)
        return None if is_named else Obstacle.PROTECTED

    def _outermost_protected(self, relative: str) -> str | None:
        """The first protected path on the way down to this one. Naming a folder above that is not enough."""
        entry, parent = self._now.get(relative), self._kinds.of_folder(self.root)
        for inner in reversed(list(upwards(relative))):
            path = absolute(self.root, inner)
            if inner == relative and inner not in self._now.folders:
                kind = self._kinds.of(path, entry.mode if entry else stat.S_IFREG)
            else:
                kind = self._kinds.of_folder(path)
            if kind.protected or repository.completes_a_repository(
                inner.rpartition("/")[2], parent.git_folder
            ):
                return path
            parent = kind
        return None

    def _look_into(self, folder: str) -> Has:
        return lambda name: self._now.holds(folder[len(self.root) + 1 :], name)
