"""Telling whether an agent may have put a protected file in place, and how such a path must be held.

Each file of the owner's that an agent could write and rename has that agent's ACL entry. So a file without
one, at a protected path, is the owner's own work. `check_content.py` looks at all the others.
"""

import os
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from agentuser.git import repository
from agentuser.linux import inodes
from agentuser.model import budget, guards, names, rules
from agentuser.model.rights import W
from agentuser.protect import git_files, known_versions, set_aside
from agentuser.protect.known_versions import KnownVersions
from agentuser.store import versions
from agentuser.store.versions import KeptFile, PendingDisarm
from agentuser.tree import acls, decide
from agentuser.tree.acls import Node
from agentuser.tree.facts import Inode, Treatment
from agentuser.tree.state import DirState, WalkConfig

# Nothing runs these; husky keeps the last by its hooks.
INERT = (guards.DISARMED_SUFFIX, ".sample", ".gitignore")


class ProtectConfig(NamedTuple):
    started: Mapping[int, float]  # agents whose files are not handed back yet, and since when
    repositories: frozenset[str]  # the identities of the git folders whose branches count
    newly_named: frozenset[str] = frozenset()  # paths that the owner has only just pointed a setting at


class ProtectResult:
    """What was learnt about protected files."""

    def __init__(self) -> None:
        self.versions: list[tuple[str, str]] = []  # the paths and digests of the owner's own
        self.kept: list[KeptFile] = []
        self.stuck: list[PendingDisarm] = []
        self.again: set[str] = set()  # paths that need another look at once
        self.git_files: dict[str, bytes] = {}  # for `CheckedGitFiles`
        self.armed: list[tuple[int, str]] = []  # each time that a running agent's file had to be stopped


class Protection:
    def __init__(self, config: WalkConfig, own: ProtectConfig, noted: ProtectResult) -> None:
        self.config, self.own, self.noted = config, own, noted
        self.parties, self.store = config.parties, config.ctx.store
        self.versions = KnownVersions(self.store, own.repositories)
        mounted = [guard for guard in config.known if guard.kind == guards.PROTECTED]
        self._mounted_paths = {guard.path for guard in mounted}
        self._mounted = {guard.identity for guard in mounted}
        self._git_folders = {guard.path for guard in config.known if guard.kind == guards.GIT}

    @cached_property
    def _kept_at(self) -> dict[str, str]:
        return {file.identity: file.path for file in versions.kept_files(self.store)}

    @cached_property
    def _made(self) -> set[int]:
        return versions.made_inodes(self.store)

    def treatment(self, node: Node, parent: DirState) -> Treatment:
        if not self._is_replaceable(node, parent):
            return "mounted"
        if not node.is_folder and node.name.endswith(INERT):
            return "inert"
        return "rewritable" if self.is_rewritable(node, parent) else "replaceable"

    def _is_replaceable(self, node: Node, parent: DirState) -> bool:
        """Whether a protected inode must not be a mount point, since git or `rm -r` has to remove it."""
        if parent.inherited.mounted:
            return False
        if parent.inherited.in_agents_repository or node.stat.st_uid in self.parties.running:
            return True
        if self.was_made(node):
            return True
        if not node.is_folder and (node.name.endswith(INERT) or self._links_to_git_folder(node, parent)):
            return True
        can_pass = node.is_folder or (node.is_file and node.stat.st_size <= known_versions.MAX_SIZE)
        return can_pass and self.versions.is_tracked(node.path)

    def _links_to_git_folder(self, node: Node, parent: DirState) -> bool:
        """Whether the file ties a worktree or a submodule to a git folder in the same tree.

        git deletes such a file when it removes the worktree or the submodule.
        """
        if node.name == "commondir":
            return parent.kind.git_folder and names.parent(parent.path).endswith("/worktrees")
        if node.name != ".git" or not node.is_file:
            return False
        content = acls.content(node, self.config.ctx.monitor, budget.MAX_STORED_PATH)
        if (named := repository.parse_gitfile(content or b"")) is None:
            return False
        folder = os.path.normpath(os.path.join(parent.path, named))
        if not names.inside(folder, self.config.root):
            return False
        if names.parent(folder).endswith("/worktrees"):
            return True
        if is_submodule := "/modules/" in folder[len(self.config.root) :]:
            self.note_made(node.fd)  # before an agent can write it, and so change this answer
        return is_submodule

    def is_rewritable(self, node: Node, parent: DirState) -> bool:
        """Whether it is one of git's own files that an agent may write in place. See `git_files.py`."""
        if not git_files.is_one(node, parent) or node.stat.st_nlink > 1:
            return False
        return node.stat.st_uid in self.parties.running or self.was_made(node)

    def was_made(self, node: Node) -> bool:
        """Whether an agent made this repository or file of git's. A submodule's `.git` counts as such."""
        # Folders are many, so they go by a list. The event reader may have noted a file since that was read.
        may_be = not node.is_folder or versions.inode_key(node.stat.st_ino) in self._made
        return may_be and versions.is_made(self.store, inodes.identity(node.fd))

    def note_made(self, fd: int) -> None:
        """Call it before the inode changes hands, since only its uid shows who made it."""
        if not self.config.dry_run:
            versions.add_made(self.store, inodes.identity(fd))
            self._made.add(versions.inode_key(os.fstat(fd).st_ino))

    def suspects(self, node: Node, parent: DirState, inode: Inode) -> set[int]:
        """The agents that may have put this protected file here."""
        if node.name.endswith(INERT):
            return set()
        entries = {uid: rights for uid, rights in inode.acl.users if uid in self.parties.agents}
        if inode.uid in self.parties.agents:
            found = {inode.uid}
        elif set_aside.is_withheld(node.stat, inode.acl):
            found = {uid for uid, rights in entries.items() if rights & W} or {self.config.former[0].agent}
        elif any(names.inside(node.path, path) for path in self.own.newly_named):
            found = set()
        else:
            at_work = self.own.started.keys() & (entries.keys() | parent.inherited.writers)
            found = {agent for agent in at_work if self._may_have_moved(node, parent, inode, agent)}
        return {agent for agent in found if not self._is_unprotected_for(agent, node.path)}

    def _is_unprotected_for(self, agent: int, path: str) -> bool:
        mine = [grant for grant in self.config.former if grant.agent == agent]
        nearest = rules.nearest(mine, path)
        same = (grant for grant in mine if nearest and grant.path == nearest.path)
        return any(names.inside(path, exempt) for grant in same for exempt in rules.unprotected(grant))

    def _may_have_moved(self, node: Node, parent: DirState, inode: Inode, agent: int) -> bool:
        """An agent can also edit one of the owner's files, and rename it or a folder above it."""
        owner, entries = self.parties.owner.uid, dict(inode.acl.users)
        is_new = inodes.born(node.fd)[1] / 1e9 >= self.own.started[agent]
        if entries.get(agent, 0) & W:
            # Under a default ACL the owner's new files have the entry too, with the owner's own beside it.
            is_expected = parent.path not in self._git_folders or node.path in self._mounted_paths
            is_inherited = is_new and owner in entries and parent.inherited.default_before
            return not (is_inherited and is_expected and not self.was_made(node))
        identity = inodes.identity(node.fd)
        if agent not in parent.inherited.writers or identity in self._mounted:
            return False
        if identity in self._kept_at:
            return self._kept_at[identity] != node.path
        takes_entries = node.is_file and inode.uid == owner and node.stat.st_nlink == 1
        if not takes_entries or decide.loses_setgid(self.parties, inode):
            return not is_new
        return agent in entries and not inode.acl.user & W
