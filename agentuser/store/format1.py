"""State format 1: one file of root's for all owners. `install/upgrade.py` takes it apart.

A session that began under it keeps using it. What it adds meanwhile reaches its owner in a second export.
"""

import os
import sqlite3
from typing import NamedTuple

from agentuser.linux.fsuid import AsService
from agentuser.protocol.operations import AuditLine
from agentuser.store import database
from agentuser.store.database import Store

LATE = "late.db"  # the second export, beside the owner's state file
_AGENTS = "agent IN (SELECT uid FROM main.uids WHERE owner = :owner)"
_REVIEWS = "review IN (SELECT id FROM main.reviews WHERE owner = :owner)"
_TRAFFIC = "time, agent, action, host, port, detail, result, denied, sent, received, count"
_STILL_HERE = "WHERE agent IN (SELECT uid FROM main.agents)"
# Each can be repeated, since a crash may leave the export in place.
_ABSORB = (
    f"INSERT INTO main.traffic ({_TRAFFIC}) SELECT {_TRAFFIC} FROM late.traffic"
    f" EXCEPT SELECT {_TRAFFIC} FROM main.traffic",
    f"INSERT INTO main.outlets SELECT * FROM late.outlets {_STILL_HERE}"
    " ON CONFLICT (agent, outlet) DO UPDATE SET sent = max(sent, excluded.sent)",
    f"INSERT OR IGNORE INTO main.exposed_secrets SELECT * FROM late.exposed_secrets {_STILL_HERE}",
    "INSERT OR IGNORE INTO main.findings SELECT * FROM late.findings"
    " WHERE review IN (SELECT id FROM main.reviews)",
    "INSERT OR IGNORE INTO main.baselines SELECT * FROM late.baselines",
    "UPDATE main.secrets AS s SET rotated = coalesce("
    "(SELECT rotated FROM late.secrets WHERE (id, value) = (s.id, s.value)), rotated)",
)


class OldSession(NamedTuple):
    id: int
    agent: int
    pid: int


