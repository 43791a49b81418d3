"""The part that protected files play in a walk: `tree.state.ProtectedFiles`."""

import os
from functools import cached_property

from agentuser.git import config_format
from agentuser.linux import inodes, opening
from agentuser.model import budget, guards, targets, tomlfile
from agentuser.model.records import Guard
from agentuser.model.rights import W
from agentuser.protect import known_versions, set_aside
from agentuser.protect.check_content import Case, ContentCheck
from agentuser.protect.protection import INERT, ProtectConfig, Protection, ProtectResult
from agentuser.store.versions import KeptFile
from agentuser.tree import acls, decide
from agentuser.tree.acls import Node
from agentuser.tree.apply import leads_inside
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
        is_disarmed = node.name.endswith(set_aside.SUFFIX)
        if not (decision.is_guarded or is_disarmed):
            return
        in_writable = [scope for scope in decision.scopes if scope.grant.rights & W]
        if is_disarmed:
            self._result.guard_for(in_writable, node.path, guards.DISARMED)
        # A file that an agent can write in place may have changed since its content was checked.
        is_rewritable = inode.uid not in self.parties.agents and self.is_rewritable(node)
        is_open = is_rewritable and targets.holders(inode.acl, self.own.started.keys(), W)
        if decision.is_guarded and decision.baseline and in_writable and not is_open:
            is_watched = any(scope.reason == guards.WATCHED for scope in decision.scopes)
            self._note_version(node, parent, decision.baseline.mode, is_watched)
            if agents := [scope.grant.agent for scope in in_writable if scope.rights and not is_disarmed]:
                for path in self._named_by(node, parent):
                    self._result.guard(Guard(agent, path, guards.NAMED, "") for agent in agents)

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
        is_config = (
            parent.kind.git_folder and node.name.startswith("config") and not node.name.endswith(INERT)
        )
        if node.is_file and is_config:
            content = acls.content(node, self.config.ctx.monitor, tomlfile.MAX_SIZE) or b""
            text = content.decode(errors="replace")
            trees = [
                os.path.join(parent.path, path) for path in config_format.values(text, "core", "worktree")
            ]
            top = trees[-1] if trees else parent.path.removesuffix("/.git")
            hooks = config_format.values(text, "core", "hookspath") or self._global_hooks
            includes = config_format.values(text, "include", "path") + config_format.values(
                text, "includeif", "path"
            )
            pointed += [os.path.join(top, self._expand(path)) for path in hooks]
            pointed += [os.path.join(parent.path, self._expand(path)) for path in includes]
        real = (os.path.realpath(path) for path in pointed if leads_inside(path, self.config.root))
        return [path for path in real if path != self.config.root]

    def _expand(self, path: str) -> str:
        return self.parties.owner.home + path[1:] if path.startswith("~/") else path

    @cached_property
    def _global_hooks(self) -> list[str]:
        found = []
        for path in ("/etc/gitconfig", "~/.config/git/config", "~/.gitconfig"):
            try:
                text = (opening.read_small(self._expand(path)) or b"").decode(errors="replace")
            except OSError:
                continue
            found += config_format.values(text, "core", "hookspath")
        return found
