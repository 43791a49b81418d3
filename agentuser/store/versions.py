"""The owner's versions of protected files, in the state file. No agent can write this record."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from agentuser.store.database import Store

DISK = ""  # a source that is not a repository
TRACKED = ""  # a digest that says only that git has the path

_ON_DISK = 20  # versions of each path
_MAX_KEPT = 32 << 20  # bytes, for all files
_UNGRANTED = """NOT EXISTS (SELECT 1 FROM grants g
    WHERE instr(CAST({0}.path || '/' AS BLOB), CAST(g.path || '/' AS BLOB)) = 1)"""


class RepositoryRow(NamedTuple):
    identity: str
    stamp: str  # the fingerprint of its refs
    tips: str  # the commits that have been accounted for, with all before them
    exposed: bool  # an agent could write it since


class KeptFile(NamedTuple):
    """The owner's version of a protected file, to put back when an agent's version is set aside."""

    path: str
    identity: str
    is_own: bool  # not in a clone that an agent made
    mode: int
    content: bytes | None


class PendingDisarm(NamedTuple):
    """An agent's version of a protected file that could not be set aside yet, as on a full disk."""

    path: str
    agent: int
    identity: str

    @property
    def explained(self) -> tuple[str, str]:
        """A message and a hint."""
        message = f"the agent's {self.path} is not set aside yet, and until then your programs cannot read it"
        return message, "free space on its disk, then run `agentuser gc`"


def repository(store: Store, identity: str) -> RepositoryRow | None:
    rows = store.rows("SELECT * FROM repositories WHERE identity = ?", identity)
    return RepositoryRow(*rows[0]) if rows else None


def set_repositories(store: Store, rows: Collection[RepositoryRow]) -> None:
    if rows:
        store.change_many("INSERT OR REPLACE INTO repositories VALUES (?, ?, ?, ?)", rows)


def add(store: Store, source: str, versions: Iterable[tuple[str, str]], passes: bool = True) -> None:
    """Each is a path and a digest. One that is recorded already keeps its `passes`."""
    rows = ((path, source, digest, passes) for path, digest in versions)
    store.change_many("INSERT OR IGNORE INTO versions VALUES (?, ?, ?, ?)", rows)


def add_from_disk(store: Store, versions: Collection[tuple[str, str]]) -> None:
    latest = (
        f"SELECT rowid FROM versions WHERE (path, source) = (?1, '') ORDER BY rowid DESC LIMIT {_ON_DISK}"
    )
    old = f"DELETE FROM versions WHERE (path, source) = (?1, '') AND rowid NOT IN ({latest})"
    with store:
        add(store, DISK, versions)
        store.change_many(old, ((path,) for path, _ in versions))


def passing(store: Store, path: str, sources: Collection[str]) -> set[str]:
    rows = store.rows("SELECT source, digest FROM versions WHERE path = ? AND passes", path)
    return {digest for source, digest in rows if source in sources}


def tracked(store: Store, sources: Iterable[str]) -> set[str]:
    sql = "SELECT DISTINCT path FROM versions WHERE source = ? AND passes"
    return {path for source in sources for (path,) in store.rows(sql, source)}


def made_inodes(store: Store) -> set[int]:
    """The `inode_key` of each repository and git file that an agent made."""
    return {inode for (inode,) in store.raw_rows("SELECT inode FROM made")}


def is_made(store: Store, identity: str) -> bool:
    return bool(store.value("SELECT 1 FROM made WHERE (inode, identity) = (?, ?)", *_made_key(identity)))


def add_made(store: Store, identity: str) -> None:
    store.change("INSERT OR IGNORE INTO made VALUES (?, ?)", *_made_key(identity))


def inode_key(inode: int) -> int:
    """An inode number that fits SQLite's signed integers."""
    return inode & (1 << 63) - 1


def _made_key(identity: str) -> tuple[int, str]:
    return inode_key(int(identity.partition(":")[0])), identity


def kept_files(store: Store) -> list[KeptFile]:
    """Without their content."""
    return [KeptFile(*row) for row in store.rows("SELECT path, identity, is_own, mode, NULL FROM kept")]


def is_in_a_clone(store: Store, path: str) -> bool:
    return bool(store.value("SELECT 1 FROM kept WHERE path = ? AND NOT is_own", path))


def kept_content(store: Store, path: str) -> tuple[bytes, int] | None:
    rows = store.raw_rows("SELECT content, mode FROM kept WHERE path = ? AND content IS NOT NULL", path)
    return (rows[0][0], rows[0][1]) if rows else None


def keep(store: Store, files: Iterable[KeptFile]) -> None:
    room = _MAX_KEPT - store.value("SELECT total(length(content)) FROM kept")
    for file in files:
        room -= len(file.content or b"")
        row = file if room > 0 else file._replace(content=None)
        same = "(path, identity, is_own, mode) = (?, ?, ?, ?) AND content IS ?"
        if not store.value(f"SELECT 1 FROM kept WHERE {same}", *row):
            store.change("INSERT OR REPLACE INTO kept VALUES (?, ?, ?, ?, ?)", *row)


def forget_kept(store: Store, paths: Iterable[str]) -> None:
    sql = "DELETE FROM kept WHERE path = ? AND path NOT IN (SELECT path FROM stuck)"
    store.change_many(sql, ((path,) for path in paths))


def forget_ungranted(store: Store) -> None:
    store.change(f"DELETE FROM versions WHERE source = '' AND {_UNGRANTED.format('versions')}")
    store.change(
        f"DELETE FROM kept WHERE path NOT IN (SELECT path FROM stuck) AND {_UNGRANTED.format('kept')}"
    )


def stuck(store: Store) -> list[PendingDisarm]:
    return [PendingDisarm(*row) for row in store.rows("SELECT * FROM stuck")]


def add_stuck(store: Store, rows: Iterable[PendingDisarm]) -> None:
    store.change_many("INSERT OR REPLACE INTO stuck VALUES (?, ?, ?)", rows)


def forget_stuck(store: Store, path: str) -> None:
    store.change("DELETE FROM stuck WHERE path = ?", path)
