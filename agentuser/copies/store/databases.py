"""A database and its side files, which are of use only as they were at one moment."""

import os
from collections.abc import Iterable

from agentuser.copies.store.reading import FILE
from agentuser.copies.store.snapshots import TORN, Fields, FileEntry

SIDE_ENDINGS = ("-wal", "-journal", ".wal")  # SQLite's two, and DuckDB's
SHARED_MEMORY = "-shm"  # SQLite's index of the -wal file, which it makes anew when it first opens a database

_SQLITE = b"SQLite format 3\0"


def main_of(name: str) -> str:
    """The database that a side file belongs to. Any other name stays as it is."""
    ending = next((one for one in (*SIDE_ENDINGS, SHARED_MEMORY) if name.endswith(one)), "")
    return name.removesuffix(ending) or name


def members(main: str) -> list[str]:
    return [main, *(main + ending for ending in SIDE_ENDINGS)]


def begins_one(content: bytes) -> bool:
    return content.startswith(_SQLITE) or content[8:12] == b"DUCK"


def torn(folder: int, entries: dict[str, Fields], names: Iterable[str]) -> dict[str, FileEntry]:
    """New entries for the databases among those names of which any file has changed since it was read."""

    def has_changed(name: str) -> bool:
        entry = FileEntry(*entries[name]) if name in entries else None
        try:
            found = os.lstat(name, dir_fd=folder)
        except OSError:
            return entry is not None
        return entry is None or (
            entry.is_file and (entry.size, entry.mtime) != (found.st_size, found.st_mtime_ns)
        )

    found: dict[str, FileEntry] = {}
    for main in set(map(main_of, names)):
        if any(map(has_changed, members(main))) and _is_on_disk(folder, main):
            read = {name: FileEntry(*entries[name]) for name in members(main) if name in entries}
            found |= {
                name: entry._replace(stamp=0, offset=-1, text=TORN, digest=-1, extents=None)
                for name, entry in read.items()
                if entry.is_file
            }
    return found


def _is_on_disk(folder: int, name: str) -> bool:
    try:
        with open(os.open(name, FILE, dir_fd=folder), "rb", 0) as file:
            return begins_one(os.pread(file.fileno(), len(_SQLITE), 0))
    except OSError:
        return False
