"""Which mounts a session of an agent gets."""

import os
import time
from collections.abc import Collection, Sequence

from agentuser.context import Context
from agentuser.git import outside_folders
from agentuser.grants import validity
from agentuser.grants.trees import closed_ancestors
from agentuser.linux import opening
from agentuser.model import names, rights, rules, view
from agentuser.model.records import Agent, Grant, Guard
from agentuser.model.view import COVER, Mount
from agentuser.protocol.session import Cut
from agentuser.quoting import quote
from agentuser.store import copies, grants
from agentuser.store.places import DRAFT_BOX, DRAFT_TREE

_DRAFT = -1  # as the id of the grant that stands for a draft


def stale_notice(agent: str, path: str) -> tuple[str, str]:
    return (
        f"{path} was moved, deleted or replaced since it was granted, so {agent} does not get it",
        f"grant it again, or drop it with: agentuser revoke -a {agent} {quote(path)}",
    )


def _drafts(ctx: Context, agent: Agent, session: int | None, held: list[Grant]) -> dict[str, str]:
    """Each project, and the folder of its copy. A session that began before a draft never sees it."""
    return {
        row.root: f"{ctx.places.snapshot_store(row.shelf)}/{DRAFT_BOX}/{DRAFT_TREE}"
        for row in copies.drafts_of(ctx.store, agent.name)
        if session and 0 < row.first_session <= session
        if (around := rules.nearest(held, row.root)) is None or around.rights
    }


def _without_real_files(held: list[Grant], drafts: Collection[str], home: str) -> list[Grant]:
    """A session that has a draft can only read the rest of that repository, whatever is granted."""
    places = [place for root in drafts for place in outside_folders.places_of(root, home)]
    inner = [grant.path for grant in held if any(names.inside(grant.path, place) for place in places)]
    for path in sorted({*places, *inner}):
        if not any(names.inside(path, root) for root in drafts):
            held = view.held_down(held, path, rights.R | rights.X)
    return held


def _refused_devices(ctx: Context, held: list[Grant]) -> dict[str, tuple[str, str]]:
    """Since its grant, a device may have gone, and host policy or the owner's access may have changed."""
    if not (granted := [grant for grant in held if grant.is_device and grant.rights]):
        return {}
    from agentuser.grants import devices  # few sessions have one

    return {g.path: why for g in granted if (why := devices.obstacle(g.path, g.rights, ctx.policy))}


class MountPlan:
    """What a session of this agent sees, as the state file and the owner's files stand now."""

    def __init__(
        self,
        ctx: Context,
        agent: Agent,
        session: int | None,
        read_all: bool = False,
        cuts: Sequence[Cut] = (),
    ) -> None:
        held = view.in_session(grants.in_force(ctx.store, agent.uid, time.time()), session)
        for cut in cuts:
            if cut.kind == "grant":
                held = view.without(held, cut.names)
            elif cut.kind == "rights":
                held = view.held_down(held, cut.names[0], cut.rights)
        self.guards: list[Guard] = grants.guards(ctx.store, agent.uid)
        self.mounts: dict[str, Mount] = {}
        drafts = _drafts(ctx, agent, session, held)
        for root in drafts:  # the agent owns all of a draft, so only a deny still counts in it
            held = [g for g in held if not (g.rights and names.inside(g.path, root))]
            held.append(view.plain_grant(root)._replace(id=_DRAFT, agent=agent.uid, identity="draft"))
            self.guards = [guard for guard in self.guards if not names.inside(guard.path, root)]
        self.forbidden = [
            g.path for g in held if g.rights and validity.forbidden_by(ctx.policy, ctx.owner, g.path)
        ]
        held = [grant._replace(rights=0) if grant.path in self.forbidden else grant for grant in held]
        self.refused_devices = _refused_devices(ctx, held)  # for each path: why, and a hint
        held = [grant for grant in held if grant.path not in self.refused_devices]
        stale = validity.stale(grant for grant in held if grant.path not in drafts)
        self.grants: list[Grant] = [] if read_all else rules.reachable(held, stale)
        if drafts:
            self.grants = _without_real_files(self.grants, drafts, os.path.realpath(ctx.owner.home))
        for path, mount in view.plan(self.grants, self.guards).items():
            identity = mount.identity or opening.identity(path)
            if identity or any(names.inside(path, root) for root in drafts):  # only the copy may have it
                self.mounts[path] = mount._replace(identity=identity, draft=drafts.get(path, ""))
            in_system = any(names.inside(path, folder) for folder in ctx.policy.system_paths)
            if in_system and not view.enclosing(self.mounts, path) and (closed := closed_ancestors(path)):
                self.mounts[closed[-1]] = Mount(closed[-1], COVER)  # gives a way through, and shows nothing
        for path in rules.outermost(validity.forbidden_places(ctx.policy, ctx.owner)):
            if any(names.inside(path, folder) for folder in ctx.policy.system_paths) and not read_all:
                self.mounts[path] = Mount(path, COVER)  # a session has the system folders without a grant
        if granted := [grant.path for grant in self.grants if grant.is_device and grant.rights]:
            from agentuser.grants import gpus  # few sessions have a device

            for path in gpus.sys_folders(granted):
                if not validity.forbidden_by(ctx.policy, ctx.owner, path):
                    self.mounts[path] = Mount(path, view.READ_ONLY, opening.identity(path), granted=True)
        self.stale = [row.path for row in held if row.id in stale and row.path not in self.mounts]

    def with_mounts(self, mounts: dict[str, Mount]) -> "MountPlan":
        other = object.__new__(MountPlan)
        vars(other).update(vars(self), mounts=mounts)
        return other

    def shows(self, path: str) -> bool:
        mount = view.serving(self.mounts, path)
        return mount is not None and mount.kind != COVER
