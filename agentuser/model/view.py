"""The mounts that back an agent's grants in one session."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from agentuser.model import guards, names, rules
from agentuser.model.records import Grant, Guard
from agentuser.model.rights import RWX, R, W

WRITABLE, READ_ONLY, COVER = "rw", "ro", "cover"


class Mount(NamedTuple):
    path: str
    kind: str
    identity: str = ""  # what the path must still be when it is mounted
    granted: bool = False  # otherwise a guard, which has nothing to do once its path is gone
    stand_in: str = ""  # what a cover shows, if not a blank
    draft: str = ""  # the folder that is shown in place of the real one


def plain_grant(path: str) -> Grant:
    """rwx with no option, for a path that is to be treated as granted though no grant is stored."""
    blank: dict[str, Any] = dict.fromkeys(Grant._fields, 0) | {
        "session": None,
        "unprotect": "",
        "identity": "",
    }
    return Grant(**blank)._replace(path=path, rights=RWX)


def in_session(grants: Iterable[Grant], session: int | None) -> list[Grant]:
    """The grants that one session has: the lasting ones, and its own, which win on the same path."""
    mine = sorted(
        (grant for grant in grants if grant.session in (None, session)), key=lambda g: g.session is not None
    )
    return list({grant.path: grant for grant in mine}.values())


def plan(grants: list[Grant], found: Iterable[Guard]) -> dict[str, Mount]:
    by_path = {grant.path: grant for grant in grants}
    kinds: dict[str, set[str]] = {path: set() for path in by_path}
    for guard in found:
        if guard.kind in guards.MOUNTED:
            kinds.setdefault(guard.path, set()).add(guard.kind)
    mounts: dict[str, Mount] = {}
    for path in sorted(kinds, key=len):
        grant, outer = by_path.get(path), enclosing(mounts, path)
        if grant and grant.rights and guards.CROWDED not in kinds[path]:
            writable = grant.rights & W and not kinds[path] & guards.READ_ONLY
            mounts[path] = Mount(
                path, WRITABLE if writable else READ_ONLY, grant.identity, bool(grant.identity)
            )
        elif outer is None or outer.kind == COVER:
            continue
        elif grant or kinds[path] & guards.COVERED:
            mounts[path] = Mount(path, COVER)
        elif kinds[path] & guards.READ_ONLY:
            if outer.kind == WRITABLE:
                mounts[path] = Mount(path, READ_ONLY)
        elif guards.UNPROTECTED in kinds[path] and rights_at(grants, path) & W:
            mounts[path] = Mount(path, WRITABLE)
    return mounts


def enclosing(mounts: dict[str, Mount], path: str) -> Mount | None:
    return next((mounts[above] for above in names.ancestors(path) if above in mounts), None)


def serving(mounts: dict[str, Mount], path: str) -> Mount | None:
    return mounts.get(path) or enclosing(mounts, path)


def pins(mounts: dict[str, Mount]) -> dict[str, list[str]]:
    """For each writable mount, the paths in it that must not be renamed away, deepest first."""
    pinned: dict[str, set[str]] = {}
    for path in mounts:
        if (outer := enclosing(mounts, path)) and outer.kind == WRITABLE:
            inner = (item for item in (path, *names.ancestors(path)) if len(item) > len(outer.path))
            pinned.setdefault(outer.path, set()).update(item[len(outer.path) + 1 :] for item in inner)
    return {root: sorted(paths, key=lambda path: (-len(path), path)) for root, paths in pinned.items()}


def rights_at(grants: Iterable[Grant], path: str) -> int:
    grant = rules.nearest(grants, path)
    return grant.rights if grant else 0


def narrowed(before: list[Grant], after: list[Grant]) -> list[str]:
    """The paths at which the agent loses reading or writing."""
    paths = {grant.path for grant in (*before, *after)}
    return sorted(path for path in paths if rights_at(before, path) & ~rights_at(after, path) & (R | W))


def without(grants: list[Grant], spellings: list[str]) -> list[Grant]:
    """The grants after a revoke of a path, which may have several spellings.

    They stay unchanged if the agent would gain by the revoke, as by that of a deny.
    """
    path = next((one for one in spellings if any(grant.path == one for grant in grants)), None)
    left = [grant for grant in grants if grant.path != path]
    return left if narrowed(grants, left) else grants


def held_down(grants: list[Grant], path: str, rights: int) -> list[Grant]:
    """The grants after a deny of the path, or a narrower grant on it. A deny counts only inside a grant."""
    over = rules.nearest((grant for grant in grants if rights or (grant.rights and grant.path != path)), path)
    if over is None or not rights_at(grants, path) & ~rights & (R | W):
        return grants
    new = over if over.path == path else over._replace(id=0, path=path, identity="")
    return [*(grant for grant in grants if grant.path != path), new._replace(rights=over.rights & rights)]
