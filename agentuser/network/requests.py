"""Requests about the network: host grants, published ports, and why a host is in reach or not."""

import time
from collections.abc import Sequence
from typing import TypedDict

from agentuser.agents import accounts, exposure, folder
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.linux import sockets
from agentuser.model import addresses, hosts, lifetimes, names, ports, secrets, units
from agentuser.model.hosts import Rule
from agentuser.model.ports import PortPair
from agentuser.model.records import Agent
from agentuser.model.traffic import FORBIDDEN, NEEDS_LOCAL, NOT_GRANTED
from agentuser.protocol import requests, results
from agentuser.quoting import quote
from agentuser.running import control
from agentuser.store import tokens, traffic
from agentuser.store.database import Store
from agentuser.store.traffic import NetGrant

MAX_HOSTS = 1000
MAX_PORTS = 16


class Reach(TypedDict):
    """The network's part of an agent's description."""

    net: list[results.NetGrantInfo]
    published: list[results.PortInfo]


def allow(ctx: Context, request: requests.NetAllow) -> results.NetAllowResult:
    agent, ttl = request.agent, request.ttl
    rule = hosts.parse(request.host, request.local)
    _limits(ctx).check(rule)
    lifetime = lifetimes.allowed(ctx.policy, "net", ttl)
    found = ctx.existing(agent, request.dry_run)
    same_host = traffic.net_grants(ctx.store, found.uid, rule.host) if found else []
    old = next((grant for grant in same_host if grant.session is None and grant.rule.text == rule.text), None)
    if old and (old.rule, old.ttl) == (rule, ttl) and (old.expires is None) == (lifetime is None):
        return {"agent": agent, "changed": False, **_shown(old), "notes": []}
    if found and not old:
        held = traffic.count_lasting_net_grants(ctx.store, found.uid)
        _check_room(held + 1, MAX_HOSTS, "hosts", "revoke some, or grant '*.domain' in place of many")
    if found and (not old or request.local > old.rule.local):
        exposure.check_outlet(ctx, found, request.accept_exposure)
    grant = NetGrant(rule, None, ttl, time.time() + lifetime if lifetime else None)
    if not request.dry_run:
        found = found or accounts.ensure(ctx, agent)
        traffic.add_net_grant(ctx.store, found.uid, grant)
        control.refresh(ctx, found)
    return {"agent": agent, "changed": True, **_shown(grant), "notes": []}


def revoke(ctx: Context, request: requests.NetRevoke) -> results.NetRevokeResult:
    """Takes the host from single runs too. `remaining` and `tokens` list what still reaches it."""
    rule = hosts.parse(request.host)
    found = ctx.existing(request.agent, request.dry_run)
    rules = [grant.rule for grant in _grants(ctx, found)]
    changed = any(other.text == rule.text for other in rules)
    if found and changed and not request.dry_run:
        traffic.delete_net_grants(ctx.store, found.uid, rule)
        control.refresh(ctx, found)
    remaining = sorted({other.text for other in rules if _overlaps(other, rule)} - {rule.text})
    held = sorted({secret for other, secret in _token_rules(ctx, found) if _overlaps(other, rule)})
    return {
        "agent": request.agent,
        "changed": changed,
        "host": rule.text,
        "remaining": remaining,
        "tokens": held,
    }


def publish(ctx: Context, request: requests.Publish) -> results.PublishResult:
    _check_publishable(pair := ports.parse(request.port))
    agent, port = request.agent, pair.host
    found = ctx.existing(agent, request.dry_run)
    standing = [one for one, session in _ports(ctx, found) if session is None]
    changed = pair not in standing
    if changed:
        _check_room(len({port, *dict(standing)}), MAX_PORTS, "published ports", "unpublish one first")
        if found:
            exposure.check_outlet(ctx, found, request.accept_exposure)
    if changed and not request.dry_run:
        if all(one.host != port for one, _ in _ports(ctx, found)):
            _warn_if_taken(ctx, port)
        found = found or accounts.ensure(ctx, agent)
        traffic.publish(ctx.store, found.uid, None, pair)
        control.refresh(ctx, found)
    return {"agent": agent, "changed": changed, "port": port, "session_port": pair.inside}


def unpublish(ctx: Context, request: requests.Unpublish) -> results.UnpublishResult:
    port = request.port
    hosts.check_port(port)
    found = ctx.existing(request.agent, request.dry_run)
    changed = any(one.host == port for one, _ in _ports(ctx, found))
    if found and changed and not request.dry_run:
        traffic.unpublish(ctx.store, found.uid, port)
        control.refresh(ctx, found)
    return {"agent": request.agent, "changed": changed, "port": port}


