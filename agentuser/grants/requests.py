"""Requests about paths."""

import os
import time

from agentuser.agents import accounts, exposure
from agentuser.context import Context
from agentuser.errors import Error, Refused, usage
from agentuser.grants import checks, granting, needs, pending, validity
from agentuser.grants.plan import stale_notice
from agentuser.grants.trees import closed_ancestors
from agentuser.linux import opening
from agentuser.model import guards, names, rights, rules, units, view
from agentuser.model.records import Agent, Grant
from agentuser.model.rights import W, X
from agentuser.protocol import requests, results
from agentuser.quoting import quote
from agentuser.store import grants
from agentuser.tree.state import WalkResult

_NO_AGENT = 0xFFFFFFFE  # stands in, in a dry run, for the uid of an agent that is yet to be made
_MAX_LISTED = 1000
_PROTECTED = (guards.PROTECTED, guards.WATCHED)
_SKIPPED = ("symlinks", "mounts", "hard_links", "not_yours", "setgid", "unreadable", "unwritable")


def grant(ctx: Context, request: requests.GrantPath) -> results.GrantResult:
    agent, dry_run = request.agent, request.dry_run
    wanted, found = rights.parse(request.rights), ctx.existing(agent, dry_run)
    target = granting.check(ctx, request.path, wanted, request.include_private)
    new = granting.draft(ctx, found.uid if found else _NO_AGENT, target, wanted, request.ttl)._replace(
        include_private=request.include_private,
        unprotect="\0".join(sorted({_relative(part, target.path) for part in request.unprotect})),
        traverse=request.traverse,
        inherit=request.inherit,
        sensitive=request.sensitive,
    )
    if new.is_device and (new.unprotect or new.traverse or new.inherit):
        raise usage(
            f"{target.path} is a device, which takes no --unprotect, --traverse or --inherit",
            "leave that out",
        )
    passed = _passable(ctx, target.path) if request.traverse else []
    old = _lasting(ctx, found, target.path)
    if found and request.sensitive and not (old and old.sensitive):
        exposure.check_sensitive(ctx, found, request.accept_exposure)
    if target.socket_user is not None:
        _weigh_socket(ctx, request, found if old is None else None, target.path)
    if found and not dry_run:
        _follow_move(ctx, found, target.path, target.identity)
    changed, result = _put(ctx, agent, new, dry_run)
    if request.traverse and not dry_run:
        exposure.record_read(ctx, ctx.agent(agent), target.path, request.sensitive)
    now = new if dry_run else _lasting(ctx, ctx.agent(agent), target.path) or new
    _advise(ctx, agent, now, result, passed)
    mine = sorted(g for g in result.guards if g.agent == now.agent and names.inside(g.path, now.path))
    closed = [guard for guard in mine if guard.kind in guards.COVERED]
    return {
        "agent": agent,
        "path": target.path,
        "rights": rights.show(wanted),
        "changed": changed,
        "expires": units.timestamp(now.expires),
        "traversed": passed,
        "opened": result.opened,
        "written": result.written,
        "handed_back": result.handed_back,
        "closed": [{"path": guard.path, "reason": guard.kind} for guard in closed[:_MAX_LISTED]],
        "closed_count": len(closed),
        "protected": [guard.path for guard in mine if guard.kind in _PROTECTED][:_MAX_LISTED],
        "skipped": {kind: result.skipped[kind] if target.socket_user is None else 0 for kind in _SKIPPED},
    }


def deny(ctx: Context, request: requests.Deny) -> results.DenyResult:
    agent = request.agent
    found = ctx.existing(agent, request.dry_run)
    real = checks.resolve(request.path, "deny")
    held = grants.in_force(ctx.store, found.uid, time.time()) if found else []
    above = rules.nearest((row for row in held if row.rights and row.path != real), real)
    if not (above or request.ahead or any(row.path == real and not row.rights for row in held)):
        if any(row.path == real for row in held):
            raise Refused(
                f"{real} is itself the grant", f"drop it with: agentuser revoke -a {agent} {quote(real)}"
            )
        raise Refused(
            f"{real} is not inside any grant of {agent}", f"see: agentuser why -a {agent} {quote(real)}"
        )
    new = granting.draft(ctx, found.uid if found else _NO_AGENT, checks.Target(real, "", False), 0)
    changed, result = _put(ctx, agent, new, request.dry_run)
    return {"agent": agent, "path": real, "changed": changed, "written": result.written}


def revoke(ctx: Context, request: requests.Revoke) -> results.RevokeResult:
    """Takes the path from single runs too. It need not exist any more."""
    agent, path, dry_run = request.agent, request.path, request.dry_run
    found = ctx.existing(agent, dry_run)
    if not path.startswith("/"):
        raise usage(f"'{path}' is not an absolute path")
    held = grants.in_force(ctx.store, found.uid, time.time()) if found else []
    spellings = opening.spellings(path)
    real = next((one for one in spellings if any(row.path == one for row in held)), spellings[-1])
    identity = opening.identity(real)
    if found and not dry_run and _follow_move(ctx, found, real, identity):
        held = grants.in_force(ctx.store, found.uid, time.time())
    rows = [row for row in held if row.path == real]
    left = [row for row in held if row.path != real]
    lost, replies = granting.drop(ctx, rows, request.keep_running) if not dry_run else ([], [])
    replies += ctx.cut_off
    stuck = [row for row in grants.every(ctx.store) if row.state == "dropping" and row.path in spellings]
    # A revoke that is pending because its folder was deleted is given up without --forget.
    given_up = [
        row for row in stuck if request.forget or (validity.stale([row]) and not pending.is_elsewhere(row))
    ]
    if given_up and not dry_run:
        granting.forget(ctx, given_up)
    for entry in (pending.entry(ctx, row) for row in stuck if row not in given_up):
        ctx.notice_once(entry["reason"], entry["hint"])
    if outer := rules.nearest((row for row in left if view.rights_at(left, real)), real):
        hint = f"close it with: agentuser deny -a {agent} {quote(real)}"
        was_deny = any(not row.rights for row in rows)
        ctx.notice(
            f"{agent} has {rights.show(outer.rights)} there through {outer.path}", "" if was_deny else hint
        )
    elif found and any(row.rights for row in rows) and exposure.has_read(ctx, found, real):
        ctx.notice(
            f"{agent} may still know what it read there", f"to make it forget: agentuser reset -a {agent}"
        )
    return {
        "agent": agent,
        "path": real,
        "changed": bool(rows or given_up),
        "unreachable": lost,
        "ended": sorted({reply.session for reply in replies if reply.ended}),
        "partial": any(reply.partial for reply in replies),
    }


