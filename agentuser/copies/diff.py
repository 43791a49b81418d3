"""`diff` and `checkpoints`."""

import json
import os
import stat
import zlib

from agentuser.context import Context
from agentuser.copies import choose, moved, snapshot_pairs
from agentuser.copies.snapshot_pairs import SnapshotPair
from agentuser.copies.store import compare, snapshots, summary
from agentuser.copies.store.compare import PathChange
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import absolute, is_wanted, overlap
from agentuser.copies.store.writer import DAMAGED
from agentuser.errors import Error
from agentuser.model import lines, units
from agentuser.protocol import requests
from agentuser.protocol.copies import CheckpointInfo, CheckpointsResult, DiffResult, FileDiff, StepInfo
from agentuser.store import copies, notices_shown

MAX_LISTED = 20_000
MAX_TEXT = 4 << 20  # of one file
_MAX_COMPARED = 64 << 20  # of all files' text together
_MAX_PATCHES = 24 << 20
_MAX_LEFT_OUT = 1000
_SNIFFED = 8000  # bytes that tell text from binary


def diff(ctx: Context, request: requests.Diff) -> DiffResult:
    chosen, paths = choose.choose(ctx, request)
    started, ended = map(units.timestamp, snapshot_pairs.times(chosen))
    result: DiffResult = {
        **snapshot_pairs.describe(chosen),
        "started": started,
        "ended": ended,
        "files": [],
        "file_count": 0,
        "branches": [],
        "left_out": [],
        "left_out_is_news": False,
        "others": [],
        "other_count": 0,
    }
    compared = patches = 0
    roots = [row.root for row in chosen] if isinstance(chosen, list) else []
    for pair in snapshot_pairs.each(ctx, chosen, snapshot_pairs.scope_of(ctx, chosen, request)):
        if pair.plan:
            others = [path for one in pair.plan.others if is_wanted(path := absolute(pair.top, one), paths)]
            result["others"] += others[:_MAX_LEFT_OUT]
            result["other_count"] += len(others) if paths else pair.plan.other_count
        for change in summary.shown(pair.before, pair.after):
            if is_wanted(absolute(pair.top, change.path), paths):
                result["file_count"] += 1
                if len(result["files"]) < MAX_LISTED:
                    has_room = compared < _MAX_COMPARED and patches < _MAX_PATCHES
                    item = _describe(pair, change, MAX_TEXT if has_room else -1)
                    result["files"].append(item | {"patch": None} if request.stat else item)
                    compared += sum(one.size for one in change[2:] if one and item["patch"])
                    patches += 0 if request.stat else len(item["patch"] or "")
        branches = pair.summary.get("branches", [])
        result["branches"] += [one for one in branches if is_wanted(one["repository"], paths)]
        for path, why in (dict(pair.after.left_out()) | dict(pair.before.left_out())).items():
            path = absolute(pair.top, path)
            if result["draft"] and why == snapshots.LARGE:
                continue  # a draft has the file, and `accept` brings a change to it
            if (
                is_wanted(path, paths)
                and (why != snapshots.CLOSED or path not in roots)
                and len(result["left_out"]) < _MAX_LEFT_OUT
            ):
                result["left_out"].append({"path": path, "reason": why})
    if result["left_out"]:
        key = f"left out {zlib.crc32(json.dumps(result['left_out']).encode())}"
        result["left_out_is_news"] = bool(paths) or notices_shown.is_news(ctx.store, key)
    result["files"].sort(key=lambda item: item["path"])
    return result


