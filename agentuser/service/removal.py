"""Removing an agent, with all that it was given. The caller holds the agent's lock."""

import sqlite3
import time
from contextlib import suppress

from agentuser.agents import accounts
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting
from agentuser.model.records import Agent
from agentuser.protocol.operations import EmptyHome, RemoveAccount
from agentuser.running import control
from agentuser.store import agents, database, grants, opened_files, reviews, sessions, traffic
from agentuser.store import tokens as stored_tokens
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
    opened_files.forget(ctx.places, agent.uid)
    with store:
        reviews.finish(store, agent.uid, time.time())
        agents.delete(store, agent.uid)
    if not agents.every(store):
        database.drop_reserve(store)
    return lost


def holdings(ctx: Context, agent: Agent) -> object:
    """The agent's grants, hosts, ports and tokens that outlast a session, as a value to compare."""
    store = ctx.store
    return (
        [row.id for row in grants.in_force(store, agent.uid, 0) if row.session is None],
        [grant for grant in traffic.net_grants(store, agent.uid) if grant.session is None],
        [port for port, session in traffic.published(store, agent.uid) if session is None],
        [token.id for token, _ in stored_tokens.lasting(store, agent.uid)],
    )


def take_back(ctx: Context, agent: Agent, held: object) -> None:
    """Remove an agent that was made for a run that failed, unless something else has come to use it."""
    # A failure here is dropped, since the run's own failure matters more.
    with ctx.agent_lock(agent.name), suppress(Error, OSError, sqlite3.Error):
        is_there = agents.by_uid(ctx.store, agent.uid) is not None
        if is_there and holdings(ctx, agent) == held and not control.running(ctx, agent.uid):
            remove(ctx, agent, "its first run failed")
            ctx.record(agent.name, "destroy", {"reason": "its first run failed"})
