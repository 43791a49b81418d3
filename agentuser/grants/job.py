"""What one walk is given, what it carries down the tree, and what it finds."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from agentuser.grants.survey import Focus
from agentuser.grants.walker import Folder
from agentuser.model.acl import Acl, Entries
from agentuser.model.lists import Lists
from agentuser.model.owner import Owner
from agentuser.model.records import Grant, Guard
from agentuser.model.rules import Scope
from agentuser.protocol.monitor import Monitor
from agentuser.store.database import Store

MAX_FINDINGS = 500  # of each kind


class Job(NamedTuple):
    owner: Owner
    store: Store
    monitor: Monitor
    lists: Lists
    root: str
    grants: list[Grant]  # in force under the root: one for each agent and path
    former: list[Grant]  # every row under the root, also those on their way out
    traverse: Mapping[str, set[int]]  # folder to the agents that may pass through it
    known: list[Guard]
    agents: frozenset[int]  # every uid that the owner's agents ever had
    running: frozenset[int]
    started: Mapping[int, float]  # agents whose files are not handed back yet, and since when
    focus: Focus | None = None
    subject: Grant | None = None  # the grant that the tally is about; trouble with ACLs then aborts
    dry_run: bool = False
    progress: Callable[[int], object] | None = None


class Node(NamedTuple):
    """One open inode."""

    fd: int
    path: str
    name: str
    stat: os.stat_result

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.stat.st_mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.stat.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.stat.st_mode)

    @property
    def is_special(self) -> bool:
        return not (self.is_file or self.is_folder or self.is_link)


class Place(Folder):
    """A folder on the walk, with all that its entries inherit."""

    scopes: tuple[Scope, ...] = ()
    wants: Entries = ()
    umask = 0o022
    new_gid = 0  # the group that the owner's new files get here
    setgid = False
    default: Acl | None = None  # the baseline of its default ACL
    found_default: Acl | None = None  # its default ACL before this walk
    left_default: Acl | None = None  # and after it
    baseline: Acl | None = None  # set for an agent's folder that is handed back once its contents are
    writers: frozenset[int] = frozenset()  # agents that could write here before this walk
    distrusted: frozenset[int] = frozenset()  # agents whose entries come from a wider grant that has gone
    changed = 0.0  # the latest ctime of this folder and those above it
    deep = True  # all that lies beneath is walked
    listed = False  # its entries are walked, not just the way to the focus
    vendored = False
    is_git = False
    protected = False  # inside a protected folder
    trusted = False  # and that folder was guarded all along
    originals: Mapping[str, tuple[int, bytes]] = {}


class Tally:
    def __init__(self) -> None:
        self.seen = 0
        self.written = 0
        self.handed_back = 0
        self.opened = 0
        self.executables = 0
        self.skipped: Counter[str] = Counter()
        self.guards: set[Guard] = set()
        self.examined: set[str] = set()  # folders whose known guards were all looked at again
        self.findings: list[tuple[int, str, str, str]] = []  # agent, path, kind, detail
        self._found: Counter[str] = Counter()

    def find(self, agent: int, path: str, kind: str, detail: str = "") -> None:
        self._found[kind] += 1
        if self._found[kind] <= MAX_FINDINGS:
            self.findings.append((agent, path, kind, detail))
