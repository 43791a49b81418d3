"""Grants and denies of paths, and the guards inside them, in the state file."""

from collections.abc import Iterable

from agentuser.model.records import Grant, Guard
from agentuser.store import versions
from agentuser.store.database import Store, as_text

_MAX_EXCEPTIONS = 16  # trees


def every(store: Store) -> list[Grant]:
    """All grants and denies, half-made and half-revoked ones too, oldest first."""
    return [Grant(*row) for row in store.rows("SELECT * FROM grants ORDER BY id")]


def in_force(store: Store, agent: int, now: float) -> list[Grant]:
    """The agent's grants and denies, those of single runs too, oldest first."""
    sql = "SELECT * FROM grants WHERE agent = ? AND state = 'live' AND coalesce(expires > ?, 1) ORDER BY id"
    return [Grant(*row) for row in store.rows(sql, agent, now)]


def has_any(store: Store, agent: int) -> bool:
    return bool(store.value("SELECT 1 FROM grants WHERE agent = ?", agent))


def add(store: Store, grant: Grant) -> int:
    return store.insert("grants", **{name: value for name, value in grant._asdict().items() if name != "id"})


def mark_live(store: Store, grant: Grant, replaces: Grant | None) -> None:
    with store:
        if replaces:
            delete(store, [replaces])
        store.change("UPDATE grants SET state = 'live' WHERE id = ?", grant.id)


def mark_dropping(store: Store, grants: Iterable[Grant]) -> None:
    store.change_many("UPDATE grants SET state = 'dropping' WHERE id = ?", ((grant.id,) for grant in grants))


def mark_scanned(store: Store, grants: Iterable[Grant], moment: float, checked: bool) -> None:
    changes = ((moment, moment if checked else grant.checked, grant.id) for grant in grants)
    store.change_many("UPDATE grants SET scanned = ?, checked = ? WHERE id = ?", changes)


def set_walk_due(store: Store) -> None:
    store.change("UPDATE grants SET walk_due = 1")


def clear_walk_due(store: Store, grants: Iterable[Grant]) -> None:
    store.change_many("UPDATE grants SET walk_due = 0 WHERE id = ?", ((grant.id,) for grant in grants))


def set_identity(store: Store, grant: Grant, identity: str) -> None:
    store.change("UPDATE grants SET identity = ? WHERE id = ?", identity, grant.id)


def set_disk(store: Store, grant: Grant, disk: str) -> None:
    store.change("UPDATE grants SET disk = ? WHERE id = ?", disk, grant.id)


def owners_lists(store: Store) -> list[tuple[str, bytes]]:
    return [(as_text(path), content) for path, content in store.raw_rows("SELECT * FROM name_lists")]


def set_owners_lists(store: Store, files: list[tuple[str, bytes]]) -> None:
    with store:
        store.change("DELETE FROM name_lists")
        store.change_many("INSERT INTO name_lists VALUES (?, ?)", files)


def move(store: Store, grants: Iterable[Grant], old: str, new: str) -> None:
    """Change the paths of grants at or inside the folder `old`, which was renamed to `new`."""
    changes = ((new + grant.path[len(old) :], grant.id) for grant in grants)
    store.change_many("UPDATE grants SET path = ? WHERE id = ?", changes)


def delete(store: Store, grants: Iterable[Grant]) -> None:
    """Delete grants, and what is stored about their trees unless another grant needs it."""
    with store:
        store.change_many("DELETE FROM grants WHERE id = ?", ((grant.id,) for grant in grants))
        needed = "SELECT path FROM grants UNION SELECT root FROM exceptions"
        store.change(f"DELETE FROM folders WHERE root NOT IN ({needed})")
        versions.forget_ungranted(store)


def folder_index(store: Store, root: str) -> bytes | None:
    rows = store.raw_rows("SELECT stamps FROM folders WHERE root = ?", root)
    return rows[0][0] if rows else None


def set_folder_index(store: Store, root: str, stamps: bytes | None) -> None:
    if stamps is None:
        store.change("DELETE FROM folders WHERE root = ?", root)
    else:
        store.change("INSERT OR REPLACE INTO folders VALUES (?, ?)", root, stamps)


def exceptions(store: Store, root: str, terms: str) -> bytes | None:
    rows = store.raw_rows("SELECT found FROM exceptions WHERE (root, terms) = (?, ?)", root, terms)
    return rows[0][0] if rows else None


def set_exceptions(store: Store, root: str, terms: str, found: bytes | None) -> None:
    """In place of those of the tree, and of all trees inside it."""
    inside = "instr(CAST(root || '/' AS BLOB), CAST(? || '/' AS BLOB)) = 1"
    old = f"SELECT rowid FROM exceptions ORDER BY rowid DESC LIMIT -1 OFFSET {_MAX_EXCEPTIONS}"
    with store:
        store.change(f"DELETE FROM exceptions WHERE {inside} OR rowid IN ({old})", root)
        if found is not None:
            store.change("INSERT INTO exceptions VALUES (?, ?, ?)", root, terms, found)


def guards(store: Store, agent: int) -> list[Guard]:
    return [Guard(*row) for row in store.rows("SELECT * FROM guards WHERE agent = ?", agent)]


def guard_kinds(store: Store, agent: int, paths: Iterable[str]) -> set[str]:
    sql = "SELECT kind FROM guards WHERE agent = ? AND path = ?"
    return {kind for path in paths for (kind,) in store.rows(sql, agent, path)}


def guarded_paths(store: Store, agent: int, kind: str) -> set[str]:
    return {
        path for (path,) in store.rows("SELECT path FROM guards WHERE (agent, kind) = (?, ?)", agent, kind)
    }


def add_guards(store: Store, found: Iterable[Guard]) -> None:
    store.change_many("INSERT OR REPLACE INTO guards VALUES (?, ?, ?, ?)", found)


def delete_guards(store: Store, gone: Iterable[Guard]) -> None:
    keys = ((guard.agent, guard.path, guard.kind) for guard in gone)
    store.change_many("DELETE FROM guards WHERE (agent, path, kind) = (?, ?, ?)", keys)
