"""Checking the content of a protected file that an agent may have put in place.

It passes if the owner has had the same content at that path, or if it is a file of git's that can run
nothing. Any other version is set aside.
"""

import os
import time
from typing import NamedTuple

from agentuser.git import config_format, repository
from agentuser.linux import inodes, leases, opening, walker
from agentuser.model import acl, guards, names, rules, targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.records import Guard
from agentuser.model.rights import W
from agentuser.protect import git_files, known_versions, set_aside
from agentuser.protect.protection import Protection
from agentuser.protect.set_aside import NewFile
from agentuser.protocol.operations import InodeChange
from agentuser.store import versions
from agentuser.store.versions import KeptFile, PendingDisarm
from agentuser.tree import acls, decide
from agentuser.tree.acls import Node
from agentuser.tree.by_root import change_now
from agentuser.tree.executor import Executor
from agentuser.tree.state import DirState

_WRITE_TIME = 1.0  # seconds that git gets to fill a file that it has just made


class Case(NamedTuple):
    """A protected file, and the agents that may have put it there."""

    node: Node
    parent: DirState
    current: Acl
    wants: Entries  # what each agent would have there, were it not protected
    suspects: set[int]
    is_live: bool  # one of them is still at work

    @property
    def is_gits(self) -> bool:
        return git_files.is_one(self.node, self.parent)


