"""What one walk is given, what it carries down the tree, and what it finds."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

from agentuser.context import Context
from agentuser.linux.walker import Folder
from agentuser.model import budget
from agentuser.model.records import Grant, Guard
from agentuser.model.rules import Scope
from agentuser.tree.acls import Node
from agentuser.tree.classify import Classifier
from agentuser.tree.facts import Decision, Inode, Original, Particulars, Parties, Treatment, Write
from agentuser.tree.index import Stamps
from agentuser.tree.memo import Decisions
from agentuser.tree.renames import RenameLog
from agentuser.tree.survey import Focus

MAX_FINDINGS = 500  # of each kind


class WalkConfig(NamedTuple):
    ctx: Context
    parties: Parties
    classifier: Classifier
    root: str
    grants: list[Grant]  # in force under the root: one for each agent and path
    former: list[Grant]  # every row under the root, also those on their way out
    traverse: Mapping[str, set[int]]  # a folder, and the agents that may pass through it
    known: list[Guard]  # as earlier walks found them
    renames: RenameLog | None = None
    focus: Focus | None = None
    subject: Grant | None = None  # the grant that the counts are about; a full disk then aborts the walk
    dry_run: bool = False


class DirState(Folder):
    """A folder on the walk."""

    deep = True  # all that lies beneath is walked
    listed = False  # its entries are walked, not just the way to the focus
    renamed_at = 0.0  # when a session last renamed it, or a folder above it
    originals: Mapping[str, Original] = {}
    handback: Write | None = None  # for an agent's folder that is handed back once its contents are

    def __init__(self, fd: int, path: str, stat: os.stat_result, decisions: Decisions, depth: int) -> None:
        super().__init__(fd, path, stat)
        self.decisions, self.depth = decisions, depth
        self.inherited = decisions.inherited
        self.kind = self.inherited.kind
        self.keeps_path = self.inherited.too_deep


class ProtectedFiles(Protocol):
    """What a walk leaves to `protect/`."""

    def treatment(self, node: Node, parent: DirState) -> Treatment:
        """For an inode at a protected path."""

    def was_made(self, node: Node) -> bool:
        """Whether an agent made this repository, which has been handed back since."""

    def note_made(self, fd: int) -> None:
        """Called before an agent's repository is handed back."""

    def deals_with(self, node: Node, parent: DirState, inode: Inode, known: Particulars) -> bool:
        """True if an agent may have put this protected file here, and the walk is to leave it alone."""

    def remember(self, node: Node, parent: DirState, inode: Inode, decision: Decision) -> None:
        """Called for each file that has a notable name, before it is changed."""


class AclPlaces(NamedTuple):
    """Where a tree has ACLs or guards; see `acl_index.py`."""

    folders: set[str]  # some of whose files have an ACL
    paths: set[str]


class WalkResult:
    def __init__(self, config: WalkConfig | None = None) -> None:
        self.written = 0
        self.handed_back = 0
        self.seen = 0
        self.opened = 0  # by the walk's subject
        self.executables = 0  # of those
        self.skipped: Counter[str] = Counter()
        self.guards: set[Guard] = set()
        self.findings: list[tuple[int, str, str, str]] = []  # for `review`: agent, path, kind and detail
        self.repositories: dict[str, str] = {}  # the owner's git folders, and their identities
        self.examined: set[str] = set()  # folders whose known guards were all looked at again
        self.unsettled: set[str] = set()  # folders with something that was too new to touch
        self.too_deep: set[int] = set()  # running agents that have folders past the limit
        self.folders: Stamps | None = {}  # those that were listed; None once they are too many
        self.acl_places: AclPlaces | None = None  # None where nobody asks, and once they are too many
        self._config = config
        self._found: Counter[str] = Counter()
        self._added = 0

    def add(self, later: "WalkResult") -> None:
        """A later walk of a part of the tree, which began with our guards."""
        self.guards = later.guards
        self.written += later.written
        self.findings += later.findings
        if self.folders is not None:
            self.folders |= later.folders or {}

    def guard(self, found: Iterable[Guard]) -> None:
        for guard in found:
            self.guards.add(guard)
            self.note_acl(guard.path)
            self._added += budget.weight(guard.path)
        if self._added > 4 * budget.MAX_GUARDS:
            self.trim()

    def guard_for(self, scopes: Iterable[Scope], path: str, kind: str, identity: str = "") -> None:
        self.guard(Guard(scope.grant.agent, path, kind, identity) for scope in scopes if scope.rights)

    def note_acl(self, path: str, in_its_files: bool = False) -> None:
        if self.acl_places is not None:
            noted = self.acl_places.folders if in_its_files else self.acl_places.paths
            noted.add(path)
            if len(noted) > budget.MAX_GUARDS or len(path) > budget.MAX_STORED_PATH:
                self.acl_places = None

    def trim(self) -> None:
        if self._config and self._added:
            granted = {grant.path for grant in self._config.grants if grant.rights}
            self.guards = budget.trim(self.guards, self._config.root, granted)
        self._added = 0

    def find(self, agent: int, path: str, kind: str, detail: str = "") -> None:
        self._found[kind] += 1
        if self._found[kind] <= MAX_FINDINGS:
            self.findings.append((agent, budget.shorten(path), kind, budget.shorten(detail)))
