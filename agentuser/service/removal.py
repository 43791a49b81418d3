"""Removing an agent, with all that it was given. The caller holds the agent's lock."""

import time

from agentuser.agents import accounts
from agentuser.context import Context
from agentuser.grants import granting
from agentuser.model.records import Agent
from agentuser.protocol.operations import EmptyHome, RemoveAccount
from agentuser.session import control
from agentuser.store import agents, database, grants, reviews, sessions
from agentuser.tokens import requests as tokens


def remove(ctx: Context, agent: Agent, reason: str, unasked: bool = False) -> list[str]:
    """Every step can be repeated. Returns the granted paths that could not be reached."""
    store = ctx.store
    agents.mark_dropping(store, agent.uid)
    accounts.end_processes(ctx, agent, reason)
    tokens.before_destroy(ctx, agent)
    # First, so that nothing it made in a project still has a link there.
    ctx.monitor.ask(EmptyHome(agent.uid))
    if started := reviews.unfinished(store).get(agent.uid):
        granting.trees(ctx).note_edits(agent.uid, started)
    rows = [row for row in grants.every(store) if row.agent == agent.uid]
    lost, _ = granting.drop(ctx, rows, unasked=[row for row in rows if unasked or row.state == "dropping"])
    ctx.monitor.ask(RemoveAccount(agent.uid))
    for session in sessions.every(store):
        if session.agent == agent.uid:
            control.clear_session(ctx, session.id)
    with store:
        reviews.finish(store, agent.uid, time.time())
        agents.delete(store, agent.uid)
    if not agents.every(store):
        database.drop_reserve(store)
    return lost
