"""git's version of a tracked file that is closed, which the agent could read from history anyway."""

import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentuser.linux import opening

_MAX_INDEX = 256 << 20
_MAX_FILES = 2000
_MAX_FILE = 1 << 20
_MAX_TOTAL = 16 << 20
_ENTRY = rb"(?s)(100644|100755) (\w+) ([0-3])\t([^\0]*)\0.*?mtime: (\d+):(\d+).*?flags: \w+\n"


class Version(NamedTuple):
    path: str
    content: bytes
    executable: bool
    mtime: int  # as the index has it, in nanoseconds, so that git takes the file for unchanged


def versions(top: str, folder: str, closed: Sequence[str], shows: Callable[[str], bool]) -> list[Version]:
    """Of the files at or in `closed`, by the index in the git folder `folder`.

    The agent can write that index, but can name in it only an object whose id it knows. So git reads
    the very bytes that were opened here through no symlink, and never another repository's index.
    """
    index = opening.read_plain(f"{folder}/index", _MAX_INDEX, anyones=True) or b""
    wanted = [path[len(top) + 1 :] for path in closed]
    if index[4:8] != b"\0\0\0\4" and b"link\0\0" not in index:  # neither compressed nor split
        wanted = [name for name in wanted[:_MAX_FILES] if os.fsencode(name) in index]
    if not (wanted and index and all(map(shows, _object_places(folder)))):
        return []
    from agentuser.git import program  # most launches have no tracked secret

    words = ("ls-files", "--stage", "--debug", "-z", "--", *wanted[:_MAX_FILES])
    listed = program.ask(folder, *words, given=index, index_is_given=True, most=_MAX_TOTAL) or b""
    entries = {os.fsdecode(found[3]): found for found in re.findall(_ENTRY, listed)[:_MAX_FILES]}
    entries = {name: found for name, found in entries.items() if not {"", ".", ".."} & set(name.split("/"))}
    asked = b"".join(found[1] + b"\n" for found in entries.values())
    sizes = (program.ask(folder, "cat-file", "--batch-check", given=asked) or b"").splitlines()
    small, total = {}, 0
    for (name, found), line in zip(entries.items(), sizes, strict=False):
        size = int(line.split()[2]) if b" blob " in line else _MAX_FILE + 1
        if size <= _MAX_FILE and (total := total + size) <= _MAX_TOTAL:
            small[name] = found, size
    asked = b"".join(found[1] + b"\n" for found, _ in small.values())
    blobs = program.ask(folder, "cat-file", "--batch", given=asked, most=2 * _MAX_TOTAL) if small else None
    result, at = [], 0
    for name, ((mode, _, _, _, seconds, nanos), size) in small.items() if blobs else ():
        assert blobs
        start = blobs.find(b"\n", at) + 1
        at = start + size + 1
        mtime = int(seconds) * 10**9 + int(nanos) % 10**9
        result.append(Version(f"{top}/{name}", blobs[start : at - 1], mode == b"100755", mtime))
    return result


def git_folder(top: str) -> str | None:
    """Of the work tree at `top`, if there is one."""
    if (found := opening.lstat(f"{top}/.git")) is None:
        return None
    if (pointer := opening.read_plain(f"{top}/.git", 4096)) is None:
        return f"{top}/.git" if os.path.isdir(f"{top}/.git") and found.st_uid == os.geteuid() else None
    return os.path.normpath(os.path.join(top, os.fsdecode(pointer).removeprefix("gitdir: ").strip("\n\0")))


def _object_places(folder: str) -> list[str]:
    common = os.fsdecode(opening.read_plain(f"{folder}/commondir", 4096) or b"").strip("\n\0")
    objects = os.path.join(folder, common, "objects")
    borrowed = os.fsdecode(opening.read_small(f"{objects}/info/alternates") or b"").replace("\0", "")
    places = [
        objects,
        f"{objects}/pack",
        *(os.path.join(objects, line) for line in borrowed.splitlines()[:8]),
    ]
    return [os.path.realpath(place) for place in places]
