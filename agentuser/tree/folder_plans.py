"""The fast path for ordinary folders: one that is like another, in a like parent, gets what that one got."""

import os
from typing import NamedTuple

from agentuser.model import acl, budget
from agentuser.protect import protection
from agentuser.protocol.operations import InodeChange
from agentuser.tree.by_root import ByRoot
from agentuser.tree.state import DirState, WalkConfig

_OPEN = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_PLANS = 1000
_INHERITED = ("scopes", "wants", "umask", "new_gid", "setgid", "default", "found_default", "left_default")
_SHARED = (*_INHERITED, "writers", "distrusted", "vendored", "in_git", "made")


class Look(NamedTuple):
    """A folder, open for listing, and all that its treatment depends on."""

    fd: int
    stat: os.stat_result
    key: object
    has_acl: bool


class Plan(NamedTuple):
    place: dict[str, object]
    access: bytes  # to write, if anything


class FolderPlans:
    def __init__(self, job: WalkConfig, by_root: ByRoot, special: set[int]) -> None:
        """`special` are the inode numbers that the state file knows."""
        self.job = job
        self._by_root = by_root
        self._special = special
        self._plans: dict[object, Plan] = {}
        self._kinds: dict[object, int] = {}

    def look(self, parent: DirState, name: str) -> Look | None:
        """None if it needs the full rules, whatever its mode."""
        if parent.protected or parent.is_git or parent.too_deep or name in self.job.lists.vendored:
            return None
        if parent.depth >= budget.MAX_DEPTH or len(parent.path) > budget.MAX_PATH - 1024:
            return None
        try:
            fd = os.open(name, _OPEN, dir_fd=parent.fd)
        except OSError:
            return None
        try:
            found, attributes = os.fstat(fd), os.listxattr(fd)
            is_plain = found.st_dev == parent.stat.st_dev and found.st_ino not in self._special
            if found.st_uid != self.job.owner.uid:
                is_plain = (
                    is_plain and found.st_uid in self.job.agents and not protection.has_entry(fd, ".git")
                )
            if is_plain and not protection.is_git_folder(fd, name):
                access = os.getxattr(fd, acl.ACCESS) if acl.ACCESS in attributes else b""
                default = os.getxattr(fd, acl.DEFAULT) if acl.DEFAULT in attributes else b""
                key = (self.kind(parent), found.st_mode, found.st_uid, found.st_gid, access, default)
                return Look(fd, found, key, bool(access or default))
        except OSError:
            pass
        os.close(fd)
        return None

    def apply(self, look: Look, parent: DirState, path: str) -> tuple[DirState, bool] | None:
        """The place, which takes over the descriptor, and whether an ACL was written."""
        if (plan := self._plans.get(look.key)) is None:
            return None
        try:
            if plan.access and look.stat.st_uid != self.job.owner.uid:
                self._by_root.now(look.fd, path, InodeChange(access=plan.access.hex()))
            elif plan.access and not self.job.dry_run:
                os.setxattr(look.fd, acl.ACCESS, plan.access)
        except OSError:
            return None
        place = DirState(look.fd, path, look.stat)
        vars(place).update(plan.place, depth=parent.depth + 1, deep=True)
        return place, bool(plan.access)

    def learn(self, look: Look, place: DirState) -> None:
        """From a folder that has had the full rules."""
        is_same = (place.stat.st_ino, place.stat.st_ctime_ns) == (look.stat.st_ino, look.stat.st_ctime_ns)
        if is_same and place.planned is not None and len(self._plans) < _MAX_PLANS:
            shared = {name: getattr(place, name) for name in (*_SHARED, "baseline")}
            self._plans[look.key] = Plan({**shared, "kind": self.kind(place)}, place.planned)

    def kind(self, place: DirState) -> int:
        if not place.kind:
            state = tuple(getattr(place, name) for name in _SHARED)
            place.kind = self._kinds.setdefault(state, len(self._kinds) + 1)
        return place.kind