class OldState:
    """It gains two tables, which say how far the upgrade has come. The older release never looks at them."""

    def __init__(self, path: str) -> None:
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None)
        self.is_emptied = database.format_of(self._db, path) > 1
        if not self.is_emptied:
            self._db.executescript(
                """SELECT 1 FROM uids, agents, audit LIMIT 0;
                PRAGMA secure_delete=ON; PRAGMA temp_store=MEMORY;
                CREATE TABLE IF NOT EXISTS exported (owner INTEGER PRIMARY KEY, audit, traffic, done);
                CREATE TABLE IF NOT EXISTS exported_secrets (id INTEGER PRIMARY KEY, rotated)"""
            )

    def owners(self, exported: bool) -> list[int]:
        """Those that are yet to be exported, or those that are and whose rows are still here."""
        tables = ("uids", "secrets", "credentials", "audit", "traffic")
        every = " UNION ".join(f"SELECT owner FROM {table}" for table in tables)
        sql = (
            "SELECT owner FROM exported WHERE NOT done"
            if exported
            else f"{every} EXCEPT SELECT owner FROM exported"
        )
        return [owner for (owner,) in self._db.execute(sql)]

    def uids(self, owner: int) -> list[int]:
        return [
            uid for (uid,) in self._db.execute("SELECT uid FROM uids WHERE owner = ? ORDER BY uid", [owner])
        ]

    def accounts(self, owner: int) -> dict[int, str]:
        return dict(self._db.execute("SELECT uid, user FROM agents WHERE owner = ?", [owner]))

    def sessions(self, owner: int) -> list[OldSession]:
        sql = f"SELECT id, agent, pid FROM sessions WHERE {_AGENTS}"
        return [OldSession(*row) for row in self._db.execute(sql, {"owner": owner})]

    def audit(self, owner: int) -> list[AuditLine]:
        """The records that no export has had."""
        since = "coalesce((SELECT audit FROM exported WHERE owner = ?1), 0)"
        columns = "id, time, actor, agent, action, detail, result"
        rows = self._db.execute(
            f"SELECT {columns} FROM audit WHERE owner = ?1 AND id > {since} ORDER BY id", [owner]
        )
        return [AuditLine._make(map(database.as_text, row)) for row in rows]

    def export(self, owner: int, path: str, running: list[OldSession]) -> int:
        """Write the owner's rows to a new file of format 2. Returns the id of its last network record."""
        (store := Store(path)).rows("SELECT 1")
        store.close()
        db, values = self._db, {"owner": owner}
        db.execute("ATTACH ? AS new", [path])
        db.execute("BEGIN")
        for (table,) in db.execute("SELECT name FROM new.sqlite_master WHERE type = 'table'").fetchall():
            old, new = (
                [row[1] for row in db.execute(f"PRAGMA {at}.table_info({table})")] for at in ("main", "new")
            )
            if old and table != "sqlite_sequence":
                columns = ", ".join(name for name in new if name in old)
                whose = "owner = :owner" if "owner" in old else _AGENTS if "agent" in old else _REVIEWS
                db.execute(
                    f"INSERT INTO new.{table} ({columns}) SELECT {columns} FROM main.{table} WHERE {whose}",
                    values,
                )
        db.execute("DELETE FROM new.sqlite_sequence")
        db.execute("INSERT INTO new.sqlite_sequence SELECT * FROM main.sqlite_sequence WHERE name != 'audit'")
        db.executemany("UPDATE new.sessions SET outdated = 1 WHERE id = ?", [(one.id,) for one in running])
        # What a first export has had.
        db.execute(
            "DELETE FROM new.traffic WHERE id <= (SELECT traffic FROM exported WHERE owner = :owner)", values
        )
        db.execute("DELETE FROM new.secrets WHERE (id, rotated) IN (SELECT * FROM exported_secrets)")
        last: int = db.execute("SELECT coalesce(max(id), 0) FROM new.traffic").fetchone()[0]
        db.execute("COMMIT")
        db.execute("DETACH new")
        return last

    def mark_exported(self, owner: int, audit: int, traffic: int, running: list[OldSession]) -> None:
        """From now on, an old session must not destroy another agent for having expired here."""
        values, busy = {"owner": owner}, ", ".join(str(one.agent) for one in running)
        self._db.execute("BEGIN IMMEDIATE")
        self._db.execute("INSERT INTO exported VALUES (?, ?, ?, 0)", (owner, audit, traffic))
        self._db.execute(
            "INSERT INTO exported_secrets SELECT id, rotated FROM secrets WHERE owner = :owner", values
        )
        lasting = "expires = NULL, throwaway = 0, state = 'live'"
        self._db.execute(f"UPDATE agents SET {lasting} WHERE owner = :owner AND uid NOT IN ({busy})", values)
        self._db.execute("COMMIT")

    def forget(self, owner: int) -> None:
        """Its secrets must not wait here for other owners' sessions."""
        self._db.executescript(
            f"""BEGIN IMMEDIATE;
            DELETE FROM exported_secrets WHERE id IN (SELECT id FROM secrets WHERE owner = {owner:d});
            DELETE FROM secrets WHERE owner = {owner:d}; DELETE FROM credentials WHERE owner = {owner:d};
            UPDATE exported SET done = 1 WHERE owner = {owner:d};
            COMMIT; PRAGMA wal_checkpoint(TRUNCATE)"""
        )

    def empty(self) -> None:
        """The file stays, so that an older release refuses to start afresh and give out used uids."""
        tables = self._db.execute(
            "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        )
        drops = "".join(f"DROP TABLE {name};" for (name,) in tables.fetchall())
        self._db.executescript(f"BEGIN IMMEDIATE; {drops} PRAGMA user_version=2; COMMIT")
        self._db.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._db.close()


def is_late(store: Store) -> bool:
    with AsService():
        return os.path.exists(f"{os.path.dirname(store.path)}/{LATE}")


def absorb(store: Store) -> None:
    """In one service at a time."""
    late = f"{os.path.dirname(store.path)}/{LATE}"
    with AsService():
        if os.path.exists(late):
            store.change("ATTACH ? AS late", late)
            with store:
                for statement in _ABSORB:
                    store.change(statement)
            store.change("DETACH late")
            os.unlink(late)
