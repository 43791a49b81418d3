"""Which files a grant leaves closed, decided without it: a copy is made before the grant, or in its place."""

import os
import stat
from collections.abc import Sequence
from typing import TYPE_CHECKING

from agentuser.context import Context
from agentuser.model import guards, names, rights, rules, targets
from agentuser.model.records import Grant, Guard
from agentuser.tree import name_lists

if TYPE_CHECKING:
    from agentuser.model.lists import Lists


def covered(root: str, grants: Sequence[Grant], found: Sequence[Guard]) -> set[str]:
    """What is denied or known to be closed beneath the root, relative to it, unless a grant lies inside."""
    paths = {guard.path for guard in found if guard.kind in guards.COVERED}
    paths |= {grant.path for grant in grants if not grant.rights}
    inner = {above for g in grants if g.rights & rights.W for above in (g.path, *names.ancestors(g.path))}
    return {path[len(root) + 1 :] for path in paths - inner if names.inside(path, root)}


class Closer:
    def __init__(self, ctx: Context, grants: Sequence[Grant], found: Sequence[Guard] = ()) -> None:
        self._ctx, self._grants = ctx, grants
        self._made = {guard.path for guard in found if guard.kind == guards.MADE}
        self._lists: Lists | None = None
        self._places: frozenset[str] = frozenset()

    def lists(self) -> "Lists":
        """A checkpoint that meets no new name does not wait for them."""
        if self._lists is None:
            from agentuser.tree.apply_rules import secret_places

            self._lists = name_lists.load(self._ctx)
            self._places = frozenset(secret_places(self._ctx.owner.home, self._lists.home_secret))
        return self._lists

    def closes(self, path: str, fd: int, mode: int) -> bool:
        """`mode` is without any agent's entries."""
        lists = self._lists or self.lists()
        if mode & 0o077 and path not in self._places and not lists.may_match(path.rpartition("/")[2]):
            return False
        from agentuser.tree import acls

        if (grant := rules.nearest(self._grants, path)) is None:
            return False
        facts = rules.Facts(
            owner_only=not mode & 0o077,
            secret=path in self._places or self._is_secret(path, fd, stat.S_ISDIR(mode), grant),
            readers=targets.holders(acls.read(fd, mode), {grant.agent}, rights.R),
            makers=frozenset({grant.agent} if path in self._made else ()),
        )
        return not rules.decide(rules.enter(grant), path, facts)[0].rights

    def _is_secret(self, path: str, fd: int, is_folder: bool, grant: Grant) -> bool:
        from agentuser.model.lists import MAX_SEARCHED

        lists, folders = self.lists(), path[len(grant.path) :].split("/")[:-1]
        if not lists.vendored.isdisjoint(folders):
            return False
        if lists.is_secret(path, is_folder):
            return True
        may_hold = not is_folder and lists.may_hold_token(path)
        return may_hold and lists.holds_token(path, os.pread(fd, MAX_SEARCHED + 1, 0))
