"""What ACLs cannot remember: baselines that cannot be derived, and the modes of files that get replaced."""

import os
from collections.abc import Callable

from agentuser.linux import inodes
from agentuser.model import acl
from agentuser.model.acl import Acl
from agentuser.store import journal
from agentuser.store.database import Store
from agentuser.store.journal import Written

_BATCH = 200


class Baselines:
    """A baseline is on disk before the ACL that hides it is written. Writes wait, to share one commit."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.inodes = journal.baseline_inodes(store)
        self._rows: list[tuple[Written, bytes]] = []
        self._waiting: list[tuple[int, Callable[[int], bool], Written]] = []

    @staticmethod
    def key(inode: int) -> int:
        return inode & (1 << 63) - 1

    def find(self, fd: int, inode: int, is_default: bool, current: Acl) -> tuple[Acl | None] | None:
        """The journalled baseline in a tuple, since "no default ACL" is a baseline too."""
        if self.key(inode) not in self.inodes:
            return None
        rows = journal.baselines(self.store, self.key(inode), is_default, inodes.identity(fd))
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
        written = Written(self.key(inode), is_default, inodes.lasting_identity(fd), target)
        if baseline != target:
            self.inodes.add(written.inode)
            self._rows.append((written, baseline))
        self._waiting.append((os.dup(fd), write, written))
        if len(self._waiting) >= _BATCH:
            self.flush()

    def flush(self) -> None:
        rows, waiting = self._rows, self._waiting
        self._rows, self._waiting = [], []
        try:
            if rows:
                journal.add_baselines(self.store, rows)
            if done := [written for fd, write, written in waiting if write(fd)]:
                journal.drop_superseded(self.store, done)
        finally:
            for fd, _, _ in waiting:
                os.close(fd)


class Originals:
    """The group and baseline of each writable file that a fresh one in its folder would not get."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._folders = journal.original_folders(store)
        self._changes: list[tuple[str, str, tuple[int, bytes] | None]] = []

    def of(self, folder: str) -> dict[str, tuple[int, bytes]]:
        return journal.originals(self.store, folder) if folder in self._folders else {}

    def set(self, folder: str, name: str, original: tuple[int, bytes] | None) -> None:
        self._changes.append((folder, name, original))
        if len(self._changes) >= 50 * _BATCH:
            self.flush()

    def flush(self) -> None:
        changes, self._changes = self._changes, []
        if changes:
            journal.set_originals(self.store, changes)
