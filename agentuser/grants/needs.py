"""What a command needs in view: granting what its profile lists, and naming the grant for the rest."""

import os
import time
from collections.abc import Mapping, Sequence

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.git import outside_folders
from agentuser.grants import granting, validity
from agentuser.grants.trees import closed_ancestors
from agentuser.model import names, rights, rules, view
from agentuser.model.records import Agent, Grant, SessionRecord
from agentuser.model.toolchains import NeededPath
from agentuser.quoting import quote
from agentuser.store import grants

MAX_NEEDS = 2000  # of a request; the rest are not looked at
_MAX_NAMED = 4


def provide(
    ctx: Context,
    agent: Agent,
    record: SessionRecord,
    here: str | None,
    toolchains: Sequence[str],
    offered: Mapping[str, str],
) -> None:
    """Grant the current folder, toolchains and git folders. The session goes without any that is refused."""
    wanted = [(here, rights.RWX, "", "cd into a project, or name one with --grant")] if here else []
    wanted += [
        (path, rights.parse(letters), "the git folder " if letters == "rw" else "the repository ", "")
        for path, letters in offered.items()
    ]
    wanted += [(path, rights.R | rights.X, "the toolchain ", "") for path in rules.outermost(toolchains)]
    for path, letters, what, hint in wanted:
        try:
            _grant(ctx, agent, record, path, letters, what)
        except Error as error:
            ctx.notice(error.reason, hint or error.hint)


def _grant(ctx: Context, agent: Agent, record: SessionRecord, path: str, letters: int, what: str) -> None:
    """A grant or deny that the owner has made there is left alone, unless its folder has been replaced."""
    held = rules.nearest(view.in_session(grants.in_force(ctx.store, agent.uid, time.time()), record.id), path)
    if held and not validity.stale([held]):
        return
    target = granting.check(ctx, path, letters)
    if target.path != path:  # what the caller saw has just been swapped for a link
        raise Error(f"cannot grant {path}: it is a symlink", "name the real folder")
    old = held if held and held.path == path and not held.session else None
    draft = granting.draft(ctx, agent.uid, target, letters & old.rights if old else letters)._replace(
        session=record.id if agent.throwaway else None,
        traverse=record.bare,
        sensitive=bool(old and old.sensitive),
    )
    if what or not agent.throwaway:  # first, since a large tree takes a while
        ctx.notice(f"granting {what}{path} {rights.show(draft.rights)} to {agent.name}")
    granting.give(ctx, agent, draft, old)
    if not agent.throwaway:
        ctx.record(agent.name, "grant", {"path": path, "rights": rights.show(draft.rights)})


def advice(agent: Agent, unmet: list[NeededPath], here: bool) -> list[tuple[str, str]]:
    """A message and a hint for each program or git folder that the session lacks."""
    by_what: dict[str, list[NeededPath]] = {}
    for need in unmet:
        by_what.setdefault(need.what, []).append(need)
    lines, suggested = [], set[str]()
    for what, lacking in by_what.items():
        letters = {need.folder: need.rights for need in lacking if need.folder}
        folders = rules.outermost(letters)
        if folders and suggested.issuperset(folders):
            continue
        suggested.update(folders)
        if agent.throwaway:  # any --grant takes the place of the current folder's
            given = [".:rwx"] * here + [f"{folder}:{letters[folder]}" for folder in folders]
            hint = "run with " + " ".join(f"--grant {quote(text)}" for text in given)
        else:
            hint = " && ".join(
                f"agentuser grant{names.agent_option(agent.name)} {quote(f)} {letters[f]}" for f in folders
            )
        message = f"the session does not have {what}: {lacking[0].path} is not granted"
        lines.append((message, hint if folders else ""))
    return lines[:_MAX_NAMED]


def name_git_folders(ctx: Context, name: str, grant: Grant) -> None:
    """What else git needs in a folder that has just been granted."""
    agent = ctx.find(name)
    held = [
        *(view.in_session(grants.in_force(ctx.store, agent.uid, time.time()), None) if agent else ()),
        grant,
    ]
    for need in outside_folders.needs(grant.path, os.path.realpath(ctx.owner.home)):
        letters = need.rights if grant.rights & rights.W else "r"
        in_system = any(names.inside(need.path, folder) for folder in ctx.policy.system_paths)
        if not (rules.nearest(held, need.path) or in_system):
            ctx.notice(
                f"git also needs {need.what}: {need.path} is not granted",
                f"agentuser grant{names.agent_option(name)} {quote(need.folder)} {letters}",
            )


def warn_of_closed_way(ctx: Context, agent: Agent, grant: Grant | None) -> None:
    """A --bare session has no mounts to lead it past a closed home."""
    if grant and grant.rights and not grant.traverse:
        closed = closed_ancestors(grant.path)
        if closed:
            option = names.agent_option(agent.name)
            again = f"agentuser grant{option} {quote(grant.path)} {rights.show(grant.rights)}"
            ctx.notice(
                f"the agent cannot enter {closed[-1]}, so only relative paths work here",
                f"{again} --traverse",
            )
