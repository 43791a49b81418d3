"""Requests about what agents have asked for. An approval is an ordinary grant, and lifts nothing."""

import os
import stat
import time
from contextlib import ExitStack, suppress

from agentuser.agents import exposure
from agentuser.asking import holdings
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting, why
from agentuser.grants.checks import Target
from agentuser.linux import opening, walker
from agentuser.model import hosts, lifetimes, names, rights, rules, units, view
from agentuser.model.records import DEVICE, Agent, SessionRecord
from agentuser.network import requests as network
from agentuser.protocol import requests
from agentuser.protocol.asking import ApproveResult, RequestInfo, RequestsResult
from agentuser.quoting import quote
from agentuser.running import control
from agentuser.store import agents, asks, grants, traffic
from agentuser.store.asks import Ask
from agentuser.store.traffic import NetGrant
from agentuser.tree import name_lists
from agentuser.tree.classify import ORDINARY

_COUNTED = 10_000


def waiting(ctx: Context, request: requests.ListRequests) -> RequestsResult:
    found = [_describe(ctx, *one) for one in _open(ctx) if request.agent in (None, one[2].name)]
    return {"requests": found}


def asker(ctx: Context, number: int) -> str:
    return _find(ctx, number)[2].name


def approve(ctx: Context, request: requests.Approve) -> ApproveResult:
    ask, session, agent = _find(ctx, request.id)
    shown = _describe(ctx, ask, session, agent)
    if not request.deny and shown["obstacle"] and ask.rights:
        asks.answer(ctx.store, ask.id, False)  # or the agent would wait for what cannot come
        how = (
            f"to give it all the same: {shown['fix']}"
            if shown["fix"]
            else f"see: agentuser why -a {agent.name} {quote(ask.target)}"
        )
        raise Error(f"{shown['obstacle']}; the agent has been told no", how)
    if not request.deny:
        (_give_path if ask.rights else _give_host)(ctx, ask, session, agent, request)
        ctx.record(
            agent.name, "grant" if ask.rights else "net.allow", {shown["kind"]: ask.target, "request": ask.id}
        )
    asks.answer(ctx.store, ask.id, not request.deny)
    return {"changed": True, "request": shown, "approved": not request.deny}


def _open(ctx: Context) -> list[tuple[Ask, SessionRecord, Agent]]:
    running = {session.id: session for session in control.running(ctx)}
    return [
        (ask, session, agent)
        for ask in asks.waiting(ctx.store)
        if (session := running.get(ask.session))
        and (agent := agents.by_uid(ctx.store, session.agent))
        and not holdings.has(ctx, session, ask.target, ask.rights)
    ]


def _find(ctx: Context, number: int) -> tuple[Ask, SessionRecord, Agent]:
    for found in _open(ctx):
        if found[0].id == number:
            return found
    raise Error(
        f"no request {number} is waiting: it has been answered, or its session has ended",
        "see: agentuser approve --list",
    )


def _describe(ctx: Context, ask: Ask, session: SessionRecord, agent: Agent) -> RequestInfo:
    exposes, obstacle = "", None
    try:
        if ask.rights:
            exposes = _what_opens(_check_path(ctx, ask, session).path, ask)
        else:
            exposes = _what_leaves(ctx, agent, _check_host(ctx, ask, agent))
    except Error as error:
        obstacle = error.reason
    return {
        "id": ask.id,
        "agent": agent.name,
        "session": session.id,
        "kind": "path" if ask.rights else "host",
        "target": ask.target,
        "rights": rights.show(ask.rights) or None,
        "reason": ask.reason,
        "refused": bool(ask.was_refused),
        "time": units.timestamp(ask.time),
        "exposes": exposes,
        "obstacle": obstacle,
        "fix": _what_would_open(ctx, ask, agent) if obstacle and ask.rights else None,
    }


def _what_would_open(ctx: Context, ask: Ask, agent: Agent) -> str | None:
    try:
        fixes = why.explain(ctx, agent.name, ask.target, ask.session)["fixes"]
    except (Error, OSError):
        return None
    return fixes["write"] if ask.rights & rights.W else fixes["read"]


def _check_host(ctx: Context, ask: Ask, agent: Agent) -> hosts.Rule:
    (rule,) = network.check_hosts(ctx, [ask.target])
    try:
        exposure.check_outlet(ctx, agent, False)
    except Error as error:
        again = f"agentuser net allow -a {agent.name} {quote(rule.text)} --accept-exposure"
        raise Error(
            error.message, f"approving does not let sensitive files out; if you mean it: {again}"
        ) from None
    return rule


