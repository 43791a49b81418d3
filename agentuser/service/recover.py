"""Finishing what is overdue: ended sessions, expiry, and steps that a crash cut short.

Every command does this before it acts, and a session when it ends, so nothing needs a daemon.
"""

import time

from agentuser.agents import accounts as lifecycle
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting
from agentuser.model import rights
from agentuser.model.records import Agent, SessionRecord
from agentuser.network import requests as net
from agentuser.session import control
from agentuser.store import queries, reviews
from agentuser.tokens import requests as tokens


def if_free(ctx: Context) -> None:
    """For commands that only read: they neither wait behind a walk nor fail with it."""
    if queries.agents(ctx.store, ctx.owner.uid) and ctx.lock.acquire(wait=False):
        try:
            settle(ctx)
        except Error as error:
            ctx.notice(error.message, error.hint)
        finally:
            ctx.lock.release()


def settle(ctx: Context) -> list[str]:
    """The caller holds the owner's lock. Returns a line for each thing done."""
    store, owner, now = ctx.store, ctx.owner.uid, time.time()
    agents = {agent.uid: agent for agent in queries.agents(store, owner)}
    sessions = queries.sessions(store, owner)
    over = [session for session in sessions if not control.is_alive(session.id)]
    busy = {session.agent for session in sessions if session not in over}
    done = [_bury(ctx, agents[session.agent], session, busy) for session in over if session.ended is None]
    tokens.settle(ctx)
    net.settle(ctx)
    for agent in agents.values():
        if reason := _doom(agent, agent.uid in busy, now):
            lifecycle.remove(ctx, agent, reason)
            ctx.record(agent.name, "destroy", {"reason": reason})
            done.append(f"destroyed {agent.name}: {reason}")
    ended = {session.id for session in over}
    due = [
        row
        for row in queries.owners_grants(store, owner)
        if row.state != "live" or row.session in ended or (row.expires is not None and row.expires <= now)
    ]
    waiting = {uid: since for uid, since in reviews.unfinished(store, owner).items() if uid not in busy}
    if waiting:
        found = granting.trees(ctx)
        walked_anyway = found.roots(due)
        for uid, started in waiting.items():
            found.note_edits(uid, started)
            for root in found.roots(found.writable(uid)):
                if root not in walked_anyway:
                    found.hand_back(root, started)
            done.append(
                f"handed back the files of {agents[uid].name}" if uid in agents else "handed back files"
            )
        granting.remount(ctx, found.remount)
    granting.drop(ctx, due)
    for row in due:
        if row.session is None:
            reason = "it expired" if row.state == "live" else "it was left unfinished"
            ctx.record(
                agents[row.agent].name,
                "revoke",
                {"path": row.path, "rights": rights.show(row.rights), "reason": reason},
            )
            done.append(f"revoked {row.path} from {agents[row.agent].name}: {reason}")
    for session in over:
        control.clear_session(session.id)
    if over or waiting:
        with store:
            store.change_many("DELETE FROM sessions WHERE id = ?", [(session.id,) for session in over])
            for uid in waiting:
                reviews.finish(store, owner, uid, time.time())
    if ctx.lock.is_broken():  # its holder may have changed the state, and died before the sessions heard
        granting.remount(ctx, busy)
        ctx.lock.mend()
    return done


def next_deadline(ctx: Context, agent: Agent, after: float = 0) -> float | None:
    both = "SELECT expires FROM grants WHERE agent = ?1 UNION SELECT expires FROM agents WHERE uid = ?1"
    moment: float | None = ctx.store.value(
        f"SELECT min(expires) FROM ({both}) WHERE expires > ?2", agent.uid, after
    )
    return moment


def _bury(ctx: Context, agent: Agent, session: SessionRecord, busy: set[int]) -> str:
    """A session whose supervisor never saw it end."""
    if session.bare and agent.uid not in busy:  # no namespace took its processes along
        lifecycle.end_processes(ctx, agent, "")
    with ctx.store:
        ctx.store.change("UPDATE sessions SET ended = ? WHERE id = ?", time.time(), session.id)
        ctx.record(agent.name, "exit", {"session": session.id}, "its supervisor was lost")
    return f"cleared session {session.id} of {agent.name}"


def _doom(agent: Agent, busy: bool, now: float) -> str:
    if agent.state != "live":
        return "it was left unfinished"
    if agent.expires is not None and agent.expires <= now:
        return "it expired"
    return "its one session has ended" if agent.throwaway and not busy else ""
