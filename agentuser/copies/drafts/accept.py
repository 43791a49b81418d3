"""`accept`: a draft's work, or what a session outside a draft has left waiting for the owner's approval."""

import os
import time
from collections.abc import Sequence

from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.copies.drafts import commits, lifecycle, waiting
from agentuser.copies.drafts.accept_rules import AcceptRules
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.drafts.merge import Merge
from agentuser.copies.store import compare
from agentuser.copies.store.closed import AgentAccess
from agentuser.copies.store.reading import ProgressMeter
from agentuser.copies.store.tree_paths import overlap, real_paths, upwards
from agentuser.copies.store.writer import Writer, reapply_grants
from agentuser.errors import Error
from agentuser.git.branches import Branches
from agentuser.git.refs import head_commit
from agentuser.linux import files
from agentuser.model import names, view
from agentuser.protocol import requests
from agentuser.protocol.copies import AcceptResult, Reason
from agentuser.store import copies
from agentuser.store.copies import Draft

MAX_LISTED = 5000


def accept(ctx: Context, request: requests.Accept) -> AcceptResult:
    result: AcceptResult = {
        "session": None,
        "agent": request.agent and names.check_name(request.agent),
        "draft": False,
        "changed": False,
        "accepted": [],
        "count": 0,
        "conflicts": [],
        "held": [],
        "branches": [],
        "fast_forwarded": None,
        "remotes": [],
        "undo": None,
    }
    every = [row for row in copies.drafts(ctx.store) if not row.dropped]
    paths = real_paths(ctx, request.paths)
    took_some = waiting.accept(ctx, request, paths, result)
    rest = [path for path in paths if path not in took_some]
    row = None if paths and not rest else _choose(ctx, request, every, rest)
    if row:
        result["session"], result["agent"], result["draft"] = row.session, row.name, True
        with lifecycle.opened(ctx, row) as draft:
            _accept(draft, rest, request, result)
    elif rest or not (took_some or result["held"] or result["remotes"]):
        whose = f" of {request.agent}" if request.agent else ""
        raise Error(
            f"there is no draft{whose} or withheld file at {rest[0] if rest else request.cwd}",
            "a session without --draft writes in place; see `agentuser review` and `agentuser checkpoints`",
        )
    if lacking := set(request.remotes) - set(result["remotes"]):
        ctx.notice(f"no remote or submodule named {', '.join(sorted(lacking))} is waiting")
    result["count"], result["accepted"] = len(result["accepted"]), result["accepted"][:MAX_LISTED]
    result["changed"] = any(
        (result["count"], result["branches"], result["fast_forwarded"], result["remotes"])
    )
    return result


def _choose(ctx: Context, request: requests.Accept, every: list[Draft], paths: list[str]) -> Draft | None:
    mine = [
        row for row in every if request.agent in (None, row.name) and request.session in (None, row.session)
    ]
    if paths:
        near = [row for row in mine if all(overlap(row.root, path) for path in paths)]
    else:
        near = [row for row in mine if overlap(row.root, request.cwd)]
        near = near or (mine if request.agent or request.session else [])
    near.sort(key=lambda row: row.state == copies.UNTOUCHED)
    if others := [row.name for row in near[1:] if row.state != copies.UNTOUCHED and not request.agent]:
        ctx.notice(f"this is the draft of {near[0].name}; -a picks another: {', '.join(others[:10])}")
    return near[0] if near else None


def _accept(draft: OpenDraft, paths: list[str], request: requests.Accept, result: AcceptResult) -> None:
    ctx, root = draft.ctx, draft.row.root
    is_whole = any(names.inside(root, path) for path in paths) or not (paths or request.remotes)
    draft.look(frozenset(path[len(root) + 1 :] for path in paths if names.inside(path, root)) - {""})
    top = draft.storage.keep(_open_project(root))
    accept_rules = AcceptRules(ctx, draft.row, draft.notes["limits"], draft.now, paths)
    merge = Merge(draft, top, accept_rules, paths)
    if paths or is_whole:
        merge.plan()
    tips = draft.commits() if is_whole else {}
    if request.dry_run:
        merge.carry_out(None)
        result["branches"] = [_branch(draft, suffix) for suffix in tips]
    else:
        with draft.unloaded():
            has_work = tips or not all(step.is_done for step in merge.steps)
            kept = _checkpoint(draft, result) if has_work else []
        with Writer(top, draft.row.shelf, ProgressMeter(ctx.progress), durably=True) as writer:
            merge.carry_out(writer)
        if is_whole and draft.notes["refs"]:
            try:
                _bring_commits(draft, tips, accept_rules, merge, result)
            except Error as error:
                merge.conflicts[".git"] = f"the commits cannot be brought: {error.message}"
        with draft.unloaded():
            reapply_grants(ctx, root)
            checkpoints.finish(ctx, kept, AgentAccess(), [])
    waiting.accept_from_draft(draft, request, paths, result)
    if is_whole:
        merge.held |= dict.fromkeys(
            draft.other_repositories(), "only the project's own commits can be brought"
        )
    if not request.dry_run:
        draft.notes["merges"], draft.notes["in_git"] = {}, 0
        draft.row = draft.row._replace(accepted=True)
        draft.save(durably=True)
    result["accepted"] += [f"{root}/{path}" for path in merge.accepted]
    result["conflicts"] += _reasons(root, merge.conflicts)
    result["held"] += _reasons(root, merge.held)


