"""Whether a session already has what it asks for.

Only the state file is read, so the answer cannot tell an agent whether a path exists.
"""

import time

from agentuser.context import Context
from agentuser.model import guards, hosts, names, rules, secrets, view
from agentuser.model.records import SessionRecord
from agentuser.model.rights import W
from agentuser.store import agents, copies, grants, tokens, traffic


def has(ctx: Context, session: SessionRecord, target: str, rights: int) -> bool:
    if not rights:
        return bool(session.bare) or _has_host(ctx, session, hosts.parse(target))
    agent = agents.by_uid(ctx.store, session.agent)
    if agent and any(names.inside(target, draft.root) for draft in copies.drafts_of(ctx.store, agent.name)):
        return True  # it has its own copy, and the real tree stays out of its sight
    held = view.in_session(grants.in_force(ctx.store, session.agent, time.time()), session.id)
    return view.rights_at(held, target) & rights == rights and not kept_from(ctx, session, target, rights)


def kept_from(ctx: Context, session: SessionRecord, path: str, rights: int) -> str:
    """What inside a grant keeps these rights from the agent on purpose, if anything does."""
    held = grants.in_force(ctx.store, session.agent, time.time())
    nearest = rules.nearest(view.in_session(held, session.id), path)
    if nearest is None:
        return ""
    if not nearest.rights:
        return "you have closed it with `agentuser deny`"
    way = [one for one in (path, *names.ancestors(path)) if len(one) > len(nearest.path)]
    kinds = grants.guard_kinds(ctx.store, session.agent, way)
    if closed := kinds & guards.COVERED:
        return guards.WHY_CLOSED[min(closed)]
    is_protected = kinds & (guards.READ_ONLY | guards.CHECKED_BY_CONTENT) and guards.UNPROTECTED not in kinds
    return "it is protected: it runs as you" if is_protected and rights & W else ""


def _has_host(ctx: Context, session: SessionRecord, wanted: hosts.Rule) -> bool:
    granted = traffic.net_grants(ctx.store, session.agent)
    held = [grant.rule for grant in granted if grant.session in (None, session.id)]
    for _, secret in tokens.session_tokens(ctx.store, session.agent, session.id):
        held += secrets.rules(secret)
    limits = hosts.HostLimits(ctx.policy.forbidden_hosts, ctx.policy.allow_any_host)
    return not any(limits.forbids(wanted.host, port) for port in wanted.ports) and all(
        hosts.best(filter(limits.permits_width, held), wanted.host, port) for port in wanted.ports
    )
