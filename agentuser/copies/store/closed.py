"""Which files a grant would leave closed. No ACL says so yet when a checkpoint or a draft is made."""

import functools
import os
import stat
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from agentuser.context import Context
from agentuser.model import guards, names, rights, rules, targets
from agentuser.model.records import Grant, Guard
from agentuser.tree import name_lists

if TYPE_CHECKING:
    from agentuser.tree.classify import Classifier, Has, PathKind

_CACHED_FOLDERS = 512


class AgentAccess(NamedTuple):
    """An agent's grants and denies, with those that the run is about to make, and its known guards."""

    grants: Sequence[Grant] = ()
    guards: Sequence[Guard] = ()

    def covered(self, root: str) -> set[str]:
        """The relative paths beneath the root that are denied or known to be closed, and hold no grant."""
        paths = {guard.path for guard in self.guards if guard.kind in guards.COVERED}
        paths |= {grant.path for grant in self.grants if not grant.rights}
        writable = [grant.path for grant in self.grants if grant.rights & rights.W]
        inner = {above for path in writable for above in (path, *names.ancestors(path))}
        return {path[len(root) + 1 :] for path in paths - inner if names.inside(path, root)}


class PathKinds:
    """Asks the classifier about paths beneath `top` in any order, and remembers its answers for folders.

    `look_into` says which names a folder holds, since a snapshot's folders are not on the disk.
    """

    def __init__(self, classifier: "Classifier", top: str, look_into: Callable[[str], "Has"]) -> None:
        self._classifier, self._top, self._look_into = classifier, top, look_into
        self.of_folder = functools.lru_cache(_CACHED_FOLDERS)(self._of_folder)

    def of(self, path: str, mode: int) -> "PathKind":
        if path == self._top:
            # The owner has chosen the top, so its own name does not protect all that is in it.
            kind = self._classifier.classify_below(path, path, mode, self._look_into)
            return kind._replace(protected=False)
        parent = self.of_folder(names.parent(path))
        return self._classifier.classify(path, mode, parent, self._look_into(path))

    def _of_folder(self, path: str) -> "PathKind":
        return self.of(path, stat.S_IFDIR)


class ClosedFiles:
    def __init__(self, ctx: Context, access: AgentAccess) -> None:
        self._ctx, self._grants = ctx, access.grants
        self._made = {guard.path for guard in access.guards if guard.kind == guards.MADE}
        self._classifier: Classifier | None = None
        self._kinds: dict[str, PathKinds] = {}  # by a grant's path
        self._places: dict[str, list[str]] | None = None  # the names that are secret places, by their folder

    def load(self) -> "Classifier":
        """Reads the name lists, which a checkpoint that meets no new name never waits for."""
        self._classifier = self._classifier or name_lists.classifier(self._ctx)
        return self._classifier

    def suspects(self, folder: str, listed: Collection[str]) -> set[str]:
        """A quick test for a whole folder: any other file there is closed only if it is owner-only."""
        classifier = self._classifier or self.load()
        if self._places is None:
            self._places = {}
            for above, _, name in (place.rpartition("/") for place in classifier.secret_places):
                self._places.setdefault(above, []).append(name)
        return {*filter(classifier.lists.may_match, listed), *self._places.get(folder, ())}

    def is_closed(self, path: str, fd: int, mode: int) -> bool:
        """For an open file or folder. `mode` is without any agent's ACL entries."""
        classifier, name = self._classifier or self.load(), path.rpartition("/")[2]
        if mode & 0o077 and path not in classifier.secret_places and not classifier.lists.may_match(name):
            return False
        from agentuser.tree import acls, classify

        if (grant := rules.nearest(self._grants, path)) is None:
            return False
        if grant.path not in self._kinds:
            self._kinds[grant.path] = PathKinds(classifier, grant.path, classify.on_disk)
        kind = self._kinds[grant.path].of(path, mode)
        has_token = kind.settings and classify.holds_credential(os.pread(fd, classify.MAX_SEARCHED + 1, 0))
        facts = rules.Facts(
            owner_only=not mode & 0o077,
            secret=kind.secret or has_token,
            readers=targets.holders(acls.read(fd, mode), {grant.agent}, rights.R),
            makers=frozenset({grant.agent} if path in self._made else ()),
        )
        return not rules.decide(rules.enter(grant), path, facts)[0].rights
