"""What agents changed in their copies of git's config, until it reaches the owner's file or is dropped."""

import json
from collections.abc import Iterable
from typing import NamedTuple

from agentuser.store.database import Store

MAX_FOR_CONFIG = 1000


class ConfigChange(NamedTuple):
    config: str  # the owner's file
    identity: str  # of its folder
    agent: int
    agent_name: str
    name: str
    old: list[str | None]  # the change lapses once the owner's file says something else
    new: list[str | None]


def every(store: Store, config: str | None = None) -> list[ConfigChange]:
    rows = store.rows("SELECT * FROM git_changes WHERE coalesce(config = ?, 1) ORDER BY rowid", config)
    return [ConfigChange._make([*row[:5], *map(json.loads, row[5:])]) for row in rows]


def put(store: Store, changes: Iterable[ConfigChange]) -> None:
    rows = ((*change[:5], json.dumps(change.old), json.dumps(change.new)) for change in changes)
    store.change_many("INSERT OR REPLACE INTO git_changes VALUES (?, ?, ?, ?, ?, ?, ?)", rows)


def delete(store: Store, changes: Iterable[ConfigChange]) -> None:
    if keys := [(change.config, change.agent, change.name) for change in changes]:
        store.change_many("DELETE FROM git_changes WHERE (config, agent, name) = (?, ?, ?)", keys)
