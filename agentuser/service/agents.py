"""Requests about whole agents."""

import time

from agentuser.agents import accounts, exposure
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting, pending
from agentuser.model import lifetimes, names, units
from agentuser.protocol import requests, results
from agentuser.protocol.operations import EmptyHome
from agentuser.running import control
from agentuser.service import removal, reports, request_table
from agentuser.service.recover import recover, recover_all
from agentuser.store import agents, copies, database, tokens
from agentuser.store.copies import Draft

_MAX_PROFILES = 32


def create(ctx: Context, request: requests.Create) -> results.CreateResult:
    """For an agent that exists, sets its lifetime and profiles. The same ones again change nothing."""
    name, ttl = request.agent, request.ttl
    found = ctx.find(name)
    wanted = " ".join(
        dict.fromkeys(names.check_name(one, "profile") for one in request.profiles[:_MAX_PROFILES])
    )
    lifetime = lifetimes.allowed(ctx.policy, "agent", ttl)
    changed = found is None or (found.ttl, found.profiles) != (ttl, wanted)
    if found is None:
        accounts.check_room(ctx)
        if request.dry_run:
            return {"name": name, "changed": True}
        accounts.make(ctx, name, ttl, wanted, throwaway=False)
    elif changed and not request.dry_run:
        expires = found.expires if found.ttl == ttl else lifetime and time.time() + lifetime
        agents.set_terms(ctx.store, found.uid, ttl, expires, wanted)
        control.refresh(ctx, found)
    return {**reports.describe(ctx, ctx.agent(name)), "changed": changed, "notes": []}


def destroy(ctx: Context, request: requests.Destroy) -> results.DestroyResult:
    """The agent's sessions were stopped before this handler began, even if it now refuses."""
    name = request.agent
    found, may_refuse = ctx.find(name), not (request.force or request.keep_drafts)
    going = _drafts_that_go(ctx, name, "destroy", force=False) if may_refuse else []
    lost = removal.remove(ctx, found, request_table.DESTROYED) if found and not request.dry_run else []
    if not may_refuse:  # only now, since the agent decides how long it takes to look through a draft
        going = _drafts_that_go(ctx, name, "destroy", request.force, keep=True)
    if not request.dry_run:
        _delete_drafts(ctx, going)
    return {"agent": name, "changed": bool(found or going), "unreachable": lost}


def _drafts_that_go(ctx: Context, name: str, verb: str, force: bool, keep: bool = False) -> list[Draft]:
    if force:  # dropped ones too, which may be what fills the disk
        return [row for row in copies.drafts(ctx.store) if row.name == name]
    if not (rows := copies.drafts_of(ctx.store, name)):
        return []
    from agentuser.copies.drafts import lifecycle  # most agents have none

    holding = [row for row in rows if lifecycle.has_work(ctx, row)]
    see = f"see `agentuser diff -a {name}` and `agentuser accept -a {name}`"
    for row in holding:
        says = f"the draft that {name} has of {row.root} holds work that was not accepted"
        if not keep:
            options = "--keep-drafts or --force" if verb == "destroy" else "--force"
            raise Error(f"{says}, so both stay", f"{see}, or {verb} with {options}")
        ctx.notice(f"{says}, so it is kept", f"{see}, or drop it: agentuser destroy {name} --force")
    return [row for row in rows if row not in holding]


def _delete_drafts(ctx: Context, rows: list[Draft]) -> None:
    for row in rows:
        from agentuser.copies.drafts import lifecycle

        lifecycle.delete(ctx, row)


def reset(ctx: Context, request: requests.Reset) -> results.ResetResult:
    name = request.agent
    found = ctx.existing(name)
    if found is None:
        return {"agent": name, "changed": False}
    if found.throwaway:
        raise Error(f"{name} is a throwaway agent", f"end it with: agentuser stop -a {name}")
    going = _drafts_that_go(ctx, name, "reset", request.force)
    before = exposure.exposure(ctx, requests.Exposure(name))
    sessions, strays = accounts.end_processes(ctx, found, request_table.RESET)
    recover(ctx, name)
    had_files = ctx.monitor.ask(EmptyHome(found.uid)).value
    _delete_drafts(ctx, going)
    database.keep_reserve(ctx.store)
    exposure.clear(ctx, found)
    changed = (
        sessions or strays or had_files or going or before != exposure.exposure(ctx, requests.Exposure(name))
    )
    return {"agent": name, "changed": bool(changed)}


def stop(ctx: Context, request: requests.Stop) -> results.StopResult:
    """Takes no lock before it acts, so a long walk cannot hold it up."""
    found = ctx.existing(request.agent)
    sessions, strays = accounts.end_processes(ctx, found, request_table.STOPPED) if found else ([], 0)
    changed = bool(sessions or strays)
    ctx.record_if_able(request.agent, "stop", {"sessions": sessions}, "ok" if changed else "unchanged")
    recover(ctx, request.agent)
    return {"agent": request.agent, "changed": changed, "sessions": sessions, "processes": strays}


def gc(ctx: Context, request: requests.Gc) -> results.GcResult:
    from agentuser.copies.drafts import lifecycle
    from agentuser.copies.undo import expiry

    database.use_reserve(ctx.store)  # it takes room to free any
    done = recover_all(ctx, request.wait)
    if expired := [row for row in expiry.expire(ctx) if row.changes]:
        done.append(f"freed {units.count(len(expired), 'old checkpoint')}")
    for lost in expiry.drop_damaged(ctx):
        done.append(f"removed the damaged checkpoint of session {lost.session} in {lost.root}")
    expiry.sweep_all(ctx)
    done += lifecycle.expire(ctx, is_routine=not request.wait)
    return {
        "changed": bool(done),
        "done": [{"owner": ctx.owner.name, "action": line} for line in done],
        "pending": pending.describe(ctx),
    }


def purge(ctx: Context, request: requests.Purge) -> results.PurgeResult:
    """For `setup --remove`, which asks it for each owner: every agent and secret."""
    if not ctx.by_root:
        raise Error("only root can remove every agent", "run: sudo agentuser setup --remove")
    if request.keep_data:
        for agent in agents.every(ctx.store):
            accounts.end_processes(ctx, agent, "agentuser was removed from the host")
        recover_all(ctx, wait=True)
        return {"changed": granting.suspend(ctx), "destroyed": []}
    destroyed: list[results.PurgedAgent] = []
    for agent in agents.every(ctx.store):
        with ctx.agent_lock(agent.name):
            removal.remove(ctx, agent, "agentuser was removed from the host")
        ctx.record(agent.name, "destroy", {"reason": "setup --remove"})
        destroyed.append({"owner": ctx.owner.name, "name": agent.name})
    tokens.erase_all(ctx.store)
    from agentuser.copies.drafts import lifecycle
    from agentuser.copies.undo import expiry

    expiry.expire(ctx, everything=True)
    for row in copies.drafts(ctx.store):
        if row.dropped or not lifecycle.has_work(ctx, row):
            lifecycle.delete(ctx, row)
        else:
            ctx.notice(
                f"kept the draft that {row.name} has of {row.root}, in {ctx.places.snapshot_store(row.shelf)}"
            )
    return {"changed": bool(destroyed), "destroyed": destroyed}
