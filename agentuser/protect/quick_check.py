"""Dealing with a few protected paths at once, without the tree's lock. No other file is changed."""

import os

from agentuser.linux import walker
from agentuser.model.rights import R, X
from agentuser.tree import acls, decide, inspect
from agentuser.tree.acls import Node
from agentuser.tree.executor import Executor
from agentuser.tree.inspect import Inspector
from agentuser.tree.state import DirState, ProtectedFiles


class QuickCheck:
    """Looks at `paths`, and at all that may be protected in `folders`."""

    def __init__(
        self, executor: Executor, protected: ProtectedFiles, paths: set[str], folders: set[str]
    ) -> None:
        self.private: set[str] = set()  # agents' owner-only folders, which were not entered
        self._executor, self._protected, self._folders = executor, protected, folders
        self._inspector = Inspector(executor.config, executor.journal, protected)
        self._routes = inspect.routes(executor.config.root, paths | folders)

    def run(self) -> None:
        walker.walk(self._inspector.above_root(), self._enter)
        self._executor.journal.flush()

    def _enter(self, parent: DirState, name: str) -> DirState | None:
        path = f"{parent.path}/{name}"
        if path in self._inspector.mounts or (node := self._inspector.open(parent, name, path)) is None:
            return None
        try:
            if node.is_folder:
                return self._folder(node, parent)
            if (known := self._inspector.place(node, parent)).kind.protected:
                self._protected.deals_with(node, parent, acls.inode_of(node), known)
            return None
        finally:
            os.close(node.fd)

    def _folder(self, node: Node, parent: DirState) -> DirState | None:
        inode, parties = acls.inode_of(node), self._executor.config.parties
        known = self._inspector.folder(node, parent, inode, self._inspector.renamed_at(node, parent))
        decision, inner = parent.decisions.folder(inode, known)
        if inner is None:
            if decision.skipped == "private":
                self.private.add(node.path)
            return None
        # The owner's programs can pass through such a folder of an agent's, so we must be able to list it.
        if inode.uid in parties.agents and inode.acl.allows(parties.owner.uid) & (R | X) == X:
            for write in decide.lend(parties, inode, decision.wants):
                self._executor.write(node, write)
        kind = inner.inherited.kind
        listed = node.path in self._folders or (parent.listed and (kind.protected or kind.on_the_way))
        if not (listed or node.path in self._routes):
            return None
        try:
            fd = walker.open_folder(node.fd, ".")
        except OSError:
            return None
        folder = DirState(fd, node.path, node.stat, inner, parent.depth + 1)
        folder.listed, pending = listed, set(self._routes.get(node.path, ()))
        if listed:
            is_notable = self._inspector.notable_in(folder)
            with os.scandir(fd) as entries:
                pending.update(
                    e.name for e in entries if is_notable(e.name) or e.is_dir(follow_symlinks=False)
                )
        folder.pending += pending
        return folder
