"""Whether a stored grant still counts: its path may lead elsewhere now, or host policy may forbid it."""

import os
from collections.abc import Iterable

from agentuser.linux.opening import identity
from agentuser.model import names
from agentuser.model.owner import Owner
from agentuser.model.policy import Policy
from agentuser.model.records import Grant


def stale(grants: Iterable[Grant]) -> list[int]:
    """The ids of grants whose path no longer leads to what was granted. A deny is for a name, and holds."""
    return [grant.id for grant in grants if grant.rights and identity(grant.path) != grant.identity]


def forbidden_by(policy: Policy, owner: Owner, path: str) -> str | None:
    for entry in policy.forbidden_paths:
        forbidden = os.path.realpath(owner.home + entry[1:] if entry.startswith("~") else entry)
        if names.inside(path, forbidden) or names.inside(forbidden, path):
            return forbidden
    return None
