"""Reading git's index, as gitformat-index(5) describes it.

git itself is not asked: it must not run in a draft, it cannot read a snapshot, and it would follow a symlink
that an agent has put in the index's place. An agent may have written every byte, so all work is bounded.
"""

import os
import stat
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

from agentuser.git.repository import MAX_POINTER, Repository, parse_gitfile
from agentuser.linux import files

MAX_SIZE = 256 << 20
SUBMODULE = 0o160000  # as an entry's mode

_SHARED = "sharedindex."  # and a hash: the part of a split index that seldom changes
_HEADER = struct.Struct(">4sII")  # signature, version, number of entries
_EXTENSION = struct.Struct(">4sI")  # signature, size
# ctime (skipped), mtime's seconds and nanoseconds, dev and ino (skipped), mode, uid, gid and size (skipped),
# the object's id, and flags. By the size of an id: SHA-1's or SHA-256's.
_ENTRY = {size: struct.Struct(f">8xII8xI12x{size}sH") for size in (20, 32)}
_EXTENDED, _STAGE, _NAME_LENGTH = 0x4000, 0x3000, 0xFFF  # in an entry's flags
_MAX_NAME = 8192


class IndexEntry(NamedTuple):
    path: bytes
    mode: int
    object_id: bytes
    flags: int  # with the extended ones above bit 15, and without the name's length
    mtime: int  # of the file when git last looked at it, in nanoseconds


