"""A tree as it was at one moment. Paths are relative to its top, which is the empty path."""

import itertools
import marshal
import os
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO, Final, NamedTuple

from agentuser.copies.store import snapshot_store
from agentuser.copies.store.snapshot_store import Pack, SnapshotStore
from agentuser.copies.store.tree_paths import join, upwards
from agentuser.errors import Error

# Why something is left out. Snapshots store these strings, so they must stay as they are.
CLOSED = "closed"
BUILD_DIR = "dependencies or build output"
LARGE = "very large"
UNREADABLE = "unreadable"
MOUNT = "another mount"
TOO_DEEP = "nested too deeply"
OVER_BUDGET = "over the budget"

OWN = ""  # in a folder's entries, the name of the folder itself
_FORMAT = 1
_CACHED = 64
_BATCH = 500


class FileEntry(NamedTuple):
    mode: int  # without any agent's ACL entries; 0 for what was not looked at
    size: int = 0
    mtime: int = 0
    stamp: int = 0  # changes whenever the inode does; 0 if it was too fresh to tell
    offset: int = -1  # of a file's content in the pack
    text: str = ""  # a symlink's target, or why it is left out
    gid: int = -1
    acl: bytes = b""  # the owner's own
    default: bytes = b""

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def left_out(self) -> str:
        return "" if self.is_link else self.text


# A folder's record is a plain tuple, since marshal stores no other kind. These are its positions:
STAMP: Final = 0  # the folder's, or 0 if the next scan must look at each entry again
FILES: Final = 1  # the names of all that it holds but folders, joined by "/"
CTIMES: Final = 2  # the sum of their ctimes
SIZE: Final = 3  # the sum of the sizes of those whose content is kept
SUBFOLDERS: Final = 4  # their names
ENTRIES: Final = 5  # each FileEntry by its name. They stay marshalled, which takes a fifth of the memory
FolderRecord = tuple[int, str, int, int, tuple[str, ...], bytes]


def folder_record(
    entries: dict[str, tuple[Any, ...]],
    subfolders: tuple[str, ...] = (),
    stamp: int = 0,
    ctimes: int = 0,
    size: int = 0,
) -> FolderRecord:
    """`entries` are FileEntry's fields as plain tuples, with the folder's own under OWN."""
    packed = marshal.dumps(entries, 2)  # later versions give different bytes for equal values
    return stamp, "/".join(filter(None, entries)), ctimes, size, subfolders, packed


