"""Requests that only read: agents, their processes, and the log."""

import json
import select
import time

from agentuser.context import Context
from agentuser.grants import opening
from agentuser.model import names, rights, units
from agentuser.model.records import Agent, Grant
from agentuser.monitor import owners
from agentuser.monitor.owners import AsOwner
from agentuser.network import requests as net
from agentuser.protocol.wire import Message
from agentuser.session import control
from agentuser.store import audit, queries
from agentuser.tokens import requests as tokens

MAX_RECORDS = 10_000

_FOLLOW_EVERY = 0.3


def list_agents(ctx: Context) -> Message:
    return {"agents": [describe(each, agent) for each in ctx.visible() for agent in _live(each)]}


def show(ctx: Context, *, agent: str) -> Message:
    return describe(ctx, ctx.agent(agent))


def describe(ctx: Context, agent: Agent) -> Message:
    held = sorted(queries.grants(ctx.store, agent.uid, time.time()), key=lambda grant: grant.path)
    with AsOwner(ctx.owner):
        stale = opening.stale(held)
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
        **net.describe(ctx.store, agent),
        **tokens.describe(ctx.store, agent),
        "sessions": _sessions(ctx, agent),
    }


def ps(ctx: Context, *, agent: str | None = None) -> Message:
    from agentuser.session import usage as processes

    if agent and not ctx.admin:
        ctx.existing(agent)
    found = [
        {"name": one.name, "owner": each.owner.name, "sessions": _sessions(each, one), "processes": running}
        for each in ctx.visible()
        for one in _live(each)
        if agent in (None, one.name) and (running := processes.describe(one.uid))
    ]
    return {"agents": found}


def log(
    ctx: Context, *, agent: str | None = None, limit: int = 100, denied: bool = False, follow: bool = False
) -> Message:
    """With `follow`, batches of records are sent until the caller hangs up."""
    agent, limit = agent and names.check_name(agent), min(max(limit, 1), MAX_RECORDS)
    after_change = after_traffic = 0
    while True:
        changes = _changes(ctx, agent, after_change, limit, denied, follow)
        traffic = net.traffic(ctx, agent, after_traffic, limit, denied)
        after_change = changes[-1]["id"] if changes else after_change
        after_traffic = traffic[-1]["id"] if traffic else after_traffic
        records = sorted(
            [*changes, *({**item, "kind": "traffic"} for item in traffic)], key=lambda item: item["time"]
        )
        known = {uid: owners.by_uid(uid).name for uid in {item["owner"] for item in records}}
        shown = [
            {**item, "time": units.timestamp(item["time"]), "owner": known[item["owner"]]} for item in records
        ]
        if not (follow and ctx.channel):
            return {"records": shown[-limit:]}
        ctx.channel.tell({"records": shown})
        limit = MAX_RECORDS
        if select.select([ctx.channel], [], [], _FOLLOW_EVERY)[0]:
            return {"records": []}


def _changes(
    ctx: Context, agent: str | None, after: int, limit: int, denied: bool, follow: bool
) -> list[Message]:
    columns = ("id", "time", "actor", "owner", "agent", "action", "detail", "result")
    rows = ctx.store.rows(
        f"""SELECT {", ".join(columns)} FROM audit
            WHERE (?1 OR owner = ?2) AND coalesce(agent = ?3, 1) AND id > ?4
            AND (NOT ?5 OR result LIKE 'failed:%') ORDER BY id DESC LIMIT ?6""",
        *(ctx.admin, ctx.owner.uid, agent, after, denied, limit),
    )
    records = []
    for row in reversed(rows):
        record = dict(zip(columns, row, strict=True))
        if follow and record["result"] == audit.UNFINISHED and time.time() - record["time"] < 60:
            break  # its result is worth waiting for
        records.append({**record, "kind": "change", "detail": json.loads(record["detail"])})
    return records


def _live(ctx: Context) -> list[Agent]:
    return [agent for agent in queries.agents(ctx.store, ctx.owner.uid) if agent.state == "live"]


def _sessions(ctx: Context, agent: Agent) -> list[Message]:
    return [
        {
            "id": session.id,
            "pid": session.pid,
            "started": units.timestamp(session.started),
            "command": session.command,
            "bare": bool(session.bare),
            "nested": bool(session.nested),
        }
        for session in control.running(ctx, agent.uid)
    ]


def _grant(grant: Grant, stale: bool) -> Message:
    return {
        "path": grant.path,
        "rights": rights.show(grant.rights),
        "ttl": grant.ttl,
        "expires": units.timestamp(grant.expires),
        "include_private": bool(grant.include_private),
        "unprotect": grant.unprotect.split("\0") if grant.unprotect else [],
        "traverse": bool(grant.traverse),
        "sensitive": bool(grant.sensitive),
        "session": grant.session,
        "stale": stale,
    }
