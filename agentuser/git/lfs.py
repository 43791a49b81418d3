"""Git LFS. A commit holds only a pointer to a large file, whose content is an object under .git/lfs."""

import hashlib
import os
import re
import stat
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from agentuser.linux import files

FOLDER = "lfs"  # in a git folder, unless the setting lfs.storage names another
MAX_POINTER = 1024

_VERSION = b"version https://git-lfs.github.com/spec/v1\n"
_POINTER = re.compile(re.escape(_VERSION) + rb"(?:ext-.*\n)*oid sha256:([0-9a-f]{64})\nsize [1-9]\d*\n")
_TEMPORARY = "agentuser_incoming"  # the same at each attempt, so that the next clears what a kill has left
_CHUNK = 1 << 20


def pointer(size: int, chunks: Iterable[bytes]) -> bytes:
    """What a commit holds in place of that content."""
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return _VERSION + f"oid sha256:{digest.hexdigest()}\nsize {size}\n".encode()


def pointed_to(content: bytes) -> str | None:
    """The object's id, if this is a pointer."""
    found = _POINTER.fullmatch(content)
    return found[1].decode() if found else None


def path_of(object_id: str) -> str:
    """Inside the folder of LFS."""
    return f"objects/{object_id[:2]}/{object_id[2:4]}/{object_id}"


def add(store: str, object_id: str, source: int) -> bool:
    """Copy an open file into a folder of LFS, through no symlink. False unless it is that object."""
    if not stat.S_ISREG(os.fstat(source).st_mode):
        return False
    with ExitStack() as opened:
        above, own = os.path.split(store)
        opened.callback(os.close, folder := files.open_exact(above))
        for name in (own, *path_of(object_id).split("/")[:-1]):
            with suppress(FileExistsError):
                os.mkdir(name, dir_fd=folder)
            opened.callback(os.close, folder := files.open_exact(name, dir_fd=folder))
        with suppress(FileNotFoundError):
            os.unlink(_TEMPORARY, dir_fd=folder)
        digest, flags = hashlib.sha256(), os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(_TEMPORARY, flags, 0o666, dir_fd=folder), "wb") as copy:
            while chunk := os.read(source, _CHUNK):
                digest.update(chunk)
                copy.write(chunk)
            copy.flush()
            os.fsync(copy.fileno())
        if digest.hexdigest() != object_id:
            os.unlink(_TEMPORARY, dir_fd=folder)
            return False
        os.rename(_TEMPORARY, object_id, src_dir_fd=folder, dst_dir_fd=folder)
        return True
