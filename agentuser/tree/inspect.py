"""Opening the inodes of a tree, and finding out the particulars that `decide.py` needs."""

import math
import os
from collections.abc import Callable

from agentuser.git import repository
from agentuser.linux import inodes, opening
from agentuser.model import acl, budget, guards, lists, names, rules
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import W
from agentuser.tree import acls, classify, survey
from agentuser.tree.acls import Node
from agentuser.tree.facts import AtPath, History, Inherited, Inode, NewFiles, Particulars
from agentuser.tree.journal import Baselines
from agentuser.tree.memo import Decisions
from agentuser.tree.state import DirState, ProtectedFiles, WalkConfig

_ENOUGH_TO_TELL = 256  # bytes
_NOWHERE, _NO_HISTORY = AtPath(), History()
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Inspector:
    def __init__(self, config: WalkConfig, journal: Baselines, protected: ProtectedFiles) -> None:
        self.config, self._journal, self._protected = config, journal, protected
        root = config.root
        self.mounts = frozenset(path for path in inodes.mount_table() if names.inside(path, root)) - {root}
        self._at = _what_grants_say(config)
        self._has_exemptions = any(grant.unprotect for grant in config.grants)
        self._made = {guard for guard in config.known if guard.kind == guards.MADE}
        self._renamed = {(g.path, g.identity) for g in config.known if g.kind == guards.RENAMED}
        scanned = (grant.scanned for grant in config.former if grant.rights & W and grant.scanned)
        self._last_walk = min(scanned, default=math.inf)
        marked = {*self.mounts, *self._at, *config.classifier.special_paths}
        marked.update(guard.path for guard in config.known)
        marked.update(path for grant in config.grants for path in rules.unprotected(grant))
        self.marked: dict[str, set[str]] = {}  # a folder, and the names in it that always have particulars
        for path in marked:
            self.marked.setdefault(names.parent(path), set()).add(path.rpartition("/")[2])

    def above_root(self) -> DirState:
        """Where a walk starts: the root's parent, with the root as its one pending name."""
        config = self.config
        folder, _, name = config.root.rpartition("/")
        new_files = NewFiles(config.former[0].umask, config.parties.owner.gid)
        decisions = Decisions(config.parties, Inherited(classify.above(config.root), new_files), [])
        fd = opening.open_path(folder or "/")
        above = DirState(fd, folder, os.fstat(fd), decisions, 0)
        above.renamed_at = config.renames.known_since() if config.renames else 0.0
        above.pending.append(name)
        return above

    def open(self, parent: DirState, name: str, path: str) -> Node | None:
        """None if it has gone, or is out of the owner's reach. The caller closes it."""
        try:
            fd, is_listable = os.open(name, _FOLDER, dir_fd=parent.fd), True
        except OSError:
            try:
                fd, is_listable = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent.fd), False
            except (FileNotFoundError, PermissionError):
                return None
        return Node(fd, path, name, os.fstat(fd), is_listable)

    def place(self, node: Node, parent: DirState) -> Particulars:
        """The particulars that follow from its path alone."""
        return Particulars(*self._place(node, parent))

    def _place(self, node: Node, parent: DirState) -> tuple[classify.PathKind, AtPath]:
        has = repository.entries_of(node.fd)
        kind = self.config.classifier.classify(node.path, node.stat.st_mode, parent.kind, has)
        may_be_exempt = kind.protected and self._has_exemptions
        return kind, self._at.get(node.path) or (AtPath(node.path) if may_be_exempt else _NOWHERE)

    def folder(self, node: Node, parent: DirState, inode: Inode, renamed_at: float) -> Particulars:
        kind, at = self._place(node, parent)
        if inode.uid in self.config.parties.agents:
            is_repository = kind.git_folder or repository.entries_of(node.fd)(".git")
        else:
            is_repository = self._protected.was_made(node)
        history = self._history(node, inode, kind)
        too_deep = (
            parent.depth >= budget.MAX_DEPTH or len(node.path) > budget.MAX_PATH or parent.inherited.too_deep
        )
        return Particulars(
            kind,
            at,
            history._replace(is_agents_repository=True) if is_repository else history,
            self._protected.treatment(node, parent) if kind.protected else "mounted",
            too_deep,
            was_renamed=self._was_renamed(node, renamed_at),
        )

    def file(self, node: Node, parent: DirState, inode: Inode, known: Particulars) -> Particulars:
        """`known` is what `place` gave."""
        if known.kind.settings and (parent.inherited.scopes or known.at.entering):
            content = acls.content(node, self.config.ctx.monitor, classify.MAX_SEARCHED)
            known = known._replace(kind=known.kind._replace(secret=classify.holds_credential(content or b"")))
        until = self.config.focus.until if self.config.focus else 0.0
        born = inodes.born(node.fd)[1] / 1e9
        treatment = self._protected.treatment(node, parent) if known.kind.protected else "mounted"
        return Particulars(
            known.kind,
            known.at,
            self._history(node, inode, known.kind)._replace(original=parent.originals.get(node.name)),
            treatment,
            is_lock=node.is_file and not node.stat.st_size and node.name.endswith("lock"),
            is_git_lock=_is_git_lock(parent, node.name),
            is_jj_record=known.kind.in_jj and self._is_jj_record(node),
            is_new=born >= self._last_walk,
            was_renamed=node.is_file
            and node.stat.st_nlink == 1
            and self._was_renamed(node, self.renamed_at(node, parent)),
            is_busy=bool(until) and survey.is_in_flux(node.fd, node.stat, until),
            must_stay=node.stat.st_nlink != 1 or treatment == "rewritable",
        )

    def _is_jj_record(self, node: Node) -> bool:
        content = acls.content(node, self.config.ctx.monitor, _ENOUGH_TO_TELL) if node.is_file else None
        return content is not None and classify.is_jj_record(content)

    def renamed_at(self, node: Node, parent: DirState) -> float:
        renames = self.config.renames
        return max(parent.renamed_at, renames.renamed_at(node.fd, node.stat.st_ctime) if renames else 0.0)

    def _was_renamed(self, node: Node, moment: float) -> bool:
        """`moment` is what `renamed_at` gave."""
        is_owners = node.stat.st_uid == self.config.parties.owner.uid
        return bool(moment) and is_owners and inodes.born(node.fd)[1] / 1e9 <= moment

    def notable_in(self, folder: DirState) -> Callable[[str], bool]:
        """Says whether an entry's name alone can give it particulars. That is false for nearly all."""
        kind, marked = folder.kind, self.marked.get(folder.path)
        if kind.protected or kind.git_folder or kind.in_jj:
            return lambda _: True
        may_match = lists.matters_without_lists if kind.dependency else self.config.classifier.lists.may_match
        return (lambda name: name in marked or may_match(name)) if marked else may_match

    def journalled(self, node: Node, inode: Inode) -> History:
        journal, number = self._journal, node.stat.st_ino
        if journal.key(number) not in journal.inodes:
            return _NO_HISTORY
        access = journal.find(node.fd, number, False, inode.acl)
        default = journal.find(node.fd, number, True, acl.decode(inode.default)) if inode.default else None
        return History(True, access[0] if access else None, default)

    def _history(self, node: Node, inode: Inode, kind: classify.PathKind) -> History:
        history = self.journalled(node, inode)
        if self._renamed and (node.path, inodes.identity(node.fd)) in self._renamed:
            history = history._replace(is_closed_as_renamed=True)
        if self._made and (kind.secret or not (node.is_file or node.is_folder or node.is_link)):
            made = Guard(0, node.path, guards.MADE, inodes.identity(node.fd))
            makers = (uid for uid, _ in inode.acl.users if made._replace(agent=uid) in self._made)
            history = history._replace(makers=frozenset(makers))
        return history


