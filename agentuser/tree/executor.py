"""Carrying out decisions. A walk writes to an inode only through here."""

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

from agentuser.errors import Error
from agentuser.model import acl
from agentuser.tree import decide, survey
from agentuser.tree.acls import Node
from agentuser.tree.by_root import ByRoot, change_now
from agentuser.tree.facts import Write
from agentuser.tree.journal import Baselines
from agentuser.tree.memo import Decisions
from agentuser.tree.state import WalkConfig, WalkResult

_NO_ROOM = frozenset({errno.ENOSPC, errno.EDQUOT, errno.E2BIG})
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY


class BatchResult(NamedTuple):
    left: list[int]  # the positions of the names that turned out to need a closer look
    written: int
    executables: int
    has_acls: bool


class Executor:
    def __init__(self, config: WalkConfig, result: WalkResult) -> None:
        self.config, self.result = config, result
        self.journal = Baselines(config.ctx.store)
        self.by_root = ByRoot(config.ctx.monitor, self._failed_later)

    def write(self, node: Node, write: Write) -> None:
        if self.config.dry_run:
            self.result.written += node.stat.st_uid == self.config.parties.owner.uid
        elif write.journalled:
            self.journal.keep(
                node.fd,
                node.stat.st_ino,
                write.is_default,
                (write.baseline, write.acl),
                lambda fd: self._make(node._replace(fd=fd), write),
            )
            if write.by_root:  # before the inode changes hands
                self.journal.flush()
        else:
            self._make(node, write)

    def write_batch(
        self, folder: int, path: str, names: Sequence[str], decisions: Decisions, asks_root: bool = True
    ) -> BatchResult:
        """Bring in line those of a folder's files that turn out to have no particulars.

        This loop is nearly all of a large walk, so it makes no object for a file.
        """
        until = self.config.focus.until if self.config.focus else 0.0
        routine, journalled, dry_run = decisions.routine, self.journal.inodes, self.config.dry_run
        left, access, written, executables, has_acls, has_lent = [], b"", 0, 0, False, False
        for position, name in enumerate(names):
            try:
                fd = os.open(name, _FILE, dir_fd=folder)
            except OSError:
                left.append(position)
                continue
            try:
                mode, number, _, links, uid, gid, _, _, _, _ = found = os.fstat(fd)
                try:  # neighbours are alike, and a guess saves a system call or an exception
                    access = os.getxattr(fd, acl.ACCESS) if access or acl.ACCESS in os.listxattr(fd) else b""
                except OSError as error:
                    if error.errno != errno.ENODATA:
                        raise
                    access = b""
                decision = routine(mode, uid, gid, access)
                is_busy = until and survey.is_in_flux(fd, found, until)
                if decision is None or links != 1 or number in journalled or is_busy:
                    left.append(position)
                    continue
                for write in decision.writes:
                    if not write.by_root:
                        if not dry_run:
                            os.setxattr(fd, acl.ACCESS, write.encoded)
                        written += 1
                    elif asks_root and not dry_run:
                        has_lent |= not self._ask_root_later(fd, f"{path}/{name}", write)
                    else:
                        left.append(position)
                        break
                else:
                    executables += mode >> 6 & 1
                    has_acls = has_acls or decision.has_acl
            except OSError:
                left.append(position)
            finally:
                os.close(fd)
        if has_lent:  # the agent is at work, and a late write would undo its next chmod
            self.by_root.flush()
        return BatchResult(left, written, executables, has_acls)

    def _make(self, node: Node, write: Write) -> bool:
        """Whether it worked, as far as is known by now."""
        if write.hands_back:
            self._ask_root_later(node.fd, node.path, write)
            return True
        if write.seen:
            write = decide.after_chmod(write, os.fstat(node.fd).st_mode)
        try:
            if write.by_root:
                change_now(self.config.ctx.monitor, node.fd, node.path, write.by_root)
            elif write.encoded:
                os.setxattr(node.handle, acl.DEFAULT if write.is_default else acl.ACCESS, write.encoded)
            else:
                os.removexattr(node.handle, acl.DEFAULT)
        except OSError as error:
            self._failed(node, write, error.errno)
            return False
        self.result.written += 1
        return True

    def _ask_root_later(self, fd: int, path: str, write: Write) -> bool:
        """Whether it hands the inode back."""
        self.by_root.later(fd, path, write)
        if hands_back := write.hands_back:
            self.result.handed_back += 1
        else:
            self.result.written += 1
        return hands_back

    def _failed_later(self, fd: int, path: str, write: Write, code: int) -> None:
        self._failed(Node(fd, path, "", os.fstat(fd)), write, code)

    def _failed(self, node: Node, write: Write, code: int | None) -> None:
        if code in _NO_ROOM and self.config.subject:
            raise Error(
                f"there is no room for an ACL entry on {node.path}",
                "free space on its disk, or revoke it from other agents: a filesystem caps the entries",
            ) from None
        self.result.skipped["unwritable"] += 1
        if write.fallback and write.fallback.by_root and write.hands_back:  # or the handback stays pending
            change_now(self.config.ctx.monitor, node.fd, node.path, write.fallback.by_root)
        elif write.fallback and code in _NO_ROOM:
            self._make(node, write.fallback)