class ContentCheck:
    def __init__(self, protection: Protection, executor: Executor) -> None:
        self.config, self.result, self.executor = executor.config, executor.result, executor
        self.parties, self.monitor = self.config.parties, self.config.ctx.monitor
        self.protection, self.noted = protection, protection.noted
        self._lock = set_aside.lock(self.config.ctx)

    def deals_with(self, case: Case) -> bool:
        """False if the file may stay as it is. Names that need a look afterwards are left pending."""
        node = case.node
        with self._lock:
            now = os.fstat(node.fd)
            if not set_aside.is_in_place(node, case.parent.fd):
                return True
            if (now.st_uid, now.st_mode) != (node.stat.st_uid, node.stat.st_mode):
                case.parent.pending.append(node.name)
                return True
            try:
                return self._while_live(case) if case.is_live else self._once_finished(case)
            except OSError as error:
                if error.errno not in walker.GONE:
                    self._leave_withheld(case)
                return True

    def _once_finished(self, case: Case) -> bool:
        content = self._read(case.node)
        if not self._passes(case, content):
            return self._disarm(case, content)
        if case.is_gits and case.node.name == ".git":
            self.protection.note_made(case.node.fd)
        return False

    def _while_live(self, case: Case) -> bool:
        node, parties = case.node, self.parties
        if not node.is_file:
            return self._once_finished(case)
        if case.is_gits:
            return self._gits_while_live(case)
        if node.stat.st_uid in parties.running and not node.stat.st_size and _age(node) < _WRITE_TIME:
            self.noted.again.add(node.path)  # git is about to fill it
            return True
        if node.stat.st_uid not in (parties.owner.uid, *parties.agents):
            return self._disarm(case, None)
        if node.stat.st_nlink > 1:  # its other name could be used to open it again
            return self._keep_or_disarm(case, self._read(node))
        passes = self._passes(case, content := self._read(node))
        if passes and self._let_pass(case):
            return True
        if passes and _age(node) < _WRITE_TIME:  # git has yet to close it
            self.noted.again.add(node.path)
            return True
        if parties.owner.uid == 0:  # no mode keeps root's programs out
            return self._disarm(case, content)
        self._withhold(case._replace(node=node._replace(stat=os.fstat(node.fd))))
        if case.current.user and not passes:
            self._note_armed(case)
        self.result.guard(Guard(agent, node.path, guards.WITHHELD, "") for agent in case.suspects)
        return True

    def _let_pass(self, case: Case) -> bool:
        """False while the file is open for writing. Only a file's owner can ask that, so it becomes ours."""
        node, parties = case.node, self.parties
        if node.stat.st_uid != parties.owner.uid:
            mode = set_aside.intended_mode(node.stat, case.current)
            marked = acl.add(self._inherited(case, mode), dict.fromkeys(case.suspects, mode >> 6))
            change = InodeChange(group=parties.owner.gid, access=acl.encode(marked).hex())
            change_now(self.monitor, node.fd, node.path, change)
        with acls.opened(node, self.monitor) as fd:
            if not leases.take(fd):
                return False
            lease = fd if leases.is_held(fd) else None
            content = os.pread(fd, min(os.fstat(fd).st_size, known_versions.MAX_SIZE) + 1, 0)
            return self._passes(case, content) and self._keep(case, content, lease)

    def _gits_while_live(self, case: Case) -> bool:
        """See `git_files.py`."""
        node, parties, content = case.node, self.parties, self._read(case.node)
        if not self.protection.is_rewritable(
            node, case.parent
        ):  # not git's work: it was linked or moved here
            return self._keep_or_disarm(case, content)
        if content == b"" or self._passes(case, content):  # git empties a file for a moment as it writes it
            self.noted.git_files[node.path] = content or b""
            return False
        is_agents_alone = {node.stat.st_uid, case.parent.stat.st_uid} <= parties.running
        if not (is_agents_alone and node.name in repository.CONFIGS) or parties.owner.uid == 0:
            return self._disarm(case, content)
        # The owner's git has no need of this config, and yet would read it as a submodule's. It stays the
        # agent's, since git gives a config's mode to the next version, and 0600 then still suits the agent.
        if node.stat.st_mode & 0o077:
            change_now(self.monitor, node.fd, node.path, InodeChange(mode=node.stat.st_mode & 0o700))
            self._note_armed(case)
        self.noted.git_files[node.path] = b""
        return True

    def _keep_or_disarm(self, case: Case, content: bytes | None) -> bool:
        if content is None or not self._passes(case, content):
            return self._disarm(case, content)
        self._keep(case, content, None)
        return True

    def _keep(self, case: Case, content: bytes, lease: int | None) -> bool:
        """Put content that has passed in a fresh inode of the owner's. False if it has changed meanwhile."""
        node, parent = case.node, case.parent
        self._open_folder(parent)
        baseline = self._inherited(case, set_aside.intended_mode(node.stat, case.current))
        fresh = NewFile(content, self._target(case, baseline), parent.inherited.new_files.gid)
        identity = set_aside.replace_inode(
            node, parent.fd, self._top(case), fresh, lambda: lease is None or leases.is_held(lease)
        )
        if identity is None:
            return False
        is_owners_repository = not parent.inherited.in_agents_repository
        # One of git's is noted so that it does not pass for the owner's under another name.
        if case.is_gits or (is_owners_repository and self.protection.versions.is_tracked(node.path)):
            self.noted.kept.append(KeptFile(node.path, identity, not case.is_gits, baseline.mode, content))
        parent.pending.append(node.name)
        return True

    def _disarm(self, case: Case, content: bytes | None) -> bool:
        node, parent, agent = case.node, case.parent, min(case.suspects)
        replacement = None
        is_config = case.is_gits and node.name in repository.CONFIGS
        has_no_owners = is_config and parent.stat.st_uid in self.parties.agents
        if not has_no_owners and (kept := versions.kept_content(self.config.ctx.store, node.path)):
            replacement = NewFile(kept[0], self._target(case, acl.from_mode(kept[1])))
        elif is_config:
            harmless = self._harmless_config(case, content) or ""
            replacement = NewFile(harmless.encode(), self._target(case, self._inherited(case, 0o666)))
        self._open_folder(parent)
        name = set_aside.disarm(node, parent.fd, replacement)
        self.result.find(agent, node.path, guards.DISARMED, f"{parent.path}/{name}")
        parent.pending += [name, node.name] if replacement else [name]
        if case.is_live:
            self._note_armed(case)
        if content is not None and not case.is_live:
            self.protection.versions.refuse(node.path, content)
        return True

    def _open_folder(self, holder: DirState) -> None:
        """The event reader and handback leave an agent's folder as it is until they must write in it."""
        if (found := os.fstat(holder.fd)).st_uid in self.parties.agents:
            folder = Node(holder.fd, holder.path, "", found)
            for write in decide.lend(self.parties, acls.inode_of(folder), holder.inherited.wants):
                self.executor.write(folder, write)

    def _withhold(self, case: Case) -> None:
        """Only its maker may go on writing it."""
        writers = case.suspects if case.is_live else ()
        wants = tuple((uid, rights if uid in writers else rights & ~W) for uid, rights in case.wants)
        set_aside.withhold(case.node, case.current, wants, self.parties.owner, self.monitor)

    def _leave_withheld(self, case: Case) -> None:
        """On a full disk, the file cannot be renamed. Withheld, it is harmless until that is tried again."""
        node = case.node._replace(stat=os.fstat(case.node.fd))
        if node.is_file and node.stat.st_uid in (self.parties.owner.uid, *self.parties.agents):
            try:
                self._withhold(case._replace(node=node, current=acls.read(node.fd, node.stat.st_mode)))
            except OSError:
                self.result.skipped["unwritable"] += bool(os.fstat(node.fd).st_mode & 0o777)
        if case.is_live and not (node.is_file and self.parties.owner.uid):  # then it is still armed
            self.noted.again.add(node.path)
            self._note_armed(case)
        self.result.guard(Guard(agent, node.path, guards.WITHHELD, "") for agent in case.suspects)
        if not case.is_live:
            self.noted.stuck.append(PendingDisarm(node.path, min(case.suspects), inodes.identity(node.fd)))

    def _note_armed(self, case: Case) -> None:
        self.noted.armed += [(agent, case.node.path) for agent in case.suspects]

    def _inherited(self, case: Case, mode: int) -> Acl:
        return case.parent.inherited.new_files.acl(mode)

    def _target(self, case: Case, baseline: Acl) -> Acl:
        """Writable for the owner, or its entries would mark it as one that an agent could have moved."""
        wants = tuple((uid, rights & ~W) for uid, rights in case.wants)
        return targets.access(baseline._replace(user=baseline.user | W), wants, False, movable=True)

    def _read(self, node: Node) -> bytes | None:
        return acls.content(node, self.monitor, known_versions.MAX_SIZE) if node.is_file else None

    def _passes(self, case: Case, content: bytes | None) -> bool:
        node, known = case.node, self.protection.versions
        if node.is_link:
            is_owners = node.stat.st_uid == self.parties.owner.uid
            return is_owners and known.has_had_link(node.path, os.readlink(b"", dir_fd=node.fd))
        if content is None or len(content) > known_versions.MAX_SIZE:
            return False
        return (case.is_gits and self._is_harmless(case, content)) or known.has_had(node.path, content)

    def _is_harmless(self, case: Case, content: bytes) -> bool:
        text = content.decode(errors="replace")
        if case.node.name == ".git":
            path = repository.parse_gitfile(content)
            return path is not None and path.isprintable() and self._within(case, path)
        if case.node.name == "commondir":
            return names.parent(case.parent.path).endswith("/worktrees") and text == "../..\n"
        return self._harmless_config(case, content) is None

    def _harmless_config(self, case: Case, content: bytes | None) -> str | None:
        text = (
            "\0"
            if content is None or len(content) > known_versions.MAX_SIZE
            else content.decode(errors="replace")
        )
        return config_format.harmless(text, lambda path: self._within(case, path))

    def _within(self, case: Case, relative: str) -> bool:
        return bool(opening.real_path_inside(os.path.join(case.parent.path, relative), self._top(case)))

    def _top(self, case: Case) -> str:
        """The granted path through which the suspects reach the file."""
        theirs = (row for row in self.config.former if row.agent in case.suspects)
        grant = rules.nearest(theirs, case.node.path)
        return grant.path if grant else self.config.root


def _age(node: Node) -> float:
    return time.time() - inodes.born(node.fd)[1] / 1e9
