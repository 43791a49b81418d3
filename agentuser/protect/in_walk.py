"""The part that protected files play in a walk: `tree.state.ProtectedFiles`."""

import os

from agentuser.git import named_paths, repository
from agentuser.linux import inodes
from agentuser.model import budget, guards, targets
from agentuser.model.rights import W
from agentuser.protect import known_versions
from agentuser.protect.check_content import Case, ContentCheck
from agentuser.protect.protection import INERT, ProtectConfig, Protection, ProtectResult
from agentuser.protect.repositories import leading_into
from agentuser.store.versions import KeptFile
from agentuser.tree import acls, decide
from agentuser.tree.acls import Node
from agentuser.tree.executor import Executor
from agentuser.tree.facts import Decision, Inode, Particulars
from agentuser.tree.state import DirState

_MAX_KEPT = 16 << 20  # bytes, from one walk


class WalkProtection(Protection):
    def __init__(self, executor: Executor, own: ProtectConfig, noted: ProtectResult) -> None:
        super().__init__(executor.config, own, noted)
        self._result = executor.result
        self._check = ContentCheck(self, executor)
        self._room = _MAX_KEPT

    def deals_with(self, node: Node, parent: DirState, inode: Inode, known: Particulars) -> bool:
        if self.config.dry_run or not (suspects := self.suspects(node, parent, inode)):
            return False
        inherited = parent.inherited
        wants = tuple(sorted((uid, scope.rights) for uid, scope in decide.entered(inherited, known).items()))
        is_live = not all(decide.is_done_with(self.parties, inherited, known, uid) for uid in suspects)
        return self._check.deals_with(Case(node, parent, inode.acl, wants, suspects, is_live))

    def remember(self, node: Node, parent: DirState, inode: Inode, decision: Decision) -> None:
        is_disarmed = node.name.endswith(guards.DISARMED_SUFFIX)
        if not (decision.is_guarded or is_disarmed):
            return
        in_writable = [scope for scope in decision.scopes if scope.grant.rights & W]
        if is_disarmed:
            self._result.guard_for(in_writable, node.path, guards.DISARMED)
        # A file that an agent can write in place may have changed since its content was checked.
        is_rewritable = inode.uid not in self.parties.agents and self.is_rewritable(node, parent)
        is_open = is_rewritable and targets.holders(inode.acl, self.own.started.keys(), W)
        if not (decision.is_guarded and decision.baseline) or is_open:
            return
        if in_writable:
            is_watched = any(scope.reason == guards.WATCHED for scope in decision.scopes)
            self._note_version(node, parent, decision.baseline.mode, is_watched)
        # Under a read-only grant too, since a config that is included may hold a password.
        if not is_disarmed and any(scope.rights for scope in decision.scopes):
            for path in self._named_by(node, parent):
                self._result.guard_for(decision.scopes, path, guards.NAMED)

    def _note_version(self, node: Node, parent: DirState, mode: int, is_watched: bool) -> None:
        """Note one of the owner's own versions. The content is kept too, where git could replace it."""
        focus, noted = self.config.focus, self.noted
        if len(node.path) > budget.MAX_STORED_PATH or len(noted.versions) >= budget.MAX_GUARDS:
            return
        if node.is_link:
            target = os.readlink(b"", dir_fd=node.fd)
            noted.versions.append((node.path, known_versions.digest(target, kind=b"link")))
            return
        is_old = focus and not parent.deep and node.stat.st_ctime < focus.since - 2
        if not node.is_file or node.name.endswith(INERT) or (is_old and not is_watched):
            return
        content = acls.content(node, self.config.ctx.monitor, known_versions.MAX_SIZE)
        if content is not None and len(content) <= known_versions.MAX_SIZE:
            noted.versions.append((node.path, known_versions.digest(content)))
            if is_watched:
                self._room -= len(content)
                is_own, kept = not parent.inherited.in_agents_repository, content if self._room > 0 else None
                noted.kept.append(KeptFile(node.path, inodes.identity(node.fd), is_own, mode, kept))

    def _named_by(self, node: Node, parent: DirState) -> list[str]:
        """The paths in the tree that a protected symlink or a git config of the owner's points at."""
        pointed = [node.path] if node.is_link else []
        if node.is_file and parent.kind.git_folder and node.name in repository.CONFIGS:
            pointed += named_paths.of_repository(parent.path, self.parties.owner.home)
        return leading_into(self.config.root, pointed)
