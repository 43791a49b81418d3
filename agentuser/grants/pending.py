"""Revokes that could not be finished. No session has the path, but its ACL entries are still on disk.

Such a grant stays in the state file as `dropping`, even after its agent has gone.
"""

import os

from agentuser.context import Context
from agentuser.grants import validity
from agentuser.grants.trees import Trees
from agentuser.linux import inodes, opening
from agentuser.model import names
from agentuser.model.records import Grant
from agentuser.protocol.results import Pending
from agentuser.quoting import quote
from agentuser.running import control
from agentuser.store import agents, grants, reviews, versions


def disk_of(path: str) -> str:
    """Names the mount that `path` would be on, across reboots."""
    point = max((one for one in {"/", *inodes.mount_table()} if names.inside(path, one)), key=len)
    return f"{opening.identity(point)} {point}"


def note_disks(ctx: Context) -> None:
    """Fill in the disk of each grant from state format 1, which did not store it."""
    for row in grants.every(ctx.store):
        if row.rights and not row.disk and row.socket_user is None and not validity.stale([row]):
            grants.set_disk(ctx.store, row, disk_of(row.path))


def is_elsewhere(row: Grant) -> bool:
    """Whether its disk is not mounted where this process looks, as in a unit with PrivateTmp=yes."""
    return bool(row.disk and validity.stale([row])) and row.disk != disk_of(row.path)


def is_out_of_reach(trees: Trees, row: Grant) -> bool:
    """Whether the grant's entries cannot be found. A socket that has gone leaves no entry behind."""
    is_stale = row.id in trees.stale and row.socket_user is None
    return is_stale and (not trees.root_of(row.path) or is_elsewhere(row))


def worth_trying(ctx: Context, rows: list[Grant]) -> list[Grant]:
    """Without those that are pending already, and would only fail again."""
    if not any(row.state == "dropping" for row in rows):
        return rows
    trees = Trees(ctx)
    return [
        row for row in rows if row.state != "dropping" or not (is_out_of_reach(trees, row) or _read_only(row))
    ]


def orphans(ctx: Context) -> list[Grant]:
    dropping = [row for row in grants.every(ctx.store) if row.state == "dropping"]
    return [row for row in dropping if agents.by_uid(ctx.store, row.agent) is None]


def name_of(ctx: Context, row: Grant) -> str:
    agent = agents.by_uid(ctx.store, row.agent)
    return agent.name if agent else f"uid {row.agent}"


def entry(ctx: Context, row: Grant) -> Pending:
    if is_elsewhere(row):
        why, cure = "its disk is not mounted, or is out of this command's sight", "once it is back"
    elif validity.stale([row]):
        why, cure = "it was moved, deleted or replaced", "once it is back"
    else:
        why, cure = "its disk is read-only" if _read_only(row) else "not all could be changed", "to try again"
    name = name_of(ctx, row)
    return {
        "agent": name,
        "path": row.path,
        "reason": f"removing the ACL entries of {name} from {row.path} is pending: {why}",
        "hint": f"run `agentuser gc` {cure}; to give it up: agentuser revoke --forget {quote(row.path)}",
    }


def describe(ctx: Context, agent: int | None = None) -> list[Pending]:
    """Of all agents, or of one. What a command is at work on just now is not pending."""
    store = ctx.store
    at_work = {one.uid for one in agents.every(store) if ctx.agent_lock(one.name).is_taken()}
    rows = [row for row in grants.every(store) if agent in (None, row.agent) and row.agent not in at_work]
    found = [entry(ctx, row) for row in rows if row.state == "dropping" and row.rights]
    waiting = reviews.unfinished(store).keys() - {session.agent for session in control.running(ctx)}
    for row in rows:
        if row.state == "live" and row.agent in waiting and row in Trees(ctx).writable(row.agent):
            name = name_of(ctx, row)
            reason = f"handing back the files of {name} in {row.path} is pending"
            found.append({"agent": name, "path": row.path, "reason": reason, "hint": "run `agentuser gc`"})
    for stuck in versions.stuck(store):
        if agent in (None, stuck.agent):
            (reason, hint), holder = stuck.explained, agents.by_uid(store, stuck.agent)
            name = holder.name if holder else f"uid {stuck.agent}"
            found.append({"agent": name, "path": stuck.path, "reason": reason, "hint": hint})
    return found


def _read_only(row: Grant) -> bool:
    try:
        return bool(row.rights and row.socket_user is None and os.statvfs(row.path).f_flag & os.ST_RDONLY)
    except OSError:
        return False
