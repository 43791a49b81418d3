"""`accept`: a draft's work, or what a session outside a draft has left waiting for the owner's approval."""

from collections.abc import Sequence
from contextlib import ExitStack

from agentuser.context import Context
from agentuser.copies.drafts import arrival, lifecycle, waiting
from agentuser.copies.drafts.accept_rules import Obstacle
from agentuser.copies.drafts.arrival import Arrival
from agentuser.copies.drafts.branch_merge import BranchMerge
from agentuser.copies.drafts.lifecycle import CONFIG, OpenDraft
from agentuser.copies.drafts.merge import BY_NAME, Choices, Merge
from agentuser.copies.drafts.target import AcceptTarget
from agentuser.copies.store.compare import PathChange
from agentuser.copies.store.tree_paths import absolute, is_wanted, overlap, real_paths, upwards
from agentuser.errors import Error, usage
from agentuser.model import names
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
        "complete": True,
        "accepted": [],
        "count": 0,
        "conflicts": [],
        "held": [],
        "declined": [],
        "marked": [],
        "refs": [],
        "branches": [],
        "fast_forwarded": None,
        "remotes": [],
        "undo": None,
    }
    every = [row for row in copies.drafts(ctx.store) if not row.dropped]
    paths, ours, theirs = (real_paths(ctx, given) for given in (request.paths, request.ours, request.theirs))
    if both := set(ours) & set(theirs):
        raise usage(f"{min(both)} is given to both --ours and --theirs", "choose one side")
    if stray := [path for path in ours + theirs if not any(names.inside(path, row.root) for row in every)]:
        raise Error(f"{stray[0]} is in no draft, so it has no side to choose", "see `agentuser checkpoints`")
    took_some = waiting.accept(ctx, request, paths, result)
    rest = [path for path in paths if path not in took_some]
    row = None if paths and not rest else _choose(ctx, request, every, rest + ours + theirs)
    if row:
        result["session"], result["agent"], result["draft"] = row.session, row.name, True
        ours, theirs = ([path[len(row.root) + 1 :] for path in given] for given in (ours, theirs))
        with lifecycle.opened(ctx, row) as draft:
            _accept(draft, rest, Choices(ours, theirs, request.markers), request, result)
    elif rest or ours or theirs or not (took_some or result["held"] or result["remotes"]):
        whose = f" of {request.agent}" if request.agent else ""
        raise Error(
            f"there is no draft{whose} or .disarmed file at {[*rest, *ours, *theirs, request.cwd][0]}",
            "a session without --draft writes in place; see `agentuser review` and `agentuser checkpoints`",
        )
    if lacking := set(request.remotes) - set(result["remotes"]):
        ctx.notice(f"no remote or submodule named {', '.join(sorted(lacking))} is waiting")
    accepted = list(dict.fromkeys(result["accepted"]))
    result["count"], result["accepted"] = len(accepted), accepted[:MAX_LISTED]
    result["declined"], result["marked"] = result["declined"][:MAX_LISTED], result["marked"][:MAX_LISTED]
    result["changed"] = any((accepted, result["refs"], result["remotes"], result["declined"]))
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


def _accept(
    draft: OpenDraft, paths: list[str], choices: Choices, request: requests.Accept, result: AcceptResult
) -> None:
    root = draft.row.root
    asked = paths or ([] if request.remotes else [root])
    draft.look(frozenset(path[len(root) + 1 :] for path in paths if names.inside(path, root)) - {""})
    named = [*paths, *(absolute(root, path) for path in choices.theirs)]
    target = AcceptTarget(draft, named, choices, request.dry_run, result)
    merge = _take_files(target, asked, _take_commits(target, asked))
    if choices.declines(CONFIG):
        target.before_change()
        draft.take(CONFIG, draft.now.get(CONFIG))
        result["declined"].append(absolute(root, CONFIG))
    target.finish()
    waiting.accept_from_draft(draft, request, paths, result)
    for path in sorted(choices.unused):
        draft.ctx.notice(f"{absolute(root, path)} has no conflict, so there was no side to choose")
    for path, why in draft.unseen().items():
        if any(overlap(absolute(root, path), one) for one in asked):
            target.held.setdefault(path, f"not all in it can be copied: {why}")
    conflicts, held = target.conflicts | merge.conflicts, target.held | merge.held
    lacks_remote = not (paths or request.remotes) and draft.has_new_remote()
    result["complete"] = not (conflicts or held or merge.marked or lacks_remote)
    result["conflicts"] += _reasons(root, conflicts)
    result["held"] += _reasons(root, held | merge.rebuildable)


def _take_commits(target: AcceptTarget, asked: Sequence[str]) -> list[BranchMerge]:
    """Those of each repository whose whole work tree, or whose `.git`, is asked for."""
    draft, tops, arrivals = target.draft, [path.removesuffix("/.git") for path in asked], []
    for source in draft.repositories():
        draft.notes["repositories"][source.git] = source.notes
        one = Arrival(target, source)
        if draft.notes["in_git"] and one.owners and not target.dry_run:
            one.owners.clear_locks(draft.notes["in_git"])
        if target.choices.declines(source.place):
            one.decline()
        elif tops and is_wanted(absolute(target.root, source.place).removesuffix("/.git"), tops):
            arrivals.append(one)
    merges = []
    with ExitStack() as opened:
        arrival.bring(arrivals, opened)
        for one in reversed(arrivals):  # a submodule before the repository around it
            place, one.source.notes["committed"] = one.source.place, ""
            if one.failure:
                stays = target.conflicts if one.owners else target.held
                stays[place] = f"the commits cannot be brought: {one.failure}"
            if one.incoming and one.source.has_moved:
                merges.append(BranchMerge(one, arrivals))
                merges[-1].run()
    return merges


def _take_files(target: AcceptTarget, asked: Sequence[str], merges: Sequence[BranchMerge]) -> Merge:
    """All that is not committed. What waits on a branch stays out of the tree, so that git can merge it."""
    draft = target.draft
    waiting_paths = {path for one in merges for path in one.waiting}
    their_folders = {above for path in waiting_paths for above in upwards(path.rpartition("/")[0])}

    def is_asked(change: PathChange) -> bool:
        path = absolute(target.root, change.path)
        if change.is_folder and change.path in their_folders and not (change.old and change.new):
            return False
        if change.is_folder and change.old is None and not change.is_unseen:
            return any(overlap(path, one) for one in asked)
        is_on_branch = any(lifecycle.is_committed(one.on_branch, draft.now, change) for one in merges)
        return bool(change.path and asked) and is_wanted(path, asked) and not is_on_branch

    def obstacle(change: PathChange) -> str:
        if change.path in waiting_paths:
            return "it builds on commits that are not merged; merge them, and accept again"
        found = target.rules.obstacle(change.path)
        return found.value + BY_NAME * (found is Obstacle.PROTECTED) if found else ""

    merge = Merge(draft, target.top, target.choices)
    merge.plan(filter(is_asked, draft.changes()), obstacle)
    for change in target.carry_out(merge):
        if change.is_folder:
            draft.base.put(change.path, True, change.new)
        else:
            draft.take(change.path, change.new)
    return merge


def _reasons(root: str, found: dict[str, str]) -> Sequence[Reason]:
    return [{"path": absolute(root, path), "reason": why} for path, why in sorted(found.items())[:MAX_LISTED]]
