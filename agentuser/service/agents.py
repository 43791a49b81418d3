"""Requests about whole agents."""

import os
import time

from agentuser.agents import accounts as lifecycle
from agentuser.agents import exposure
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.model import names
from agentuser.monitor import accounts as users
from agentuser.protocol.wire import Message
from agentuser.service import recover as settle
from agentuser.service import reports
from agentuser.session import control
from agentuser.store import audit, database, queries
from agentuser.tokens import secrets

_MAX_PROFILES = 32


def create(
    ctx: Context,
    *,
    agent: str,
    ttl: int | None = None,
    profiles: list[str] | None = None,
    dry_run: bool = False,
) -> Message:
    """For an agent that exists, sets its lifetime and profiles. The same ones again change nothing."""
    found = ctx.find(agent)
    wanted = " ".join(
        dict.fromkeys(names.check_name(name, "profile") for name in (profiles or [])[:_MAX_PROFILES])
    )
    lifetime = ctx.policy.lifetime("agent", ttl)
    if found is None:
        lifecycle.check_room(ctx)
    changed = found is None or (found.ttl, found.profiles) != (ttl, wanted)
    if dry_run:
        return {**(reports.describe(ctx, found) if found else {"name": agent}), "changed": changed}
    if found is None:
        lifecycle.make(ctx, agent, ttl, wanted)
    elif changed:
        expires = found.expires if found.ttl == ttl else lifetime and time.time() + lifetime
        sql = "UPDATE agents SET ttl = ?, expires = ?, profiles = ? WHERE uid = ?"
        ctx.store.change(sql, ttl, expires, wanted, found.uid)
        control.refresh(ctx, found)
    return {**reports.describe(ctx, ctx.agent(agent)), "changed": changed}


def destroy(ctx: Context, *, agent: str, dry_run: bool = False) -> Message:
    found = ctx.find(agent)
    lost = lifecycle.remove(ctx, found, "its agent was destroyed") if found and not dry_run else []
    return {"agent": agent, "changed": found is not None, "unreachable": lost}


def reset(ctx: Context, *, agent: str) -> Message:
    found = ctx.existing(agent)
    if found is None:
        return {"agent": agent, "changed": False}
    if found.throwaway:
        raise Error(f"{agent} is a throwaway agent", f"end it with: agentuser stop -a {agent}")
    before = exposure.exposure(ctx, agent=agent)
    sessions, strays = lifecycle.end_processes(ctx, found, "its agent was reset")
    settle.settle(ctx)
    had_files = os.path.isdir(found.home) and bool(os.listdir(found.home))
    users.empty_home(found)
    database.keep_reserve()
    exposure.clear(ctx, found)
    changed = sessions or strays or had_files or before != exposure.exposure(ctx, agent=agent)
    return {"agent": agent, "changed": bool(changed)}


def stop(ctx: Context, *, agent: str) -> Message:
    """Does not wait for the owner's lock before it acts, so a long walk cannot hold it up."""
    found = ctx.existing(agent)
    sessions, strays = lifecycle.end_processes(ctx, found, "it was stopped") if found else ([], 0)
    ctx.record(agent, "stop", {"sessions": sessions}, "ok" if sessions or strays else "unchanged")
    with ctx.lock:
        settle.settle(ctx)
    return {"agent": agent, "changed": bool(sessions or strays), "sessions": sessions, "processes": strays}


def gc(ctx: Context) -> Message:
    """An owner who is busy is skipped when root does this for all: that command settles by itself."""
    done, failures = [], []
    for each in ctx.visible():
        if each.lock.acquire(wait=not ctx.admin):
            try:
                done += [{"owner": each.owner.name, "action": line} for line in settle.settle(each)]
                audit.trim(ctx.store, each.owner.uid)
            except Error as error:
                failures.append(error)
            finally:
                each.lock.release()
    if failures:
        raise failures[0]
    return {"changed": bool(done), "done": done}


def purge(ctx: Context) -> Message:
    """For `setup --remove`: every agent and secret of every owner."""
    if ctx.owner.uid != 0:
        raise Error("only root can remove every agent", "run: sudo agentuser setup --remove")
    destroyed = []
    for each in map(ctx.for_owner, queries.owners(ctx.store)):
        with each.lock:
            for agent in queries.agents(ctx.store, each.owner.uid):
                lifecycle.remove(each, agent, "agentuser was removed from the host")
                each.record(agent.name, "destroy", {"reason": "setup --remove"})
                destroyed.append({"owner": each.owner.name, "name": agent.name})
    secrets.purge(ctx.store)
    return {"changed": bool(destroyed), "destroyed": destroyed}
