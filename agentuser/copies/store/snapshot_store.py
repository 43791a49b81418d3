"""Where the copies of one tree are kept: a folder that only the service's own uid can enter.

It holds snapshots, which list a tree, and packs, which hold its files' contents end to end. A pack only
grows, so that later snapshots share it. One inode for all files is what makes a checkpoint cheap.
"""

import errno
import fcntl
import os
import stat
import zlib
from collections.abc import Collection, Iterator
from contextlib import suppress

from agentuser.linux.fsuid import AsService
from agentuser.store.places import Places

SMALL = 64 << 10  # a larger file is copied by the kernel, which makes a reflink where it can
CHUNK = 1 << 20

Extents = tuple[tuple[int, int], ...]  # the parts of a file that are no holes: each one's start and length

_BLOCK = 4096
_MAX_EXTENTS = 20_000  # beyond them, the rest of a file counts as having no holes
_SAMPLES = 16
_DAMAGED = stat.S_ISVTX  # in a pack's mode. Setting it takes no room, and works on a full disk
_ENDINGS = (".list", ".pack", ".steps")
_MOST_SPARE = 256 << 20
_NO_RANGE_COPY = frozenset({errno.EXDEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP})


def name_for(root: str) -> str:
    """The store for a tree's checkpoints. Two trees may get the same one, and then wait for each other."""
    return f"checkpoints/{zlib.crc32(os.fsencode(root)):08x}"


def fresh_name(suffix: str) -> str:
    return f"{os.urandom(8).hex()}.{suffix}"


