"""git's version of a tracked file that is closed, which the agent could read from history anyway."""

import os
import stat
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentuser.git.index import Index, IndexEntry
from agentuser.git.repository import Repository

_MAX_FILES = 2000
_MAX_FILE = 1 << 20
_MAX_TOTAL = 16 << 20
_FILE_MODES = (0o100644, 0o100755)


class StagedFile(NamedTuple):
    path: str
    content: bytes
    executable: bool
    mtime: int  # as the index has it, in nanoseconds, so that git takes the file for unchanged


def versions(
    top: str, git: Repository, closed: Sequence[str], shows: Callable[[str], bool]
) -> list[StagedFile]:
    """What the index holds for the files at or beneath the paths in `closed`, in the work tree at `top`.

    `shows` says whether the agent can read a path. It must be able to read all of the repository's objects.
    The agent can write the index, but can name in it only an object whose id it knows. The index is read
    through no symlink, so it is never that of another repository.
    """
    try:
        entries = _staged(Index.of(git), [os.fsencode(path[len(top) + 1 :]) for path in closed])
    except (OSError, ValueError):
        return []
    if not (entries and all(map(shows, git.object_folders()))):
        return []
    small, total = [], 0
    for entry, line in zip(entries, _cat_file(git, "--batch-check", entries).splitlines(), strict=False):
        size = int(line.split()[2]) if b" blob " in line else _MAX_FILE + 1
        if size <= _MAX_FILE and (total := total + size) <= _MAX_TOTAL:
            small.append((entry, size))
    if not (small and (blobs := _cat_file(git, "--batch", [entry for entry, _ in small]))):
        return []
    result, at = [], 0
    for entry, size in small:  # each is a line about it, its content, and a newline
        start = blobs.find(b"\n", at) + 1
        at = start + size + 1
        path, executable = f"{top}/{os.fsdecode(entry.path)}", bool(entry.mode & stat.S_IXUSR)
        result.append(StagedFile(path, blobs[start : at - 1], executable, entry.mtime))
    return result


def _staged(index: Index, paths: list[bytes]) -> list[IndexEntry]:
    """The regular files at or beneath those paths. Of a file in conflict, the last version."""
    wanted = {path for path in paths[:_MAX_FILES] if index.may_mention(path)}
    folders = tuple(path + b"/" for path in wanted)
    end = max((path + b"0" for path in wanted), default=b"")  # "0" sorts right after "/"
    found: dict[bytes, IndexEntry] = {}
    for entry in index.entries() if wanted else ():
        if entry.path >= end or len(found) >= _MAX_FILES:
            break
        is_wanted = entry.mode in _FILE_MODES and (entry.path in wanted or entry.path.startswith(folders))
        if is_wanted and {b"", b".", b".."}.isdisjoint(entry.path.split(b"/")):
            found[entry.path] = entry
    return list(found.values())


def _cat_file(git: Repository, option: str, entries: list[IndexEntry]) -> bytes:
    asked = "".join(f"{entry.object_id.hex()}\n" for entry in entries).encode()
    return git.ask("cat-file", option, given=asked, most=2 * _MAX_TOTAL) or b""
