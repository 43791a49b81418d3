"""What sessions leave for `review`, and since when an agent's files have waited for handback."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from agentuser.model.records import Agent
from agentuser.store.database import Store

KEPT = 100
MAX_FINDINGS = 5000


class ReviewRow(NamedTuple):
    id: int
    agent: int
    name: str
    started: float
    ended: float | None
    roots: str  # a JSON list of the paths that were writable


def unfinished(store: Store) -> dict[int, float]:
    """The agents whose files are not handed back yet, and since when."""
    return dict(store.rows("SELECT agent, started FROM reviews WHERE ended IS NULL"))


def begin(store: Store, agent: Agent, started: float) -> None:
    """Sessions that overlap share one review."""
    if agent.uid not in unfinished(store):
        with store:
            store.change("DELETE FROM reviews WHERE agent = ?", agent.uid)
            store.insert("reviews", agent=agent.uid, name=agent.name, started=started, roots="[]")


def add_roots(store: Store, agent: int, paths: Iterable[str]) -> None:
    roots = set(json.loads(store.value("SELECT roots FROM reviews WHERE agent = ?", agent) or "[]"))
    if new := set(paths) - roots:
        store.change("UPDATE reviews SET roots = ? WHERE agent = ?", json.dumps(sorted(roots | new)), agent)


def add(store: Store, findings: Iterable[tuple[int, str, str, str]]) -> None:
    """Each is an agent, a path, a kind and a detail."""
    room = f"(SELECT count(*) FROM findings WHERE review = id AND kind = ?3) < {MAX_FINDINGS}"
    insert = f"INSERT OR REPLACE INTO findings SELECT id, ?2, ?3, ?4 FROM reviews WHERE agent = ?1 AND {room}"
    store.change_many(insert, findings)


def finish(store: Store, agent: int, ended: float) -> None:
    store.change("UPDATE reviews SET ended = ? WHERE agent = ? AND ended IS NULL", ended, agent)
    old = "SELECT id FROM reviews WHERE ended IS NOT NULL ORDER BY id DESC LIMIT -1 OFFSET ?"
    store.change(f"DELETE FROM reviews WHERE id IN ({old})", KEPT)


def latest(store: Store, name: str | None) -> ReviewRow | None:
    sql = "SELECT * FROM reviews WHERE coalesce(name = ?, 1)"
    rows = store.rows(f"{sql} ORDER BY coalesce(ended, started) DESC LIMIT 1", name)
    return ReviewRow(*rows[0]) if rows else None


def findings(store: Store, agent: int) -> list[tuple[str, str, str]]:
    """Path, kind and detail."""
    sql = "SELECT path, kind, detail FROM findings JOIN reviews ON review = id WHERE agent = ? ORDER BY path"
    return store.rows(sql, agent)
