"""Requests about the network: host grants, published ports, and why a host is in reach or not."""

import time

from agentuser.context import Context
from agentuser.errors import Error, quote, usage
from agentuser.linux import sockets
from agentuser.model import addresses, hosts, names, units
from agentuser.model.hosts import Rule
from agentuser.model.records import Agent
from agentuser.model.traffic import FORBIDDEN, NEEDS_LOCAL, NOT_GRANTED
from agentuser.monitor.owners import AsOwner
from agentuser.protocol.wire import Message
from agentuser.session import control
from agentuser.store import traffic as tables
from agentuser.store.database import Store
from agentuser.store.traffic import NetGrant

MAX_HOSTS = 1000
MAX_PORTS = 16


def allow(
    ctx: Context,
    *,
    agent: str,
    host: str,
    ttl: int | None = None,
    local: bool = False,
    accept_exposure: bool = False,
    dry_run: bool = False,
) -> Message:
    rule = hosts.parse(host, local)
    _limits(ctx).check(rule)
    lifetime = ctx.policy.lifetime("net", ttl)
    found = ctx.existing(agent, dry_run)
    standing = [grant for grant in _grants(ctx, found) if grant.session is None]
    old = next((grant for grant in standing if grant.rule.text == rule.text), None)
    if old and (old.rule, old.ttl) == (rule, ttl) and (old.expires is None) == (lifetime is None):
        return {"agent": agent, "changed": False, **_shown(old)}
    if not old:
        _check_room(
            len(standing) + 1, MAX_HOSTS, "hosts", "revoke some, or grant '*.domain' in place of many"
        )
    if found and (not old or local > old.rule.local):
        _check_outlet(ctx, found, accept_exposure)
    grant = NetGrant(rule, None, ttl, time.time() + lifetime if lifetime else None)
    if not dry_run:
        found = found or _ensure(ctx, agent)
        with ctx.store:
            sql = "DELETE FROM net_grants WHERE agent = ? AND host = ? AND port = ? AND session IS NULL"
            ctx.store.change(sql, found.uid, rule.host, rule.port)
            _add_grant(ctx.store, found, grant)
        control.refresh(ctx, found)
    return {"agent": agent, "changed": True, **_shown(grant)}


def revoke(ctx: Context, *, agent: str, host: str, dry_run: bool = False) -> Message:
    """Takes the host from single runs too. `remaining` and `tokens` list what still reaches it."""
    rule = hosts.parse(host)
    found = ctx.existing(agent, dry_run)
    rules = [grant.rule for grant in _grants(ctx, found)]
    changed = any(other.text == rule.text for other in rules)
    if found and changed and not dry_run:
        sql = "DELETE FROM net_grants WHERE agent = ? AND host = ? AND port = ?"
        ctx.store.change(sql, found.uid, rule.host, rule.port)
        control.refresh(ctx, found)
    remaining = sorted({other.text for other in rules if _overlaps(other, rule)} - {rule.text})
    tokens = sorted({secret for other, secret in _token_rules(ctx, found) if _overlaps(other, rule)})
    return {"agent": agent, "changed": changed, "host": rule.text, "remaining": remaining, "tokens": tokens}


def publish(
    ctx: Context, *, agent: str, port: int, accept_exposure: bool = False, dry_run: bool = False
) -> Message:
    _check_publishable(port)
    found = ctx.existing(agent, dry_run)
    standing = [number for number, session in _ports(ctx, found) if session is None]
    changed = port not in standing
    if changed:
        _check_room(len(standing) + 1, MAX_PORTS, "published ports", "unpublish one first")
        if found:
            _check_outlet(ctx, found, accept_exposure)
    if changed and not dry_run:
        if port not in dict(_ports(ctx, found)):
            _warn_if_taken(ctx, port)
        found = found or _ensure(ctx, agent)
        with ctx.store:
            _add_port(ctx.store, found, None, port)
        control.refresh(ctx, found)
    return {"agent": agent, "changed": changed, "port": port}


