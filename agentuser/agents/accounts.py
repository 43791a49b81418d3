"""Making and removing agents. The caller holds the owner's lock."""

import time

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting
from agentuser.model import names
from agentuser.model.records import Agent
from agentuser.session import control
from agentuser.store import database, queries, reviews
from agentuser.tokens import requests as tokens


def ensure(ctx: Context, name: str) -> Agent:
    """The default agent is made on first use."""
    if agent := ctx.existing(name):
        return agent
    agent = make(ctx, name)
    ctx.record(name, "create", {})
    return agent


def check_room(ctx: Context) -> None:
    if len(queries.agents(ctx.store, ctx.owner.uid)) >= ctx.policy.max_agents:
        raise Error(
            f"host policy allows {ctx.owner.name} at most {ctx.policy.max_agents} agents",
            "see `agentuser list`, and destroy one",
        )


def make(
    ctx: Context, name: str, ttl: int | None = None, profiles: str = "", throwaway: bool = False
) -> Agent:
    from agentuser.monitor import accounts as users

    names.check_name(name)
    check_room(ctx)
    database.keep_reserve()
    lifetime, now, store = ctx.policy.lifetime("agent", ttl), time.time(), ctx.store
    with store:
        uid = users.reserve_uid(store, ctx.policy, ctx.owner)
        user = users.choose_name(store, ctx.owner, name, uid)
        agent = Agent(
            uid,
            ctx.owner.uid,
            name,
            user,
            "adding",
            now,
            ttl,
            lifetime and now + lifetime,
            throwaway,
            profiles,
        )
        store.insert("agents", **agent._asdict())
    try:
        users.add(agent, ctx.owner)
    except Exception:
        remove(ctx, agent, "it could not be made")
        raise
    store.change("UPDATE agents SET state = 'live' WHERE uid = ?", uid)
    return agent._replace(state="live")


def end_processes(ctx: Context, agent: Agent, reason: str) -> tuple[list[int], int]:
    """The sessions that were ended, and the number of processes outside any."""
    from agentuser.session import usage as processes

    return control.stop(ctx, agent, reason), processes.end_all_of(agent.uid)


def remove(ctx: Context, agent: Agent, reason: str) -> list[str]:
    """Every step can be repeated. Returns the granted paths that could not be reached."""
    from agentuser.monitor import accounts as users

    ctx.store.change("UPDATE agents SET state = 'dropping' WHERE uid = ?", agent.uid)
    end_processes(ctx, agent, reason)
    tokens.before_destroy(ctx, agent)
    users.remove_home(agent)  # first, so that nothing it made in a project still has a link there
    if started := reviews.unfinished(ctx.store, ctx.owner.uid).get(agent.uid):
        granting.trees(ctx).note_edits(agent.uid, started)
    rows = [row for row in queries.owners_grants(ctx.store, ctx.owner.uid) if row.agent == agent.uid]
    lost, _ = granting.drop(ctx, rows)
    users.remove(agent)
    for session in queries.sessions(ctx.store, ctx.owner.uid):
        if session.agent == agent.uid:
            control.clear_session(session.id)
    with ctx.store:
        reviews.finish(ctx.store, ctx.owner.uid, agent.uid, time.time())
        ctx.store.change("DELETE FROM agents WHERE uid = ?", agent.uid)
    return lost
