"""A tree as it was at one moment. Paths are relative to its top, which is the empty path."""

import itertools
import marshal
import os
import stat
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, Final, NamedTuple

from agentuser.copies.store import snapshot_store
from agentuser.copies.store.snapshot_store import CHUNK, Extents, Pack, SnapshotStore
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
TORN = "it changed while it was copied"

OWN = ""  # in a folder's entries, the name of the folder itself
PACK_SHIFT = 56  # the bits of an offset above these say which of a snapshot's `more_packs` it is in, from 1

_FORMAT = 2  # the first had no digests
_CACHED = 64
_BATCH = 500

Attributes = tuple[tuple[str, bytes], ...]
Fields = tuple[Any, ...]  # those of a FileEntry, without the defaults at its end


class Damaged(Error):
    """A saved snapshot cannot be read."""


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
    digest: int = -1  # the CRC-32 of what the pack holds of it
    inode: int = 0  # its number, if it has several names
    xattrs: Attributes = ()
    extents: Extents | None = None  # if it has holes. The pack then holds only these parts, end to end

    def fields(self) -> Fields:
        count = len(self)
        while count > 1 and self[count - 1] == _DEFAULTS[count - 1]:
            count -= 1
        return self[:count]

    @property
    def stored_size(self) -> int:
        if self.offset < 0:
            return 0
        return self.size if self.extents is None else sum(length for _, length in self.extents)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    @property
    def left_out(self) -> str:
        return "" if self.is_link else self.text


_DEFAULTS = FileEntry(0)
_STAMP_FIELD = FileEntry._fields.index("stamp")

# A folder's record is a plain tuple, since marshal stores no other kind. These are its positions:
STAMP: Final = 0  # the folder's, or 0 if the next scan must look at each entry again
FILES: Final = 1  # the names of all that it holds but folders, joined by "/"
CTIMES: Final = 2  # the sum of their ctimes
SIZE: Final = 3  # the sum of the sizes of those whose content is kept
SUBFOLDERS: Final = 4  # their names
ENTRIES: Final = 5  # each FileEntry by its name. They stay marshalled, which takes a fifth of the memory
FolderRecord = tuple[int, str, int, int, tuple[str, ...], bytes]


