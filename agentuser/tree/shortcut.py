"""Granting and revoking a large read-only tree, such as a toolchain, without walking it again.

Nearly all of such a tree is open to everyone and needs no entry. One whole walk notes the exceptions, and the
note outlives the grant. Later walks visit those, and the folders whose ctime has moved.
"""

import marshal
from typing import TYPE_CHECKING, NamedTuple

from agentuser.model.rights import W
from agentuser.store import grants

if TYPE_CHECKING:
    from agentuser.tree.state import WalkConfig, WalkResult

MIN_FILES = 5000  # a smaller tree is walked in no time


class Exceptions(NamedTuple):
    folders: set[str]  # some of whose files have an ACL
    paths: set[str]  # that have an ACL or a guard
    opened: int  # as the whole walk counted
    skipped: dict[str, int]


def terms(job: "WalkConfig") -> str:
    """All that decides which inodes are exceptions. Empty if the tree's grants are not all plain reading."""
    rights = {row.rights for row in job.former}
    is_plain = all(row.path == job.root and not (row.include_private or row.traverse) for row in job.former)
    if len(rights) != 1 or not is_plain or min(rights) & W or any(g.id in job.inheriting for g in job.grants):
        return ""
    return f"{min(rights)} {job.lists.fingerprint}"


def load(job: "WalkConfig") -> Exceptions | None:
    raw = (wanted := terms(job)) and grants.exceptions(job.store, job.root, wanted)
    try:
        return Exceptions(*marshal.loads(raw)) if raw else None
    except (ValueError, EOFError, TypeError):  # written by another Python
        return None


def save(job: "WalkConfig", tally: "WalkResult") -> None:
    """After every walk. One of a part adds to what is known."""
    before = load(job)
    if job.focus is None and job.subject:
        before = (
            Exceptions(set(), set(), tally.opened, dict(tally.skipped)) if tally.seen >= MIN_FILES else None
        )
    if before is None or tally.exceptions is None or tally.skipped["unwritable"] or not terms(job):
        grants.set_exceptions(job.store, job.root, "", None)
        return
    folders, paths = tally.exceptions
    if job.focus is None or not (folders <= before.folders and paths <= before.paths):
        found = before._replace(folders=before.folders | folders, paths=before.paths | paths)
        grants.set_exceptions(job.store, job.root, terms(job), marshal.dumps(tuple(found)))
