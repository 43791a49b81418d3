"""Granting and revoking a large read-only tree, such as a toolchain, without walking all of it again.

Nearly all of such a tree is open to everyone, and needs no entry. One whole walk notes the places that have
an ACL or a guard, and that note outlives the grant. Later walks visit those, and the folders whose ctime has
moved.
"""

import marshal
from typing import NamedTuple

from agentuser.model.rights import W
from agentuser.store import grants
from agentuser.tree.state import WalkConfig, WalkResult

MIN_FILES = 5000  # a smaller tree is walked in no time


class AclIndex(NamedTuple):
    folders: set[str]  # some of whose files have an ACL
    paths: set[str]  # that have an ACL or a guard
    opened: int  # as the whole walk counted
    skipped: dict[str, int]


def key(config: WalkConfig) -> str:
    """All that decides which inodes need an ACL. Empty if the tree's grants are not all plain reading."""
    rights = {row.rights for row in config.former}
    is_plain = all(r.path == config.root and not (r.include_private or r.traverse) for r in config.former)
    inherits = any(grant.id in config.parties.inheriting for grant in config.grants)
    if len(rights) != 1 or not is_plain or min(rights) & W or inherits:
        return ""
    return f"{min(rights)} {config.classifier.lists.fingerprint}"


def load(config: WalkConfig) -> AclIndex | None:
    raw = (wanted := key(config)) and grants.exceptions(config.ctx.store, config.root, wanted)
    try:
        return AclIndex(*marshal.loads(raw)) if raw else None
    except (ValueError, EOFError, TypeError):  # written by another Python
        return None


def save(config: WalkConfig, result: WalkResult) -> None:
    """After every walk. One of a part adds to what is known."""
    before, store = load(config), config.ctx.store
    if config.focus is None and config.subject:
        is_large = result.seen >= MIN_FILES
        before = AclIndex(set(), set(), result.opened, dict(result.skipped)) if is_large else None
    if before is None or result.acl_places is None or result.skipped["unwritable"] or not key(config):
        grants.set_exceptions(store, config.root, "", None)
        return
    folders, paths = result.acl_places
    if config.focus is None or not (folders <= before.folders and paths <= before.paths):
        found = before._replace(folders=before.folders | folders, paths=before.paths | paths)
        grants.set_exceptions(store, config.root, key(config), marshal.dumps(tuple(found)))