class SnapshotStore:
    """`with` locks it, so that nobody else adds to it or deletes from it."""

    def __init__(self, places: Places, name: str) -> None:
        self.path = places.snapshot_store(name)
        self._opened: list[int] = []
        self.fd = -1

    def acquire(self, wait: bool = True) -> bool:
        while self.fd < 0:
            with AsService():
                os.makedirs(self.path, 0o700, exist_ok=True)
                try:
                    fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
                except FileNotFoundError:
                    continue
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                os.close(fd)
                return False
            if os.fstat(fd).st_nlink:
                self.fd = fd
            else:  # swept away while we waited
                os.close(fd)
        return True

    def open_unlocked(self) -> None:
        """For files that only the caller writes, and that a checkpoint's row names, so that none is swept."""
        with AsService():
            self.fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)

    def release(self) -> None:
        for fd in (*self._opened, self.fd):
            os.close(fd)
        self._opened, self.fd = [], -1

    def __enter__(self) -> "SnapshotStore":
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def open(self, name: str, flags: int = os.O_RDONLY) -> int:
        """The descriptor lasts until the store is released."""
        with AsService():
            return self.keep(os.open(name, flags, 0o600, dir_fd=self.fd))

    def keep(self, fd: int) -> int:
        self._opened.append(fd)
        return fd

    def remove(self, name: str) -> None:
        with AsService():
            os.unlink(name, dir_fd=self.fd)

    def room(self) -> int:
        """How many bytes may be written. Some room is kept for the state file and the agents' homes."""
        disk = os.fstatvfs(self.fd)
        return disk.f_bavail * disk.f_frsize - min(disk.f_blocks * disk.f_frsize // 20, _MOST_SPARE)

    def sweep(self, wanted: Collection[str]) -> None:
        """Remove the snapshots and packs that are not wanted, and the folder if that empties it."""
        with AsService():
            names = os.listdir(self.fd)
            unwanted = [name for name in names if name.endswith(_ENDINGS) and name not in wanted]
            for name in unwanted:
                os.unlink(name, dir_fd=self.fd)
            if len(unwanted) == len(names):
                os.rmdir(self.path)


class Pack:
    """Without a store, it is kept in memory."""

    def __init__(self, storage: SnapshotStore | None, name: str | None = None, create: bool = False) -> None:
        self.name = name or fresh_name("pack")
        if storage is None:
            self._in_memory = open(os.memfd_create(self.name), "rb", 0)  # noqa: SIM115  (closed with the pack)
            self.fd = self._in_memory.fileno()
        else:
            self.fd = storage.open(self.name, os.O_RDWR | (os.O_CREAT if create or not name else 0))
        self.end = os.fstat(self.fd).st_size
        self._waiting = bytearray()

    def add(self, data: bytes) -> int:
        """Returns its offset."""
        offset = self.end
        self._waiting += data
        self.end += len(data)
        if len(self._waiting) > CHUNK:
            self.flush()
        return offset

    def add_file(self, fd: int, parts: Extents) -> tuple[int, int]:
        """Add those parts of a file end to end. Returns the offset and their digest."""
        self.flush()
        offset = -(-self.end // _BLOCK) * _BLOCK  # a reflink starts on a block
        self.end = offset = offset if parts else self.end
        digest = 0
        for start, length in parts:
            _copy_bytes(fd, start, self.fd, self.end, length)
            self.end += length
            for chunk in chunks(fd, start, length):
                digest = zlib.crc32(chunk, digest)
        return offset, digest

    def digest_if_same(self, offset: int, fd: int, parts: Extents) -> int | None:
        """The digest of those parts of a file, if that is what the pack has at the offset."""
        digest = 0
        for start, length in parts:
            for chunk, kept in zip(chunks(fd, start, length), chunks(self.fd, offset, length), strict=True):
                if chunk != kept:
                    return None
                digest = zlib.crc32(chunk, digest)
            offset += length
        return digest

    def sample(self, end: int) -> int:
        """A digest of a few blocks, with the last: a power cut leaves zeros in what was written last."""
        digest = 0
        for stop in sorted({end * number // _SAMPLES for number in range(1, _SAMPLES + 1)}):
            digest = zlib.crc32(os.pread(self.fd, min(_BLOCK, stop), max(stop - _BLOCK, 0)), digest)
        return digest

    def is_damaged(self) -> bool:
        return bool(os.fstat(self.fd).st_mode & _DAMAGED)

    def note_damage(self) -> None:
        """So that the next checkpoint does not build on it."""
        with AsService(), suppress(OSError):
            os.fchmod(self.fd, 0o600 | _DAMAGED)

    def flush(self) -> None:
        write_all(self.fd, bytes(self._waiting), self.end - len(self._waiting))
        self._waiting.clear()

    def cut(self, end: int) -> None:
        """Take back all that was added from there on."""
        self._waiting.clear()
        os.ftruncate(self.fd, end)
        self.end = end


def chunks(fd: int, offset: int, size: int) -> Iterator[bytes]:
    for start in range(0, size, CHUNK):
        yield os.pread(fd, min(CHUNK, size - start), offset + start)


def write_all(fd: int, data: bytes, offset: int) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], offset + done)


def extents(fd: int, found: os.stat_result) -> Extents | None:
    """None for a file without holes."""
    size, at, parts = found.st_size, 0, list[tuple[int, int]]()
    if found.st_blocks * 512 >= size:
        return None
    position = os.lseek(fd, 0, os.SEEK_CUR)
    try:
        while at < size and (start := os.lseek(fd, at, os.SEEK_DATA)) < size:
            at = min(os.lseek(fd, start, os.SEEK_HOLE), size) if len(parts) < _MAX_EXTENTS else size
            parts.append((start, at - start))
    except OSError as error:
        if error.errno != errno.ENXIO:  # which says that only a hole is left
            raise
    os.lseek(fd, position, os.SEEK_SET)
    return None if parts == [(0, size)] else tuple(parts)


def copy_range(source: int, start: int, target: int, offset: int, size: int) -> int:
    """Onto a part of the target that is empty. Holes stay holes.

    Returns the bytes copied, which are fewer if the source ends early.
    """
    if size <= SMALL or (parts := extents(source, found := os.fstat(source))) is None:
        return _copy_bytes(source, start, target, offset, size)
    end = max(min(start + size, found.st_size), start)
    for first, last in ((max(at, start), min(at + length, end)) for at, length in parts):
        _copy_bytes(source, first, target, offset + first - start, last - first)
    if os.fstat(target).st_size < offset + end - start:
        os.ftruncate(target, offset + end - start)
    return end - start


def _copy_bytes(source: int, start: int, target: int, offset: int, size: int) -> int:
    done, by_kernel = 0, True
    while done < size:
        if by_kernel:
            try:
                step = os.copy_file_range(source, target, size - done, start + done, offset + done)
            except OSError as error:
                if error.errno not in _NO_RANGE_COPY:
                    raise
                by_kernel = False
                continue
        else:
            data = os.pread(source, min(CHUNK, size - done), start + done)
            write_all(target, data, offset + done)
            step = len(data)
        if not step:
            break
        done += step
    return done


def every(places: Places, kind: str) -> list[str]:
    """The names of the stores on disk for "checkpoints" or for "drafts"."""
    try:
        with AsService():
            return [f"{kind}/{name}" for name in os.listdir(places.snapshot_store(kind))]
    except FileNotFoundError:
        return []