def unpublish(ctx: Context, *, agent: str, port: int, dry_run: bool = False) -> Message:
    hosts.check_port(port)
    found = ctx.existing(agent, dry_run)
    changed = port in dict(_ports(ctx, found))
    if found and changed and not dry_run:
        ctx.store.change("DELETE FROM published WHERE agent = ? AND port = ?", found.uid, port)
        control.refresh(ctx, found)
    return {"agent": agent, "changed": changed, "port": port}


def why_host(ctx: Context, *, agent: str, host: str) -> Message:
    """Answers from the grants alone: root makes no look-up for a caller."""
    name, port = hosts.parse_target(host)
    found, limits = ctx.existing(agent), _limits(ctx)
    grants = {
        grant.rule: grant for grant in reversed(_grants(ctx, found)) if limits.permits_width(grant.rule)
    }
    tokens = dict(_token_rules(ctx, found))
    rule = hosts.best(tokens, name, port) or hosts.best(grants, name, port)
    target = hosts.join(name, port)
    option = names.agent_option(agent)
    command = f"agentuser net allow{option} {quote(hosts.shortest(name, port))}"
    address = addresses.parse(name)
    answer: Message = {"agent": agent, "host": name, "port": port, "allowed": False, "hint": ""}
    answer |= {"grant": None, "token": None, "last": _last_attempt(ctx, agent, name, port)}
    if limits.forbids(name, port):
        return answer | {"reason": f"{target} is {FORBIDDEN}"}
    if rule is None or (address and not rule.reaches(addresses.kind(address))):
        others = ", ".join(sorted(other.text for other in grants if other.matches(name)))
        reason = f"{target} is {NOT_GRANTED}" + (f"; {others} does not cover it" if others else "")
        return answer | {"reason": reason, "hint": command}
    if rule in tokens:
        return answer | {
            "allowed": True,
            "token": tokens[rule],
            "reason": f"the token {tokens[rule]} is for it",
        }
    reason = f"{rule.text} is granted"
    reason += f" for session {grants[rule].session}" if grants[rule].session else ""
    if not (address or rule.reaches("private")):
        reason += ", at public addresses"
        if answer["last"] and answer["last"]["result"].startswith(NEEDS_LOCAL):
            answer["hint"] = f"{command} --local"
    return answer | {"allowed": True, "grant": _shown(grants[rule]), "reason": reason}


def check_hosts(ctx: Context, texts: list[str]) -> list[Rule]:
    _check_room(len(texts), MAX_HOSTS, "hosts", "grant '*.domain' in place of many")
    rules = list(dict.fromkeys(map(hosts.parse, texts)))
    limits = _limits(ctx)
    for rule in rules:
        limits.check(rule)
    return rules


def allow_for_run(
    ctx: Context, agent: Agent, session_id: int, hosts: list[str], ports: list[int], accept_exposure: bool
) -> None:
    if not (hosts or ports):
        return
    rules = check_hosts(ctx, hosts)
    _check_room(len(set(ports)), MAX_PORTS, "published ports", "publish fewer")
    for port in ports:
        _check_publishable(port)
    standing = {grant.rule.text for grant in _grants(ctx, agent) if grant.session is None}
    standing_ports = {port for port, session in _ports(ctx, agent) if session is None}
    if {rule.text for rule in rules} - standing or set(ports) - standing_ports:
        _check_outlet(ctx, agent, accept_exposure)
    lifetime = ctx.policy.lifetime("net", None)
    expires = time.time() + lifetime if lifetime else None
    with ctx.store:
        for rule in rules:
            _add_grant(ctx.store, agent, NetGrant(rule, session_id, None, expires))
        for port in set(ports):
            _add_port(ctx.store, agent, session_id, port)


def describe(store: Store, agent: Agent) -> Message:
    return {
        "net": [_shown(grant) for grant in tables.net_grants(store, agent.uid)],
        "published": [{"port": port, "session": run} for port, run in tables.published(store, agent.uid)],
    }


