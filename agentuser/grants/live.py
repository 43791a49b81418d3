"""A running session's mounts, kept in line with its agent's grants."""

import os
import time

from agentuser.agents import exposure
from agentuser.context import Context
from agentuser.errors import Error, quote
from agentuser.grants import opening
from agentuser.grants.trees import closed_ancestors
from agentuser.linux import process
from agentuser.model import names, rules, view
from agentuser.model.records import Agent, Grant, Guard
from agentuser.model.rights import W
from agentuser.model.view import COVER, Mount
from agentuser.monitor.owners import AsOwner
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel
from agentuser.session import git
from agentuser.session.live import LiveSession
from agentuser.store import queries, reviews


def stale_notice(agent: str, path: str) -> tuple[str, str]:
    return (
        f"{path} was moved, deleted or replaced since it was granted, so {agent} does not get it",
        f"grant it again, or drop it with: agentuser revoke -a {agent} {quote(path)}",
    )


class Plan:
    """What a session of this agent sees, as the state file and the owner's files stand now."""

    def __init__(self, ctx: Context, agent: Agent, session: int | None, read_all: bool = False) -> None:
        held = view.in_session(queries.grants(ctx.store, agent.uid, time.time()), session)
        self.guards: list[Guard] = queries.guards(ctx.store, agent.uid)
        self.mounts: dict[str, Mount] = {}
        with AsOwner(ctx.owner):
            self.forbidden = [
                g.path for g in held if g.rights and opening.forbidden_by(ctx.policy, ctx.owner, g.path)
            ]
            held = [grant._replace(rights=0) if grant.path in self.forbidden else grant for grant in held]
            stale = opening.stale(held)
            self.grants: list[Grant] = [] if read_all else rules.reachable(held, stale)
            for path, mount in view.plan(self.grants, self.guards).items():
                if identity := mount.identity or opening.identity(path):
                    self.mounts[path] = mount._replace(identity=identity)
                in_system = any(names.inside(path, folder) for folder in ctx.policy.system_paths)
                if in_system and not view.enclosing(self.mounts, path) and (closed := closed_ancestors(path)):
                    self.mounts[closed[-1]] = Mount(
                        closed[-1], COVER
                    )  # gives a way through, and shows nothing
        self.stale = [row.path for row in held if row.id in stale and row.path not in self.mounts]

    def shows(self, path: str) -> bool:
        mount = view.serving(self.mounts, path)
        return mount is not None and mount.kind != COVER


class View:
    def __init__(self, session: LiveSession, read_all: bool) -> None:
        self.session = session
        self.read_all = read_all
        self.first_process = -1  # a pidfd, once there is one
        self.plan = self._plan()
        for path in self.plan.stale:
            session.ctx.notice(*stale_notice(session.agent.name, path))
        for path in self.plan.forbidden:
            session.ctx.notice(
                f"host policy no longer allows the grant on {path}, so the session does not get it"
            )

    def update(self, keep_running: bool = False) -> list[str]:
        """Returns the paths that the session may still be using though it has lost them."""
        session, old = self.session, self.plan
        self.plan = self._plan()
        narrowed = view.narrowed(old.grants, self.plan.grants)
        if session.record.bare or old.mounts == self.plan.mounts:
            return []
        # A nested namespace has its own copy of each mount, which nothing can take away.
        if narrowed and session.record.nested and not keep_running:
            return narrowed
        busy = self._remount(old.mounts, narrowed, keep_running)
        return narrowed if session.record.nested else busy

    def _plan(self) -> Plan:
        session = self.session
        ctx, agent = session.ctx, session.agent
        plan = Plan(ctx, agent, session.record.id, self.read_all)
        exposure.record_session(ctx, agent, session.record)
        reviews.add_roots(ctx.store, agent.uid, (grant.path for grant in plan.grants if grant.rights & W))
        git.ignore(session.files, plan.mounts, plan.guards)
        return plan

    def _remount(self, before: dict[str, Mount], narrowed: list[str], keep_running: bool) -> list[str]:
        from agentuser.grants.mounter import Mounter

        ours, theirs = Channel.pair()

        def work() -> None:
            process.close_other_fds([theirs.fileno(), self.first_process])
            try:
                mounter = Mounter(self.session.ctx.owner, before, self.plan.mounts)
                process.setns(self.first_process, process.NEW_MOUNT)
                mounter.apply(narrowed, keep_running)
                theirs.send({"busy": mounter.busy})
            except Error as error:
                theirs.send(wire.failure(error))
            except OSError as error:
                theirs.send(wire.failure(Error(f"its mounts could not be changed: {error}")))

        pid = process.fork(work)
        theirs.close()
        reply = ours.receive() or wire.failure(Error("its mounts could not be changed"))
        ours.close()
        os.waitpid(pid, 0)
        return list(wire.checked(reply)["busy"])
