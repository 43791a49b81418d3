"""A checkpoint's journal: the versions that paths had during the session, and who made each.

The session's recorder appends to it, and puts the contents into a pack beside it.
"""

import marshal
import os
from typing import NamedTuple

from agentuser.copies.store import snapshot_store, snapshots
from agentuser.copies.store.snapshot_store import Pack, SnapshotStore
from agentuser.copies.store.snapshots import Fields
from agentuser.store.copies import Checkpoint

# Who changed a path since its last version. Journals store these bits, so they must stay as they are.
INSIDE, OUTSIDE, UNKNOWN = 1, 2, 4  # the session, anybody else, and one of the two
AUTHORS = INSIDE | OUTSIDE | UNKNOWN
SETS_MODE = 8  # by a chmod, or by putting another inode there. Otherwise a new mode is the owner's doing
AMENDS = 16  # without an author: this is the version before, stored late or in a fresh inode
HANDBACK = 32  # the supervisor did it for the agent, once the session was over

MAX_SIZE = 64 << 20

Noted = tuple[int, Fields | None]  # those bits, and the entry: None if it is gone, and () if it is not kept


class JournalRecord(NamedTuple):
    moment: float  # of the session's first change in it, or else of its writing
    last: float  # of the session's last change in it, or 0
    moved_away: dict[str, int]  # folders, with who moved each
    folders: dict[str, bytes]  # each a marshalled dict of `Noted` by name, which takes little memory

    def noted(self, folder: str) -> dict[str, Noted]:
        found: dict[str, Noted] = marshal.loads(self.folders[folder]) if folder in self.folders else {}
        return found


def fresh_names() -> list[str]:
    """For a checkpoint's row. Neither file is made until something changes."""
    name = snapshot_store.fresh_name("steps")
    return [name, _pack_name(name)]


def name_of(row: Checkpoint) -> str:
    """Empty where all changes count as the session's: an undo's, an accept's and an earlier version's."""
    return next((name for name in row.packs.split() if name.endswith(".steps")), "")


def pack_of(storage: SnapshotStore, row: Checkpoint, create: bool = False) -> Pack:
    try:
        return Pack(storage, _pack_name(name_of(row)), create)
    except FileNotFoundError:
        return Pack(None)


def read(storage: SnapshotStore, row: Checkpoint, most: int | None = None) -> list[JournalRecord]:
    """Up to the first record that is damaged or cut short."""
    records: list[JournalRecord] = []
    try:
        with open(storage.open(name_of(row)), "rb", closefd=False) as file:
            while len(records) != most:
                records.append(JournalRecord(*snapshots.read_part(file)))
    except snapshots.DAMAGE:
        pass
    return records


class JournalWriter:
    def __init__(self, storage: SnapshotStore, row: Checkpoint) -> None:
        self._fd = storage.open(name_of(row), os.O_WRONLY | os.O_CREAT)
        self._size = self.count = 0

    def append(self, record: JournalRecord) -> bool:
        """False once it is full. Raises OSError if the disk is."""
        raw = snapshots.framed(tuple(record))
        if self._size + len(raw) > MAX_SIZE:
            return False
        snapshot_store.write_all(self._fd, raw, self._size)
        self._size, self.count = self._size + len(raw), self.count + 1
        return True


def _pack_name(journal: str) -> str:
    return journal.removesuffix(".steps") + ".pack"
