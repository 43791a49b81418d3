"""The agent of the caller's folder, which `-a .` names."""

import time

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.model import names, rules
from agentuser.model.records import Agent
from agentuser.model.rights import W
from agentuser.running import control
from agentuser.store import agents, grants


def own(ctx: Context, start: str = "") -> list[Agent]:
    """The agents that a profile made for `start` or the caller's folder, or for the nearest above it."""
    start = start or ctx.cwd
    made = [agent for agent in agents.every(ctx.store) if agent.name[-9:-8] == "-" and agent.state == "live"]
    for folder in (start, *names.ancestors(start)) if made and start else ():
        if found := [agent for agent in made if agent.name.endswith(names.folder_mark(folder))]:
            return found
    return []


def resolve(ctx: Context) -> str:
    found = own(ctx) or _at_work(ctx)
    if not found:
        raise Error(
            "this folder has no agent of its own", "name one from `agentuser list`, or use `run --profile`"
        )
    if len(found := likeliest(ctx, found)) > 1:
        listed = ", ".join(agent.name for agent in found)
        raise Error(f"this folder has several agents: {listed}", f"name one, as in -a {found[0].name}")
    return found[0].name


def own_or_default(ctx: Context, path: str = "") -> str:
    """Whom a question without -a is about: the agent of the caller's folder, or else of the path's."""
    found = likeliest(ctx, own(ctx) or own(ctx, path))
    return max(found, key=lambda agent: agent.created).name if found else names.DEFAULT_AGENT


def likeliest(ctx: Context, found: list[Agent]) -> list[Agent]:
    return [agent for agent in found if len(found) > 1 and control.running(ctx, agent.uid)] or found


def note_shorthand(ctx: Context) -> None:
    """Let hints say `-a .` for the folder's agent, if it has exactly one."""
    found = own(ctx)
    ctx.folders_agent = found[0].name if len(found) == 1 else ""


def _at_work(ctx: Context) -> list[Agent]:
    """The agents, other than the default one, that may write in the caller's folder."""
    return [
        agent
        for agent in agents.every(ctx.store)
        if agent.name != names.DEFAULT_AGENT
        and (grant := rules.nearest(grants.in_force(ctx.store, agent.uid, time.time()), ctx.cwd))
        and grant.rights & W
    ]