def why_host(ctx: Context, request: requests.WhyHost) -> results.WhyHostResult:
    """Answers from the grants alone: the service makes no look-up for a caller."""
    agent = request.agent or folder.own_or_default(ctx)
    name, port = hosts.parse_target(request.host)
    found, limits = ctx.existing(agent), _limits(ctx)
    grants = {
        grant.rule: grant for grant in reversed(_grants(ctx, found)) if limits.permits_width(grant.rule)
    }
    opened = dict(_token_rules(ctx, found))
    rule = hosts.best(opened, name, port) or hosts.best(grants, name, port)
    target = hosts.join(name, port)
    option = names.agent_option(agent)
    command = ctx.shortened(f"agentuser net allow{option} {quote(hosts.shortest(name, port))}")
    address = addresses.parse(name)
    answer: results.WhyHostResult = {
        "agent": agent,
        "host": name,
        "port": port,
        "allowed": False,
        "hint": "",
        "grant": None,
        "token": None,
        "last": _last_attempt(ctx, agent, name, port),
        "reason": "",
        "profiles": found.profiles.split() if found else [],
    }
    if limits.forbids(name, port):
        return {**answer, "reason": f"{target} is {FORBIDDEN}"}
    if rule is None or (address and not rule.reaches(addresses.kind(address))):
        others = ", ".join(sorted(other.text for other in grants if other.matches(name)))
        reason = f"{target} is {NOT_GRANTED}" + (f"; {others} does not include it" if others else "")
        return {**answer, "reason": reason, "hint": command}
    if rule in opened:
        return {
            **answer,
            "allowed": True,
            "token": opened[rule],
            "reason": f"the token {opened[rule]} is for it",
        }
    reason = f"{rule.text} is granted"
    reason += f" for session {grants[rule].session}" if grants[rule].session else ""
    if not (address or rule.reaches("private")):
        reason += ", at public addresses"
        if answer["last"] and answer["last"]["result"].startswith(NEEDS_LOCAL):
            answer["hint"] = f"{command} --local"
    return {**answer, "allowed": True, "grant": _shown(grants[rule]), "reason": reason}


def check_hosts(ctx: Context, texts: Sequence[str]) -> list[Rule]:
    _check_room(len(texts), MAX_HOSTS, "hosts", "grant '*.domain' in place of many")
    rules = list(dict.fromkeys(map(hosts.parse, texts)))
    limits = _limits(ctx)
    for rule in rules:
        limits.check(rule)
    return rules


def allow_for_run(
    ctx: Context,
    agent: Agent,
    session_id: int,
    hosts: Sequence[str],
    ports: Sequence[PortPair],
    accept_exposure: bool,
    endpoints: Sequence[str] = (),
) -> None:
    """`endpoints` are the owner's own choice, and so may be on a private address."""
    if not (hosts or ports or endpoints):
        return
    rules = check_hosts(ctx, hosts) + [rule._replace(local=True) for rule in check_hosts(ctx, endpoints)]
    _check_room(len(set(ports)), MAX_PORTS, "published ports", "publish fewer")
    for port in ports:
        _check_publishable(port)
    standing = {grant.rule.text for grant in _grants(ctx, agent) if grant.session is None}
    standing_ports = {port for port, session in _ports(ctx, agent) if session is None}
    if {rule.text for rule in rules} - standing or set(ports) - standing_ports:
        exposure.check_outlet(ctx, agent, accept_exposure)
    lifetime = lifetimes.allowed(ctx.policy, "net", None)
    expires = time.time() + lifetime if lifetime else None
    with ctx.store:
        for rule in rules:
            traffic.add_net_grant(ctx.store, agent.uid, NetGrant(rule, session_id, None, expires))
        for port in ports:
            traffic.publish(ctx.store, agent.uid, session_id, port)


def describe(store: Store, agent: Agent) -> Reach:
    return {
        "net": [_shown(grant) for grant in traffic.net_grants(store, agent.uid)],
        "published": [
            {"port": pair.host, "session_port": pair.inside, "session": run}
            for pair, run in traffic.published(store, agent.uid)
        ],
    }


def _grants(ctx: Context, agent: Agent | None) -> list[NetGrant]:
    return traffic.net_grants(ctx.store, agent.uid) if agent else []


def _ports(ctx: Context, agent: Agent | None) -> list[tuple[PortPair, int | None]]:
    return traffic.published(ctx.store, agent.uid) if agent else []


def _limits(ctx: Context) -> hosts.HostLimits:
    return hosts.HostLimits(ctx.policy.forbidden_hosts, ctx.policy.allow_any_host)


def _shown(grant: NetGrant) -> results.NetGrantInfo:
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


def _last_attempt(ctx: Context, agent: str, host: str, port: int) -> results.Attempt | None:
    last = traffic.last_attempt(
        ctx.store, agent, host, hosts.WEB_PORTS if port in hosts.WEB_PORTS else [port]
    )
    return {"time": units.timestamp(last[0]), "result": last[1]} if last else None


def _check_room(wanted: int, most: int, what: str, hint: str) -> None:
    if wanted > most:
        raise Error(f"an agent can have at most {most:,} {what}", hint)


def _check_publishable(pair: PortPair) -> None:
    if (port := min(map(hosts.check_port, pair))) < 1024:
        raise usage(f"an agent cannot listen on port {port}", "serve and publish a port from 1024 up")


def _warn_if_taken(ctx: Context, port: int) -> None:
    try:
        for listener in sockets.listen_on_loopback(port):
            listener.close()
    except OSError:
        ctx.notice(
            f"port {port} is in use on this machine; a session takes it once it is free",
            f"see who has it: ss -ltnp sport = {port}",
        )


def _token_rules(ctx: Context, agent: Agent | None) -> list[tuple[Rule, str]]:
    """The hosts that the agent's tokens open, each with its secret's name."""
    held = tokens.of_agent(ctx.store, agent.uid) if agent else []
    return [(rule, secret.name) for _, secret in held for rule in secrets.rules(secret)]
