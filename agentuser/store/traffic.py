"""Host grants, published ports, the network log and the totals sent, in the state file."""

import time
from collections.abc import Iterable
from typing import NamedTuple

from agentuser.model.hosts import Rule
from agentuser.model.records import Agent
from agentuser.model.traffic import Event
from agentuser.protocol.wire import Message
from agentuser.store.database import Store

# For each owner, and apart for denials, so that a flood of those cannot push out what got through.
KEPT = 20_000

_COLUMNS = "time, owner, agent, action, host, port, detail, result, denied, sent, received, count"


class NetGrant(NamedTuple):
    rule: Rule
    session: int | None
    ttl: int | None
    expires: float | None


def net_grants(store: Store, agent: int) -> list[NetGrant]:
    """Those in force, for single runs too."""
    rows = store.rows(
        "SELECT host, port, local, session, ttl, expires FROM net_grants"
        " WHERE agent = ? AND coalesce(expires > ?, 1) ORDER BY host, port, session",
        agent,
        time.time(),
    )
    return [NetGrant(Rule(host, port, bool(local)), *rest) for host, port, local, *rest in rows]


def published(store: Store, agent: int) -> list[tuple[int, int | None]]:
    """Each port, with its session if it is for one run."""
    return store.rows("SELECT port, session FROM published WHERE agent = ? ORDER BY port, session", agent)


def host_outlet(rule: Rule) -> str:
    return f"host {rule.text}"


def port_outlet(port: int) -> str:
    return f"port {port}"


def outlets(store: Store, agent: int) -> dict[str, int]:
    return dict(store.rows("SELECT outlet, sent FROM outlets WHERE agent = ? ORDER BY outlet", agent))


def add_sent(store: Store, agent: int, outlet: str, sent: int) -> None:
    store.change(
        "INSERT INTO outlets VALUES (?, ?, ?)"
        " ON CONFLICT (agent, outlet) DO UPDATE SET sent = min(sent + excluded.sent, 1 << 62)",
        agent,
        outlet,
        sent,
    )


def append(store: Store, agent: Agent, events: Iterable[Event]) -> None:
    rows = ((time.time(), agent.owner, agent.name, *event) for event in events)
    store.change_many(f"INSERT INTO traffic ({_COLUMNS}) VALUES ({', '.join('?' * 12)})", rows)


def trim(store: Store, owner: int) -> None:
    same = "FROM traffic WHERE owner = ?1 AND denied = ?2"
    oldest = f"SELECT id {same} ORDER BY id DESC LIMIT 1 OFFSET ?3"
    for denied in (False, True):
        store.change(f"DELETE {same} AND id <= ({oldest})", owner, denied, KEPT)


def read(
    store: Store, owner: int | None, agent: str | None, after: int | None, limit: int, denied_only: bool
) -> list[Message]:
    """Oldest first: the records that follow `after`, or without it the latest."""
    rows = store.rows(
        f"SELECT id, {_COLUMNS} FROM traffic"
        " WHERE id > ? AND coalesce(owner = ?, 1) AND coalesce(agent = ?, 1) AND denied >= ?"
        f" ORDER BY id {'ASC' if after else 'DESC'} LIMIT ?",
        *(after or 0, owner, agent, denied_only, limit),
    )
    records = [dict(zip(["id", *_COLUMNS.split(", ")], row, strict=True)) for row in sorted(rows)]
    return [{**record, "denied": bool(record["denied"])} for record in records]
