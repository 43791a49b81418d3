"""What an agent's last session made or changed."""

import json
import os
import time

from agentuser.context import Context
from agentuser.errors import quote
from agentuser.grants import opening, survey
from agentuser.grants.walker import Folder
from agentuser.linux import inodes
from agentuser.model import display, guards, names, risks, rules
from agentuser.protocol import requests, results
from agentuser.store import reviews

MAX_LISTED = 5000


def review(ctx: Context, request: requests.Review) -> results.ReviewResult:
    """Without a name, the owner's latest session of all, since a throwaway agent's name is soon forgotten."""
    agent = request.agent
    found = reviews.latest(ctx.store, agent and names.check_name(agent))
    if found is None:
        if agent:
            ctx.existing(agent)
        return {"agent": agent, "started": None, "ended": None, "risks": [], "files": [], "file_count": 0}
    order = list(risks.KINDS)
    listed = sorted(reviews.findings(ctx.store, found.agent), key=lambda item: order.index(item[1]))
    changes = _changes(json.loads(found.roots), found.started, found.ended or time.time())
    return {
        "agent": found.name,
        "started": display.timestamp(found.started),
        "ended": display.timestamp(found.ended),
        "risks": [_risk(*item) for item in listed],
        "files": [{"path": path, "change": change} for path, change in sorted(changes)[:MAX_LISTED]],
        "file_count": len(changes),
    }


def _risk(path: str, kind: str, detail: str) -> results.Risk:
    restore = f"mv {quote(detail)} {quote(path)}" if kind == guards.DISARMED else None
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

    for root in rules.outermost(roots):
        survey.changed_folders(
            root, ended, on_folder=lambda folder: not folder.path.endswith("/.git"), on_file=on_file
        )
        if (found := opening.lstat(root)) and os.path.isfile(root):
            note(root, found, None, root)
    return changes
