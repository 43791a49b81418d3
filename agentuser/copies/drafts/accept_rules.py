"""Which of a draft's paths may come into the owner's tree: those that a grant would let the agent write."""

import time
from collections.abc import Mapping, Sequence

from agentuser.context import Context
from agentuser.copies.store import snapshots
from agentuser.copies.store.compare import Repositories
from agentuser.copies.store.snapshots import Snapshot
from agentuser.grants import granting
from agentuser.model import guards, names, rights, rules, view
from agentuser.store import grants
from agentuser.store.copies import Draft

PROTECTED = "it would run as you, so it comes only when you name it"

_RUN_AS_OWNER = (guards.PROTECTED, *guards.JUDGED, guards.NAMED)


class AcceptRules:
    def __init__(
        self, ctx: Context, row: Draft, limits: Mapping[str, int], now: Snapshot, named: Sequence[str]
    ) -> None:
        self.root, self.named, self._now = row.root, named, now
        agent = ctx.find(row.name)
        held = grants.in_force(ctx.store, agent.uid, time.time()) if agent else []
        self._limits = [view.plain_grant(path)._replace(rights=bits) for path, bits in limits.items()]
        self._limits += [one for one in held if one.path != row.root and names.inside(one.path, row.root)]
        grant = granting.draft(
            ctx, row.agent, granting.check(ctx, row.root, rights.RWX, for_copy=True), rights.RWX
        )
        if (around := rules.nearest(held, row.root)) and around.path == row.root:
            grant = grant._replace(include_private=around.include_private, unprotect=around.unprotect)
        self._grant, self._lists = grant, granting.trees(ctx).lists()
        found = [one for one in granting.walk(ctx, grant, dry_run=True).guards if one.agent == row.agent]
        self._closed = {one.path for one in found if one.kind in guards.COVERED}
        self._protected = {one.path for one in found if one.kind in _RUN_AS_OWNER}
        self._leading = {above for path in self._protected for above in names.ancestors(path)}
        self._repositories = Repositories(now)

    def obstacle(self, relative: str, by_name: bool = True) -> str:
        """Why the path may not be changed. Without `by_name`, naming a protected one does not help."""
        path = f"{self.root}/{relative}"
        way = [f"{self.root}/{above}" for above in snapshots.upwards(relative)]
        if (limit := rules.nearest(self._limits, path)) and not limit.rights & rights.W:
            return "it is read-only to the agent" if limit.rights else "it is denied to the agent"
        if not self._closed.isdisjoint(way):
            return "your version is closed to the agent"
        if ".git" in relative.lower().split("/")[:-1]:
            return "it is in a git folder"
        if not rules.protects(self._grant, path):
            return ""
        protected = [above for above in way if self._is_protected(above, relative if above == path else "")]
        is_named = by_name and any(
            one in way and names.inside(one, protected[-1]) for one in self.named if protected
        )
        return PROTECTED if protected and not is_named else ""

    def _is_protected(self, path: str, relative: str) -> bool:
        """`relative` is given for the path in question, and not for the folders above it."""
        lists, name = self._lists, path.rpartition("/")[2]
        if path in self._protected or name.lower() == ".git":
            return True
        inner = path[len(self.root) + 1 :]
        if inner.rpartition("/")[0] in self._repositories.folders and name.lower() in (*lists.git, "head"):
            return True  # of a bare repository, in which the owner's git would read the agent's config
        entry = self._now.get(relative) if relative else None
        if entry and entry.is_link and (path in self._leading or lists.leading.match(path)):
            return True
        return lists.may_match(name) and lists.protected.match(path)
