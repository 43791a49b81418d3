"""Writing a tree without the agent's changes, in an order that leaves nothing broken if it stops halfway."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence

from agentuser.copies.history import take_out
from agentuser.copies.history.git_folders import BY_MEANING, common_of
from agentuser.copies.history.history import TreeHistory
from agentuser.copies.history.plan import LEFT_OUT
from agentuser.copies.store import compare, snapshots
from agentuser.copies.store.compare import GitFolders, PathChange
from agentuser.copies.store.reading import FILE
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import absolute, is_wanted, join, overlap, upwards
from agentuser.copies.store.writer import DAMAGED, Writer, WriteRefused
from agentuser.git.repository import Repository
from agentuser.linux import files, leases
from agentuser.protocol.copies import UndoResult

MAX_LISTED = 5000

_INCOMPLETE = "not all of its files can be put back, so its branches and index stay as they are"


class Restore:
    """Each change has the entry to write as `old`, and what is there now as `new`. `tree` is the open top."""

    def __init__(
        self, top: str, tree: int, history: TreeHistory, now: Snapshot, paths: Sequence[str], asks_git: bool
    ) -> None:
        self.top, self._tree, self.history, self.now, self._paths = top, tree, history, now, paths
        self._plan = take_out.to_undo(history, now, top, self._is_wanted, asks_git)
        self.target, self._asks_git = self._plan.target, asks_git
        self._repositories = GitFolders(history.before, history.after, now)
        self.is_protected: Callable[[str, int], bool] = lambda _, __: False
        self.unkept: set[str] = set()  # files to be overwritten, of which `now` has no good copy
        self.has_work = False
        self._damaged: set[str] = set()
        self._lost: set[tuple[int, int]] = set()  # the size and time of each file that cannot come back
        self._not_emptied: set[str] = set()  # folders that keep something
        self._blocked: set[str] = set()  # folders that could not be made
        self._broken: set[str] = set()  # repositories
        self._written: set[str] = set()
        for change in compare.changes(self.target, now):
            self._check_copies(change)

    def carry_out(self, writer: Writer | None, result: UndoResult) -> None:
        """Without a writer, only report. In a repository, objects come first and go last."""
        for path, why in sorted(self._plan.stays.items()):
            self._skip(path, why, result)
        together = {path for group in self._plan.databases.values() for path in group}
        late, held = list[PathChange](), dict[str, PathChange]()
        for change in compare.changes(self.target, self.now, backwards=True):
            if change.path in together and not change.is_folder:
                held[change.path] = change
            elif change.old is None and self._goes_first(change):
                self._carry_out([change], writer, result)
        for change in compare.changes(self.target, self.now):
            if change.old and change.path not in held:
                inside = None if change.is_folder else self._repositories.split(change.path)
                if inside and BY_MEANING.match(inside[1]):
                    late.append(change)
                else:
                    self._carry_out([change], writer, result)
        for group in self._plan.databases.values():
            self._carry_out([held[path] for path in group if path in held], writer, result, group)
        for git, words in self._plan.needs.items() if writer and self._asks_git else ():
            if not self._holds(git, words):
                self._broken.add(git)
        self._broken.update(self._repository(one.path) or "" for one in late if one.path in self._damaged)
        for change in sorted(late, key=lambda one: one.path.endswith(("HEAD", "index"))):
            self._carry_out([change], writer, result, is_late=True)
        for change in compare.changes(self.target, self.now, backwards=True):
            if change.old is None and change.path not in held and not self._goes_first(change):
                self._carry_out([change], writer, result, is_late=True)

    def _check_copies(self, change: PathChange) -> None:
        path, _, old, current = change
        if old and old.is_file and (old.left_out or not self.target.is_intact(old)):
            self._damaged.update([path] * (not old.left_out))
            self._lost.add((old.size, old.mtime))
            return
        self.has_work = self.has_work or bool(old or (current and current.mode))
        is_needed = current and current.is_file and (old or current.left_out != snapshots.LARGE)
        if current and is_needed and (current.offset < 0 or not self.now.is_intact(current)):
            self.unkept.add(path)

    def _carry_out(
        self,
        changes: list[PathChange],
        writer: Writer | None,
        result: UndoResult,
        database: Sequence[str] = (),
        is_late: bool = False,
    ) -> None:
        """One change, or those of one database."""
        if not changes or not self._blocked.isdisjoint(upwards(changes[0].path)):
            return
        path, is_folder, old, current = changes[0]
        git = self._repository(path)
        if old is None and is_folder and path in self._not_emptied:
            return
        if old is None and current and current.left_out in (snapshots.BUILD_DIR, snapshots.CLOSED):
            self._not_emptied.update(upwards(path))
            if current.left_out == snapshots.BUILD_DIR and len(result["left_out"]) < MAX_LISTED:
                result["left_out"].append({"path": absolute(self.top, path), "reason": current.left_out})
            return
        if is_late and git is not None and git in self._broken and self.now.get(join(git, "HEAD")):
            return self._skip(git, _INCOMPLETE, result, once=True)
        try:
            for change in changes:
                self._check(change)
            if any(map(self._is_in_use, database)):
                raise WriteRefused("a process has this database open")
            if writer and database:
                writer.put_together([(one.path, one.old, one.new) for one in changes], self.target)
            elif writer:
                self._apply(writer, changes[0])
        except WriteRefused as refusal:
            self._blocked.update([path] * (is_folder and current is None))
            if git is not None and old and (is_late or "/objects/" in f"/{path}"):
                self._broken.add(git)
            return self._skip(database[0] if database else path, refusal.args[0], result)
        for change in changes:
            listed = result["restored"] if change.old else result["removed"]
            listed += [absolute(self.top, change.path)] * (len(listed) < MAX_LISTED)
            result["count"] += 1

    def _skip(self, path: str, why: str, result: UndoResult, once: bool = False) -> None:
        if not (once and path in self._written) and len(result["skipped"]) < MAX_LISTED:
            result["skipped"].append({"path": absolute(self.top, path), "reason": why})
        self._not_emptied.update(upwards(path))
        self._written.update([path] * once)

    def _check(self, change: PathChange) -> None:
        path, is_folder, old, current = change
        if old and old.left_out and not (is_folder and old.mode):
            raise WriteRefused(LEFT_OUT + old.left_out)
        if path in self._damaged:
            raise WriteRefused(DAMAGED)
        if current and (not current.mode or (old is None and current.left_out == snapshots.LARGE)):
            raise WriteRefused(LEFT_OUT + current.left_out)
        if path in self.unkept:
            is_busy = current and current.left_out == snapshots.TORN
            raise WriteRefused(
                "it is being written" if is_busy else "there is no room to keep what would be overwritten"
            )
        if old is None and current and current.size and (current.size, current.mtime) in self._lost:
            raise WriteRefused("it may be a file that the agent has moved, and that cannot be put back")
        if old and not is_folder:
            first = self.history.before.get(path)
            if not (first and self.history.same_content(first, old)) and self.is_protected(path, old.mode):
                raise WriteRefused(
                    "it is protected, so only its version from before the session can come back"
                )

    def _apply(self, writer: Writer, change: PathChange) -> None:
        path, is_folder, old, current = change
        if old is None:
            assert current
            writer.remove(path, is_folder, current)
        elif is_folder:
            writer.put_folder(path, old, exists=current is not None)
        elif self.now.only and current:
            writer.overwrite(path, old, self.target)
        elif old.inode and (other := self._other_name(change, old)):
            writer.link(path, other, current)
        else:
            # A build may have used the agent's version, and make would not see an older file as changed.
            is_edit = current and not self.history.same_content(old, current)
            is_fresh = is_edit and not self._repositories.split(path)
            writer.put(path, old._replace(mtime=0) if is_fresh else old, self.target, current)
        self._written.update([path] * bool(old and old.inode))

    def _other_name(self, change: PathChange, old: FileEntry) -> str | None:
        """For a file that had several names: one of the others that is as it should be."""
        for path in self._names.get(old.inode, ()):
            is_right = path in self._written or self.history.same(self.now.get(path), old)
            if path != change.path and is_right and self.history.same(self.target.get(path), old):
                return path
        return None

    @functools.cached_property
    def _names(self) -> dict[int, list[str]]:
        found: dict[int, list[str]] = {}
        for path, inode in self._linked():
            found.setdefault(inode, []).append(path)
        return found

    def _linked(self) -> Iterator[tuple[str, int]]:
        before = self.history.before
        for folder in before.folders:
            yield from (
                (join(folder, name), one.inode) for name, one in before.entries(folder).items() if one.inode
            )

    def _goes_first(self, change: PathChange) -> bool:
        """For a removal. A folder's, and one in a repository, waits unless something needs its place."""
        if not (change.is_folder or self._repositories.split(change.path)):
            return True
        is_in_the_way = not change.is_folder and change.path in self.target.folders
        return is_in_the_way or any(map(self.target.get, upwards(change.path)))

    def _repository(self, path: str) -> str | None:
        inside = self._repositories.split(path)
        return common_of(inside[0]) if inside else None

    def _holds(self, git: str, words: list[str]) -> bool:
        """Whether it has all that those objects lead to. The excluded ones may be missing themselves."""
        asked = "rev-list", "--objects", "--quiet", "--missing=allow-promisor", "--stdin"
        attempts = ("\n".join(some).encode() for some in (words, [one for one in words if one[0] != "^"]))
        repository = Repository(absolute(self.top, git))
        is_there = self.now.get(join(git, "HEAD"))
        return not is_there or any(
            repository.ask(*asked, given=one, seconds=600) is not None for one in attempts
        )

    def _is_in_use(self, path: str) -> bool:
        try:
            fd = files.open_exact(path, FILE, dir_fd=self._tree)
        except OSError as error:
            return isinstance(error, PermissionError)
        try:
            return leases.is_open_elsewhere(fd)
        finally:
            os.close(fd)

    def _is_wanted(self, relative: str, is_folder: bool) -> bool:
        """A file of the agent's may be where a folder must come back."""
        path = absolute(self.top, relative)
        return is_wanted(path, self._paths) or (
            not is_folder and any(overlap(path, one) for one in self._paths)
        )
