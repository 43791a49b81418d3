"""git's own files that an agent may write: a config, a `commondir`, and the `.git` file of a work tree.

git rewrites them in quick succession, and some in place, so they cannot be mounted or moved to a fresh inode
as other protected files are. All have one treatment. While the agent runs they stay as git left them, and
their content is checked whenever the owner's git would read something new there.

A write through a mapping or a hard link raises no event. So the event reader also reads them again and again.
"""

import os
from collections.abc import Mapping
from contextlib import ExitStack

from agentuser.git import repository
from agentuser.linux import files, loop
from agentuser.model import budget
from agentuser.tree.acls import Node
from agentuser.tree.state import DirState

_EVERY = 0.05  # seconds between two readings
_REST = 4  # or so many times the length of a reading, if that is more
_PAGE = 4096  # bytes of content that count as much as one guard


def is_one(node: Node, parent: DirState) -> bool:
    is_setting = parent.kind.git_folder and node.name in (*repository.CONFIGS, "commondir")
    return node.is_file and not parent.kind.protected and (is_setting or node.name == ".git")


class CheckedGitFiles:
    def __init__(self) -> None:
        self._passed: dict[str, bytes] = {}  # for each path, the content that the owner's git may read
        self._due = 0.0
        self.is_too_many = False

    def add(self, passed: Mapping[str, bytes]) -> None:
        self._passed |= passed

    def patience(self) -> list[float]:
        """The seconds until `changed` is due, unless there is nothing to read."""
        return [max(self._due - loop.now(), 0)] if self._passed else []

    def changed(self) -> set[str]:
        """The paths that need another check, which are forgotten until they have had it."""
        if (began := loop.now()) < self._due:
            return set()
        weights = (budget.weight(path) + len(content) // _PAGE for path, content in self._passed.items())
        self.is_too_many = sum(weights) > budget.MAX_GUARDS
        found = {path for path, content in self._passed.items() if _differs(path, content)}
        for path in found:
            del self._passed[path]
        self._due = loop.now() + max(_EVERY, (loop.now() - began) * _REST)
        return found


def _differs(path: str, passed: bytes) -> bool:
    """It is read as the owner, and what the owner may not read can do no harm."""
    try:
        with ExitStack() as opened:
            opened.callback(os.close, fd := files.open_exact(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
            return os.read(fd, len(passed) + 1) != passed
    except PermissionError:
        return False
    except OSError:
        return True