class Index:
    """The index of one git folder. `names` lists that folder, and `read` gives one of its files.

    Each method raises ValueError for what is no index.
    """

    def __init__(self, names: Iterable[str], read: Callable[[str], bytes]) -> None:
        present = set(names)
        self._raw = read("index") if "index" in present else b""
        self._link = None
        if self._raw and any(name.startswith(_SHARED) for name in present):
            self._link = _Link.of(self._raw)
        self._shared = read(_SHARED + self._link.shared.hex()) if self._link else b""

    @classmethod
    def of(cls, repository: Repository) -> "Index":
        """Through no symlink. Raises OSError too."""
        fd = files.open_exact(repository.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            return cls.in_folder(fd)
        finally:
            os.close(fd)

    @classmethod
    def in_folder(cls, fd: int) -> "Index":
        """From an open git folder, through no symlink. Raises OSError too."""
        return cls(os.listdir(fd), lambda name: _read(fd, name))

    def entries(self) -> Iterator[IndexEntry]:
        """In the order of their paths. Of a sparse index, a folder outside the checkout is one entry."""
        if self._link:
            return self._link.applied_to(self._shared)
        return iter(_Parser(self._raw, _id_size(self._raw)) if self._raw else ())

    def may_mention(self, text: bytes) -> bool:
        """A quick way to rule a path or a name out. Version 4 abbreviates paths, so it may hold any."""
        return any(raw[7:8] == b"\4" or text in raw for raw in (self._raw, self._shared))

    def stages_the_same(self, other: "Index") -> bool:
        """`git status` rewrites an index only to note its files' times, which do not count here."""
        pairs = zip(self.entries(), other.entries(), strict=True)
        return all(left[:-1] == right[:-1] for left, right in pairs)

    def folders(self) -> set[bytes]:
        """The folders that hold a tracked file, and the submodules."""
        found: set[bytes] = set()
        for entry in self.entries():
            path = entry.path
            if entry.mode == SUBMODULE:
                found.add(path)
            while (path := path.rpartition(b"/")[0]) and path not in found:
                found.add(path)
        return found


def render(entries: list[IndexEntry]) -> bytes:
    """An index of these entries, which are in order. It has no file's time, so git looks at each."""
    import hashlib

    id_size = len(entries[0].object_id)
    parts = [_HEADER.pack(b"DIRC", 3 if any(one.flags & _EXTENDED for one in entries) else 2, len(entries))]
    for path, mode, object_id, flags, _ in entries:
        raw = _ENTRY[id_size].pack(0, 0, mode, object_id, flags & 0xFFFF | min(len(path), _NAME_LENGTH))
        raw += ((flags >> 16).to_bytes(2, "big") if flags & _EXTENDED else b"") + path
        parts.append(raw + bytes(8 - len(raw) % 8))
    parts += [_EXTENSION.pack(b"sdir", 0)] * any(stat.S_ISDIR(one.mode) for one in entries)
    body = b"".join(parts)
    return body + hashlib.new("sha1" if id_size == 20 else "sha256", body, usedforsecurity=False).digest()


class _Parser:
    """The entries of one file. Once they have all been read, `end` is where its extensions start."""

    def __init__(self, raw: bytes, id_size: int) -> None:
        self._raw, self._entry = raw, _ENTRY[id_size]
        self.end = _HEADER.size

    def __iter__(self) -> Iterator[IndexEntry]:
        raw, unpack, size = self._raw, self._entry.unpack_from, self._entry.size
        signature, version, count = _unpack(_HEADER, raw, 0)
        if signature != b"DIRC" or version not in (2, 3, 4):
            raise ValueError("not an index")
        start, path, room = _HEADER.size, b"", MAX_SIZE
        for _ in range(count):
            if (at := start + size) > len(raw):
                raise ValueError("the index is cut short")
            seconds, nanos, mode, object_id, flags = unpack(raw, start)
            if flags & _EXTENDED:
                flags, at = flags | int.from_bytes(raw[at : at + 2], "big") << 16, at + 2
            kept = b""
            if version == 4:  # a path is what it shares with the one before, and the rest
                dropped, at = _varint(raw, at)
                kept = path[: len(path) - dropped]
            end = raw.index(b"\0", at)
            path = kept + raw[at:end]
            room -= (length := len(path))
            if min(length, _NAME_LENGTH) != flags & _NAME_LENGTH or length > _MAX_NAME or room < 0:
                raise ValueError("not an index")
            start = end + 1 if version == 4 else start + (end - start + 8) // 8 * 8
            yield IndexEntry(path, mode, object_id, flags & ~_NAME_LENGTH, seconds * 10**9 + nanos % 10**9)
        self.end = start


class _Link(NamedTuple):
    """What a split index says on top of its shared part."""

    shared: bytes  # that part's hash
    bitmaps: bytes  # of the shared entries that are deleted, then of those that are replaced
    own: list[IndexEntry]  # the replacements in order, which have no paths, then the additions

    @classmethod
    def of(cls, raw: bytes) -> "_Link | None":
        """None if the index is whole by itself."""
        for id_size in _ENTRY:
            try:
                own = list(parser := _Parser(raw, id_size))
                link = _extensions(raw, parser.end, len(raw) - id_size).get(b"link", b"")
            except ValueError:
                continue
            return cls(link[:id_size], link[id_size:], own) if any(link[:id_size]) else None
        raise ValueError("not an index")

    def applied_to(self, shared: bytes) -> Iterator[IndexEntry]:
        entries = list(_Parser(shared, len(self.shared)))
        deleted, at = _bitmap(self.bitmaps, 0, len(entries))
        replaced = sorted(_bitmap(self.bitmaps, at, len(entries))[0])
        for number, new in zip(replaced, self.own[: len(replaced)], strict=True):
            entries[number] = new._replace(path=entries[number].path)
        kept = [entry for number, entry in enumerate(entries) if number not in deleted]
        by_place = {(one.path, one.flags & _STAGE): one for one in kept + self.own[len(replaced) :]}
        return (by_place[place] for place in sorted(by_place))


def _id_size(raw: bytes) -> int:
    """SHA-1's or SHA-256's, whichever makes sense of the first entries."""
    try:
        for _ in zip(range(8), _Parser(raw, 20), strict=False):
            pass
    except ValueError:
        return 32
    return 20


def _extensions(raw: bytes, at: int, end: int) -> dict[bytes, bytes]:
    found = {}
    while at < end:
        signature, size = _unpack(_EXTENSION, raw, at)
        at += _EXTENSION.size + size
        found[signature] = raw[at - size : at]
    if at != end:
        raise ValueError("not an index")
    return found


def _bitmap(raw: bytes, at: int, limit: int) -> tuple[set[int], int]:
    """The set bits below `limit` of the EWAH bitmap at an offset, and the offset after it.

    Its 64-bit words come in groups. The first of each gives a bit, how many words are filled with that bit,
    and how many words follow as they are.
    """
    if not raw:
        return set(), 0
    count = _unpack(struct.Struct(">4xI"), raw, at)[0]
    found, position, literals = set[int](), 0, 0
    for word in _unpack(struct.Struct(f">{count}Q"), raw, at + 8):
        if literals:
            length, literals = 64, literals - 1
            found.update(position + bit for bit in range(min(64, limit - position)) if word >> bit & 1)
        else:
            length, literals = 64 * (word >> 1 & 0xFFFFFFFF), word >> 33
            found.update(range(position, min(position + length, limit)) if word & 1 else ())
        position += length
    return found, at + 8 + 8 * count + 4


def _unpack(layout: struct.Struct, raw: bytes, at: int) -> tuple[Any, ...]:
    if at + layout.size > len(raw):
        raise ValueError("the index is cut short")
    return layout.unpack_from(raw, at)


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    value = -1
    for count, byte in enumerate(raw[at : at + 4], 1):
        value = (value + 1) << 7 | byte & 0x7F
        if byte < 0x80:
            return value, at + count
    raise ValueError("not an index")


def _read(folder: int, name: str, most: int = MAX_SIZE) -> bytes:
    fd = files.open_exact(name, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        found = os.fstat(fd)
        if not stat.S_ISREG(found.st_mode) or found.st_size > most:
            raise ValueError(f"{name} is no regular file, or too large")
        return os.read(fd, found.st_size)
    finally:
        os.close(fd)


class TrackedFolders:
    """The folders of a work tree in which git tracks a file. The index is read at the first question.

    The work tree lies at `top`, which may be relative to the open folder `start`.
    """

    def __init__(self, top: str, start: int) -> None:
        self._top, self._start = top, start
        self._index: Index | None = None
        self._folders: set[bytes] | None = None
        self._mentioned: dict[bytes, bool] = {}

    def holds(self, relative: str) -> bool:
        """For a folder's path inside the work tree. Where the index makes no sense, any may be tracked."""
        path = os.fsencode(relative)
        name = path.rpartition(b"/")[2]
        try:
            index = self._index = self._index or self._read()
            if name not in self._mentioned:
                self._mentioned[name] = index.may_mention(name)
            if not self._mentioned[name]:
                return False
            if self._folders is None:
                self._folders = index.folders()
        except (OSError, ValueError):
            return True
        return path in self._folders

    def _read(self) -> Index:
        with ExitStack() as opened:
            opened.callback(os.close, top := files.open_exact(self._top or ".", dir_fd=self._start))
            try:
                is_file = not stat.S_ISDIR(os.lstat(".git", dir_fd=top).st_mode)
                place = parse_gitfile(_read(top, ".git", MAX_POINTER)) if is_file else ".git"
                folder = os.open(place or ".git", os.O_RDONLY | os.O_DIRECTORY, dir_fd=top)
            except FileNotFoundError:
                return Index((), lambda _: b"")
            opened.callback(os.close, folder)
            return Index.in_folder(folder)
