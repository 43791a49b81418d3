"""No read is temporary: what each agent could read, and where it could send, since its last reset."""

import time

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.model import names, rights, secrets, units
from agentuser.model.records import Agent, Grant, SessionRecord
from agentuser.protocol.wire import Message
from agentuser.store import queries, traffic
from agentuser.store import tokens as state
from agentuser.store.database import Store

BARE = "network all"  # the outlet of a --bare session, whose bytes nobody counts


def exposure(ctx: Context, *, agent: str) -> Message:
    found = ctx.existing(agent)
    if found is None:
        return {"agent": agent, "sensitive": False, "reads": [], "revealed": [], "outlets": [], "shared": []}
    store = ctx.store
    reads, open_now = _reads(store, found), _open_outlets(store, found)
    revealing = {secret.name for token, secret in state.tokens(store, "agent = ?", found.uid) if token.reveal}
    revealed = dict.fromkeys(revealing) | dict(
        store.rows("SELECT name, since FROM exposed_secrets WHERE agent = ?", found.uid)
    )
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
                "sent": None if label == BARE else sent,
                "granted": label in open_now,
            }
            for label, sent in sorted(
                (dict.fromkeys(open_now, 0) | traffic.outlets(store, found.uid)).items()
            )
        ],
        "shared": _shared(ctx, found, reads),
    }


def check_outlet(ctx: Context, agent: Agent, accept: bool) -> None:
    """Before an agent gets a host, a port, a token or a --bare session that it does not have."""
    if accept:
        return
    read = ctx.store.value("SELECT path FROM exposed_paths WHERE agent = ? AND sensitive", agent.uid)
    granted = next((grant.path for grant in _grants(ctx.store, agent) if grant.sensitive), None)
    # A session that is starting has its row already, but has not been recorded yet.
    starting = ctx.store.value("SELECT 1 FROM sessions WHERE agent = ? AND ended IS NULL", agent.uid)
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
    """Before an agent gets a sensitive grant."""
    outlets = [] if accept else sorted(_open_outlets(ctx.store, agent))
    if outlets:
        more = f" and {len(outlets) - 3} more" if len(outlets) > 3 else ""
        raise Error(
            f"{agent.name} could send sensitive files out, through {', '.join(outlets[:3])}{more}",
            f"add --accept-exposure, or revoke what `agentuser exposure -a {agent.name}` lists",
        )


def record_session(ctx: Context, agent: Agent, session: SessionRecord) -> None:
    """Hosts, ports and tokens are noted when they are granted."""
    for grant in _grants(ctx.store, agent):
        if grant.session in (None, session.id) or session.bare:  # ACL entries do not know about sessions
            _record(ctx.store, agent, grant.path, bool(grant.rights & rights.W), bool(grant.sensitive))
    if session.bare and BARE not in traffic.outlets(ctx.store, agent.uid):
        traffic.add_sent(ctx.store, agent.uid, BARE, 0)


def record_read(ctx: Context, agent: Agent, path: str, sensitive: bool) -> None:
    writable = any(grant.path == path and grant.rights & rights.W for grant in _grants(ctx.store, agent))
    _record(ctx.store, agent, path, writable, sensitive)


def record_reveal(store: Store, agent: Agent, secret: str) -> None:
    if not store.value("SELECT 1 FROM exposed_secrets WHERE agent = ? AND name = ?", agent.uid, secret):
        store.change("INSERT OR IGNORE INTO exposed_secrets VALUES (?, ?, ?)", agent.uid, secret, time.time())


def has_read(ctx: Context, agent: Agent, path: str) -> bool:
    rows = ctx.store.rows("SELECT path FROM exposed_paths WHERE agent = ?", agent.uid)
    return any(_overlap(path, other) for (other,) in rows)


def clear(ctx: Context, agent: Agent) -> None:
    """Once its processes are gone and its home is empty."""
    with ctx.store:
        ctx.store.change("DELETE FROM exposed_paths WHERE agent = ?", agent.uid)
        ctx.store.change("DELETE FROM exposed_secrets WHERE agent = ?", agent.uid)
        ctx.store.change("DELETE FROM outlets WHERE agent = ?", agent.uid)
        for label in _open_outlets(ctx.store, agent):
            traffic.add_sent(ctx.store, agent.uid, label, 0)
        for grant in _grants(ctx.store, agent):
            if grant.traverse:  # usable at any time, without a session
                record_read(ctx, agent, grant.path, bool(grant.sensitive))


def _record(store: Store, agent: Agent, path: str, writable: bool, sensitive: bool) -> None:
    """Looks first, since most launches add nothing and a write waits for the disk."""
    known = "SELECT 1 FROM exposed_paths WHERE agent = ? AND path = ? AND writable >= ? AND sensitive >= ?"
    if not store.value(known, agent.uid, path, writable, sensitive):
        store.change(
            """INSERT INTO exposed_paths VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent, path) DO UPDATE
               SET writable = writable | excluded.writable, sensitive = sensitive | excluded.sensitive""",
            *(agent.uid, path, writable, sensitive, time.time()),
        )


def _grants(store: Store, agent: Agent) -> list[Grant]:
    return [grant for grant in queries.grants(store, agent.uid, time.time()) if grant.rights]


def _open_outlets(store: Store, agent: Agent) -> set[str]:
    labels = {traffic.host_outlet(grant.rule) for grant in traffic.net_grants(store, agent.uid)}
    labels |= {traffic.port_outlet(port) for port, _ in traffic.published(store, agent.uid)}
    held = state.tokens(store, "agent = ?", agent.uid)
    labels |= {secrets.outlet(secret.name) for _, secret in held if secret.hosts}
    bare = store.value("SELECT 1 FROM sessions WHERE agent = ? AND bare AND ended IS NULL", agent.uid)
    return labels | {BARE} if bare else labels


def _reads(store: Store, agent: Agent) -> list[Message]:
    """What its sessions could read, and what is granted for the next one."""
    grants = _grants(store, agent)
    rows = store.rows("SELECT path, writable, sensitive, since FROM exposed_paths WHERE agent = ?", agent.uid)
    rows += [(grant.path, grant.rights & rights.W, grant.sensitive, None) for grant in grants]
    granted = {grant.path for grant in grants}
    reads: dict[str, Message] = {}
    for path, writable, sensitive, since in rows:
        first = {"path": path, "granted": path in granted, "since": units.timestamp(since)}
        read = reads.setdefault(path, {**first, "writable": False, "sensitive": False})
        read["writable"] |= bool(writable)
        read["sensitive"] |= bool(sensitive)
    return [read for _, read in sorted(reads.items())]


def _shared(ctx: Context, agent: Agent, reads: list[Message]) -> list[Message]:
    """Where this agent and another of its owner's could pass things on, since one of them could write."""
    shared: dict[tuple[str, str], set[str]] = {}
    for other in queries.agents(ctx.store, ctx.owner.uid):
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
