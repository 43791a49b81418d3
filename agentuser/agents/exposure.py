"""What each agent could read, and where it could send, since its last reset.

An agent may remember or copy what it reads, so a path counts even after its grant is revoked. A way to send
things out (a host, port, token or socket) is called an outlet.
"""

import time

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.model import names, rights, secrets, units
from agentuser.model.records import Agent, Grant, SessionRecord
from agentuser.protocol import requests, results
from agentuser.store import agents, grants, opened_files, sessions, tokens, traffic
from agentuser.store import exposure as exposed
from agentuser.store.database import Store

BARE = "network all"  # the outlet of a --bare session, whose bytes nobody counts
_SOCKET = "socket "  # before its path; those bytes are not counted either


def exposure(ctx: Context, request: requests.Exposure) -> results.ExposureResult:
    found = ctx.existing(request.agent)
    result = _exposure(ctx, request.agent, found)
    if request.files:
        result["files"] = _opened(ctx, found) if found else {"paths": [], "complete": True, "gaps": []}
    return result


def _opened(ctx: Context, agent: Agent) -> results.OpenedFiles:
    paths, gaps = opened_files.read(ctx.places, agent.uid)
    if not opened_files.exists(ctx.places, agent.uid) and exposed.paths(ctx.store, agent.uid):
        gaps.append("earlier")
    if any(grant.traverse for grant in _grants(ctx.store, agent)):  # it can read there without a session
        gaps.append("unchecked")
    return {"paths": paths, "complete": not gaps, "gaps": sorted(set(gaps))}


def _exposure(ctx: Context, agent: str, found: Agent | None) -> results.ExposureResult:
    if found is None:
        return {
            "agent": agent,
            "sensitive": False,
            "reads": [],
            "revealed": [],
            "outlets": [],
            "shared": [],
            "profiles": [],
        }
    store = ctx.store
    reads, open_now = _reads(store, found), _open_outlets(store, found)
    revealing = {secret.name for token, secret in tokens.of_agent(store, found.uid) if token.reveal}
    revealed: dict[str, float | None] = {**dict.fromkeys(revealing), **exposed.secrets(store, found.uid)}
    return {
        "agent": agent,
        "sensitive": any(read["sensitive"] and read["since"] for read in reads),
        "reads": reads,
        "revealed": [
            {"secret": name, "granted": name in revealing, "since": units.timestamp(since)}
            for name, since in sorted(revealed.items())
        ],
        "outlets": [
            {
                "kind": label.partition(" ")[0],
                "name": label.partition(" ")[2],
                "sent": None if label == BARE or label.startswith(_SOCKET) else sent,
                "granted": label in open_now,
            }
            for label, sent in sorted(
                (dict.fromkeys(open_now, 0) | traffic.outlets(store, found.uid)).items()
            )
        ],
        "shared": _shared(ctx, found, reads),
        "profiles": found.profiles.split(),
    }


def check_outlet(ctx: Context, agent: Agent, accept: bool) -> None:
    """Refuse a new outlet, or a --bare session, to an agent that may have read something sensitive."""
    if accept:
        return
    read = exposed.first_sensitive(ctx.store, agent.uid)
    granted = next((grant.path for grant in _grants(ctx.store, agent) if grant.sensitive), None)
    # A session that is starting has its row already, but has not been recorded yet.
    starting = sessions.unended(ctx.store, agent.uid)
    if read or (granted and starting):
        raise Error(
            f"{agent.name} {'may have read' if read else 'can read'} the sensitive {read or granted}, "
            "and this would give it a way to send that out",
            "add --accept-exposure, or "
            + (f"make it forget with `agentuser reset -a {agent.name}`" if read else "revoke that grant"),
        )
    if granted:
        ctx.notice(f"{agent.name} is granted the sensitive {granted}, and its next session can send that out")


def check_sensitive(ctx: Context, agent: Agent, accept: bool) -> None:
    """Refuse a sensitive grant to an agent that has an outlet."""
    outlets = [] if accept else sorted(_open_outlets(ctx.store, agent))
    if outlets:
        more = f" and {len(outlets) - 3} more" if len(outlets) > 3 else ""
        raise Error(
            f"{agent.name} could send sensitive files out, through {', '.join(outlets[:3])}{more}",
            f"add --accept-exposure, or revoke what `agentuser exposure -a {agent.name}` lists",
        )


