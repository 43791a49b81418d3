"""What one walk is given, what it carries down the tree, and what it finds."""

import os
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from agentuser.linux.walker import Folder
from agentuser.model import budget
from agentuser.model.acl import Acl, Entries
from agentuser.model.lists import Lists
from agentuser.model.owner import Owner
from agentuser.model.records import Grant, Guard
from agentuser.model.rules import Scope
from agentuser.protocol.monitor import Monitor
from agentuser.store.database import Store
from agentuser.store.locks import Lock
from agentuser.store.versions import Kept, Stuck
from agentuser.tree.index import Stamps
from agentuser.tree.survey import Focus

MAX_FINDINGS = 500  # of each kind


class WalkConfig(NamedTuple):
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
    inheriting: frozenset[int]  # the ids of the grants whose folders get default ACLs
    repositories: frozenset[str]  # the identities of the git folders whose branches count
    judging: Lock  # held while one protected file is dealt with
    newly_named: frozenset[str] = frozenset()
    hurried: bool = False  # for the sentry: protected files are dealt with, and nothing else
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


class DirState(Folder):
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
    depth = 0
    kind = 0  # a number for all that it passes on, once one is needed
    planned: bytes | None = None  # set if a folder like it can just be given this ACL, or none
    too_deep = False  # it lies past the limit, so it is closed, and its path is abridged
    deep = True  # all that lies beneath is walked
    listed = False  # its entries are walked, not just the way to the focus
    vendored = False
    is_git = False
    in_git = False  # inside a git folder
    made = False  # inside a repository or worktree that an agent made
    protected = False  # inside a protected folder
    mounted = False  # and that folder is read-only as a whole
    originals: Mapping[str, tuple[int, bytes]] = {}


class WalkResult:
    def __init__(self, job: WalkConfig | None = None) -> None:
        self.seen = 0
        self.written = 0
        self.handed_back = 0
        self.opened = 0
        self.executables = 0
        self.skipped: Counter[str] = Counter()
        self.guards: set[Guard] = set()
        self.examined: set[str] = set()  # folders whose known guards were all looked at again
        self.findings: list[tuple[int, str, str, str]] = []  # agent, path, kind, detail
        self.folders: Stamps | None = {}  # those that were listed; None once they are too many
        self.unsettled: set[str] = set()  # folders with something that was too new to touch
        self.again: set[str] = set()  # protected paths that need another look at once
        self.shut: dict[str, int] = {}  # agents' configs that their mode alone withholds, with their ctimes
        self.private: set[str] = set()  # agents' folders that were not entered
        self.too_deep: set[int] = set()  # running agents that have folders past the limit
        self.armed: list[tuple[int, str]] = []  # each time that a running agent's file had to be stopped
        self.versions: list[tuple[str, str]] = []  # the paths and digests of the owner's protected files
        self.repositories: dict[str, str] = {}  # the owner's git folders, and their identities
        self.kept: list[Kept] = []
        self.stuck: list[Stuck] = []
        self.exceptions: tuple[set[str], set[str]] | None = None  # folders and paths; see shortcut.py
        self._job = job
        self._found: Counter[str] = Counter()
        self._added = 0

    def add(self, later: "WalkResult") -> None:
        """A later walk of a part of the tree, which began with our guards."""
        self.guards = later.guards
        self.written += later.written
        self.findings += later.findings
        self.versions += later.versions
        self.kept += later.kept
        self.stuck += later.stuck
        if self.folders is not None:
            self.folders |= later.folders or {}

    def guard(self, found: Iterable[Guard]) -> None:
        for guard in found:
            self.guards.add(guard)
            self.note_exception(guard.path)
            self._added += budget.weight(guard.path)
        if self._added > 4 * budget.MAX_GUARDS:
            self.trim()

    def note_exception(self, path: str, in_its_files: bool = False) -> None:
        if self.exceptions is not None:
            (noted := self.exceptions[not in_its_files]).add(path)
            if len(noted) > budget.MAX_GUARDS or len(path) > budget.MAX_STORED_PATH:
                self.exceptions = None

    def trim(self) -> None:
        if self._job and self._added:
            self.guards = budget.trim(
                self.guards, self._job.root, {g.path for g in self._job.grants if g.rights}
            )
        self._added = 0

    def find(self, agent: int, path: str, kind: str, detail: str = "") -> None:
        self._found[kind] += 1
        if self._found[kind] <= MAX_FINDINGS:
            self.findings.append((agent, budget.shorten(path), kind, budget.shorten(detail)))
