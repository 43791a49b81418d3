"""Host grants, published ports, the network log and the totals sent, in the state file."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentuser.model.hosts import Rule
from agentuser.model.ports import PortPair
from agentuser.model.records import Agent
from agentuser.model.traffic import TrafficEvent
from agentuser.store.database import Store

# Denials are counted apart, so that a flood of those cannot push out what got through.
KEPT = 20_000

_COLUMNS = "time, agent, action, host, port, detail, result, denied, sent, received, count"


class NetGrant(NamedTuple):
    rule: Rule
    session: int | None
    ttl: int | None
    expires: float | None


class TrafficRow(NamedTuple):
    id: int
    time: float
    agent: str
    action: str
    host: str
    port: int
    detail: str
    result: str
    denied: bool
    sent: int
    received: int
    times: int  # the column `count`, a name that tuples have taken


def net_grants(store: Store, agent: int, host: str | None = None) -> list[NetGrant]:
    """Those in force, for single runs too. With `host`, only those whose rule has that very host."""
    rows = store.rows(
        "SELECT host, port, local, session, ttl, expires FROM net_grants"
        " WHERE agent = ? AND coalesce(host = ?, 1) AND coalesce(expires > ?, 1)"
        " ORDER BY host, port, session",
        agent,
        host,
        time.time(),
    )
    return [NetGrant(Rule(name, port, bool(local)), *rest) for name, port, local, *rest in rows]


def count_lasting_net_grants(store: Store, agent: int) -> int:
    sql = "SELECT count(*) FROM net_grants WHERE agent = ? AND session IS NULL AND coalesce(expires > ?, 1)"
    return int(store.value(sql, agent, time.time()))


def add_net_grant(store: Store, agent: int, grant: NetGrant) -> None:
    """In place of a lasting grant of the same host and port, if it is a lasting one itself."""
    rule = grant.rule
    with store:
        if grant.session is None:
            sql = "DELETE FROM net_grants WHERE agent = ? AND host = ? AND port = ? AND session IS NULL"
            store.change(sql, agent, rule.host, rule.port)
        store.insert(
            "net_grants",
            agent=agent,
            session=grant.session,
            ttl=grant.ttl,
            expires=grant.expires,
            **rule._asdict(),
        )
        add_sent(store, agent, host_outlet(rule), 0)


def delete_net_grants(store: Store, agent: int, rule: Rule) -> None:
    """Those of single runs too."""
    store.change(
        "DELETE FROM net_grants WHERE agent = ? AND host = ? AND port = ?", agent, rule.host, rule.port
    )


def drop_expired(store: Store) -> None:
    """Only tidies: expired grants are never read. Looking first spares the launch a write lock."""
    if store.value("SELECT 1 FROM net_grants WHERE expires <= ?", time.time()):
        store.change("DELETE FROM net_grants WHERE expires <= ?", time.time())


def published(store: Store, agent: int) -> list[tuple[PortPair, int | None]]:
    """Each with its session if it is for one run. Of those for one host port, the lasting one is first."""
    query = "SELECT port, inside, session FROM published WHERE agent = ? ORDER BY port, session"
    return [(PortPair(port, inside), session) for port, inside, session in store.rows(query, agent)]


def publish(store: Store, agent: int, session: int | None, pair: PortPair) -> None:
    with store:
        store.change(
            "DELETE FROM published WHERE agent = ? AND session IS ? AND port = ?", agent, session, pair.host
        )
        store.insert("published", agent=agent, session=session, port=pair.host, inside=pair.inside)
        add_sent(store, agent, port_outlet(pair.host), 0)


def unpublish(store: Store, agent: int, port: int) -> None:
    """From single runs too."""
    store.change("DELETE FROM published WHERE agent = ? AND port = ?", agent, port)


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


def forget_outlets(store: Store, agent: int) -> None:
    store.change("DELETE FROM outlets WHERE agent = ?", agent)


def append(store: Store, agent: Agent, events: Iterable[TrafficEvent]) -> None:
    rows = ((time.time(), agent.name, *event) for event in events)
    store.change_many(f"INSERT INTO traffic ({_COLUMNS}) VALUES ({', '.join('?' * 11)})", rows)


def trim(store: Store) -> None:
    same = "FROM traffic WHERE denied = ?1"
    oldest = f"SELECT id {same} ORDER BY id DESC LIMIT 1 OFFSET ?2"
    for denied in (False, True):
        store.change(f"DELETE {same} AND id <= ({oldest})", denied, KEPT)


def read(
    store: Store, agent: str | None, after: int | None, limit: int, denied_only: bool
) -> list[TrafficRow]:
    """Oldest first: the records that follow `after`, or without it the latest."""
    rows = store.rows(
        f"SELECT id, {_COLUMNS} FROM traffic WHERE id > ? AND coalesce(agent = ?, 1) AND denied >= ?"
        f" ORDER BY id {'ASC' if after else 'DESC'} LIMIT ?",
        *(after or 0, agent, denied_only, limit),
    )
    return [row._replace(denied=bool(row.denied)) for row in map(TrafficRow._make, sorted(rows))]


def last_attempt(store: Store, agent: str, host: str, ports: Sequence[int]) -> tuple[float, str] | None:
    """The time and result of the latest look-up of the host, or connection to one of these ports."""
    rows = store.rows(
        "SELECT time, result FROM traffic WHERE agent = ? AND host = ?"
        f" AND port IN (0{', ?' * len(ports)}) ORDER BY id DESC LIMIT 1",
        *(agent, host, *ports),
    )
    return rows[0] if rows else None