def folder_record(
    entries: dict[str, Fields],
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
        self.more_packs: tuple[Pack, ...] = ()  # only in one that is worked out from others, and never saved
        self.sample: tuple[int, int] | None = (
            None  # where its pack ended when it was saved, and `Pack.sample`
        )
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
        other.more_packs = self.more_packs
        return other

    def can_be_built_on(self) -> bool:
        """For a saved one: whether it has digests, and its pack shows no sign of damage."""
        return bool(
            self.sample and self.pack.sample(self.sample[0]) == self.sample[1] and not self.pack.is_damaged()
        )

    def fields(self, folder: str) -> dict[str, Fields]:
        """As `entries`, but quicker, and for the caller to keep."""
        found: dict[str, Fields] = (
            marshal.loads(self.folders[folder][ENTRIES]) if folder in self.folders else {}
        )
        return found

    def is_alike(self, other: "Snapshot") -> bool:
        """Whether they differ at most in their stamps, all of which a grant or a revoke moves."""
        return other is self or (
            self.folders.keys() == other.folders.keys()
            and all(
                record[ENTRIES] == other.folders[folder][ENTRIES]
                or self._unstamped(folder) == other._unstamped(folder)
                for folder, record in self.folders.items()
            )
        )

    def _unstamped(self, folder: str) -> dict[str, Fields]:
        return {
            name: one[:_STAMP_FIELD] + one[_STAMP_FIELD + 1 :] for name, one in self.fields(folder).items()
        }

    def entries(self, folder: str) -> dict[str, FileEntry]:
        """The folder's own, and those of all in it but subfolders."""
        if folder not in self._unpacked:
            if len(self._unpacked) > _CACHED:
                self._unpacked.clear()
            self._unpacked[folder] = {
                name: FileEntry(*fields) for name, fields in self.fields(folder).items()
            }
        return self._unpacked[folder]

    def get(self, path: str, is_folder: bool = False) -> FileEntry | None:
        folder, _, name = (path, "", OWN) if is_folder else path.rpartition("/")
        return self.entries(folder).get(name)

    def holds(self, folder: str, name: str) -> bool:
        """Whether the folder has a file or a subfolder of that name."""
        return name in self.entries(folder) or join(folder, name) in self.folders

    def put(self, path: str, is_folder: bool, entry: FileEntry | None) -> None:
        folder, _, name = (path, "", OWN) if is_folder else path.rpartition("/")
        self.update(folder, {name: entry})

    def update(self, folder: str, changed: Mapping[str, FileEntry | None]) -> None:
        entries, self.name = self.entries(folder), ""
        for name, entry in changed.items():
            if entry is None:
                entries.pop(name, None)
            else:
                entries[name] = entry
        if entries:
            size = sum(one.stored_size for one in entries.values())
            plain = {key: one.fields() for key, one in entries.items()}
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

    def locate(self, entry: FileEntry) -> tuple[Pack, int]:
        """Where a kept content is."""
        number, offset = divmod(entry.offset, 1 << PACK_SHIFT)
        return self.more_packs[number - 1] if number else self.pack, offset

    def stored(self, entry: FileEntry) -> Iterator[bytes]:
        """What the pack holds of a file, which lacks its holes."""
        pack, offset = self.locate(entry)
        return snapshot_store.chunks(pack.fd, offset, entry.stored_size)

    def chunks(self, entry: FileEntry) -> Iterator[bytes]:
        """A file's content, unchecked, in pieces of the same size whether or not it has holes."""
        if entry.extents is None:
            yield from self.stored(entry)
            return
        pack, offset = self.locate(entry)
        for at in range(0, entry.size, CHUNK):
            chunk, place = bytearray(min(CHUNK, entry.size - at)), offset
            for start, length in entry.extents:
                first, last = max(start, at), min(start + length, at + CHUNK)
                if first < last:
                    chunk[first - at : last - at] = os.pread(pack.fd, last - first, place + first - start)
                place += length
            yield bytes(chunk)

    def start_of(self, entry: FileEntry | None, size: int = 16) -> bytes:
        """Enough to tell what kind of file it is, unchecked. Nothing if it was not kept."""
        if entry is None or entry.offset < 0 or (entry.extents and entry.extents[0][0]):
            return b""
        pack, offset = self.locate(entry)
        return os.pread(pack.fd, min(size, entry.stored_size), offset)

    def is_intact(self, entry: FileEntry) -> bool:
        """Whether a kept content is as it was stored. Without a digest, one that is all zeros is not."""
        digest, size, is_blank = 0, 0, entry.size > 0
        for chunk in self.stored(entry):
            digest, size = zlib.crc32(chunk, digest), size + len(chunk)
            is_blank = is_blank and entry.digest < 0 and not chunk.strip(b"\0")
        if size == entry.stored_size and (digest == entry.digest if entry.digest >= 0 else not is_blank):
            return True
        self.locate(entry)[0].note_damage()
        return False

    def read(self, entry: FileEntry | None, most: int) -> bytes | None:
        """None unless it is a file whose content was kept and is intact, of at most that size."""
        if entry is None or not entry.is_file or entry.offset < 0 or entry.size > most:
            return None
        return b"".join(self.chunks(entry)) if self.is_intact(entry) else None

    def with_content(self, entry: FileEntry, content: bytes) -> FileEntry:
        """The entry for another content, which is added to the last of the packs."""
        pack = (self.pack, *self.more_packs)[-1]
        offset = pack.add(content) | len(self.more_packs) << PACK_SHIFT
        pack.flush()
        return entry._replace(
            size=len(content), offset=offset, text="", digest=zlib.crc32(content), inode=0, extents=None
        )

    def save(self, storage: SnapshotStore, durably: bool = False) -> None:
        name = self.name or snapshot_store.fresh_name("list")
        fd = storage.open(name, os.O_WRONLY | os.O_CREAT)
        if not self.name:
            pack = self.pack
            self.sample = pack.end, pack.sample(pack.end)
            head = (
                _FORMAT,
                pack.name,
                pack.end,
                self.only,
                self.repositories,
                len(self.folders),
                self.sample[1],
            )
            try:
                with open(fd, "wb", closefd=False) as file:
                    parts: Iterator[Any] = itertools.chain([head], _batches(self.folders))
                    for part in parts:
                        file.write(framed(part))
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


def framed(value: Any) -> bytes:
    """A part of a saved file: its CRC-32, its length, and the value marshalled."""
    raw = marshal.dumps(value, 2)
    return zlib.crc32(raw).to_bytes(4, "big") + len(raw).to_bytes(4, "big") + raw


def read_part(file: BinaryIO) -> Any:
    """Raises one of DAMAGE. In the first format, a part has zeros in place of its CRC-32."""
    digest, length = divmod(int.from_bytes(file.read(8), "big"), 1 << 32)
    raw = file.read(min(length, os.fstat(file.fileno()).st_size))
    if len(raw) != length or digest not in (0, zlib.crc32(raw)):
        raise ValueError
    return marshal.loads(raw)


DAMAGE = (FileNotFoundError, EOFError, ValueError, TypeError, LookupError, OverflowError, MemoryError)


def load(storage: SnapshotStore, name: str, beside: Snapshot | None = None) -> Snapshot:
    """Read a saved snapshot. To save memory, it shares its pack and its equal folders with `beside`."""
    if beside and beside.name == name:
        return beside
    try:
        with open(storage.open(name), "rb", closefd=False) as file:
            version, pack_name, end, only, repositories, count, *sample = read_part(file)
            folders: dict[str, FolderRecord] = {}
            known = beside.folders if beside else {}
            while len(folders) < count:
                for path, record in dict(read_part(file)).items():
                    folders[path] = known[path] if known.get(path) == record else record
        pack = beside.pack if beside and beside.pack.name == pack_name else Pack(storage, pack_name)
        if version not in (1, _FORMAT) or pack.end < end:
            raise ValueError
        snapshot = Snapshot(pack, only)
        snapshot.name, snapshot.repositories, snapshot.folders = name, repositories, folders
        snapshot.sample = (end, sample[0]) if sample else None
        if version == 1:  # which has no CRC-32, so damage shows only when all of it is unpacked
            for path, (_, _, _, _, _, _) in folders.items():
                snapshot.entries(path)
    except (*DAMAGE, AttributeError):
        raise Damaged(
            f"the copy {storage.path}/{name} is gone or damaged, as after a power cut",
            "see `agentuser checkpoints` for an earlier one",
        ) from None
    return snapshot
