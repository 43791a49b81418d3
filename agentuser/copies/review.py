"""What a session made, changed and deleted, with the risky part first."""

import json
import os
import time
from collections.abc import Sequence

from agentuser.context import Context
from agentuser.copies import choose, snapshot_pairs
from agentuser.copies.store import build_dirs, summary
from agentuser.copies.store.tree_paths import absolute
from agentuser.git import repository
from agentuser.linux import inodes, opening
from agentuser.linux.walker import Folder
from agentuser.model import guards, names, risks, rules, units
from agentuser.protocol import requests
from agentuser.protocol.copies import ReviewResult, Risk
from agentuser.quoting import quote
from agentuser.store import reviews
from agentuser.tree import survey

MAX_LISTED = 5000

Finding = tuple[str, str, str]  # path, kind and detail


def review(ctx: Context, request: requests.Review) -> ReviewResult:
    """Outside any project it takes the owner's latest session, since few recall a throwaway agent's name."""
    chosen, _ = choose.choose(ctx, request, anywhere=True)
    result: ReviewResult = {
        "agent": request.agent,
        "session": None,
        "started": None,
        "ended": None,
        "risks": [],
        "files": [],
        "file_count": 0,
        "deleted_count": 0,
        "branches": [],
    }
    if isinstance(chosen, list) and not any(row.before for row in chosen):
        return _by_times(ctx, chosen[0].name if chosen else request.agent, result)
    described = snapshot_pairs.describe(chosen)
    result["agent"], result["session"] = described["agent"], described["session"]
    result["started"], result["ended"] = map(units.timestamp, snapshot_pairs.times(chosen))
    findings: list[Finding] = []
    for pair in snapshot_pairs.each(ctx, chosen):
        findings += pair.summary.get("risks", [])
        result["branches"] += pair.summary.get("branches", [])
        for change in summary.shown(pair.before, pair.after):
            if change.old or not change.is_folder:
                result["file_count"] += 1
                result["deleted_count"] += change.new is None
                what = "deleted" if change.new is None else "edited" if change.old else "written"
                if len(result["files"]) < MAX_LISTED:
                    result["files"].append({"path": absolute(pair.top, change.path), "change": what})
    result["files"].sort(key=lambda item: item["path"])
    result["risks"] = _risks(findings)
    return result


def not_compared(findings: Sequence[Finding], compared: Sequence[str] = ()) -> list[Finding]:
    """What handback has noted outside the trees that were compared, unless it is a build's output."""
    known: dict[str, bool] = {}

    def is_build_dir(folder: str) -> bool:
        if folder not in known:
            marks = build_dirs.lists()["markers"] | build_dirs.lists()["sources"]
            holds = [name for name in marks if os.path.lexists(f"{folder}/{name}")]
            known[folder] = build_dirs.is_build_dir("", holds)
        return known[folder]

    return [
        (path, kind, detail)
        for path, kind, detail in findings
        if not any(names.inside(path, root) for root in compared)
        and not (kind in summary.FOUND_BY_COMPARING and any(map(is_build_dir, names.ancestors(path))))
    ]


def _by_times(ctx: Context, agent: str | None, result: ReviewResult) -> ReviewResult:
    """Review a session that had no checkpoint, by the times of the files."""
    if found := reviews.latest(ctx.store, agent):
        changes = _changes(json.loads(found.roots), found.started, found.ended or time.time())
        result["agent"], result["file_count"] = found.name, len(changes)
        result["started"], result["ended"] = units.timestamp(found.started), units.timestamp(found.ended)
        result["risks"] = _risks(not_compared(reviews.findings(ctx.store, found.agent)))
        result["files"] = [{"path": path, "change": change} for path, change in sorted(changes)[:MAX_LISTED]]
    return result


def _risks(findings: Sequence[Finding]) -> list[Risk]:
    order = list(risks.KINDS)
    return [_risk(*item) for item in sorted(findings, key=lambda item: (order.index(item[1]), item[0]))]


def _risk(path: str, kind: str, detail: str) -> Risk:
    restore = f"agentuser accept {quote(path)}" if kind == guards.DISARMED else None
    return {"kind": kind, "path": path, "detail": detail or None, "restore": restore}


def _changes(roots: list[str], started: float, ended: float) -> list[tuple[str, str]]:
    """By the files' own times: the owner's edits during the session show too, and deletions do not."""
    changes = []

    def note(path: str, found: os.stat_result, folder: int | None, name: str) -> None:
        if found.st_ctime < started:
            return
        fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        try:
            made = started <= inodes.born(fd)[1] / 1e9 <= ended
        finally:
            os.close(fd)
        if made or started <= found.st_mtime <= ended:
            changes.append((path, "written" if made else "edited"))

    def on_file(folder: Folder, entry: os.DirEntry[str]) -> bool:
        note(f"{folder.path}/{entry.name}", entry.stat(follow_symlinks=False), folder.fd, entry.name)
        return False

    def on_folder(folder: Folder) -> bool:
        return not repository.is_dot_git(os.path.basename(folder.path))

    for root in rules.outermost(roots):
        survey.changed_folders(root, ended, on_folder=on_folder, on_file=on_file)
        if (found := opening.lstat(root)) and os.path.isfile(root):
            note(root, found, None, root)
    return changes
