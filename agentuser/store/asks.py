"""Agents' requests for hosts and paths, in the state file."""

import time
from typing import NamedTuple

from agentuser.store.database import Store

MAX_WAITING, MAX_REFUSED, MAX_A_MINUTE = 20, 10, 30  # for each session


class Ask(NamedTuple):
    id: int
    session: int
    target: str  # a host in its canonical form, or a path as the agent named it
    rights: int  # 0 for a host
    reason: str
    was_refused: bool  # the gateway raised it, and nobody waits for the answer
    time: float
    answer: bool | None


def waiting(store: Store) -> list[Ask]:
    return [Ask(*row) for row in store.rows("SELECT * FROM asks WHERE answer IS NULL ORDER BY id")]


def answer_of(store: Store, ask: int) -> bool | None:
    found = store.value("SELECT answer FROM asks WHERE id = ?", ask)
    return None if found is None else bool(found)


def add(store: Store, session: int, target: str, rights: int, reason: str) -> tuple[int, bool] | None:
    """Returns the request's id and whether it is new, or None past a limit. A repeat updates the reason."""
    now = time.time()
    with store:
        store.change("DELETE FROM asks WHERE NOT was_refused AND answer NOTNULL AND time < ?", now - 86400)
        mine = [one for one in waiting(store) if one.session == session]
        if same := next((one for one in mine if (one.target, one.rights) == (target, rights)), None):
            sql = "UPDATE asks SET reason = ?, was_refused = 0 WHERE id = ?"
            store.change(sql, reason or same.reason, same.id)
            return same.id, bool(same.was_refused)
        lately = "SELECT count(*) FROM asks WHERE session = ? AND NOT was_refused AND time > ?"
        if len(mine) >= MAX_WAITING or store.value(lately, session, now - 60) >= MAX_A_MINUTE:
            return None
        return _insert(store, Ask(0, session, target, rights, reason, False, now, None)), True


def add_refused(store: Store, session: int, host: str) -> bool:
    """Whether it is new. A host that has been answered does not come up again."""
    rows = store.rows("SELECT target, was_refused AND answer IS NULL FROM asks WHERE session = ?", session)
    if host in dict(rows) or sum(is_open for _, is_open in rows) >= MAX_REFUSED:
        return False
    return bool(_insert(store, Ask(0, session, host, 0, "", True, time.time(), None)))


def answer(store: Store, ask: int, yes: bool) -> None:
    store.change("UPDATE asks SET answer = ? WHERE id = ?", yes, ask)


def _insert(store: Store, ask: Ask) -> int:
    return store.insert("asks", **{name: value for name, value in ask._asdict().items() if name != "id"})
