"""Finishing what is overdue: ended sessions, expiry, and steps that a crash cut short.

Every command does this before it acts, and a session when it ends, so nothing needs a daemon.
"""

import time

from agentuser.agents import accounts
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting
from agentuser.model import rights
from agentuser.model.records import Agent, Grant, SessionRecord
from agentuser.service import removal
from agentuser.session import control
from agentuser.store import agents, format1, grants, reviews, sessions, traffic
from agentuser.tokens import requests as tokens


def recover_if_free(ctx: Context) -> None:
    """For commands that only read: they neither wait behind a walk nor fail with it."""
    if agents.every(ctx.store) and ctx.lock.acquire(wait=False):
        try:
            recover(ctx)
        except Error as error:
            ctx.notice(error.message, error.hint)
        finally:
            ctx.lock.release()


def recover(ctx: Context) -> list[str]:
    """The caller holds the owner's lock. Returns a line for each thing done."""
    store, now = ctx.store, time.time()
    format1.absorb(store)
    by_uid = {agent.uid: agent for agent in agents.every(store)}
    started = sessions.every(store)
    over = [session for session in started if not control.is_alive(ctx, session.id)]
    busy = {session.agent for session in started if session not in over}
    done = [_bury(ctx, by_uid[session.agent], session, busy) for session in over if session.ended is None]
    tokens.recover(ctx)
    traffic.drop_expired(store)
    for agent in by_uid.values():
        if reason := _doom(agent, agent.uid in busy, now):
            removal.remove(ctx, agent, reason)
            ctx.record(agent.name, "destroy", {"reason": reason})
            done.append(f"destroyed {agent.name}: {reason}")
    ended = {session.id for session in over}
    due = [
        row
        for row in grants.every(store)
        if row.state != "live" or row.session in ended or (row.expires is not None and row.expires <= now)
    ]
    waiting = {uid: since for uid, since in reviews.unfinished(store).items() if uid not in busy}
    outdated = {session.agent for session in over if session.outdated}
    if waiting or outdated:
        _hand_back(ctx, waiting, outdated, due)
    for uid in waiting:
        done.append(f"handed back the files of {by_uid[uid].name}" if uid in by_uid else "handed back files")
    granting.drop(ctx, due)
    for row in due:
        if row.session is None:
            name = by_uid[row.agent].name
            reason = "it expired" if row.state == "live" else "it was left unfinished"
            ctx.record(
                name, "revoke", {"path": row.path, "rights": rights.show(row.rights), "reason": reason}
            )
            done.append(f"revoked {row.path} from {name}: {reason}")
    for session in over:
        control.clear_session(ctx, session.id)
    if over or waiting:
        with store:
            sessions.delete(store, ended)
            for uid in waiting:
                reviews.finish(store, uid, time.time())
    if ctx.lock.is_broken():  # its holder may have changed the state, and died before the sessions heard
        granting.remount(ctx, busy, takes_away=True)
        ctx.lock.mend()
    return done


def _hand_back(ctx: Context, waiting: dict[int, float], outdated: set[int], due: list[Grant]) -> None:
    """An older release's watcher worked from its own copy of the grants, so its trees need a whole walk."""
    trees = granting.trees(ctx)
    for uid, started in waiting.items():
        trees.note_edits(uid, started)
    walked = set(trees.roots(due))  # when those grants are dropped
    for root in trees.roots(row for row in trees.rows if row.agent in outdated):
        if root not in walked:
            trees.walk(root)
            walked.add(root)
    for uid, started in waiting.items():
        for root in trees.roots(trees.writable(uid)):
            if root not in walked:
                trees.hand_back(root, started)
    granting.remount(ctx, trees.remount)


def _bury(ctx: Context, agent: Agent, session: SessionRecord, busy: set[int]) -> str:
    """A session whose supervisor never saw it end."""
    if session.bare and agent.uid not in busy:  # no namespace took its processes along
        accounts.end_processes(ctx, agent, "")
    sessions.mark_ended(ctx.store, session.id)
    if not session.outdated:  # its supervisor keeps its own record
        ctx.record(agent.name, "exit", {"session": session.id}, "its supervisor was lost")
    return f"cleared session {session.id} of {agent.name}"


def _doom(agent: Agent, busy: bool, now: float) -> str:
    if agent.state != "live":
        return "it was left unfinished"
    if agent.expires is not None and agent.expires <= now:
        return "it expired"
    return "its one session has ended" if agent.throwaway and not busy else ""
