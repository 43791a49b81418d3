"""Which rights an agent holds at each path, decided on the way down a tree."""

from collections.abc import Iterable
from typing import NamedTuple

from agentuser.model import guards, names
from agentuser.model.records import Grant
from agentuser.model.rights import W

DENIED = "denied"
TOO_DEEP = "too deep"


class Scope(NamedTuple):
    """An agent's rights at one path, and the grant that they come from. What lies beneath inherits them."""

    grant: Grant  # the most specific one
    rights: int
    reason: str = ""  # why `rights` is less than the grant's


class Facts(NamedTuple):
    """What the rules need to know about an inode."""

    owner_only: bool = False
    secret: bool = False
    renamed: bool = False  # by a session, before it had an entry
    protected: bool = False
    special: bool = False
    replaceable: bool = False  # though protected, so it gets no mount
    readers: frozenset[int] = frozenset()  # agents whose own entry lets them read it now
    makers: frozenset[int] = frozenset()  # agents that are known to have made it
    is_lock: bool = False  # an empty file, named as one
    rewritable: bool = False  # not only replaceable: it may be written in place


def enter(grant: Grant) -> Scope:
    return Scope(grant, grant.rights, "" if grant.rights else DENIED)


def decide(scope: Scope, path: str, facts: Facts) -> tuple[Scope, str]:
    """An agent's rights at `path`, given those in the folder above, and the kind of guard that it needs."""
    grant = scope.grant
    if not scope.rights:
        return scope, ""
    is_makers = grant.agent in facts.makers
    closable = not (grant.include_private or is_makers or path == grant.path)
    if facts.special and not is_makers and not (path == grant.path and grant.socket_user is not None):
        return Scope(grant, 0, guards.SOCKET), guards.SOCKET
    if closable and facts.secret:
        return Scope(grant, 0, guards.SECRET), guards.SECRET
    if closable and facts.renamed and grant.rights & W:
        return Scope(grant, 0, guards.RENAMED), guards.RENAMED
    # An owner-only inode that the agent can already read is one that it made. chmod 600 ends that.
    if closable and facts.owner_only and not grant.private_tree and grant.agent not in facts.readers:
        # cargo leaves owner-only locks behind. A cover would only keep them from being removed.
        return Scope(grant, 0, guards.PRIVATE), guards.SEARCHED if facts.is_lock else guards.PRIVATE
    was_protected = scope.reason == guards.PROTECTED
    if facts.protected and protects(grant, path):
        if facts.rewritable:
            return Scope(grant, grant.rights, guards.WATCHED), guards.REWRITABLE
        if facts.replaceable:
            return Scope(grant, grant.rights & ~W, guards.WATCHED), guards.WATCHED
        return Scope(grant, grant.rights & ~W, guards.PROTECTED), "" if was_protected else guards.PROTECTED
    if was_protected:
        return enter(grant), guards.UNPROTECTED
    return scope, guards.MADE if is_makers and (facts.secret or facts.special) else ""


def protects(grant: Grant, path: str) -> bool:
    return bool(grant.rights & W) and not any(names.inside(path, exempt) for exempt in unprotected(grant))


def unprotected(grant: Grant) -> list[str]:
    relative = grant.unprotect.split("\0") if grant.unprotect else []
    return [grant.path if part == "." else f"{grant.path}/{part}" for part in relative]


def nearest(grants: Iterable[Grant], path: str) -> Grant | None:
    """The grant on `path`, or else on the nearest folder above it. Of two on one path, the later wins."""
    best = None
    for grant in grants:
        if names.inside(path, grant.path) and (best is None or len(grant.path) >= len(best.path)):
            best = grant
    return best


def reachable(grants: Iterable[Grant], stale: Iterable[int]) -> list[Grant]:
    """Those of one agent's grants that count. `stale` has the ids of those whose folder has been replaced.

    A stale grant gives nothing by itself, but it still narrows a wider grant around it. A deny counts only
    inside a grant.
    """
    result: list[Grant] = []
    stale = set(stale)
    for grant in sorted(grants, key=lambda grant: (len(grant.path), grant.id)):
        if not grant.rights and not any(
            wider.rights and names.inside(grant.path, wider.path) for wider in result
        ):
            continue
        if grant.id not in stale:
            result.append(grant)
        elif (
            (outer := nearest(result, grant.path))
            and outer.path != grant.path
            and outer.rights & ~grant.rights
        ):
            result.append(grant._replace(rights=grant.rights & outer.rights, identity=""))
    return result


def merge(grants: Iterable[Grant]) -> list[Grant]:
    """One agent's grants, one for each path. An ACL serves all of its sessions, so their rights add up."""
    merged: dict[str, Grant] = {}
    for grant in sorted(grants, key=lambda grant: grant.session is not None):
        first = merged.setdefault(grant.path, grant)
        merged[grant.path] = first._replace(
            rights=first.rights | grant.rights, traverse=first.traverse or grant.traverse
        )
    return list(merged.values())


def outermost(paths: Iterable[str]) -> list[str]:
    roots: list[str] = []
    for path in sorted(set(paths), key=len):
        if not any(names.inside(path, root) for root in roots):
            roots.append(path)
    return roots
