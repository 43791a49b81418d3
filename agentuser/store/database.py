"""An owner's state file, which only the service's own uid can open: opening, migrating and querying it."""

import functools
import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux.fsuid import AsService

APPLICATION_ID = 0x61677573
_SCHEMA = __file__.rpartition("/")[0] + "/schema"
VERSION = max(map(int, os.listdir(_SCHEMA)))
_FIRST = 2  # format 1 was one file for all owners; see format1.py
_PATIENCE = 60
_RESERVE_SIZE, _RESERVE_PIECE = 4 << 20, 1 << 20


class Store:
    """Connects on first use. Close it before a fork whose child queries: SQLite's locks do not survive one.

    Each statement commits by itself, unless it runs inside `with store:`. File names that are not
    UTF-8 go in as blobs and come back from `rows` as the same strings; `raw_rows` keeps blobs.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        self._depth = 0
        self._sync = "FULL"

    def raw_rows(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        return self._execute(sql, values).fetchall()

    def rows(self, sql: str, *values: Any) -> list[tuple[Any, ...]]:
        return [
            tuple(map(as_text, row)) if bytes in map(type, row) else row for row in self._execute(sql, values)
        ]

    def value(self, sql: str, *values: Any) -> Any:
        """The first column of the first row, or None."""
        rows = self.rows(sql, *values)
        return rows[0][0] if rows else None

    def change(self, sql: str, *values: Any) -> int:
        """Run a statement; the number of rows that it changed."""
        return self._execute(sql, values).rowcount

    def change_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        with self, AsService():
            self._open().executemany(sql, ([_bindable(item) for item in row] for row in rows))

    def insert(self, table: str, **columns: Any) -> int:
        """The new row's id. Table and column names come from our code alone."""
        sql = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({', '.join('?' * len(columns))})"
        return self._execute(sql, tuple(columns.values())).lastrowid or 0

    def __enter__(self) -> None:
        if not self._depth:
            self._execute("BEGIN IMMEDIATE")
        self._depth += 1

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._depth -= 1
        if not self._depth and self._open().in_transaction:
            self._execute("ROLLBACK" if kind else "COMMIT")

    @contextmanager
    def without_waiting(self) -> Iterator[None]:
        """A write fails at once, where it would wait for another's."""
        self._execute("PRAGMA busy_timeout=0")
        try:
            yield
        finally:
            self._execute(f"PRAGMA busy_timeout={_PATIENCE * 1000}")

    def stop_syncing(self) -> None:
        """For a process that must not wait for the disk. A power cut may then lose its last writes."""
        self._sync = "NORMAL"
        if self._connection is not None:
            self._execute("PRAGMA synchronous=NORMAL")

    def close(self) -> None:
        if self._connection is not None:
            with AsService():
                self._connection.close()
            self._connection = None

    def _execute(self, sql: str, values: Sequence[Any] = ()) -> sqlite3.Cursor:
        with AsService():  # SQLite opens its other files when it likes
            return self._open().execute(sql, [_bindable(item) for item in values])

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            self._connection = _connect(self.path)
            self._connection.execute(f"PRAGMA synchronous={self._sync}")
        return self._connection


def keep_reserve(store: Store) -> None:
    """Set disk space aside. Agents' homes share the state's disk, and it takes room to destroy an agent."""
    with AsService():
        if _free_space() > 2 * _RESERVE_SIZE:
            with open(_reserve(store), "ab") as file:
                if file.tell() < _RESERVE_SIZE:
                    os.posix_fallocate(file.fileno(), 0, _RESERVE_SIZE)


def use_reserve(store: Store) -> None:
    """On a full disk, where SQLite cannot even read, free a piece of the reserve for this command."""
    with AsService(), suppress(FileNotFoundError):
        if _free_space() < _RESERVE_PIECE:
            os.truncate(_reserve(store), max(os.path.getsize(_reserve(store)) - _RESERVE_PIECE, 0))


def drop_reserve(store: Store) -> None:
    """For when the owner's last agent is gone."""
    with AsService(), suppress(FileNotFoundError):
        os.unlink(_reserve(store))


