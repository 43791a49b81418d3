"""Bringing one inode in line: inspect it, have it decided, execute that, and note what was found."""

import os
import stat
from typing import NamedTuple

from agentuser.linux import inodes, opening
from agentuser.model import budget, guards, names, rules
from agentuser.model.acl import Entries
from agentuser.model.guards import SUBSTITUTE_SUFFIX
from agentuser.model.records import Guard
from agentuser.model.rights import W
from agentuser.model.rules import Scope
from agentuser.tree import acls, decide, memo
from agentuser.tree.acls import Node
from agentuser.tree.executor import Executor
from agentuser.tree.facts import Decision, Inode, Particulars
from agentuser.tree.inspect import Inspector
from agentuser.tree.journal import Originals
from agentuser.tree.state import DirState, ProtectedFiles


class _PartlySeen(NamedTuple):
    """A file with several names. It is changed only once all of them have been found inside the tree."""

    seen: int
    wants: Entries  # what every name so far allows
    names: tuple[tuple[str, tuple[Scope, ...]], ...]  # kept only for files that need more than counting


class Applier:
    def __init__(self, executor: Executor, protected: ProtectedFiles) -> None:
        self.config, self.result, self.executor = executor.config, executor.result, executor
        self.inspector = Inspector(self.config, executor.journal, protected)
        self.originals = Originals(self.config.ctx.store)
        self._protected = protected
        self._partly_seen: dict[int, _PartlySeen] = {}
        self._alike: dict[_PartlySeen, _PartlySeen] = {}  # a package store brings thousands of equal ones

    def folder(self, node: Node, parent: DirState) -> DirState | None:
        """The folder to go on in, with the node's descriptor. None if the walk must stay out."""
        inode, result = acls.inode_of(node), self.result
        renamed_at = self.inspector.renamed_at(node, parent)
        known = self.inspector.folder(node, parent, inode, renamed_at)
        decision, inner = parent.decisions.folder(inode, known)
        if inner is None:
            if decision.skipped == "too_deep":
                result.too_deep.add(inode.uid)
            return None
        if known.too_deep and not parent.inherited.too_deep:
            result.skipped["too_deep"] += 1
        self._count(node, decision)
        self._execute(node, decision)
        folder = DirState(node.fd, node.path, node.stat, inner, parent.depth + 1)
        folder.renamed_at = renamed_at
        if decision.handback and not self.config.dry_run:
            folder.handback = decision.handback
            if known.history.is_agents_repository and not known.too_deep:
                self._protected.note_made(node.fd)
        return folder

    def leave(self, folder: DirState, _: DirState | None) -> None:
        """git trusts a folder that the owner owns, so a folder is handed back after all that is in it."""
        if folder.handback:
            self.executor.write(Node(folder.fd, folder.path, "", folder.stat), folder.handback)

    def file(self, node: Node, parent: DirState) -> None:
        """For anything but a folder."""
        config, result, inode = self.config, self.result, acls.inode_of(node)
        known = self.inspector.place(node, parent)
        if known.kind.protected and self._protected.deals_with(node, parent, inode, known):
            return
        known = self.inspector.file(node, parent, inode, known)
        decision = parent.decisions.file(inode, known)
        self._count(node, decision)
        self._protected.remember(node, parent, inode, decision)
        if known.kind.build and not decision.is_guarded and len(node.path) <= budget.MAX_STORED_PATH:
            result.guard_for((s for s in decision.scopes if s.grant.rights & W), node.path, guards.BUILD)
        if node.is_file and node.name.endswith(SUBSTITUTE_SUFFIX) and inode.uid == config.parties.owner.uid:
            result.guard_for(decision.scopes, node.path, guards.SUBSTITUTE, inodes.lasting_identity(node.fd))
        if decision.skipped == "busy":
            result.unsettled.add(parent.path)
            decision = decision._replace(skipped="")
        elif config.dry_run and inode.uid in config.parties.agents:
            decision = decision._replace(writes=(), skipped="" if node.is_link else "not_yours")
        elif decision.needs_all_names:
            decision = self._with_all_names(node, parent, inode, known, decision)
        self._execute(node, decision)

    def finish(self) -> None:
        """No entry may stay on a file that has a name outside the tree, and no agent may write through it."""
        for partial in self._partly_seen.values():
            self.result.skipped["hard_links"] += 1
            for path, scopes in partial.names:
                try:
                    fd = opening.open_path(path)
                except OSError:
                    continue
                try:
                    self._linked_outside(Node(fd, path, "", os.fstat(fd)), scopes)
                finally:
                    os.close(fd)
        self.executor.journal.flush()
        self.originals.flush()

    def subject(self, scopes: tuple[Scope, ...]) -> Scope | None:
        """The standing that the walk's subject gives, which is what the result counts."""
        if subject := self.config.subject:
            for scope in scopes:
                if scope.grant.agent == subject.agent and names.inside(scope.grant.path, subject.path):
                    return scope
        return None

    def _count(self, node: Node, decision: Decision) -> None:
        if (scope := self.subject(decision.scopes)) and scope.rights and not node.is_link:
            self.result.opened += 1
            self.result.executables += node.is_file and not scope.reason and node.stat.st_mode >> 6 & 1

    def _execute(self, node: Node, decision: Decision) -> None:
        for write in decision.writes:
            self.executor.write(node, write)
        if decision.skipped:
            self.result.skipped[decision.skipped] += 1
        if decision.has_acl:
            self.result.note_acl(node.path)
        if decision.guards:  # only now, since on overlayfs an inode's first change gives it a new identity
            identity = inodes.identity(node.fd)
            self.result.guard(Guard(agent, node.path, kind, identity) for agent, kind in decision.guards)

    def _with_all_names(
        self, node: Node, parent: DirState, inode: Inode, known: Particulars, decision: Decision
    ) -> Decision:
        """A file with several names gets the rights that all of them allow, and gets them at the last."""
        is_agents = inode.uid in self.config.parties.agents
        if node.stat.st_nlink > 1:
            if decision.has_acl:
                self.result.acl_places = None  # it takes a whole walk to find all of its names
            needs_more = is_agents or decision.baseline != inode.acl or bool(inode.mode & stat.S_IWOTH)
            if (shared := self._count_name(node, decision, needs_more)) is None:
                return decision._replace(writes=())
            decision = parent.decisions.file(inode, known._replace(shared=shared))
        if is_agents:
            self._report(node, parent, known)
        elif not self.config.dry_run:
            original = decision.original if len(node.path) <= budget.MAX_STORED_PATH else None
            if original != known.history.original:
                self.originals.set(parent.path, node.name, original)
        return decision

    def _count_name(self, node: Node, decision: Decision, needs_more: bool) -> Entries | None:
        """At the file's last name, the rights that all of its names allow. Before that, None."""
        key = node.stat.st_dev << 64 | node.stat.st_ino
        before = self._partly_seen.pop(key, _PartlySeen(0, decision.wants, ()))
        earlier = dict(before.wants)
        common = tuple((uid, rights & earlier[uid]) for uid, rights in decision.wants if uid in earlier)
        if before.seen + 1 >= node.stat.st_nlink:
            return common
        kept = (*before.names, (node.path, decision.scopes)) if needs_more else ()
        partial = _PartlySeen(before.seen + 1, common, kept)
        self._partly_seen[key] = partial if needs_more else self._alike.setdefault(partial, partial)
        return None

    def _linked_outside(self, node: Node, scopes: tuple[Scope, ...]) -> None:
        if not node.is_file:
            return
        if node.stat.st_mode & stat.S_IWOTH:
            writing = (scope for scope in scopes if scope.rights & W)
            self.result.guard_for(writing, node.path, guards.LINKED, inodes.identity(node.fd))
        if self.config.focus is None and node.stat.st_uid == self.config.parties.owner.uid:
            inode = acls.inode_of(node)
            known = Particulars(history=self.inspector.journalled(node, inode))
            for write in decide.without_agents(self.config.parties, inode, known):
                self.executor.write(node, write)

    def _report(self, node: Node, parent: DirState, known: Particulars) -> None:
        """Tell `review` about the executables, build files and symlinks that an agent made."""
        agent = node.stat.st_uid
        if node.is_link:
            grant = rules.nearest((row for row in self.config.former if row.agent == agent), node.path)
            if not opening.real_path_inside(node.path, grant.path if grant else self.config.root):
                self.result.find(agent, node.path, "symlink", os.readlink("", dir_fd=node.fd))
        elif known.kind.dotenv and known.kind.secret:
            self.result.find(agent, node.path, guards.DOTENV)
        elif node.is_file and known.kind.build and not parent.kind.protected:
            self.result.find(agent, node.path, guards.BUILD)
        elif node.is_file and memo.is_new_program(parent.inherited, node.stat.st_mode):
            self.result.find(agent, node.path, "executable")
