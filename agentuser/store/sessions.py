"""Sessions in the state file. A row says that one was started; only its lock says that it still runs."""

import time
from collections.abc import Iterable

from agentuser.model.records import SessionRecord
from agentuser.store.database import Store

_SELECT = f"SELECT {', '.join(SessionRecord._fields)} FROM sessions"


def every(store: Store) -> list[SessionRecord]:
    return [SessionRecord(*row) for row in store.rows(_SELECT)]


def unended(store: Store, agent: int) -> list[SessionRecord]:
    """The agent's sessions that have not ended, including those that are still starting."""
    sql = f"{_SELECT} WHERE agent = ? AND ended IS NULL"
    return [SessionRecord(*row) for row in store.rows(sql, agent)]


def is_bare(store: Store, session: int) -> bool:
    return bool(store.value("SELECT bare FROM sessions WHERE id = ?", session))


def add(store: Store, record: SessionRecord) -> int:
    return store.insert(
        "sessions", **{name: value for name, value in record._asdict().items() if name != "id"}
    )


def mark_ended(store: Store, session: int) -> None:
    store.change("UPDATE sessions SET ended = ? WHERE id = ?", time.time(), session)


def delete(store: Store, sessions: Iterable[int]) -> None:
    """Delete sessions, with the hosts, ports, keys and tokens that lasted only for them."""
    store.change_many("DELETE FROM sessions WHERE id = ?", ((session,) for session in sessions))
