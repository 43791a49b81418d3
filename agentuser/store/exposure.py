"""What each agent could read since its last reset, in the state file. Its outlets are in `traffic.py`.

Both ways to add look first, since most launches add nothing and a write waits for the disk.
"""

import time
from typing import NamedTuple

from agentuser.store.database import Store


class ExposedPathRow(NamedTuple):
    path: str
    writable: bool
    sensitive: bool
    since: float | None  # None for one that is only granted, and so not stored


def paths(store: Store, agent: int) -> list[ExposedPathRow]:
    sql = "SELECT path, writable, sensitive, since FROM exposed_paths WHERE agent = ?"
    return [ExposedPathRow(*row) for row in store.rows(sql, agent)]


def first_sensitive(store: Store, agent: int) -> str | None:
    path: str | None = store.value("SELECT path FROM exposed_paths WHERE agent = ? AND sensitive", agent)
    return path


def add_path(store: Store, agent: int, path: str, writable: bool, sensitive: bool) -> None:
    known = "SELECT 1 FROM exposed_paths WHERE agent = ? AND path = ? AND writable >= ? AND sensitive >= ?"
    if not store.value(known, agent, path, writable, sensitive):
        store.change(
            """INSERT INTO exposed_paths VALUES (?, ?, ?, ?, ?) ON CONFLICT (agent, path) DO UPDATE
               SET writable = writable | excluded.writable, sensitive = sensitive | excluded.sensitive""",
            *(agent, path, writable, sensitive, time.time()),
        )


def secrets(store: Store, agent: int) -> dict[str, float]:
    """The names of those that were revealed to it, and since when."""
    return dict(store.rows("SELECT name, since FROM exposed_secrets WHERE agent = ?", agent))


def add_secret(store: Store, agent: int, name: str) -> None:
    if not store.value("SELECT 1 FROM exposed_secrets WHERE agent = ? AND name = ?", agent, name):
        store.change("INSERT OR IGNORE INTO exposed_secrets VALUES (?, ?, ?)", agent, name, time.time())


def forget(store: Store, agent: int) -> None:
    with store:
        store.change("DELETE FROM exposed_paths WHERE agent = ?", agent)
        store.change("DELETE FROM exposed_secrets WHERE agent = ?", agent)
