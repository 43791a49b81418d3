"""Taking back the changes between two snapshots, in a tree that may have moved on since."""

import stat
from collections.abc import Iterator, Sequence

from agentuser.copies.store import compare, snapshots
from agentuser.copies.store.compare import GitFolders, PathChange
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import absolute, is_wanted, overlap, upwards
from agentuser.copies.store.writer import CHANGED, Writer, WriteRefused
from agentuser.protocol.copies import UndoResult

MAX_LISTED = 5000

_LEFT_OUT = "the checkpoint leaves it out: "


class Restore:
    def __init__(
        self, top: str, before: Snapshot, after: Snapshot, now: Snapshot, paths: Sequence[str]
    ) -> None:
        self.top, self.before, self.after, self.now, self.paths = top, before, after, now, paths
        self.repositories = GitFolders(before, after)
        self.moved_on = self._moved_on()
        self.not_emptied: set[str] = set()  # folders that keep something
        self.blocked: set[str] = set()  # folders that could not be made

    def steps(self) -> Iterator[tuple[PathChange, FileEntry | None, str]]:
        """Each change that is not taken back yet, what is there now, and why it must stay if it must."""
        for removals in (True, False):
            for change in compare.changes(self.before, self.after, backwards=removals):
                if (change.old is None) == removals and self._is_wanted(change):
                    current = self.now.get(change.path, change.is_folder)
                    if compare.same(self.before, change.old, self.now, current):
                        continue
                    if (why := self._obstacle(change, current)) is not None:
                        yield change, current, why

    def carry_out(self, writer: Writer | None, result: UndoResult) -> None:
        """Without a writer, only report."""
        for change, current, why in self.steps():
            path = absolute(self.top, change.path)
            if not self.blocked.isdisjoint(upwards(change.path)):
                continue
            if change.old is None and change.is_folder and change.path in self.not_emptied:
                continue
            try:
                if why:
                    raise WriteRefused(why)
                if writer:
                    self._apply(writer, change, current)
            except WriteRefused as refusal:
                self.not_emptied.update(upwards(change.path.rpartition("/")[0]))
                if change.is_folder and current is None:
                    self.blocked.add(change.path)
                if len(result["skipped"]) < MAX_LISTED:
                    result["skipped"].append({"path": path, "reason": refusal.args[0]})
                continue
            listed = result["restored"] if change.old else result["removed"]
            listed += [path] * (len(listed) < MAX_LISTED)
            result["count"] += 1

    def _apply(self, writer: Writer, change: PathChange, current: FileEntry | None) -> None:
        old = change.old
        if old is None:
            assert current
            writer.remove(change.path, change.is_folder, current)
        elif change.is_folder:
            writer.put_folder(change.path, old, exists=current is not None)
        elif self.before.only:
            writer.overwrite(change.path, old, self.before)
        else:
            # A build may have used the agent's version, and make would not see an older file as changed.
            is_edit = current and not compare.same_content(self.before, old, self.now, current)
            is_fresh = is_edit and not self.repositories.split(change.path)
            writer.put(change.path, old._replace(mtime=0) if is_fresh else old, self.before, current)

    def _is_wanted(self, change: PathChange) -> bool:
        path = absolute(self.top, change.path)
        leads_there = change.is_folder and change.new is None
        return is_wanted(path, self.paths) or (
            (leads_there or (change.old is None and change.path in self.before.folders))
            and any(overlap(path, one) for one in self.paths)
        )

    def _obstacle(self, change: PathChange, current: FileEntry | None) -> str | None:
        """Why the change must stay: empty if it can be taken back, and None if it stays with no message."""
        old, new = change.old, change.new
        if old and old.left_out and not (change.is_folder and old.mode):
            return _LEFT_OUT + old.left_out
        if old is None and new and (change.is_unseen or new.left_out == snapshots.LARGE):
            return None if new.left_out == snapshots.CLOSED else _LEFT_OUT + new.left_out
        if why := self.now.hidden(change.path):
            return _LEFT_OUT + why
        inside = self.repositories.split(change.path)
        if inside and old is None and self._still_needs(*inside):
            return None
        if inside and inside[1] == "HEAD" and current and self.moved_on.get(inside[0]):
            return "you have staged or committed since"
        if change.is_folder:
            is_half_made = current and old and current.mode & 0o777 == old.mode & 0o777 | 0o700
            is_ours = new is None and (is_half_made or current is None)
            return "" if is_ours or compare.same(self.after, new, self.now, current) else CHANGED
        if not compare.same(self.after, new, self.now, current) and not (
            inside and compare.only_refreshed(self.after, self.now, change.path)
        ):
            return CHANGED
        if current and stat.S_ISREG(current.mode) and current.offset < 0:
            return "there is no room to keep what would be overwritten"
        return ""

    def _still_needs(self, git: str, inner: str) -> bool:
        """What the session added to a repository may hold up what the owner has committed or staged since."""
        is_whole = is_wanted(absolute(self.top, git), self.paths)
        if git not in self.moved_on:
            return not is_whole and inner.startswith("objects")
        is_new = git not in self.before.repositories
        return is_new or not inner.startswith(("refs/", "logs/refs/", "packed-refs"))

    def _moved_on(self) -> dict[str, bool]:
        """The git folders that have been worked in since, and whether their index is among what changed."""
        moved: dict[str, bool] = {}
        for change in compare.changes(self.after, self.now):
            inside = self.repositories.split(change.path)
            if not inside or change.is_folder or change.path.rpartition("/")[2].startswith(".agentuser-"):
                continue
            if compare.same(self.before, self.before.get(change.path), self.now, change.new):
                continue  # an earlier undo's doing
            if not any(
                compare.only_refreshed(one, self.now, change.path) for one in (self.after, self.before)
            ):
                moved[inside[0]] = moved.get(inside[0], False) or inside[1] == "index"
        return moved
