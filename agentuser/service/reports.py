"""Requests that only read: agents and their processes."""

import time

from agentuser.context import Context
from agentuser.grants import pending, validity
from agentuser.model import rights, units
from agentuser.model.records import Agent, Grant
from agentuser.network import requests as network
from agentuser.protocol import requests, results
from agentuser.running import control
from agentuser.store import agents, grants
from agentuser.tokens import requests as tokens


def list_agents(ctx: Context, request: requests.ListAgents) -> results.ListAgentsResult:
    return {"agents": [describe(ctx, agent) for agent in _live(ctx)]}


def show(ctx: Context, request: requests.Show) -> results.ShowResult:
    return {**describe(ctx, ctx.agent(request.agent)), "from_profiles": [], "notes": []}


def describe(ctx: Context, agent: Agent) -> results.AgentInfo:
    held = sorted(grants.in_force(ctx.store, agent.uid, time.time()), key=lambda grant: grant.path)
    stale = validity.stale(held)
    return {
        "name": agent.name,
        "user": agent.user,
        "uid": agent.uid,
        "gid": agent.uid,
        "home": agent.home,
        "owner": ctx.owner.name,
        "created": units.timestamp(agent.created),
        "ttl": agent.ttl,
        "expires": units.timestamp(agent.expires),
        "throwaway": bool(agent.throwaway),
        "profiles": agent.profiles.split(),
        "grants": [_grant(grant, grant.id in stale) for grant in held if grant.rights],
        "denies": [{"path": grant.path} for grant in held if not grant.rights],
        **network.describe(ctx.store, agent),
        "tokens": tokens.describe(ctx.store, agent)["tokens"],
        "sessions": _sessions(ctx, agent),
        "pending": pending.describe(ctx, agent.uid),
    }


def net_list(ctx: Context, request: requests.NetList) -> results.NetListResult:
    found = ctx.existing(request.agent)
    reach: network.Reach = network.describe(ctx.store, found) if found else {"net": [], "published": []}
    return {
        "agent": request.agent,
        **reach,
        "tokens": tokens.describe(ctx.store, found)["tokens"] if found else [],
        "profiles": found.profiles.split() if found else [],
        "from_profiles": [],
        "notes": [],
    }


def ps(ctx: Context, request: requests.Ps) -> results.PsResult:
    from agentuser.running import usage  # psutil is slow to load, and no other report needs it

    if request.agent:
        ctx.existing(request.agent)
    found: list[results.RunningAgent] = [
        {"name": one.name, "owner": ctx.owner.name, "sessions": _sessions(ctx, one), "processes": running}
        for one in _live(ctx)
        if request.agent in (None, one.name) and (running := usage.list_processes(ctx, one.uid))
    ]
    return {"agents": found}


def _live(ctx: Context) -> list[Agent]:
    return [agent for agent in agents.every(ctx.store) if agent.state == "live"]


def _sessions(ctx: Context, agent: Agent) -> list[results.SessionInfo]:
    return [
        {
            "id": session.id,
            "pid": session.pid,
            "started": units.timestamp(session.started),
            "command": session.command,
            "bare": bool(session.bare),
            "nested": bool(session.nested),
            "output": control.output_of(ctx, session.id),
        }
        for session in control.running(ctx, agent.uid)
    ]


def _grant(grant: Grant, stale: bool) -> results.GrantInfo:
    return {
        "path": grant.path,
        "rights": rights.show(grant.rights),
        "ttl": grant.ttl,
        "expires": units.timestamp(grant.expires),
        "include_private": bool(grant.include_private),
        "unprotect": grant.unprotect.split("\0") if grant.unprotect else [],
        "traverse": bool(grant.traverse),
        "inherit": bool(grant.inherit),
        "no_inherit": not grant.inherit,
        "sensitive": bool(grant.sensitive),
        "session": grant.session,
        "stale": stale,
    }
