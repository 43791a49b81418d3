"""Reading branches, tags and HEAD from a git folder's files, where git itself cannot or need not run."""

import os
import re
import stat
from _blake2 import blake2b  # as in hashlib, whose import would have each launch load OpenSSL
from collections.abc import Callable, Iterable, Mapping

from agentuser.git import reftable
from agentuser.linux import walker
from agentuser.linux.walker import Folder

STASH = "refs/stash"
MAX_BYTES = 16 << 20  # of packed-refs or a reftable, and of all that a fingerprint covers

_MAX_LOOSE = 1024  # bytes of a file that holds one ref
_COST_OF_A_FILE = 1000  # in bytes, so that empty files count against the limit too
_READ = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW | os.O_NOCTTY


def read(loose: Iterable[str], text_of: Callable[[str, int], str]) -> dict[str, str]:
    """Of those that `read_all` finds: branches, tags, the latest stash and HEAD."""
    try:
        found = read_all(loose, text_of)
    except ValueError:
        return {}
    wanted = ("refs/heads/", "refs/tags/")
    return {
        name: value for name, value in found.items() if name.startswith(wanted) or name in (STASH, "HEAD")
    }


def read_all(loose: Iterable[str], text_of: Callable[[str, int], str]) -> dict[str, str]:
    """Each ref with its object, and earlier stashes as `refs/stash@{N}`. HEAD may have a ref's name instead.

    `loose` are the paths of the files beneath refs/. `text_of` gives a file of at most so many bytes, decoded
    as UTF-8 with surrogate escapes, or nothing if it is missing. Raises ValueError for a damaged reftable.
    """
    if tables := text_of("reftable/tables.list", MAX_BYTES).split():
        raw = (text_of(f"reftable/{name}", MAX_BYTES).encode(errors="surrogateescape") for name in tables)
        found, stashes = reftable.read(raw, STASH)
    else:
        packed = (line.partition(" ") for line in text_of("packed-refs", MAX_BYTES).split("\n"))
        found = {name: value for value, _, name in packed}
        found |= {name: text_of(name, _MAX_LOOSE).strip() for name in loose if not name.endswith(".lock")}
        found["HEAD"] = text_of("HEAD", _MAX_LOOSE).strip().removeprefix("ref: ")
        log = text_of(f"logs/{STASH}", MAX_BYTES).split("\n")
        stashes = [line.split(" ", 2)[1] for line in reversed(log) if " " in line]
    earlier = (value for value in stashes if value != found.get(STASH) and value.strip("0"))
    found |= {f"{STASH}@{{{number}}}": value for number, value in enumerate(earlier, 1)}
    head = found.get("HEAD", "")
    found = {name: value for name, value in found.items() if name.startswith("refs/") and is_object(value)}
    return found | ({"HEAD": head} if is_object(head) or head.startswith("refs/") else {})


def is_object(value: str) -> bool:
    """Whether it is an object's id, by SHA-1 or SHA-256."""
    return re.fullmatch(r"[0-9a-f]{40}(?:[0-9a-f]{24})?", value) is not None


def head_commit(refs: Mapping[str, str]) -> str:
    """Empty on a branch that has no commit yet."""
    head = refs.get("HEAD", "")
    return head if is_object(head) else refs.get(head, "")


def fingerprint(folder: str) -> str:
    """A digest of all the files that name a commit. If they cannot all be read, it equals no other.

    Their times would not do, since every grant and revoke moves those.
    """
    digest, room = blake2b(digest_size=16), MAX_BYTES

    def enter(parent: Folder, name: str) -> Folder | None:
        nonlocal room
        if room <= 0:
            return None
        try:
            fd = os.open(name, _READ, dir_fd=parent.fd)
        except (FileNotFoundError, NotADirectoryError):
            return None
        inner = None
        try:
            path, found, room = f"{parent.path}/{name}", os.fstat(fd), room - _COST_OF_A_FILE
            if stat.S_ISDIR(found.st_mode):
                listed = sorted(os.listdir(fd))
                inner = Folder(fd, path, found)
                inner.pending = listed
            else:
                content = os.read(fd, min(found.st_size, max(room, 0)))
                digest.update(b"%s\0%d\0%s" % (os.fsencode(path), len(content), content))
                room -= len(content)
        finally:
            if inner is None:
                os.close(fd)
        return inner

    try:
        fd = os.open(folder, os.O_PATH | os.O_DIRECTORY)
        top = Folder(fd, "", os.fstat(fd))
        top.pending = ["HEAD", "packed-refs", "refs", "reftable/tables.list"]
        walker.walk(top, enter)
    except OSError:
        room = 0
    return digest.hexdigest() if room > 0 else os.urandom(16).hex()