def _check_path(ctx: Context, ask: Ask, session: SessionRecord) -> Target:
    def refuse(reason: str) -> Error:
        return Error(f"cannot approve {ask.target}: {reason}")

    if reason := holdings.kept_from(ctx, session, os.path.realpath(ask.target), ask.rights):
        raise refuse(reason)
    target = granting.check(ctx, ask.target, ask.rights)
    path, classifier = target.path, name_lists.classifier(ctx)
    if target.identity == DEVICE and session.bare:
        raise Error(f"cannot approve {path}: a bare session gets no device", "start one without --bare")
    if target.socket_user is not None:
        raise refuse("it is a socket")
    # A grant's own top is never closed or protected, whatever its name or mode.
    way = {path: os.stat(path).st_mode} | dict.fromkeys(names.ancestors(path), stat.S_IFDIR)
    kinds = [classifier.classify(one, mode, ORDINARY) for one, mode in way.items()]
    if any(kind.secret or kind.settings for kind in kinds):
        raise refuse("it may hold secrets")
    if os.path.isfile(path) and not os.stat(path).st_mode & 0o077:
        raise refuse("only you may read it")
    if ask.rights & rights.W and any(kind.protected or kind.in_git for kind in kinds):
        raise refuse("it is protected: it runs as you")
    if any(row.sensitive and names.inside(path, row.path) for row in grants.every(ctx.store)):
        raise refuse("it is marked sensitive")
    return target


def _give_host(
    ctx: Context, ask: Ask, session: SessionRecord, agent: Agent, request: requests.Approve
) -> None:
    rule = _check_host(ctx, ask, agent)
    if not request.for_session:
        network.allow(ctx, requests.NetAllow(agent.name, rule.text, request.ttl))
        return
    lifetime = lifetimes.allowed(ctx.policy, "net", request.ttl)
    grant = NetGrant(rule, session.id, request.ttl, lifetime and time.time() + lifetime)
    traffic.add_net_grant(ctx.store, agent.uid, grant)
    control.refresh(ctx, agent)


def _give_path(
    ctx: Context, ask: Ask, session: SessionRecord, agent: Agent, request: requests.Approve
) -> None:
    """It takes nothing away: the agent keeps the rights, and the grant the options, that were there."""
    target = _check_path(ctx, ask, session)
    held = grants.in_force(ctx.store, agent.uid, time.time())
    scope, around = session.id if request.for_session else None, view.in_session(held, session.id)
    letters = ask.rights | view.rights_at(around, target.path)
    new = granting.draft(ctx, agent.uid, target, letters, request.ttl)._replace(
        session=scope, traverse=bool(session.bare)
    )
    same = {row.session: row for row in held if row.path == target.path}
    if (old := rules.nearest(around, target.path)) and old.path == target.path:
        new = new._replace(
            include_private=old.include_private, unprotect=old.unprotect, traverse=old.traverse
        )
    granting.give(ctx, agent, new, same.get(scope))
    if scope is None and session.id in same:  # it would hide the new one from this session
        granting.drop(ctx, [same[session.id]])


def _what_leaves(ctx: Context, agent: Agent, rule: hosts.Rule) -> str:
    reads = rules.outermost(
        read["path"] for read in exposure.exposure(ctx, requests.Exposure(agent.name))["reads"]
    )
    known = ", ".join(reads[:3]) + f" and {len(reads) - 3} more" * (len(reads) > 3) or "its home"
    where = "this service on your machine or its network" if rule.reaches("private") else "that host"
    return f"it can use {where}, and send it what it has read: {known}"


def _what_opens(path: str, ask: Ask) -> str:
    verbs = "read, change and delete" if ask.rights & rights.W else "read"
    if names.inside(path, "/dev"):
        return f"it can {'use' if ask.rights & rights.W else 'read'} the device {path}, and reach its driver"
    if not os.path.isdir(path):
        return f"it can {verbs} the file {path}"
    count = 0

    def visit(_: walker.Folder, __: os.DirEntry[str]) -> bool:
        nonlocal count
        count = min(count + 1, _COUNTED)
        return count < _COUNTED

    with suppress(OSError), ExitStack() as opened:
        opened.callback(os.close, top := opening.open_path(path))
        walker.each_entry(top, path, visit)
    size = units.count(count, "file") + " or more" * (count == _COUNTED)
    return f"it can {verbs} {size} in {path}; secrets in there stay closed"