def _reserve(store: Store) -> str:
    return os.path.dirname(store.path) + "/reserve"


def _free_space() -> int:
    disk = os.statvfs(layout.STATE_DIR)
    return disk.f_bavail * disk.f_frsize


def is_busy(error: sqlite3.Error) -> bool:
    return str(getattr(error, "sqlite_errorname", "")).startswith("SQLITE_BUSY")


def explain(error: sqlite3.Error, path: str) -> Error:
    name = getattr(error, "sqlite_errorname", "")
    if name in ("SQLITE_NOTADB", "SQLITE_ERROR") or name.startswith("SQLITE_CORRUPT"):
        return _damaged(path, str(error))
    if is_busy(error):
        return Error(f"the state file {path} stayed locked", "try again")
    return Error(
        f"cannot write the state file {path}: {error}",
        "check that its disk is not full; if an agent has filled it, stop it, then reset or destroy it",
    )


def _damaged(path: str, reason: str) -> Error:
    return Error(
        f"the state file {path} is damaged ({reason}); it was left as it is",
        "restore it from a backup, or rebuild it with sqlite3's .recover",
    )


def as_text(item: Any) -> Any:
    return os.fsdecode(item) if type(item) is bytes else item


def _bindable(value: Any) -> Any:
    if type(value) is str and not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            return os.fsencode(value)
    return value


def format_of(connection: sqlite3.Connection, path: str) -> int:
    version: int = connection.execute("PRAGMA user_version").fetchone()[0]
    if connection.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
        raise _damaged(path, "it holds no agentuser state")
    if version > VERSION:
        raise Error(
            f"the state file {path} has format {version}, from a newer agentuser; it was left as it is",
            "upgrade agentuser",
        )
    return version


def _connect(path: str) -> sqlite3.Connection:
    if not os.path.exists(path):
        _create(path)
    connection = sqlite3.connect(path, timeout=_PATIENCE, isolation_level=None)
    try:
        if format_of(connection, path) < VERSION:
            _migrate(connection)
        connection.executescript("PRAGMA foreign_keys=ON; PRAGMA secure_delete=ON; PRAGMA temp_store=MEMORY")
    except BaseException:
        connection.close()
        raise
    return connection


def _create(path: str) -> None:
    """The file appears whole or not at all, so an empty one is a damaged one and never a fresh start."""
    draft = f"{path}.{os.urandom(6).hex()}"
    os.close(os.open(draft, os.O_CREAT | os.O_EXCL, 0o600))
    try:
        connection = sqlite3.connect(draft, isolation_level=None)
        connection.execute("PRAGMA auto_vacuum=FULL")  # what a destroyed agent held goes back to the disk
        connection.execute(f"PRAGMA application_id={APPLICATION_ID}")
        _migrate(connection)
        connection.execute("PRAGMA journal_mode=WAL")
        connection.close()
        os.link(draft, path)
    except FileExistsError:
        pass
    finally:
        os.unlink(draft)


@functools.cache
def schema() -> dict[int, list[str]]:
    """For each format, the statements in schema/N/*.sql that lead to it."""
    statements: dict[int, list[str]] = {}
    for version in range(_FIRST, VERSION + 1):
        for name in sorted(os.listdir(f"{_SCHEMA}/{version}")):
            statement = ""
            with open(f"{_SCHEMA}/{version}/{name}") as lines:
                for line in lines:
                    statement += line
                    if sqlite3.complete_statement(statement):
                        statements.setdefault(version, []).append(statement)
                        statement = ""
    return statements


def _migrate(connection: sqlite3.Connection) -> None:
    """Through each format that the file lacks, all in one transaction."""
    connection.execute("BEGIN IMMEDIATE")
    found = connection.execute("PRAGMA user_version").fetchone()[0]
    for version, statements in schema().items():
        for statement in statements if version > found else ():
            connection.execute(statement)
    connection.execute(f"PRAGMA user_version={VERSION}")
    connection.execute("COMMIT")
