"""Making agents, and ending their processes. To make one, the caller holds the lock of its name."""

import grp
import time

from agentuser import layout
from agentuser.context import Context
from agentuser.model import lifetimes, names
from agentuser.model.owner import Owner
from agentuser.model.records import Agent
from agentuser.protocol.operations import AddAccount, EndProcesses, RemoveAccount, ReserveUid
from agentuser.quoting import quote
from agentuser.running import control
from agentuser.store import agents, database
from agentuser.store.locks import Lock


def ensure(ctx: Context, name: str) -> Agent:
    """The default agent is made on first use."""
    if agent := ctx.existing(name):
        return agent
    agent = make(ctx, name)
    ctx.record(name, "create", {})
    return agent


def check_room(ctx: Context) -> None:
    """Refuse an agent beyond `max_agents` before a uid is used up for it. The monitor checks again."""
    if len(agents.every(ctx.store)) >= ctx.policy.max_agents:
        raise ctx.policy.too_many_agents(ctx.owner.name)


def make(
    ctx: Context, name: str, ttl: int | None = None, profiles: str = "", throwaway: bool = False
) -> Agent:
    with Lock(ctx.places, "accounts"):  # the monitor reserves one uid at a time
        return _make(ctx, names.check_name(name), ttl, profiles, throwaway)


def _make(ctx: Context, name: str, ttl: int | None, profiles: str, throwaway: bool) -> Agent:
    check_room(ctx)
    database.keep_reserve(ctx.store)
    lifetime, now = lifetimes.allowed(ctx.policy, "agent", ttl), time.time()
    uid = ctx.monitor.ask(ReserveUid()).value
    agent = Agent(uid, name, str(uid), "adding", now, ttl, lifetime and now + lifetime, throwaway, profiles)
    agents.add(ctx.store, agent)
    try:
        user = ctx.monitor.ask(AddAccount(uid, name)).value
    except Exception:
        ctx.monitor.ask(RemoveAccount(uid))
        agents.delete(ctx.store, uid)
        raise
    agents.mark_live(ctx.store, uid, user)
    if ctx.by_root and ctx.owner.uid and not throwaway and not _is_member(ctx.owner):
        ctx.notice(
            f"{ctx.owner.name} is not in the group {layout.GROUP}, so only root can use {name}",
            f"sudo agentuser setup --user {quote(ctx.owner.name)}",
        )
    return agent._replace(user=user, state="live")


def _is_member(owner: Owner) -> bool:
    try:
        return grp.getgrnam(layout.GROUP).gr_gid in (owner.gid, *owner.groups)
    except KeyError:
        return False


def end_processes(ctx: Context, agent: Agent, reason: str) -> tuple[list[int], int]:
    """The sessions that were ended, and the number of processes outside any."""
    ended = {*control.stop(ctx, agent, reason), *(reply.session for reply in ctx.cut_off)}
    return sorted(ended), ctx.monitor.ask(EndProcesses(agent.uid)).value
