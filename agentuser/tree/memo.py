"""`decide.py`, memoised. A large tree has few kinds of folder, and few kinds of inode in each."""

import stat
from functools import lru_cache

from agentuser.tree import decide
from agentuser.tree.facts import Decision, Inherited, Inode, Particulars, Parties

_MOST = 256  # of anything that is remembered, since an agent can give each of its files another ACL


class Decisions:
    """For the entries of all folders that pass on the same."""

    def __init__(self, parties: Parties, inherited: Inherited, family: list["Decisions"]) -> None:
        """`family` has the others of the same walk, each at its `number`."""
        self.parties, self.inherited, self.family = parties, inherited, family
        self.number = len(family)
        if self.number < _MOST:
            family.append(self)
        self.file = lru_cache(_MOST)(self._file)
        self.folder = lru_cache(_MOST)(self._folder)
        self.routine = lru_cache(_MOST)(self._routine)

    def _file(self, inode: Inode, known: Particulars) -> Decision:
        return decide.file(self.parties, self.inherited, inode, known)

    def _folder(self, inode: Inode, known: Particulars) -> tuple[Decision, "Decisions | None"]:
        """With the decisions for what it holds, if the walk may go in."""
        decision = decide.folder(self.parties, self.inherited, inode, known)
        if decision.inherited is None:
            return decision, None
        alike = next((other for other in self.family if other.inherited == decision.inherited), None)
        return decision, alike or Decisions(self.parties, decision.inherited, self.family)

    def _routine(self, mode: int, uid: int, gid: int, access: bytes) -> Decision | None:
        """For a file with no particulars, if its writes are all there is to do, whatever its past."""
        inode = Inode(mode, uid, gid, access)
        decision = self._file(inode, Particulars())
        is_reported = any(write.hands_back for write in decision.writes) and is_new_program(
            self.inherited, mode
        )
        has_more = decision.guards or decision.skipped or decision.original or is_reported
        if has_more or not stat.S_ISREG(mode) or any(write.journalled for write in decision.writes):
            return None
        recent = Particulars(is_new=True, was_renamed=self.parties.have_renamed)
        return decision if decision == self._file(inode, recent) else None


def is_new_program(parent: Inherited, mode: int) -> bool:
    """Whether `review` hears of an agent's file for its mode."""
    return bool(mode & stat.S_IXUSR) and not (parent.kind.dependency or parent.kind.protected)
