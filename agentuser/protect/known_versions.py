"""Whether the owner has had some content at a protected path, and whether git tracks that path."""

import hashlib
from collections.abc import Collection

from agentuser.git import repository
from agentuser.model import budget, names
from agentuser.store import versions
from agentuser.store.database import Store

MAX_SIZE = 1 << 20  # of a file that can pass

_MAX_LEVELS = 64  # between a file and the top of its worktree


def digest(content: bytes, algorithm: str = "sha1", kind: bytes = b"blob") -> str:
    """As git names it."""
    return hashlib.new(algorithm, b"%s %d\0%s" % (kind, len(content), content)).hexdigest()


class KnownVersions:
    """`repositories` are the identities of the git folders whose branches count."""

    def __init__(self, store: Store, repositories: Collection[str]) -> None:
        self.store = store
        self.repositories = repositories
        self._is_top: dict[str, bool] = {}
        self._tracked: set[str] | None = None

    def is_tracked(self, path: str) -> bool:
        """A folder is, if anything in it is."""
        if self._tracked is None:
            files = versions.tracked(self.store, self.repositories)
            self._tracked = files | {above[1:] for file in files for above in names.ancestors(f"/{file}")}
        return bool(self._tracked) and self._relative(path) in self._tracked

    def has_had(self, path: str, content: bytes) -> bool:
        if digest(content) in versions.passing(self.store, path, {versions.DISK}):
            return True
        on_branches = versions.passing(self.store, self._relative(path), self.repositories)
        forms = {content, content.replace(b"\r\n", b"\n")}  # git may change line ends on the way out
        return any(
            digest(form, algorithm) in on_branches for form in forms for algorithm in ("sha1", "sha256")
        )

    def has_had_link(self, path: str, target: bytes) -> bool:
        return digest(target, kind=b"link") in versions.passing(self.store, path, {versions.DISK})

    def refuse(self, path: str, content: bytes) -> None:
        """It must not come to pass because the owner commits an index that the agent has staged it in."""
        if self.is_tracked(path):
            both = [(self._relative(path), digest(content, algorithm)) for algorithm in ("sha1", "sha256")]
            for identity in self.repositories:
                versions.add(self.store, identity, both, passes=False)

    def _relative(self, path: str) -> str:
        """To the top of its worktree; empty if it is in none."""
        if len(path) <= budget.MAX_STORED_PATH:
            for _, above in zip(range(_MAX_LEVELS), names.ancestors(path), strict=False):
                if above not in self._is_top:
                    self._is_top[above] = repository.is_work_tree(above)
                if self._is_top[above]:
                    return path[len(above) + 1 :]
        return ""