def _open_project(root: str) -> int:
    try:
        return files.open_exact(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        hint = "the draft is kept: put the project back there, or see it with `agentuser diff`"
        raise Error(f"cannot open the project {root}: {(error.strerror or '').lower()}", hint) from None


def _checkpoint(draft: OpenDraft, result: AcceptResult) -> list[copies.Checkpoint]:
    """Take a checkpoint of the project, so that `undo --session N` can take this accept back."""
    ctx, row = draft.ctx, draft.row
    access = AgentAccess([view.plain_grant(row.root)])
    rows = checkpoints.take(ctx, row.name, copies.ACCEPT, access, None, undoes=row.session)
    copies.assign(ctx.store, rows, number := copies.next_number(ctx.store))
    result["undo"] = number if rows[0].before else None
    return rows


def _branch(draft: OpenDraft, suffix: str) -> str:
    """The branch for a draft's commits. An agent's name may have dots where a branch's may not."""
    name = draft.row.name.replace("..", ".-")
    return f"agent/{name}{'-' * name.endswith(('.', '.lock'))}{suffix}"


def _bring_commits(
    draft: OpenDraft, tips: dict[str, str], accept_rules: AcceptRules, merge: Merge, result: AcceptResult
) -> None:
    notes, tip = draft.notes, head_commit(compare.refs(draft.now, ".git"))
    if not tips and tip not in notes["taken"]:
        return
    git, own = commits.branches_of(draft.row.root), notes["refs"].get("HEAD", "")
    refs = {f"refs/heads/{_branch(draft, suffix)}": value for suffix, value in tips.items()}
    if notes["in_git"]:
        git.clear_locks(notes["in_git"], [own, *refs])
    if tips and not git.holds(list(tips.values())):
        key = os.path.basename(draft.row.shelf)
        commits.fetch(git, draft.tree, draft.base, draft.now, list(tips.values()), key)
    notes["in_git"] = time.time()
    draft.save_notes()
    for ref, value in refs.items():
        name, old = ref.removeprefix("refs/heads/"), git.commit(ref)
        if old != value:
            if ref in git.checked_out():
                raise Error(f"you have {name} checked out")
            if not git.move(ref, value, old, f"agentuser accept -a {draft.row.name}"):
                raise Error(f"git cannot make the branch {name}")
            if old and not git.is_ancestor(old, value):
                draft.ctx.notice(f"{name} was rewritten; it was at {old[:12]}, which its reflog keeps")
        result["branches"].append(name)
        notes["taken"].append(value)
    if tip in notes["taken"] and not git.is_ancestor(tip, "HEAD"):
        if why := _fast_forward(git, own, tip, accept_rules, merge):
            name = _branch(draft, "")
            draft.ctx.notice(f"your branch stays where it is: {why}", f"the commits are on {name}")
        else:
            result["fast_forwarded"] = own.removeprefix("refs/heads/")


def _fast_forward(git: Branches, branch: str, tip: str, accept_rules: AcceptRules, merge: Merge) -> str:
    """Move the owner's branch and index up to `tip`, and no file. Returns why it cannot, or nothing."""
    old = git.commit("HEAD")
    if git.current() != branch or git.is_busy():
        return "you are not on the branch that the draft began on, or are in the middle of a merge"
    if (old and not git.is_ancestor(old, tip)) or (changed := git.changed_paths(old, tip)) is None:
        return "it has commits that the draft lacks"
    behind = merge.conflicts.keys() | merge.held.keys()
    for path in changed:
        if obstacle := accept_rules.obstacle(path, by_name=False):
            return f"the commits change {path}, and {obstacle.value}"
        if not behind.isdisjoint(upwards(path)) or merge.draft.base.hidden(path):
            return f"the commits change {path}, which has not come over"
    if not git.stage(old, tip):
        return "you have staged changes to the same files, or git's index is locked"
    if not git.move("HEAD", tip, old, "agentuser accept: Fast-forward"):
        git.stage(tip, old)
        return "git cannot move it"
    return ""


def _reasons(root: str, found: dict[str, str]) -> Sequence[Reason]:
    return [{"path": f"{root}/{path}", "reason": why} for path, why in sorted(found.items())[:MAX_LISTED]]
