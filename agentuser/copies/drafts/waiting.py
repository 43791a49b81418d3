"""What comes only when the owner names it: a withheld file, and a remote or a submodule of the agent's."""

import json
import os
from collections.abc import Sequence

from agentuser.context import Context
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.store.tree_paths import overlap
from agentuser.copies.store.writer import reapply_grants
from agentuser.git import config_changes, config_format
from agentuser.linux import opening
from agentuser.model import guards, names
from agentuser.protect import disarmed
from agentuser.protect.disarmed import Disarmed
from agentuser.protocol import requests
from agentuser.protocol.copies import AcceptResult
from agentuser.quoting import quote
from agentuser.store import copies
from agentuser.store.git_changes import ConfigChange

_MAX_CHANGES = 200


def accept(ctx: Context, request: requests.Accept, paths: Sequence[str], result: AcceptResult) -> set[str]:
    """Take what sessions outside a draft have left. Returns those of the paths that named something."""
    places = paths or [request.cwd]
    near = [
        change
        for change in config_changes.waiting(ctx, request.agent)
        if any(overlap(change.config.partition("/.git/")[0], place) for place in places)
    ]
    named = _take_settings(ctx, near, request, paths, result)
    for item in _withheld(ctx, request.agent):
        if asked := {item.path, item.kept}.intersection(paths) - named:
            if not request.dry_run:
                disarmed.restore(ctx, item)
                reapply_grants(ctx, item.path)
            named |= {*asked, item.path}
            result["accepted"].append(item.path)
        elif not (paths or request.remotes) and overlap(names.parent(item.path), request.cwd):
            kept = os.path.basename(item.kept)
            why = f"it is protected: it would run as you; read {kept}, and name it to take it"
            result["held"].append({"path": item.path, "reason": why})
    return named


def _withheld(ctx: Context, agent: str | None) -> list[Disarmed]:
    """The latest first. A checkpoint remembers those of earlier sessions."""
    found = disarmed.listed(ctx, agent)
    for row in copies.checkpoints(ctx.store):
        noted = json.loads(row.summary).get("risks", ()) if agent in (None, row.name) else ()
        found += [Disarmed(path, kept) for path, kind, kept in noted if kind == guards.DISARMED]
    return [item for item in dict.fromkeys(found) if opening.lstat(item.kept)]


def accept_from_draft(
    draft: OpenDraft, request: requests.Accept, paths: Sequence[str], result: AcceptResult
) -> None:
    if not (wanted := draft.settings()):
        return
    config = draft.real_config()
    real, identity = config_changes.parsed(config), opening.identity(names.parent(config))
    changes = [
        ConfigChange(config, identity, draft.row.agent, draft.row.name, name, real.get(name, []), given)
        for name, given in wanted.items()
    ]
    _take_settings(draft.ctx, changes[:_MAX_CHANGES], request, paths, result)


def _take_settings(
    ctx: Context,
    changes: list[ConfigChange],
    request: requests.Accept,
    paths: Sequence[str],
    result: AcceptResult,
) -> set[str]:
    """Apply the changes that `--remote NAME` or the path of their config names. The rest are held."""
    named = []
    for change in changes:
        section, name, _ = config_format.split(change.name)
        if change.config in paths or (section != "branch" and name in request.remotes):
            named.append(change)
            result["remotes"] += [name] * (section != "branch" and name not in result["remotes"])
        elif section != "branch" and not (paths or request.remotes):
            which = f"--remote {quote(name)}" if name else quote(change.config)
            why = f"{config_changes.describe(change)}; to take it: agentuser accept {which}"
            result["held"].append({"path": change.config, "reason": why})
    if named and not request.dry_run:
        config_changes.apply(ctx, named)
        config_changes.carry_back(ctx)
    return {change.config for change in named}
