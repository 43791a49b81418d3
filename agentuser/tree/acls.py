"""Reading an inode's baseline, and writing its ACLs."""

import errno
import os
import stat
from functools import lru_cache
from typing import NamedTuple

from agentuser.errors import Error
from agentuser.linux import descriptors
from agentuser.model import acl, targets
from agentuser.model.acl import Acl, Entries
from agentuser.protocol.operations import InodeChange
from agentuser.tree.background import Removals
from agentuser.tree.by_root import ByRoot
from agentuser.tree.journal import Baselines
from agentuser.tree.state import DirState, Node, WalkConfig, WalkResult

NO_ROOM = frozenset({errno.ENOSPC, errno.EDQUOT, errno.E2BIG})
_SPECIAL_BITS = stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX

_decode = lru_cache(1024)(acl.decode)
_encode = lru_cache(1024)(acl.encode)
_strip = lru_cache(1024)(acl.strip)
_access = lru_cache(1024)(targets.access)
_default = lru_cache(1024)(targets.default)


class RootPlan(NamedTuple):
    """What root does to an agent's inode, and to any other that is like it."""

    change: InodeChange | None = None
    fallback: InodeChange | None = (
        None  # where that does not fit, this at least takes the agents' entries away
    )


@lru_cache(1024)
def _taking(mode: int | None, gid: int, target: Acl, baseline: Acl) -> RootPlan:
    return RootPlan(
        InodeChange(mode, gid, _encode(target).hex()), InodeChange(mode, gid, _encode(baseline).hex())
    )


def read_raw(fd: int, attribute: str) -> bytes:
    try:
        return os.getxattr(descriptors.link_to(fd), attribute)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return b""
        raise


def read(fd: int, mode: int) -> Acl:
    raw = read_raw(fd, acl.ACCESS)
    return _decode(raw) if raw else acl.from_mode(mode)


def as_raw(value: Acl) -> bytes:
    """As `read_raw` gives it."""
    return b"" if value.mask is None else _encode(value)


def read_default(fd: int) -> Acl | None:
    raw = read_raw(fd, acl.DEFAULT)
    return _decode(raw) if raw else None