class Snapshot:
    def __init__(self, pack: Pack, only: str = "") -> None:
        self.pack = pack
        self.only = only  # for a grant on one file: its name. The top is then the folder that holds it
        self.name = ""  # once it is saved
        self.folders: dict[str, FolderRecord] = {}
        self.repositories: list[str] = []  # git folders
        self._unpacked: dict[str, dict[str, FileEntry]] = {}

    @property
    def size(self) -> int:
        return sum(record[SIZE] for record in self.folders.values())

    @property
    def count(self) -> int:
        return sum(record[FILES].count("/") + 2 for record in self.folders.values())

    def copy(self) -> "Snapshot":
        """One that can be changed apart from this one."""
        other = Snapshot(self.pack, self.only)
        other.name, other.repositories, other.folders = self.name, self.repositories, dict(self.folders)
        return other

    def entries(self, folder: str) -> dict[str, FileEntry]:
        """The folder's own, and those of all in it but subfolders."""
        if folder not in self._unpacked:
            if len(self._unpacked) > _CACHED:
                self._unpacked.clear()
            raw = marshal.loads(self.folders[folder][ENTRIES]) if folder in self.folders else {}
            self._unpacked[folder] = {name: FileEntry(*fields) for name, fields in raw.items()}
        return self._unpacked[folder]

    def get(self, path: str, is_folder: bool = False) -> FileEntry | None:
        folder, _, name = (path, "", OWN) if is_folder else path.rpartition("/")
        return self.entries(folder).get(name)

    def holds(self, folder: str, name: str) -> bool:
        """Whether the folder has a file or a subfolder of that name."""
        return name in self.entries(folder) or join(folder, name) in self.folders

    def put(self, path: str, is_folder: bool, entry: FileEntry | None) -> None:
        folder, _, name = (path, "", OWN) if is_folder else path.rpartition("/")
        entries, self.name = self.entries(folder), ""
        if entry is None:
            entries.pop(name, None)
        else:
            entries[name] = entry
        if entries:
            size = sum(one.size for one in entries.values())
            plain = {key: tuple(one) for key, one in entries.items()}
            subfolders = self.folders[folder][SUBFOLDERS] if folder in self.folders else ()
            self.folders[folder] = folder_record(plain, subfolders, size=size)
        else:
            self.folders.pop(folder, None)

    def hidden(self, path: str) -> str:
        """Why a folder on the way to the path, or the path itself, was not looked into."""
        found = (self.get(above, True) for above in upwards(path))
        return next((entry.text for entry in found if entry and not entry.mode), "")

    def left_out(self) -> Iterator[tuple[str, str]]:
        """Each path that is left out, and why."""
        for folder in sorted(self.folders):
            record = self.folders[folder]
            if not (record[STAMP] and record[FILES]):  # a folder with a stamp and files has left nothing out
                for name, entry in self.entries(folder).items():
                    if entry.left_out:
                        yield join(folder, name), entry.left_out

    def chunks(self, entry: FileEntry) -> Iterator[bytes]:
        return snapshot_store.chunks(self.pack.fd, entry.offset, entry.size)

    def read(self, entry: FileEntry | None, most: int) -> bytes | None:
        """None unless it is a file whose content was kept, of at most that size."""
        if entry is None or not entry.is_file or entry.offset < 0 or entry.size > most:
            return None
        return b"".join(self.chunks(entry))

    def save(self, storage: SnapshotStore, durably: bool = False) -> None:
        name = self.name or snapshot_store.fresh_name("list")
        fd = storage.open(name, os.O_WRONLY | os.O_CREAT)
        if not self.name:
            head = (_FORMAT, self.pack.name, self.pack.end, self.only, self.repositories, len(self.folders))
            try:
                with open(fd, "wb", closefd=False) as file:
                    parts: Iterator[Any] = itertools.chain([head], _batches(self.folders))
                    for part in parts:
                        raw = marshal.dumps(part, 2)
                        file.writelines((len(raw).to_bytes(8, "big"), raw))
            except OSError:
                storage.remove(name)
                raise
        self.name = name
        for handle in (self.pack.fd, fd, storage.fd) if durably else ():
            os.fsync(handle)


def _batches(folders: dict[str, FolderRecord]) -> Iterator[dict[str, FolderRecord]]:
    """A snapshot is written in parts, so that it is never in memory twice."""
    items = iter(folders.items())
    while batch := dict(itertools.islice(items, _BATCH)):
        yield batch


def _read_part(file: BinaryIO) -> Any:
    return marshal.loads(file.read(int.from_bytes(file.read(8), "big")))


def load(storage: SnapshotStore, name: str, beside: Snapshot | None = None) -> Snapshot:
    """Read a saved snapshot. To save memory, it shares its pack and its equal folders with `beside`."""
    if beside and beside.name == name:
        return beside
    try:
        with open(storage.open(name), "rb", closefd=False) as file:
            version, pack_name, end, only, repositories, count = _read_part(file)
            folders: dict[str, FolderRecord] = {}
            known = beside.folders if beside else {}
            while len(folders) < count:
                for path, record in dict(_read_part(file)).items():
                    folders[path] = known[path] if known.get(path) == record else record
        pack = beside.pack if beside and beside.pack.name == pack_name else Pack(storage, pack_name)
        if version != _FORMAT or pack.end < end:
            raise ValueError
    except (FileNotFoundError, EOFError, ValueError, TypeError, OverflowError, MemoryError):
        raise Error(
            f"the copy {storage.path}/{name} is gone or damaged, as after a power cut",
            "see `agentuser checkpoints` for an earlier one",
        ) from None
    snapshot = Snapshot(pack, only)
    snapshot.name, snapshot.repositories, snapshot.folders = name, repositories, folders
    return snapshot