def settle(ctx: Context) -> None:
    """Only tidies: expired grants are never read. Looking first spares the launch a write lock."""
    if ctx.store.value("SELECT 1 FROM net_grants WHERE expires <= ?", time.time()):
        ctx.store.change("DELETE FROM net_grants WHERE expires <= ?", time.time())


def traffic(
    ctx: Context, agent_name: str | None, after_id: int | None, limit: int, denied_only: bool
) -> list[Message]:
    """Oldest first: the records that follow `after_id`, or without one the latest."""
    owner = None if ctx.admin else ctx.owner.uid
    return tables.read(ctx.store, owner, agent_name, after_id, limit, denied_only)


def _grants(ctx: Context, agent: Agent | None) -> list[NetGrant]:
    return tables.net_grants(ctx.store, agent.uid) if agent else []


def _ports(ctx: Context, agent: Agent | None) -> list[tuple[int, int | None]]:
    return tables.published(ctx.store, agent.uid) if agent else []


def _limits(ctx: Context) -> hosts.Limits:
    return hosts.Limits(ctx.policy.forbidden_hosts, ctx.policy.allow_any_host)


def _add_grant(store: Store, agent: Agent, grant: NetGrant) -> None:
    columns = {**grant.rule._asdict(), "session": grant.session, "ttl": grant.ttl, "expires": grant.expires}
    store.insert("net_grants", agent=agent.uid, **columns)
    tables.add_sent(store, agent.uid, tables.host_outlet(grant.rule), 0)


def _add_port(store: Store, agent: Agent, session: int | None, port: int) -> None:
    store.insert("published", agent=agent.uid, session=session, port=port)
    tables.add_sent(store, agent.uid, tables.port_outlet(port), 0)


def _shown(grant: NetGrant) -> Message:
    return {
        "host": grant.rule.text,
        "local": grant.rule.local,
        "ttl": grant.ttl,
        "expires": units.timestamp(grant.expires),
        "session": grant.session,
    }


def _overlaps(other: Rule, rule: Rule) -> bool:
    """Another port of the same host counts when none was named: `revoke HOST` reads as all of it."""
    return other.matches(rule.host) and (not rule.port or rule.port in other.ports)


def _last_attempt(ctx: Context, agent: str, host: str, port: int) -> Message | None:
    rows = ctx.store.rows(
        "SELECT time, result FROM traffic WHERE owner = ? AND agent = ? AND host = ? AND port IN (0, ?, ?)"
        " ORDER BY id DESC LIMIT 1",
        *(ctx.owner.uid, agent, host, *(hosts.WEB_PORTS if port in hosts.WEB_PORTS else (port, port))),
    )
    return {"time": units.timestamp(rows[0][0]), "result": rows[0][1]} if rows else None


def _check_room(wanted: int, most: int, what: str, hint: str) -> None:
    if wanted > most:
        raise Error(f"an agent can have at most {most:,} {what}", hint)


def _check_publishable(port: int) -> None:
    if hosts.check_port(port) < 1024:
        raise usage(f"an agent cannot listen on port {port}", "serve and publish a port from 1024 up")


def _warn_if_taken(ctx: Context, port: int) -> None:
    try:
        with AsOwner(ctx.owner):
            for listener in sockets.listen_on_loopback(port):
                listener.close()
    except OSError:
        ctx.notice(
            f"port {port} is in use on this machine; a session takes it once it is free",
            f"see who has it: ss -ltnp sport = {port}",
        )


# These import late because a plain `run` loads this module and needs none of them.
def _token_rules(ctx: Context, agent: Agent | None) -> list[tuple[Rule, str]]:
    from agentuser.tokens.requests import host_rules

    return host_rules(ctx.store, agent.uid) if agent else []


def _ensure(ctx: Context, name: str) -> Agent:
    from agentuser.agents.accounts import ensure

    return ensure(ctx, name)


def _check_outlet(ctx: Context, agent: Agent, accept: bool) -> None:
    from agentuser.agents.exposure import check_outlet

    check_outlet(ctx, agent, accept)