def record_session(ctx: Context, agent: Agent, session: SessionRecord) -> None:
    """Note the paths and sockets that a session gets. Other outlets are noted when they are granted."""
    for grant in _grants(ctx.store, agent):
        if grant.session in (None, session.id) or session.bare:  # ACL entries do not know about sessions
            exposed.add_path(
                ctx.store, agent.uid, grant.path, bool(grant.rights & rights.W), bool(grant.sensitive)
            )
    uncounted = _sockets(ctx.store, agent) | ({BARE} if session.bare else set())
    for label in uncounted and uncounted - traffic.outlets(ctx.store, agent.uid).keys():
        traffic.add_sent(ctx.store, agent.uid, label, 0)


def record_read(ctx: Context, agent: Agent, path: str, sensitive: bool) -> None:
    writable = any(grant.path == path and grant.rights & rights.W for grant in _grants(ctx.store, agent))
    exposed.add_path(ctx.store, agent.uid, path, writable, sensitive)


def record_reveal(store: Store, agent: Agent, secret: str) -> None:
    exposed.add_secret(store, agent.uid, secret)


def has_read(ctx: Context, agent: Agent, path: str) -> bool:
    return any(_overlap(path, read.path) for read in exposed.paths(ctx.store, agent.uid))


def clear(ctx: Context, agent: Agent) -> None:
    """Start the agent's record afresh. Call it once its processes are gone and its home is empty."""
    opened_files.forget(ctx.places, agent.uid)
    with ctx.store:
        exposed.forget(ctx.store, agent.uid)
        traffic.forget_outlets(ctx.store, agent.uid)
        for label in _open_outlets(ctx.store, agent):
            traffic.add_sent(ctx.store, agent.uid, label, 0)
        for grant in _grants(ctx.store, agent):
            if grant.traverse:  # usable at any time, without a session
                record_read(ctx, agent, grant.path, bool(grant.sensitive))


def _grants(store: Store, agent: Agent) -> list[Grant]:
    held = grants.in_force(store, agent.uid, time.time())
    return [grant for grant in held if grant.rights and grant.socket_user is None]


def _sockets(store: Store, agent: Agent) -> set[str]:
    held = grants.in_force(store, agent.uid, time.time())
    return {_SOCKET + grant.path for grant in held if grant.socket_user is not None}


def _open_outlets(store: Store, agent: Agent) -> set[str]:
    labels = {traffic.host_outlet(grant.rule) for grant in traffic.net_grants(store, agent.uid)}
    labels |= {traffic.port_outlet(pair.host) for pair, _ in traffic.published(store, agent.uid)}
    labels |= _sockets(store, agent)
    held = tokens.of_agent(store, agent.uid)
    labels |= {secrets.outlet(secret.name) for _, secret in held if secret.hosts}
    bare = any(session.bare for session in sessions.unended(store, agent.uid))
    return labels | {BARE} if bare else labels


def _reads(store: Store, agent: Agent) -> list[results.ExposedPath]:
    """What its sessions could read, and what is granted for the next one."""
    held = _grants(store, agent)
    rows = exposed.paths(store, agent.uid)
    rows += [exposed.ExposedPathRow(g.path, bool(g.rights & rights.W), g.sensitive, None) for g in held]
    granted = {grant.path for grant in held}
    reads: dict[str, results.ExposedPath] = {}
    for path, writable, sensitive, since in rows:
        first = units.timestamp(since)
        read = reads.setdefault(
            path,
            {"path": path, "granted": path in granted, "since": first, "writable": False, "sensitive": False},
        )
        read["writable"] |= bool(writable)
        read["sensitive"] |= bool(sensitive)
    return [read for _, read in sorted(reads.items())]


def _shared(ctx: Context, agent: Agent, reads: list[results.ExposedPath]) -> list[results.SharedPath]:
    """Where this agent and another of its owner's could pass things on, since one of them could write."""
    shared: dict[tuple[str, str], set[str]] = {}
    for other in agents.every(ctx.store):
        for theirs in _reads(ctx.store, other) if other.uid != agent.uid else ():
            for ours in reads:
                writers = {one.name for one, read in ((agent, ours), (other, theirs)) if read["writable"]}
                if writers and _overlap(ours["path"], theirs["path"]):
                    shared.setdefault((max(ours["path"], theirs["path"]), other.name), set()).update(writers)
    return [
        {"path": path, "agent": name, "writers": sorted(writers)}
        for (path, name), writers in sorted(shared.items())
    ]


def _overlap(one: str, other: str) -> bool:
    return names.inside(one, other) or names.inside(other, one)
