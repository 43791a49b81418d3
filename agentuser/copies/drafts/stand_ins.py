"""What a draft has in the place of closed files, so that programs start in it as in any session."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from agentuser.copies.drafts import commits
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import absolute, join, within
from agentuser.copies.store.writer import Writer, WriteRefused
from agentuser.git import ignore
from agentuser.linux import opening
from agentuser.model import guards
from agentuser.model.lists import Lists

_MAX_SIZE = 16 << 20
_FILE, _FOLDER = FileEntry(stat.S_IFREG | 0o644), FileEntry(stat.S_IFDIR | 0o755)


def add(writer: Writer, root: str, copy: Snapshot, closed: Iterable[str], lists: Lists) -> list[str]:
    """Write the owner's NAME.agent as NAME, or else a comment for a dotenv file. Returns those paths.

    A closed file that git tracks has git's version in `copy` already, and keeps it.
    """
    added = []
    for path in sorted(closed):
        found = opening.lstat(absolute(root, path))
        if not (found and stat.S_ISREG(found.st_mode)) or copy.get(path) or "\n" in path:
            continue
        content = copy.read(copy.get(path + guards.SUBSTITUTE_SUFFIX), _MAX_SIZE)
        if content is None and lists.dotenv.match(absolute(root, path)):
            content = guards.DOTENV_COMMENT
        if content is not None:
            with suppress(WriteRefused):
                writer.put(path, _FILE, content, None)
                added.append(path)
    if added:
        _keep_from_git(writer, root, copy, added)
    return added


def _keep_from_git(writer: Writer, root: str, copy: Snapshot, paths: list[str]) -> None:
    """`accept` merges no commit that has a closed path, so `git add -A` must pass them over."""
    for one in commits.find(root, copy, copy, ()):
        inside = [path[len(one.top) :] for path in paths if one.top is not None and within(path, one.top)]
        if inside:
            exclude = copy.get(join(one.git, "info/exclude"))
            added = "".join(f"\n/{ignore.literal(path.lstrip('/'))}" for path in inside)
            content = (copy.read(exclude, _MAX_SIZE) or b"") + os.fsencode(added) + b"\n"
            with suppress(WriteRefused):
                if join(one.git, "info") not in copy.folders:
                    writer.put_folder(join(one.git, "info"), _FOLDER, exists=False)
                writer.put(join(one.git, "info/exclude"), _FILE, content, exclude)