class Acls:
    def __init__(self, job: WalkConfig, tally: WalkResult) -> None:
        self.job = job
        self.tally = tally
        self.journal = Baselines(job.store)
        self.by_root = ByRoot(job.monitor)
        self.removals = Removals()

    def derive(self, current: Acl) -> Acl:
        return _strip(current, self.job.agents, self.job.owner.uid)

    def baseline(self, node: Node, current: Acl) -> Acl:
        derived = self.derive(current)
        found = derived != current and self.journal.find(node.fd, node.stat.st_ino, False, current)
        return (found[0] if found else None) or derived

    def default_baseline(self, node: Node, parent: DirState, current: Acl | None) -> Acl | None:
        if current is None or self.derive(current) == current:
            return current
        if found := self.journal.find(node.fd, node.stat.st_ino, True, current):
            return found[0]
        if parent.default and current == parent.found_default:
            return parent.default  # the folder was made during the grant
        return targets.strip_default(current, self.job.agents, self.job.owner.uid)

    def plan(
        self, node: Node, current: Acl, baseline: Acl, wants: Entries, exactly: bool = False
    ) -> tuple[Acl, bool]:
        """The ACL that the inode is to have, and whether the journal must hear of it."""
        target = _access(baseline, wants, node.is_folder)
        if target == current or (not exactly and targets.fits(current, target, wants, self.job.agents)):
            return current, False
        return target, self.derive(target) != baseline or self._journalled(node)

    def set_access(
        self, node: Node, current: Acl, baseline: Acl, wants: Entries, exactly: bool = False
    ) -> bytes | None:
        """Returns what an inode like this one can be given with no more ado: an ACL, or nothing."""
        target, journalled = self.plan(node, current, baseline, wants, exactly)
        if target.mask is not None or current.mask is not None:
            self.tally.note_exception(node.path)
        if target != current:
            self._change(node, False, baseline, target, journalled)
        if journalled or self._journalled(node) or self._needs_root(node):
            return None
        return b"" if target == current else _encode(target)

    def take(self, node: Node, baseline: Acl, wants: Entries, gid: int, special_bits: int) -> RootPlan | None:
        """Make an agent's inode the owner's. Returns the plan, unless the journal must hear of each."""
        target = _access(baseline, wants, node.is_folder)
        # An ACL sets all of the mode but the special bits.
        mode = baseline.mode | special_bits if special_bits or node.stat.st_mode & _SPECIAL_BITS else None
        plan = (
            RootPlan(*[InodeChange(group=gid)] * 2) if node.is_link else _taking(mode, gid, target, baseline)
        )
        if node.is_link or self.derive(target) == baseline:
            self.follow(plan, node)
            return plan

        def write(fd: int) -> bool:
            self.follow(plan, node._replace(fd=fd))
            return True

        self.journal.keep(node.fd, node.stat.st_ino, False, (baseline, target), write)
        self.journal.flush()
        return None

    def follow(self, plan: RootPlan, node: Node) -> None:
        def failed(fd: int, code: int) -> None:
            self._failed(node.path, code)
            if plan.fallback:
                self.by_root.now(fd, node.path, plan.fallback)

        if plan.change:
            self.by_root.later(node.fd, plan.change, failed)
            self.tally.written += plan.change.group is None
            self.tally.handed_back += plan.change.group is not None

    def heirs(self, place: DirState) -> set[int]:
        """The agents that get a default entry there."""
        return {s.grant.agent for s in place.scopes if place.in_git or s.grant.id in self.job.inheriting}

    def set_default(self, node: Node, parent: DirState, place: DirState) -> None:
        owner = self.job.owner.uid
        heirs = self.heirs(place)
        wants = tuple(want for want in place.wants if want[0] in heirs) if heirs else ()
        place.left_default = target = _default(place.default, wants, owner, place.umask)
        if target or place.found_default:
            self.tally.note_exception(node.path)
        if target != place.found_default:
            place.planned = None
            derivable = targets.strip_default(target, self.job.agents, owner) == place.default
            misleading = parent.default not in (None, place.default) and target == parent.left_default
            self._change(
                node, True, place.default, target, not derivable or misleading or self._journalled(node)
            )

    def write(self, node: Node, is_default: bool, target: Acl | None, fallback: Acl | None) -> bool:
        """Where there is no room for `target`, `fallback` at least takes the agents' entries away."""
        raw, link = _encode(target) if target else b"", descriptors.link_to(node.fd)
        try:
            if self._needs_root(node):
                change = InodeChange(default=raw.hex()) if is_default else InodeChange(access=raw.hex())
                self.by_root.now(node.fd, node.path, change)
            elif raw:
                os.setxattr(link, acl.DEFAULT if is_default else acl.ACCESS, raw)
            else:
                os.removexattr(link, acl.DEFAULT)
        except OSError as error:
            self._failed(node.path, error.errno)
            if error.errno in NO_ROOM and fallback != target:
                self.write(node, is_default, fallback, fallback)
            return False
        self.tally.written += 1
        return True

    def is_changeable(self, node: Node) -> bool:
        owner = self.job.owner
        if node.stat.st_uid != owner.uid:
            self.tally.skipped["not_yours"] += 1
        elif loses_setgid(node, self.job) and not node.is_folder:  # root writes a folder's
            self.tally.skipped["setgid"] += 1
        else:
            return True
        return False

    def _failed(self, path: str, code: int | None) -> None:
        if code in NO_ROOM and self.job.subject:
            raise Error(
                f"there is no room for an ACL entry on {path}",
                "free space on its disk, or revoke it from other agents: a filesystem caps the entries",
            ) from None
        self.tally.skipped["unwritable"] += 1

    def _needs_root(self, node: Node) -> bool:
        return node.stat.st_uid != self.job.owner.uid or (node.is_folder and loses_setgid(node, self.job))

    def _journalled(self, node: Node) -> bool:
        return self.journal.key(node.stat.st_ino) in self.journal.inodes

    def _change(
        self, node: Node, is_default: bool, baseline: Acl | None, target: Acl | None, journalled: bool
    ) -> None:
        can_wait = target is None and not (journalled or self._needs_root(node))
        if self.job.dry_run or (can_wait and self.removals.offer(node.fd)):
            self.tally.written += 1
        elif not journalled:
            self.write(node, is_default, target, baseline)
        else:
            self.journal.keep(
                node.fd,
                node.stat.st_ino,
                is_default,
                (baseline, target),
                lambda fd: self.write(node._replace(fd=fd), is_default, target, baseline),
            )
            if self._needs_root(node):  # before the inode changes hands
                self.journal.flush()


def loses_setgid(node: Node, job: WalkConfig) -> bool:
    """Whether the owner's own write of an ACL would clear the bit."""
    return bool(node.stat.st_mode & stat.S_ISGID) and node.stat.st_gid not in job.owner.groups
