"""Merging a draft's files into the owner's tree, three ways against what the draft started from."""

import hashlib
import stat
from collections.abc import Sequence
from typing import NamedTuple

from agentuser.copies.drafts import lifecycle
from agentuser.copies.drafts.accept_rules import AcceptRules, Obstacle
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.store import compare, snapshots
from agentuser.copies.store.compare import PathChange
from agentuser.copies.store.scan import Scanner, ScanOptions
from agentuser.copies.store.snapshots import FileEntry
from agentuser.copies.store.tree_paths import absolute, is_wanted, overlap, upwards
from agentuser.copies.store.writer import Writer, WriteRefused
from agentuser.git import program
from agentuser.model import lines

_MAX_MERGED = 8 << 20
_BY_NAME = ", so it comes only when you name it"


class MergeStep(NamedTuple):
    change: PathChange
    ours: FileEntry | None  # what the owner has there
    wanted: FileEntry | None
    is_done: bool


class Merge:
    """Every step is planned before any is carried out.

    The draft's notes keep a digest of each merged text, so that after a kill no file is merged twice.
    """

    def __init__(self, draft: OpenDraft, top: int, accept_rules: AcceptRules, paths: Sequence[str]) -> None:
        self.draft, self.top, self.accept_rules, self.paths = draft, top, accept_rules, paths
        self.steps: list[MergeStep] = []
        self.conflicts: dict[str, str] = {}
        self.held: dict[str, str] = {}
        self.accepted: list[str] = []
        self._umask = draft.ctx.owner.umask
        self._scan = Scanner(draft.ctx, draft.storage, draft.row.root, draft.now, ScanOptions(), False)

    def plan(self) -> None:
        for removals in (True, False):
            for change in self.draft.changes(backwards=removals):
                if (change.new is None) == removals and self._is_wanted(change):
                    if why := self._obstacle(change):
                        if self.held.keys().isdisjoint(upwards(change.path)):
                            self.held[change.path] = why
                        continue
                    try:
                        self.steps.append(self._step(change))
                    except WriteRefused as refusal:
                        self.conflicts[change.path] = refusal.args[0]

    def carry_out(self, writer: Writer | None) -> None:
        """Without a writer, only report. What is brought over joins the base."""
        base, stuck = self.draft.base, set[str]()
        for path in (*self.conflicts, *self.held):
            stuck.update(upwards(path))
        for change, ours, wanted, is_done in self.steps:
            is_emptied = change.is_folder and change.new is None
            if is_emptied and change.path in stuck:
                continue
            try:
                if writer and not is_done:
                    self._write(writer, change, ours, wanted)
                self.accepted += [change.path] * (not is_done)
            except WriteRefused as refusal:
                if not is_emptied:  # which may hold files that the draft never had
                    self.conflicts[change.path] = refusal.args[0]
                    stuck.update(upwards(change.path))
                    continue
            if writer:
                base.put(change.path, change.is_folder, change.new)

    def _write(
        self, writer: Writer, change: PathChange, ours: FileEntry | None, wanted: FileEntry | None
    ) -> None:
        if wanted is None:
            assert ours
            writer.remove(change.path, change.is_folder, ours)
        elif change.is_folder:
            writer.put_folder(change.path, wanted, exists=ours is not None)
        else:
            writer.put(change.path, wanted._replace(mtime=0), self.draft.now, ours)

    def _is_wanted(self, change: PathChange) -> bool:
        path = absolute(self.draft.row.root, change.path)
        if change.is_folder and change.old is None and not change.is_unseen:
            return not self.paths or any(overlap(path, one) for one in self.paths)
        return bool(change.path) and is_wanted(path, self.paths)

    def _obstacle(self, change: PathChange) -> str:
        new = change.new
        if obstacle := self.accept_rules.obstacle(change.path):
            return obstacle.value + _BY_NAME * (obstacle is Obstacle.PROTECTED)
        if lifecycle.is_build_dir(new):
            return snapshots.BUILD_DIR + _BY_NAME
        if new and new.left_out and not (change.is_folder and new.mode):
            return f"it cannot be copied: {new.left_out}"
        return (
            "it is a socket or a FIFO" if new and not (change.is_folder or new.is_file or new.is_link) else ""
        )

    def _step(self, change: PathChange) -> MergeStep:
        base, now, (path, is_folder, old, new) = self.draft.base, self.draft.now, change
        most = max(_MAX_MERGED, *(one.size for one in (old, new) if one))
        try:
            ours = self._scan.look_at(self.top, path, is_folder, old, most)
        except OSError as error:
            raise WriteRefused(f"yours cannot be read: {(error.strerror or '').lower()}") from None
        if new is None:
            if old and ours and not is_folder and not compare.same_content(base, old, now, ours):
                raise WriteRefused("the agent deleted it, and you have changed it")
            return MergeStep(change, ours, None, ours is None)
        if ours is None:
            if old and not is_folder:
                raise WriteRefused("the agent changed it, and you have deleted it")
            return MergeStep(change, None, self._as_owners(new, None, None), old is not None)
        wanted = self._as_owners(new, old, ours)
        if not (is_folder or compare.same_content(now, new, now, ours)):
            if old and compare.same_content(base, old, now, new):
                wanted = ours._replace(mode=wanted.mode) if ours.is_file and ours.offset >= 0 else ours
            elif not (old and compare.same_content(base, old, now, ours)):
                wanted = self._merged(change, ours, wanted)
        return MergeStep(change, ours, wanted, compare.same(now, wanted, now, ours))

    def _as_owners(self, new: FileEntry, old: FileEntry | None, ours: FileEntry | None) -> FileEntry:
        """The entry to write, with the mode bits that the agent changed, within the umask, and no setuid."""
        if new.is_link:
            return new
        bits = new.mode & 0o777 & ~self._umask | (stat.S_IRWXU if stat.S_ISDIR(new.mode) else 0)
        if ours is None or ours.mode >> 12 != new.mode >> 12:
            return new._replace(mode=stat.S_IFMT(new.mode) | bits, gid=-1, acl=b"", default=b"")
        changed = (old.mode ^ new.mode) & 0o777 if old else 0o777 if new.is_file else 0
        mode = ours.mode & ~changed | bits & changed
        mode &= ~(stat.S_ISUID | stat.S_ISGID) if new.is_file else -1
        return new._replace(mode=mode, gid=ours.gid, acl=ours.acl, default=ours.default)

    def _merged(self, change: PathChange, ours: FileEntry, wanted: FileEntry) -> FileEntry:
        draft = self.draft
        start, mine, theirs = (draft.now.read(one, _MAX_MERGED) for one in (change.old, ours, change.new))
        if change.old is None:
            raise WriteRefused("you have both added it")
        if (
            start is None
            or mine is None
            or theirs is None
            or not all(map(lines.is_text, (start, mine, theirs)))
        ):
            raise WriteRefused("you have both changed it, and it is not text that can be merged")
        if draft.notes["merges"].get(change.path) == _digest(start, theirs, mine):
            return ours
        if (merged := program.merge_file(start, mine, theirs)) is None:
            if not program.is_installed():
                raise WriteRefused("you have both changed it, and merging needs git, which is not installed")
            raise WriteRefused("you have both changed the same lines")
        draft.notes["merges"][change.path] = _digest(start, theirs, merged)
        return draft.now.with_content(wanted, merged)


def _digest(*texts: bytes) -> str:
    return hashlib.sha256(b"\0".join(texts)).hexdigest()
