"""Merging a draft's files into the owner's tree, three ways against what the draft started from."""

import hashlib
import stat
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from agentuser.copies.drafts import lifecycle
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.store import compare, snapshots
from agentuser.copies.store.compare import PathChange
from agentuser.copies.store.scan import Scanner, ScanOptions
from agentuser.copies.store.snapshots import FileEntry
from agentuser.copies.store.tree_paths import upwards, within
from agentuser.copies.store.writer import Writer, WriteRefused
from agentuser.git import program
from agentuser.model import lines

BY_NAME = ", so it comes only when you name it"

_MAX_MERGED = 8 << 20
_FOLDER = FileEntry(stat.S_IFDIR | 0o777)


class Choices:
    """How the owner settles conflicts. A folder among the paths stands for the conflicts in it."""

    def __init__(self, ours: Sequence[str] = (), theirs: Sequence[str] = (), markers: bool = False) -> None:
        self.ours, self.theirs, self.markers = ours, theirs, markers
        self.unused = {*ours, *theirs}

    def takes_theirs(self, path: str) -> bool | None:
        """For a conflict. None if nothing was chosen for it."""
        chosen = max((one for one in (*self.ours, *self.theirs) if within(path, one)), key=len, default=None)
        self.unused -= {chosen}
        return None if chosen is None else chosen in self.theirs

    def declines(self, path: str) -> bool:
        """Whether the owner wants none of the agent's change to this very path, conflict or not."""
        if path in self.ours:
            self.unused.discard(path)
        return path in self.ours


class MergeStep(NamedTuple):
    change: PathChange
    ours: FileEntry | None  # what the owner has there
    wanted: FileEntry | None
    is_done: bool


