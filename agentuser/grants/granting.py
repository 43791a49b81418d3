"""Carrying out grants and revokes. The state file hears of each first, so a crash can be undone."""

import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from agentuser import errors
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import pending
from agentuser.grants.trees import Trees
from agentuser.linux import opening
from agentuser.model import lifetimes, names, view
from agentuser.model.records import Agent, Grant
from agentuser.model.rights import W
from agentuser.protocol.session import Followed
from agentuser.running import control
from agentuser.store import agents, grants, journal
from agentuser.store.locks import Busy
from agentuser.tree import name_lists

if TYPE_CHECKING:
    from agentuser.grants.checks import Target
    from agentuser.tree.state import WalkResult

MAX_GRANTS = 500  # for each agent
_WALKS_ON_A_FULL_DISK = 3


def trees(ctx: Context, proposed: Iterable[Grant] = ()) -> Trees:
    return Trees(ctx, proposed)


def check(
    ctx: Context, path: str, rights: int, include_private: bool = False, for_copy: bool = False
) -> "Target":
    """Raises unless the path may be granted. `for_copy` is for a draft, which needs no ACLs there."""
    from agentuser.grants import checks  # most launches grant nothing

    name_lists.check(ctx)
    found = trees(ctx)
    classifier = name_lists.classifier(ctx)
    checks.check_route(path, [row.path for row in found.rows if row.rights & W], for_copy)
    return checks.grantable(path, rights, ctx.owner, ctx.policy, classifier, include_private, for_copy)


def draft(ctx: Context, agent: int, target: "Target", rights: int, ttl: int | None = None) -> Grant:
    """A grant that is not stored yet. It keeps the umask and `private_tree` of the tree's first grant."""
    earlier = [row for row in grants.every(ctx.store) if row.identity == target.identity]
    lifetime = lifetimes.allowed(ctx.policy, "grant", ttl) if rights else None
    return Grant(
        id=0,
        agent=agent,
        session=None,
        path=target.path,
        rights=rights,
        identity=target.identity,
        state="adding",
        ttl=ttl,
        expires=lifetime and time.time() + lifetime,
        umask=next((row.umask for row in earlier if row.agent == agent), ctx.owner.umask),
        private_tree=next((bool(row.private_tree) for row in earlier if row.rights), target.all_private),
        include_private=False,
        unprotect="",
        traverse=False,
        sensitive=False,
        scanned=0.0,
        checked=0.0,
        disk=pending.disk_of(target.path) if rights and target.socket_user is None else "",
        socket_user=target.socket_user,
    )


def renew_sockets(ctx: Context, agent: Agent) -> None:
    """A server makes its socket anew at each start. The grant follows, if it is the same user's."""
    for row in grants.in_force(ctx.store, agent.uid, time.time()):
        if row.socket_user is not None and opening.identity(row.path) not in ("", row.identity):
            with suppress(Error):
                target = check(ctx, row.path, row.rights, row.include_private)
                if (target.path, target.socket_user) == (row.path, row.socket_user):
                    grants.set_identity(ctx.store, row, target.identity)
                    walk(ctx, row._replace(identity=target.identity))


def walk(ctx: Context, grant: Grant, dry_run: bool = False, replaces: Grant | None = None) -> "WalkResult":
    """Bring the grant's tree in line, and count what the grant opens."""
    from agentuser.tree.state import WalkResult  # most launches walk nothing

    found = trees(ctx, [grant] if not grant.id else [])
    root = found.root_of(grant.path)
    if root is None and grant.rights:
        raise Error(f"{grant.path} was moved or replaced just now", "try again")
    result = found.walk(root, subject=grant, dry_run=dry_run) if root else WalkResult()
    if grant.traverse or (replaces and replaces.traverse):
        result.written += found.traverse(grant, dry_run)
    remount(ctx, found.remount - {grant.agent} if grant.state == "adding" else found.remount)
    return result


def give(ctx: Context, agent: Agent, grant: Grant, replaces: Grant | None = None) -> "WalkResult":
    """Store the grant and put its entries in place. If that fails, all of it is undone."""
    held = grants.in_force(ctx.store, agent.uid, 0)
    if len(held) >= MAX_GRANTS and not replaces:
        raise Error(
            f"an agent can have at most {MAX_GRANTS} granted and closed paths",
            "grant a folder in place of its files",
        )
    if grant.rights & W and grant.socket_user is None and not grant.is_device:
        control.add_checkpoint(ctx, grant)
    grant = grant._replace(id=grants.add(ctx.store, grant))
    try:
        result = walk(ctx, grant, replaces=replaces)
    except Exception as error:
        drop(ctx, [grant])
        if isinstance(error, Error):
            raise Error(
                f"cannot grant {grant.path}: {error.message}; nothing was changed", error.hint
            ) from None
        raise
    grants.mark_live(ctx.store, grant, replaces)
    control.refresh(ctx, agent)
    return result


