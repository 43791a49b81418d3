"""State format 1: one file of root's for all owners. `install/upgrade.py` splits it."""

import os
import sqlite3
from contextlib import closing

from agentuser.protocol.operations import AuditLine
from agentuser.store import database

_AGENTS = "agent IN (SELECT uid FROM main.uids WHERE owner = :owner)"
_REVIEWS = "review IN (SELECT id FROM main.reviews WHERE owner = :owner)"


class Format1State:
    def __init__(self, path: str) -> None:
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None)
        self.is_emptied = database.format_of(self._db, path) > 1
        if not self.is_emptied:
            self._db.executescript(
                "SELECT 1 FROM uids, agents, audit LIMIT 0; PRAGMA secure_delete=ON; PRAGMA temp_store=MEMORY"
            )

    def owners(self) -> list[int]:
        tables = ("uids", "secrets", "credentials", "audit", "traffic")
        sql = " UNION ".join(f"SELECT owner FROM {table}" for table in tables)
        return [owner for (owner,) in self._db.execute(sql)]

    def uids(self, owner: int) -> list[int]:
        return [
            uid for (uid,) in self._db.execute("SELECT uid FROM uids WHERE owner = ? ORDER BY uid", [owner])
        ]

    def accounts(self, owner: int) -> dict[int, str]:
        return dict(self._db.execute("SELECT uid, user FROM agents WHERE owner = ?", [owner]))

    def audit(self, owner: int) -> list[AuditLine]:
        sql = "SELECT id, time, actor, agent, action, detail, result FROM audit WHERE owner = ? ORDER BY id"
        return [AuditLine._make(map(database.as_text, row)) for row in self._db.execute(sql, [owner])]

    def export(self, owner: int, path: str) -> None:
        """Write the owner's rows to a new file of format 2."""
        _create_format_2(path)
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
        db.execute("COMMIT")
        db.execute("DETACH new")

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


def _create_format_2(path: str) -> None:
    """Not the newest format, so that the rows go through every later migration when the file is opened."""
    os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    with closing(sqlite3.connect(path, isolation_level=None)) as new:
        new.executescript(
            f"""PRAGMA auto_vacuum=FULL; PRAGMA application_id={database.APPLICATION_ID};
            BEGIN; {"".join(database.schema()[2])} PRAGMA user_version=2; COMMIT; PRAGMA journal_mode=WAL"""
        )