def sync(ctx: Context, request: requests.Sync) -> results.SyncResult:
    agent, dry_run = request.agent, request.dry_run
    found = ctx.existing(agent, dry_run)
    trees = granting.trees(ctx)
    rows = [row for row in trees.rows if found and row.agent == found.uid]
    walked = [trees.walk(root, dry_run=dry_run) for root in trees.roots(rows)]
    written = sum(result.written for result in walked) + sum(
        trees.traverse(r, dry_run) for r in rows if r.traverse
    )
    handed_back = sum(result.handed_back for result in walked)
    granting.remount(ctx, trees.remount)
    lost = sorted({row.path for row in rows if row.id in trees.stale})
    for path in lost:
        ctx.notice(*stale_notice(agent, path))
    changed = bool(written or handed_back or trees.remount)
    return {
        "agent": agent,
        "changed": changed,
        "written": written,
        "handed_back": handed_back,
        "unreachable": lost,
    }


def _put(ctx: Context, name: str, new: Grant, dry_run: bool) -> tuple[bool, WalkResult]:
    """The same grant again only repairs drift."""
    found = ctx.find(name)
    old = _lasting(ctx, found, new.path)
    if (
        old
        and old._replace(
            id=0,
            walk_due=False,
            state=new.state,
            expires=new.expires,
            scanned=0.0,
            checked=0.0,
            disk=new.disk,
        )
        == new
    ):
        result = granting.walk(ctx, old, dry_run)
        return bool(result.written or result.handed_back), result
    if dry_run:
        return True, granting.walk(ctx, new, dry_run, old)
    agent = accounts.ensure(ctx, name)
    if old and old.rights and new.rights and old.identity != new.identity:
        ctx.notice(f"{new.path} was replaced since it was last granted; the grant is now for the new one")
    return True, granting.give(ctx, agent, new._replace(agent=agent.uid), old)


def _lasting(ctx: Context, agent: Agent | None, path: str) -> Grant | None:
    held = grants.in_force(ctx.store, agent.uid, 0) if agent else []
    return next((row for row in held if row.path == path and row.session is None), None)


def _follow_move(ctx: Context, agent: Agent, path: str, identity: str) -> bool:
    """A granted folder that is named by its new path takes its grant, and those inside it, along."""
    held = grants.in_force(ctx.store, agent.uid, 0)
    moved = [
        r for r in held if r.rights and r.identity == identity and r.path != path and validity.stale([r])
    ]
    if not moved or any(names.inside(row.path, path) for row in held):
        return False
    inner = [row for row in held if names.inside(row.path, moved[0].path)]
    grants.move(ctx.store, inner, moved[0].path, path)
    return True


def _weigh_socket(ctx: Context, request: requests.GrantPath, gaining: Agent | None, path: str) -> None:
    if gaining:
        exposure.check_outlet(ctx, gaining, request.accept_exposure)
    if request.include_private:
        ctx.notice(
            f"{request.agent} can have whatever listens on {path} act for it, with that program's rights"
        )


def _relative(part: str, root: str) -> str:
    path = os.path.normpath(os.path.join(root, part))
    if not names.inside(path, root):
        raise usage(
            f"--unprotect {part} is not inside {root}", "give a path relative to the grant, such as .envrc"
        )
    return os.path.relpath(path, root)


def _passable(ctx: Context, path: str) -> list[str]:
    closed = closed_ancestors(path)
    for above in closed:
        if (found := opening.lstat(above)) and found.st_uid != ctx.owner.uid:
            raise Error(
                f"cannot let the agent through {above}: it is not yours; nothing was changed",
                "leave out --traverse, which sessions do not need, or move the project",
            )
    return closed


def _advise(ctx: Context, agent: str, grant: Grant, result: WalkResult, passed: list[str]) -> None:
    if grant.is_device:
        return
    if grant.rights & W and not grant.rights & X and result.executables:
        count = units.count(result.executables, "executable file")
        ctx.notice(f"{count} will not run for the agent with rw; rwx would let them run")
    needs.name_git_folders(ctx, agent, grant)
    if grant.inherit and os.path.isdir(grant.path):
        ctx.notice(
            f"the folders have default ACLs, so {agent} gets your new files at once, whatever your umask",
            "give a secret there mode 600 before you write it",
        )
    if passed:
        ctx.notice(
            f"outside a session, {agent} can pass through {', '.join(reversed(passed))} "
            "and read by name whatever is world-readable in there"
        )