def particulars_in(parent: DirState) -> Callable[[str], bool] | None:
    """Says whether a changed file has particulars, though its name is not notable. None if none can have."""
    if not (parent.originals or parent.kind.in_git):
        return None
    return lambda name: name in parent.originals or _is_git_lock(parent, name)


def _is_git_lock(parent: DirState, name: str) -> bool:
    return parent.kind.in_git and name.endswith(".lock")


def routes(root: str, paths: set[str]) -> dict[str, set[str]]:
    """For each folder on the way from the root to one of the paths, the names in it that lead there."""
    found: dict[str, set[str]] = {}
    for path in paths:
        while len(path) > len(root) and names.inside(path, root):
            path, _, name = path.rpartition("/")
            if name in (route := found.setdefault(path, set())):
                break
            route.add(name)
    return found


def _what_grants_say(config: WalkConfig) -> dict[str, AtPath]:
    in_force = {grant.id for grant in config.grants}
    entering: dict[str, list[Grant]] = {}
    leaving: dict[str, list[Grant]] = {}
    for grant in config.grants:
        entering.setdefault(grant.path, []).append(grant)
    for grant in config.former:
        leaving.setdefault(grant.path, []).extend([] if grant.id in in_force else [grant])
    return {
        path: AtPath(
            path,
            tuple(entering.get(path, ())),
            tuple(leaving.get(path, ())),
            frozenset(config.traverse.get(path, ())),
        )
        for path in {*entering, *leaving, *config.traverse}
    }
