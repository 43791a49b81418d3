"""Whether a stored grant still counts: its path may lead elsewhere now, or host policy may forbid it."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from agentuser.linux.opening import identity
from agentuser.model import names
from agentuser.model.owner import Owner
from agentuser.model.policy import Policy
from agentuser.model.records import Grant


def stale(grants: Iterable[Grant]) -> list[int]:
    """The ids of grants whose path no longer leads to what was granted. A deny is for a name, and holds."""
    return [grant.id for grant in grants if grant.rights and not _is_in_place(grant)]


def _is_in_place(grant: Grant) -> bool:
    found = identity(grant.path)
    return bool(found) if grant.is_device else found == grant.identity


def forbidden_by(policy: Policy, owner: Owner, path: str) -> str | None:
    """The forbidden path or pattern that `path` is, lies in, or holds or could come to hold."""
    for pattern in _patterns(policy, owner):
        if all(map(fnmatchcase, path.rstrip("/").split("/"), pattern.split("/"))):
            return pattern
    real = forbidden_places(policy, owner)
    return next((one for one in real if names.inside(path, one) or names.inside(one, path)), None)


def forbidden_places(policy: Policy, owner: Owner) -> list[str]:
    """The real paths of all that is forbidden and exists, as far as the owner can see."""
    if not policy.forbidden_paths:
        return []
    import glob  # few hosts forbid a path

    found = (path for pattern in _patterns(policy, owner) for path in glob.glob(pattern, include_hidden=True))
    return sorted(set(map(os.path.realpath, found)))


def _patterns(policy: Policy, owner: Owner) -> Iterator[str]:
    """With the symlinks followed that lie before the first wildcard."""
    for entry in policy.forbidden_paths:
        whole = (owner.home + entry[1:] if entry.startswith("~") else entry).replace("$USER", owner.name)
        yield os.path.realpath(whole)
