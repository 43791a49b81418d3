"""Finishing what is overdue: ended sessions, expiry, and steps that a crash or a fault cut short.

Every command does this for its own agent before it acts, and a session when it ends, so nothing needs a
daemon. A step that fails is reported and stays due. It never fails the command that came across it.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager

from agentuser.agents import accounts
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting, pending
from agentuser.model import rights
from agentuser.model.records import Agent, Grant, SessionRecord
from agentuser.running import control
from agentuser.service import removal
from agentuser.store import agents, grants, reviews, sessions, traffic, versions
from agentuser.store.locks import Busy, Lock
from agentuser.tokens import requests as tokens

_EXPIRED = "it expired"


def recover(ctx: Context, name: str, wait: bool = True) -> list[str]:
    """For one agent, whose lock it takes. Returns a line for each thing done."""
    done: list[str] = []
    lock = ctx.agent_lock(name)
    if lock.acquire(wait):
        try:
            agent = ctx.find(name)
            with _or_later(ctx):
                _repair_after_crash(ctx, lock)
                _recover_shared(ctx)
                if agent:
                    _recover(ctx, agent, done)
        finally:
            lock.release()
    return done


def recover_all(ctx: Context, wait: bool = False) -> list[str]:
    """Unless it is to wait, it leaves out the agents and the trees that another command is at work on."""
    if not wait:
        with ctx.tree_lock.without_waiting():
            return _recover_all(ctx, wait)
    return _recover_all(ctx, wait)


def _recover_all(ctx: Context, wait: bool) -> list[str]:
    store, now, done = ctx.store, time.time(), []
    started = sessions.every(store)
    busy = {session.agent for session in started if control.is_alive(ctx, session.id)}
    overdue = {session.agent for session in started if not control.is_alive(ctx, session.id)}
    overdue |= reviews.unfinished(store).keys() - busy
    overdue |= {row.agent for row in grants.every(store) if _is_due(row, now)}
    for agent in agents.every(store):
        if (
            agent.uid in overdue
            or _why_to_remove(agent, agent.uid in busy, now)
            or ctx.agent_lock(agent.name).exists()
        ):
            done += recover(ctx, agent.name, wait)
    with _or_later(ctx):
        _recover_shared(ctx)
        if ctx.lock.exists() and ctx.lock.acquire(wait):
            try:
                _repair_after_crash(ctx, ctx.lock)
            finally:
                ctx.lock.release()
        pending.note_disks(ctx)
        done += [f"brought {root} in line with this version" for root in granting.finish_upgrade(ctx)]
    for row in pending.orphans(ctx):
        with _or_later(ctx):
            done += _drop(ctx, pending.name_of(ctx, row), pending.worth_trying(ctx, [row]))
    return done


@contextmanager
def _or_later(ctx: Context) -> Iterator[None]:
    try:
        yield
    except Busy:
        pass
    except (Error, OSError, sqlite3.Error) as error:
        failure = ctx.explain(error)
        ctx.notice_once(f"tidying up is pending: {failure.message}", failure.hint)


def _repair_after_crash(ctx: Context, lock: Lock) -> None:
    if lock.is_broken():  # its holder may have changed the state, and died before the sessions heard
        granting.remount(ctx, {session.agent for session in control.running(ctx)})
        lock.mend()


def _recover_shared(ctx: Context) -> None:
    tokens.recover(ctx)
    traffic.drop_expired(ctx.store)
    if versions.stuck(ctx.store):
        from agentuser.protect import disarmed  # only after a full disk

        disarmed.finish_stuck(ctx)


def _recover(ctx: Context, agent: Agent, done: list[str]) -> None:
    store, now = ctx.store, time.time()
    started = [session for session in sessions.every(store) if session.agent == agent.uid]
    over = [session for session in started if not control.is_alive(ctx, session.id)]
    busy = len(over) < len(started)
    if lost := [session for session in over if session.ended is None]:
        done += [_clear_lost_session(ctx, agent, session, busy) for session in lost]
        tokens.recover(ctx)
    if reason := _why_to_remove(agent, busy, now):
        removal.remove(ctx, agent, reason, unasked=not agent.throwaway)
        ctx.record_if_able(agent.name, "destroy", {"reason": reason})
        done.append(f"destroyed {agent.name}: {reason}")
        return
    ended = {session.id for session in over}
    mine = [row for row in grants.every(store) if row.agent == agent.uid]
    due = pending.worth_trying(ctx, [row for row in mine if _is_due(row, now) or row.session in ended])
    since = None if busy else reviews.unfinished(store).get(agent.uid)
    try:
        if since is not None:
            _hand_back(ctx, agent, since, due)
    finally:
        done += _drop(ctx, agent.name, due)
    if since is not None:
        done.append(f"handed back the files of {agent.name}")
    for session in over:
        control.clear_session(ctx, session.id)
    if over or since is not None:
        with store:
            sessions.delete(store, ended)
            if since is not None:
                reviews.finish(store, agent.uid, time.time())


def _drop(ctx: Context, name: str, due: list[Grant]) -> list[str]:
    """Revoke overdue grants. If a lasting one's tree is out of reach, its revoke stays pending."""
    granting.drop(ctx, due, unasked=[row for row in due if row.session is None and row.state != "adding"])
    stuck, done = {row.id for row in grants.every(ctx.store)} if due else set(), []
    for row in due:
        if row.session is None and (row.id not in stuck or row.state != "dropping"):
            reason = _EXPIRED if row.state == "live" else "it was left unfinished"
            detail = {"path": row.path, "rights": rights.show(row.rights), "reason": reason}
            ctx.record_if_able(name, "revoke", detail, "pending" if row.id in stuck else "ok")
            done += [] if row.id in stuck else [f"revoked {row.path} from {name}: {reason}"]
    return done


def _hand_back(ctx: Context, agent: Agent, since: float, due: list[Grant]) -> None:
    trees = granting.trees(ctx)
    trees.note_edits(agent.uid, since)
    walked = set(trees.roots(due))  # when those grants are dropped
    for root in trees.roots(trees.writable(agent.uid)):
        if root not in walked:
            trees.hand_back(root, agent.uid)
    granting.remount(ctx, trees.remount)


def _clear_lost_session(ctx: Context, agent: Agent, session: SessionRecord, busy: bool) -> str:
    """Tidy up after a session whose supervisor died before the session had ended."""
    if session.bare and not busy:  # no namespace took its processes along
        accounts.end_processes(ctx, agent, "")
    sessions.mark_ended(ctx.store, session.id)
    ctx.record_if_able(agent.name, "exit", {"session": session.id}, "its supervisor was lost")
    return f"cleared session {session.id} of {agent.name}"


def _is_due(row: Grant, now: float) -> bool:
    return row.state != "live" or (row.expires is not None and row.expires <= now)


def _why_to_remove(agent: Agent, busy: bool, now: float) -> str:
    if agent.state != "live":
        return "it was left unfinished"
    if agent.expires is not None and agent.expires <= now:
        return _EXPIRED
    return "its one session has ended" if agent.throwaway and not busy else ""