class Merge:
    """Every step is planned before any is carried out.

    The draft's notes keep a digest of each merged text, so that after a kill no file is merged twice.
    """

    def __init__(self, draft: OpenDraft, top: int, choices: Choices, may_mark: bool = True) -> None:
        self.draft, self.top, self._choices = draft, top, choices
        self._marks = choices.markers and may_mark
        self.steps: list[MergeStep] = []
        self.conflicts: dict[str, str] = {}
        self.held: dict[str, str] = {}
        self.rebuildable: dict[str, str] = {}  # what stays too, but is no work
        self.accepted: list[str] = []
        self.declined: set[str] = set()
        self.marked: set[str] = set()
        self._umask = draft.ctx.owner.umask
        self._scan = Scanner(draft.ctx, draft.storage, draft.row.root, draft.now, ScanOptions(), False)
        self._going: set[tuple[str, bool]] = set()  # the paths that a step removes, and whether as a folder
        self._folders: set[str] = set()  # that the owner's tree is known to have

    @property
    def has_effect(self) -> bool:
        return bool(self.declined) or not all(step.is_done for step in self.steps)

    def plan(self, changes: Iterable[PathChange], obstacle: Callable[[PathChange], str]) -> None:
        """`obstacle` says why a change must stay in the draft, if it must."""
        every = sorted(changes, key=lambda change: change.path)
        for change in [one for one in reversed(every) if not one.new] + [one for one in every if one.new]:
            path = change.path
            why = obstacle(change) or _why_not_copied(change)
            is_named = (why or not change.is_folder) and self._choices.declines(path)
            if is_named or (why and any(map(self._choices.declines, self._held_folders(change, obstacle)))):
                self._decline(change)
            elif why:
                kept = self.rebuildable if lifecycle.is_rebuildable(change) else self.held
                if kept.keys().isdisjoint(upwards(path)):
                    kept[path] = why
            else:
                self._plan_one(change)

    def _held_folders(self, change: PathChange, obstacle: Callable[[PathChange], str]) -> Iterable[str]:
        """The folders on its way that the owner has named with --ours, and that must stay themselves."""
        named = (above for above in upwards(change.path) if above in self._choices.ours)
        return (above for above in named if obstacle(PathChange(above, True, None, _FOLDER)))

    def _plan_one(self, change: PathChange) -> None:
        try:
            self._check_way(change)
            ours = self.look_at(change.path, change.old, change.new, change.is_folder)
        except WriteRefused as refusal:
            if self._choices.takes_theirs(change.path) is False:
                self._decline(change)
            elif self.conflicts.keys().isdisjoint(upwards(change.path)):
                self.conflicts[change.path] = refusal.args[0]
            return
        try:
            step = self._step(change, ours)
        except WriteRefused as refusal:
            takes_theirs = self._choices.takes_theirs(change.path)
            if takes_theirs is False:
                return self._decline(change)
            if takes_theirs:
                step = MergeStep(
                    change, ours, change.new and self._as_owners(change.new, change.old, ours), False
                )
            elif marked := self._with_markers(change, ours):
                step = marked
            else:
                self.conflicts[change.path] = refusal.args[0]
                return
        self.steps.append(step)
        if step.wanted is None:
            self._going.add((change.path, change.is_folder))

    def _decline(self, change: PathChange) -> None:
        self.declined.add(change.path)
        self.steps.append(MergeStep(change, None, None, True))

    def _check_way(self, change: PathChange) -> None:
        """Refuse if the owner has a file where a new entry needs a folder, or a folder in a file's place."""
        if change.new is None:
            return
        way = list(upwards(change.path))
        if not change.is_folder and (way.pop(0), True) not in self._going and self._has_folder(change.path):
            raise WriteRefused("you have a folder in its place")
        for above in way:
            if self._has_folder(above):
                break
            if (above, False) not in self._going and self.look_at(above, None, None):
                raise WriteRefused(f"you have a file where it needs the folder {above}")

    def _has_folder(self, path: str) -> bool:
        if path not in self._folders and self.look_at(path, None, None, is_folder=True):
            self._folders.add(path)
        return path in self._folders

    def look_at(
        self, path: str, old: FileEntry | None, new: FileEntry | None, is_folder: bool = False
    ) -> FileEntry | None:
        """What the owner has there. `old` and `new` are the versions that it is to be compared with."""
        most = max([_MAX_MERGED, *(one.size for one in (old, new) if one)])
        try:
            return self._scan.look_at(self.top, path, is_folder, old, most)
        except OSError as error:
            raise WriteRefused(f"yours cannot be read: {(error.strerror or '').lower()}") from None

    def carry_out(self, writer: Writer | None) -> list[PathChange]:
        """Returns the changes that are settled now. Without a writer, only report."""
        settled, stuck = [], set[str]()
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
                    self.marked.discard(change.path)
                    stuck.update(upwards(change.path))
                    continue
            settled.append(change)
        return settled

    def make_folders(self, writer: Writer, path: str) -> None:
        """Those that the owner's tree lacks on the way to this one, and this one."""
        for folder in reversed(list(upwards(path))):
            if not self._has_folder(folder):
                entry = self.draft.now.get(folder, True)
                wanted = self._as_owners(entry if entry and entry.mode else _FOLDER, None, None)
                writer.put_folder(folder, wanted, exists=False)
                self.accepted.append(folder)

    def _write(
        self, writer: Writer, change: PathChange, ours: FileEntry | None, wanted: FileEntry | None
    ) -> None:
        if wanted is None:
            assert ours
            writer.remove(change.path, change.is_folder, ours)
            self._folders.discard(change.path)
            return
        self.make_folders(writer, change.path.rpartition("/")[0])
        if change.is_folder:
            writer.put_folder(change.path, wanted, exists=ours is not None)
        else:
            writer.put(change.path, wanted._replace(mtime=0), self.draft.now, ours)

    def _step(self, change: PathChange, ours: FileEntry | None) -> MergeStep:
        base, now, (_, is_folder, old, new) = self.draft.base, self.draft.now, change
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
        xattrs = tuple(sorted((dict(ours.xattrs) | dict(new.xattrs)).items()))
        return new._replace(mode=mode, gid=ours.gid, acl=ours.acl, default=ours.default, xattrs=xattrs)

    def _with_markers(self, change: PathChange, ours: FileEntry | None) -> MergeStep | None:
        """None unless markers are asked for, and both have a text there."""
        if not (self._marks and ours and change.new):
            return None
        try:
            wanted = self._merged(change, ours, self._as_owners(change.new, change.old, ours), markers=True)
        except WriteRefused:
            return None
        self.marked.add(change.path)
        return MergeStep(change, ours, wanted, False)

    def _merged(
        self, change: PathChange, ours: FileEntry, wanted: FileEntry, markers: bool = False
    ) -> FileEntry:
        draft = self.draft
        mine, theirs = (draft.now.read(one, _MAX_MERGED) for one in (ours, change.new))
        start = draft.now.read(change.old, _MAX_MERGED) if change.old else b""
        if (
            start is None
            or mine is None
            or theirs is None
            or not all(map(lines.is_text, (start, mine, theirs)))
        ):
            verb = "changed" if change.old else "added"
            raise WriteRefused(f"you have both {verb} it, and it is not text that can be merged")
        for has_markers in (False, True):
            if draft.notes["merges"].get(change.path) == _digest(start, theirs, mine, has_markers):
                self.marked.update([change.path] * has_markers)
                return ours
        if change.old is None and not markers:
            raise WriteRefused("you have both added it")
        if (merged := program.merge_file(start, mine, theirs, markers)) is None:
            if not program.is_installed():
                raise WriteRefused("you have both changed it, and merging needs git, which is not installed")
            raise WriteRefused("you have both changed the same lines")
        draft.notes["merges"][change.path] = _digest(start, theirs, merged, markers)
        return draft.now.with_content(wanted, merged)


def _why_not_copied(change: PathChange) -> str:
    new = change.new
    if new is None or (change.is_folder and new.mode):
        return ""
    if new.left_out == snapshots.BUILD_DIR:
        return snapshots.BUILD_DIR + BY_NAME
    if new.left_out == snapshots.OVER_BUDGET and not change.is_folder:
        return "the disk with agentuser's state has no room to take it from the draft"
    if new.left_out:
        return f"it cannot be copied: {new.left_out}"
    return "" if new.is_file or new.is_link else "it is a socket or a FIFO"


def _digest(start: bytes, theirs: bytes, merged: bytes, has_markers: bool) -> str:
    return hashlib.sha256(b"\0".join((start, theirs, merged))).hexdigest() + "+" * has_markers
