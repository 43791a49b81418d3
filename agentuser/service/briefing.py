"""The note that tells the model about its session, and notices of what the agent's program still lacks."""

from collections.abc import Mapping, Sequence

from agentuser.errors import Error, printable
from agentuser.git import stand_ins
from agentuser.grants.plan import MountPlan
from agentuser.model import hosts, names, rights
from agentuser.model.guards import SUBSTITUTE_SUFFIX
from agentuser.model.hosts import Rule
from agentuser.model.records import Grant
from agentuser.model.toolchains import NeededAccess
from agentuser.quoting import quote
from agentuser.running.live import LiveSession
from agentuser.session import substitutes
from agentuser.store import notices_shown, tokens, traffic

_MAX_LISTED, _MAX_CLOSED = 20, 5
_MAX_WANTS = 50
_NOTE = """\
# You are in a sandbox

You run as a Unix user of your own, under agentuser. When this session began, you had:

- Paths: {paths}
- Hosts: {hosts}
- Tokens: {tokens}

Other files of the user's are not there, other host names do not resolve, and sudo does not work. Files that
hold secrets, such as .env, stay closed. A token stands in for a real key and works only at its own hosts.

If you need more, do not look for a way around. Ask, and the user can say yes while you wait:

    agentuser ask HOST[:PORT] --reason "why you need it"
    agentuser ask PATH r --reason "why you need it"      # or rw

It waits up to five minutes, so give it that long. Exit code 0 means granted: try again. 1 means no.
"""


def note(session: LiveSession, grants: Sequence[Grant]) -> str:
    held = tokens.session_tokens(session.ctx.store, session.agent.uid, session.record.id)
    return _NOTE.format(
        paths=_listed([f"{grant.path} ({rights.show(grant.rights)})" for grant in grants if grant.rights]),
        hosts="any" if session.record.bare else _listed([rule.text for rule in _granted(session)]),
        tokens=_listed([f"{secret.name} (for {secret.hosts})" for _, secret in held]),
    )


def name_closed(session: LiveSession, plan: MountPlan, folder: str) -> None:
    """Tell the owner which files in the session's folder are closed and have no substitute."""
    closed = [
        path[len(folder) + 1 :]
        for path in sorted(stand_ins.closed_files(plan), key=len)
        if names.inside(path, folder) and not plan.mounts[path].stand_in.startswith(substitutes.OWNERS)
    ]
    subject = f"{0 if session.agent.throwaway else session.agent.uid}: closed in {folder}"
    if closed and notices_shown.is_news(session.ctx.store, subject):
        more = f" and {len(closed) - _MAX_CLOSED} more" * (len(closed) > _MAX_CLOSED)
        session.ctx.notice(
            f"closed to the agent: {', '.join(closed[:_MAX_CLOSED])}{more}",
            f"to give it other values, write them in {quote(closed[0] + SUBSTITUTE_SUFFIX)}",
        )


def name_wants(session: LiveSession, wants: Sequence[NeededAccess], environment: Mapping[str, str]) -> None:
    """Tell the owner what a profile's program lacks: once for each agent, and once for all throwaway ones."""
    ctx, agent = session.ctx, session.agent
    for want in wants[:_MAX_WANTS]:
        lacks, hint = _lacking(session, want, environment)
        if lacks and notices_shown.is_news(ctx.store, f"{0 if agent.throwaway else agent.uid}: {lacks}"):
            ctx.notice(lacks, hint)


def _lacking(session: LiveSession, want: NeededAccess, environment: Mapping[str, str]) -> tuple[str, str]:
    agent = session.agent
    try:
        rule = hosts.parse(want.host) if want.host else None
    except Error:
        return "", ""
    if want.variable:
        name = names.slug(want.variable).strip("-")[:40]
        header = f" --header {quote(want.header)}" * (want.header not in ("", "bearer"))
        host = quote(rule.text) if rule else "HOST"
        add = f"agentuser secret add {name} --host {host} --env {quote(want.variable)}"
        hint = f"{add}{header}, then run with --token {name}"
        return (
            ("", "")
            if want.variable in environment
            else (f"{want.what} needs a secret in {want.variable}", hint)
        )
    if rule is None:
        return want.what, ""
    held = tokens.session_tokens(session.ctx.store, agent.uid, session.record.id)
    open_to_it = [
        *_granted(session),
        *(hosts.parse(text) for _, secret in held for text in secret.hosts.split()),
    ]
    if session.record.bare or any(one.covers(rule.host, rule.port or 443) for one in open_to_it):
        return "", ""
    allow = "run with --net" if agent.throwaway else f"agentuser net allow{names.agent_option(agent.name)}"
    return f"{want.what} needs the host {rule.text}", f"{allow} {quote(rule.text)}"


def _granted(session: LiveSession) -> list[Rule]:
    found = traffic.net_grants(session.ctx.store, session.agent.uid)
    return [grant.rule for grant in found if grant.session in (None, session.record.id)]


def _listed(items: list[str]) -> str:
    more = f" and {len(items) - _MAX_LISTED} more" * (len(items) > _MAX_LISTED)
    return ", ".join(map(printable, items[:_MAX_LISTED])) + more or "none"