def _describe(pair: SnapshotPair, change: PathChange, most: int) -> FileDiff:
    old, new = change.old, change.new
    entry = new or old
    assert entry
    item: FileDiff = {
        "path": absolute(pair.top, change.path),
        "root": pair.top,
        "change": "modified" if old and new else "added" if new else "deleted",
        "kind": "folder" if change.is_folder else "symlink" if entry.is_link else "file",
        "old_mode": f"{old.mode:06o}" if old and old.mode else None,
        "new_mode": f"{new.mode:06o}" if new and new.mode else None,
        "binary": False,
        "left_out": next((one.left_out for one in (new, old) if one and one.left_out), None),
        "insertions": 0,
        "deletions": 0,
        "patch": None,
        "doubt": pair.plan.stays.get(change.path) if pair.plan else None,
    }
    if change.is_folder or (old and new and compare.same_content(pair.before, old, pair.after, new)):
        return item
    if stat.S_ISFIFO(entry.mode) or stat.S_ISSOCK(entry.mode):
        item["kind"] = "special"
    one, other = _content(pair.before, old, most), _content(pair.after, new, most)
    if one is None or other is None:
        sides = ((pair.before, old), (pair.after, new))
        if any(
            entry and entry.offset >= 0 and entry.size <= most and not side.is_intact(entry)
            for side, entry in sides
        ):
            item["left_out"] = DAMAGED
            return item
        item["binary"] = not (
            lines.is_text(pair.before.start_of(old, _SNIFFED))
            and lines.is_text(pair.after.start_of(new, _SNIFFED))
        )
        item["left_out"] = item["left_out"] or (None if item["binary"] else "too large to show")
    elif lines.is_text(one) and lines.is_text(other):
        patch = list(lines.hunks(lines.split(one), lines.split(other)))
        item["insertions"] = sum(line.startswith(b"+") for line in patch)
        item["deletions"] = sum(line.startswith(b"-") for line in patch)
        item["patch"] = b"".join(patch).decode(errors="surrogateescape")
    else:
        item["binary"] = True
    return item


def _content(snapshot: Snapshot, entry: FileEntry | None, most: int) -> bytes | None:
    if entry and (entry.is_file or not entry.mode):
        return snapshot.read(entry, most)
    return os.fsencode(entry.text) if entry else b""


def list_checkpoints(ctx: Context, request: requests.Checkpoints) -> CheckpointsResult:
    moved.follow(ctx, [request.cwd] if request.cwd else [])
    found: list[CheckpointInfo] = [
        {
            "session": row.session,
            "agent": row.name,
            "kind": row.kind,
            "command": row.command,
            "path": row.root,
            "started": units.timestamp(row.started),
            "ended": units.timestamp(row.ended),
            "changes": row.changes if row.after else None,
            "missing": row.missing or None,
        }
        for row in copies.checkpoints(ctx.store)
        if row.session
    ]
    found += [
        {
            "session": draft.dropped or draft.session,
            "agent": draft.name,
            "kind": "dropped draft" if draft.dropped else "draft",
            "command": "",
            "path": draft.root,
            "started": units.timestamp(draft.started),
            "ended": units.timestamp(draft.used),
            "changes": None,
            "missing": None,
        }
        for draft in copies.drafts(ctx.store)
    ]
    wanted = [one for one in found if request.agent in (None, one["agent"])]
    wanted.sort(
        key=lambda one: (not (request.cwd and overlap(one["path"], request.cwd)), one["session"] or 0)
    )
    if request.session is None:
        return {"checkpoints": wanted, "steps": []}
    if not (wanted := [one for one in wanted if one["session"] == request.session]):
        raise Error(f"there is no checkpoint of a session {request.session}", "see `agentuser checkpoints`")
    return {"checkpoints": wanted, "steps": _steps(ctx, request.session)}


def _steps(ctx: Context, session: int) -> list[StepInfo]:
    chosen = choose.choose(ctx, requests.AboutSession(None, session))[0]
    found = snapshot_pairs.steps_of(ctx, chosen) if isinstance(chosen, list) else []
    return [
        {
            "back": len(found) - number,
            "started": units.timestamp(step.started),
            "ended": units.timestamp(step.ended),
            "changed": step.changed,
            "deleted": step.deleted,
            "git": step.git,
        }
        for number, step in enumerate(found)
    ]