def drop(
    ctx: Context, rows: list[Grant], keep_running: bool = False, unasked: Collection[Grant] = ()
) -> tuple[list[str], list[Followed]]:
    """Undo grants and denies. Returns the paths that could not be reached, and what the sessions said.

    What cannot be undone stays pending. A grant whose folder has gone, from a disk that is mounted, is given
    up with a notice. The `unasked` stay pending even then: they have expired, so nobody may see the notice.
    """
    if not rows:
        return [], []
    store, replies = ctx.store, []
    grants.mark_dropping(store, rows)
    holders = [agent for agent in agents.every(store) if agent.uid in {row.agent for row in rows}]
    for agent in holders:
        # Mounts go before ACLs, but a cover stays until the walk has found what to guard beneath it.
        left = grants.in_force(store, agent.uid, time.time())
        if view.narrowed([*left, *(row for row in rows if row.agent == agent.uid)], left):
            replies += control.refresh(ctx, agent, keep_running)
    found, stuck = trees(ctx), list[Grant]()
    for root in found.roots(rows):
        if not _clean(ctx, found, root):
            stuck += [row for row in rows if row.rights and names.inside(row.path, root)]
    for row in rows:
        if row.traverse:
            found.traverse(row)
    away = [row for row in rows if pending.is_out_of_reach(found, row)]
    stuck += [row for row in away if row in unasked or pending.is_elsewhere(row)]
    for entry in (pending.entry(ctx, row) for row in stuck):
        ctx.notice_once(entry["reason"], entry["hint"])
    for path in sorted({row.path for row in away if row not in stuck}):
        ctx.notice(
            f"could not reach {path}: it was moved, deleted or replaced, so its ACL entries were not removed",
            "no session sees it; if it has moved, granting and revoking its new path cleans it",
        )
    ctx.left_pending |= bool(stuck)
    lost = sorted({row.path for row in away})
    forget(ctx, [row for row in rows if row not in stuck])
    remount(ctx, found.remount | {agent.uid for agent in holders})
    return lost, replies


def suspend(ctx: Context) -> bool:
    """Take all ACL entries off, but keep the grants. `finish_upgrade` brings them back."""
    grants.set_walk_due(ctx.store)
    found = trees(ctx)
    found.is_suspended = True
    for root in found.roots(found.rows):
        if not _clean(ctx, found, root):
            ctx.notice(f"some ACL entries are still in {root}")
    for row in (row for row in found.rows if row.traverse):
        found.traverse(row)
    return bool(found.rows)


def finish_upgrade(ctx: Context) -> list[str]:
    """Walk the trees of grants from an earlier installation, and return their roots. A failure stays due."""
    if not (due := [row for row in grants.every(ctx.store) if row.walk_due and row.rights]):
        return []
    found = trees(ctx)
    roots = [root for root in found.roots(due) if _clean(ctx, found, root)]
    for row in (row for row in due if row.traverse):
        found.traverse(row)
    grants.clear_walk_due(ctx.store, [row for row in due if found.root_of(row.path) in roots])
    remount(ctx, found.remount)
    return roots


def remount(ctx: Context, uids: set[int]) -> None:
    for agent in agents.every(ctx.store) if uids else ():
        if agent.uid in uids:
            control.refresh(ctx, agent)


def _clean(ctx: Context, found: Trees, root: str) -> bool:
    """ext4 needs a free block to change an ACL that inodes share, and one walk may free some for the next."""
    try:
        for _ in range(_WALKS_ON_A_FULL_DISK):
            result = found.walk(root)
            if not ((failures := result.skipped["unwritable"]) and result.written):
                break
    except Busy:
        raise
    except (Error, OSError) as error:
        failure = errors.explain(error)
        ctx.notice_once(f"cannot finish in {root}: {failure.message}", failure.hint)
        return False
    if failures:
        ctx.notice(
            f"{failures:,} files in {root} could not be changed", "see if its disk is full or read-only"
        )
    return not failures


def forget(ctx: Context, rows: list[Grant]) -> None:
    store = ctx.store
    with store:
        grants.delete(store, rows)
        left = grants.every(store)
        for agent in {row.agent for row in rows}:
            tops = [row.path for row in left if row.agent == agent and row.rights]
            known = grants.guards(store, agent)
            grants.delete_guards(store, (g for g in known if not any(names.inside(g.path, t) for t in tops)))
        if not any(row.rights for row in left):
            journal.forget(store)
