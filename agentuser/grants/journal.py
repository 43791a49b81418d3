"""What ACLs alone cannot remember: baselines that cannot be derived, and the looks of replaced files."""

import os
from collections.abc import Callable

from agentuser.linux import files
from agentuser.model import acl
from agentuser.model.acl import Acl
from agentuser.store.database import Store

_BATCH = 200
_INODE = "(owner, inode, is_default, identity) = (?, ?, ?, ?)"


class Baselines:
    """A baseline is on disk before the ACL that hides it is written. Writes wait, to share one commit."""

    def __init__(self, store: Store, owner: int) -> None:
        self.store = store
        self.owner = owner
        self.inodes = {row[0] for row in store.raw_rows("SELECT inode FROM baselines WHERE owner = ?", owner)}
        self._rows: list[tuple[int, int, bool, bytes, str, bytes]] = []
        self._waiting: list[tuple[int, Callable[[int], bool], tuple[int, int, bool, str, bytes]]] = []

    @staticmethod
    def key(inode: int) -> int:
        return inode & (1 << 63) - 1

    def find(self, fd: int, inode: int, is_default: bool, current: Acl) -> tuple[Acl | None] | None:
        """The journalled baseline in a tuple, since "no default ACL" is a baseline too."""
        if self.key(inode) not in self.inodes:
            return None
        sql = f"SELECT written, baseline FROM baselines WHERE {_INODE}"
        rows = self.store.raw_rows(sql, self.owner, self.key(inode), is_default, files.identity(fd))
        for raw, baseline in sorted(rows, key=lambda row: row[0] != acl.encode(current)):
            if acl.same_entries(written := acl.decode(raw), current):
                return (acl.carry_chmod(acl.decode(baseline), written, current) if baseline else None,)
        return None

    def keep(
        self,
        fd: int,
        inode: int,
        is_default: bool,
        change: tuple[Acl | None, Acl | None],
        write: Callable[[int], bool],
    ) -> None:
        """Journal a change from a baseline to a target, then call `write`, which says whether it worked."""
        baseline, target = (acl.encode(value) if value else b"" for value in change)
        key, identity = self.key(inode), files.lasting_identity(fd)
        if baseline != target:
            self.inodes.add(key)
            self._rows.append((self.owner, key, is_default, target, identity, baseline))
        self._waiting.append((os.dup(fd), write, (self.owner, key, is_default, identity, target)))
        if len(self._waiting) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        rows, waiting = self._rows, self._waiting
        self._rows, self._waiting = [], []
        try:
            if rows:
                self.store.change_many("INSERT OR REPLACE INTO baselines VALUES (?, ?, ?, ?, ?, ?)", rows)
            if done := [key for fd, write, key in waiting if write(fd)]:
                self.store.change_many(f"DELETE FROM baselines WHERE {_INODE} AND written != ?", done)
        finally:
            for fd, _, _ in waiting:
                os.close(fd)


class Originals:
    """The group and baseline of each writable file that a fresh one in its folder would not get."""

    def __init__(self, store: Store, owner: int) -> None:
        self.store = store
        self.owner = owner
        self._folders = {
            row[0] for row in store.rows("SELECT DISTINCT folder FROM originals WHERE owner = ?", owner)
        }
        self._changes: list[tuple[str, str, tuple[int, bytes] | None]] = []

    def of(self, folder: str) -> dict[str, tuple[int, bytes]]:
        if folder not in self._folders:
            return {}
        rows = self.store.raw_rows(
            "SELECT name, gid, acl FROM originals WHERE owner = ? AND folder = ?", self.owner, folder
        )
        return {os.fsdecode(name): (gid, raw) for name, gid, raw in rows}

    def set(self, folder: str, name: str, original: tuple[int, bytes] | None) -> None:
        self._changes.append((folder, name, original))
        if len(self._changes) >= 50 * _BATCH:
            self.flush()

    def flush(self) -> None:
        changes, self._changes = self._changes, []
        if changes:
            with self.store:
                gone = [(self.owner, folder, name) for folder, name, original in changes if not original]
                kept = [
                    (self.owner, folder, name, *original) for folder, name, original in changes if original
                ]
                self.store.change_many("DELETE FROM originals WHERE (owner, folder, name) = (?, ?, ?)", gone)
                self.store.change_many("INSERT OR REPLACE INTO originals VALUES (?, ?, ?, ?, ?)", kept)


def forget(store: Store, owner: int) -> None:
    """For when the owner's last grant is gone: only deleted files can still have rows."""
    with store:
        store.change("DELETE FROM baselines WHERE owner = ?", owner)
        store.change("DELETE FROM originals WHERE owner = ?", owner)
