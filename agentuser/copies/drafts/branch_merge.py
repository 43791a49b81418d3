"""Merging a draft's commits into the owner's branch: all their files and the branch, or nothing.

git computes the merge. The files are written by us, from the draft where it has them, since only the owner's
filters could make a work tree's file from what a commit holds, as for Git LFS.
"""

import os
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal

from agentuser.copies.drafts import lifecycle
from agentuser.copies.drafts.accept_rules import Obstacle
from agentuser.copies.drafts.arrival import Arrival
from agentuser.copies.drafts.merge import Merge
from agentuser.copies.store import compare
from agentuser.copies.store.compare import PathChange
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import absolute, join, upwards
from agentuser.copies.store.writer import WriteRefused
from agentuser.errors import Error
from agentuser.git import lfs, objects
from agentuser.git.index import SUBMODULE
from agentuser.git.objects import EntryChange, TreeEntry
from agentuser.model import lines
from agentuser.quoting import quote

_MAX_TEXT = 8 << 20


class BranchMerge:
    """`waiting` are the paths that unmerged commits change. They stay out of the tree."""

    def __init__(self, arrival: Arrival, inner: Sequence[Arrival]) -> None:
        assert arrival.owners and arrival.incoming and arrival.source.top is not None
        self._arrival, self._owners, self._git = arrival, arrival.owners, arrival.incoming
        self._target, self._draft, self._top = arrival.target, arrival.draft, arrival.source.top
        self._tip, self._notes = arrival.source.tip, arrival.source.notes
        self._inner = {one.source.top: one for one in inner}
        self._files = Merge(self._draft, self._target.top, self._target.choices, may_mark=False)
        self._committed: dict[str, EntryChange] = {}  # from the last merged commit to the draft's
        self._unsettled: dict[str, list[str]] = {}  # as `TreeMerge.conflicts`
        self._message = f"Merge branch '{arrival.branch}'"
        self.waiting: set[str] = set()
        self.on_branch = Snapshot(self._draft.now.pack)  # those of them that are as they were committed

    def run(self) -> None:
        """A draft that has only gone back to an earlier commit has none to merge; its files come as files."""
        arrival, merged = self._arrival, self._notes["merged"]
        if self._git.is_ancestor(self._tip, merged):
            return
        self._committed = self._changes(merged, self._tip)
        if not arrival.failure:
            try:
                self._merge()
                if not self._unsettled:
                    self._notes["merged"] = self._tip
                    return
            except Error as error:
                where = f" -C {quote(absolute(self._target.root, self._top))}" * bool(self._top)
                hint = f"to merge them: git{where} merge {arrival.branch}"
                self._target.held[arrival.source.place] = (
                    f"the commits are not merged: {error.message}; {hint}"
                )
        self.waiting = set(self._committed)
        for path, (_, new) in self._committed.items():
            if self._is_file_of(entry := self._draft.now.get(path), new):
                self.on_branch.put(path, False, entry or lifecycle.DELETED)
        if not (arrival.failure or self._target.dry_run):
            self.on_branch.save(self._draft.storage, durably=True)
            self._notes["committed"] = self.on_branch.name

    def _merge(self) -> None:
        target, owners = self._target, self._owners
        head = owners.commit("HEAD")
        result = self._result(head)
        arriving = self._changes(head, result)
        if result != head:
            for path, (_, new) in arriving.items():
                self._check_path(path, new)
        changes, taken = self._plan(arriving)
        self._files.plan(changes, lambda _: "")
        self._check_files()
        if result != head and not target.dry_run:
            target.before_change()
            self._git.deliver([result])
            target.before_change(in_git=True)
            if not owners.stage(head, result, dry_run=True):
                raise Error("you have staged changes to the same files, or git's index is locked")
        target.carry_out(self._files)
        self._check_files()
        if self._unsettled:
            return self._leave_to_the_owner(head, result)
        if self._committed:
            target.before_change()
        for path, entry in taken.items():
            self._draft.take(path, entry)
        if result != head:
            self._move(head, result)

    def _result(self, head: str) -> str:
        """The commit that the owner's branch is to be at, or a tree with conflict markers."""
        git, tip, choices = self._git, self._tip, self._target.choices
        if git.is_ancestor(tip, head):
            return head
        self._check_history(head)
        if git.is_ancestor(head, tip):
            return tip
        if (merged := git.merge(head, tip)) is None:
            raise Error("git cannot merge them by itself")
        tree, conflicts = merged
        sides = {path: choices.takes_theirs(join(self._top, path)) for path in conflicts}
        self._unsettled = {path: conflicts[path] for path, side in sides.items() if side is None}
        if self._unsettled and not choices.markers:
            reason = "you have both committed changes to it"
            self._target.conflicts |= {join(self._top, path): reason for path in self._unsettled}
            raise Error("they conflict with yours")
        if sides:
            ours, theirs = (git.changes(tree, one) or {} for one in (head, tip))
            chosen = ((path, theirs if side else ours) for path, side in sides.items() if side is not None)
            tree = git.tree_with(tree, {path: side[path].new for path, side in chosen if path in side})
        elif git.changes(head, tree) == {}:  # the owner has squashed or picked them
            return head
        if self._unsettled:
            return tree
        author = self._owners.author(self._draft.ctx.owner)
        return git.commit_tree(tree, [head, tip], self._message, author)

    def _check_history(self, head: str) -> None:
        """A merge would bring back whatever either side has taken out of their common history."""
        if self._owners.current() != self._notes["branch"]:
            raise Error("you are not on the branch that the draft began on")
        if self._owners.is_busy():
            raise Error("you are in the middle of a merge or a rebase")
        if not self._git.is_ancestor(self._notes["merged"], self._tip):
            raise Error("the agent has rewritten commits that you have, or has gone to another branch")
        if not self._git.is_ancestor(self._notes["merged"], head):
            raise Error("they build on commits that your branch no longer has")

    def _check_path(self, path: str, new: TreeEntry | None) -> None:
        """A file that runs as the owner needs naming, and must be the very one that `diff` shows."""
        rules, now = self._target.rules, self._draft.now
        if not {"", ".", ".."}.isdisjoint(path.split("/")):  # only the new objects have been checked
            raise Error(f"they change {path}, which is no path in a work tree")
        obstacle = rules.obstacle(path, by_name=False)
        if obstacle is Obstacle.PROTECTED:
            is_named = rules.obstacle(path) is None and self._is_file_of(now.get(path), new)
            if not (is_named or self._is_file_of(self._ours(path), new)):
                again = f"agentuser accept -a {self._draft.row.name} {quote(rules.root)}"
                again += f" {quote(absolute(rules.root, path))}"
                raise Error(f"they change {path}, and {obstacle.value} (to take that too: {again})")
        elif obstacle:
            raise Error(f"they change {path}, and {obstacle.value}")
        if not _is_submodule(new) and now.hidden(path):
            raise Error(f"they change {path}, which the draft leaves out: {now.hidden(path)}")
        inner = self._inner.get(path) if _is_submodule(new) else None
        if inner and inner.source.place in self._target.held.keys() | self._target.conflicts.keys():
            raise Error(f"they need the commits of {path}, which are not merged")

    def _plan(
        self, arriving: Mapping[str, EntryChange]
    ) -> tuple[list[PathChange], dict[str, FileEntry | None]]:
        """The changes to the owner's files, and the base's entries once those are made."""
        base, now = self._draft.base, self._draft.now
        changes, taken = [], {}
        for path in sorted(self._committed.keys() | arriving.keys()):
            old, new = base.get(path), now.get(path)
            committed, wanted = self._committed.get(path), arriving.get(path)
            is_same = compare.same(base, old, now, new)
            is_plain = committed == wanted and not self._unsettled  # `git merge --abort` must lose nothing
            if committed and is_plain and not self._has_gone_back(path, committed):
                # Only the agent has committed to it, so the draft's file will do, with any later edit.
                changes += [PathChange(path, False, old, new)] * (not is_same)
                taken[path] = new
                continue
            if wanted:
                ours = self._ours(path)
                if self._unsettled and not any(self._is_file_of(ours, one) for one in wanted):
                    raise Error(
                        f"they conflict with yours, and you have not committed your changes to {path}"
                    )
                before, after = (self._as_file(one, ours, new) for one in wanted)
                changes += [PathChange(path, False, before, after)] * bool(before or after)
            if committed and (not is_same or self._is_file_of(old, committed.old)):
                taken[path] = self._as_file(committed.new, new, keeps_mode=True)
        emptied = {above for one in changes if not one.new for above in upwards(one.path.rpartition("/")[0])}
        emptied -= {above for one in changes if one.new for above in upwards(one.path.rpartition("/")[0])}
        changes += [
            PathChange(one, True, base.get(one, True), None) for one in emptied if one not in now.folders
        ]
        return changes, taken

    def _has_gone_back(self, path: str, committed: EntryChange) -> bool:
        """Whether the owner has discarded the uncommitted version that the commit builds on."""
        if self._is_file_of(self._draft.base.get(path), committed.old):
            return False
        is_committed = self._is_file_of(self._draft.now.get(path), committed.new)
        return is_committed and self._is_file_of(self._ours(path), committed.old)

    def _check_files(self) -> None:
        if self._files.conflicts:
            self._target.conflicts |= self._files.conflicts
            raise Error("they conflict with changes that you have not committed")
        for path, why in (self._files.held | self._files.rebuildable).items():
            raise Error(f"they change {path}, and {why}")

    def _leave_to_the_owner(self, head: str, tree: str) -> None:
        """With the markers in place, the owner ends the merge as any other, and may then accept the rest."""
        target, owners = self._target, self._owners
        if not target.dry_run:
            target.before_change(in_git=True)
            if not (
                owners.stage(head, tree) and owners.begin_merge(self._tip, self._message, self._unsettled)
            ):
                raise Error("git's index is locked")
        target.result["marked"] += [absolute(target.root, join(self._top, path)) for path in self._unsettled]
        target.held[self._arrival.source.place] = "the merge has conflicts: settle them, then `git commit`"

    def _move(self, head: str, result: str) -> None:
        how: Literal["fast-forwarded", "merged"] = "fast-forwarded" if result == self._tip else "merged"
        if not self._target.dry_run:
            self._target.before_change(in_git=True)
            if not self._owners.stage(head, result):
                raise Error("git's index is locked")
            if not self._owners.move(
                {"HEAD": (head, result)}, f"agentuser accept: {how} {self._arrival.branch}"
            ):
                self._owners.stage(result, head)
                raise Error("git cannot move your branch")
        self._arrival.report(self._notes["branch"] or "HEAD", how)

    def _changes(self, old: str, new: str) -> dict[str, EntryChange]:
        """By their paths in the draft."""
        if (found := {} if old == new else self._git.changes(old, new)) is None:
            raise Error("git cannot compare them with yours")
        return {join(self._top, path): change for path, change in found.items()}

    def _ours(self, path: str) -> FileEntry | None:
        try:
            return self._files.look_at(path, self._draft.base.get(path), self._draft.now.get(path))
        except WriteRefused as refusal:
            raise Error(f"they change {path}, and {refusal.args[0]}") from None

    def _is_file_of(self, entry: FileEntry | None, committed: TreeEntry | None) -> bool:
        """Whether a work tree's file is the committed one, its execute bit included."""
        if entry is None or committed is None or _is_submodule(committed):
            return entry is None and (committed is None or _is_submodule(committed))
        has_mode = entry.is_link or not (entry.mode ^ committed.mode) & stat.S_IXUSR
        return has_mode and self._has_content(entry, committed)

    def _has_content(self, entry: FileEntry, committed: TreeEntry) -> bool:
        if stat.S_IFMT(entry.mode) != stat.S_IFMT(committed.mode) or (entry.is_file and entry.offset < 0):
            return False
        return any(objects.blob_id(*one, committed.id) == committed.id for one in self._stored_forms(entry))

    def _stored_forms(self, entry: FileEntry) -> Iterator[tuple[int, Iterable[bytes]]]:
        """What git may store for a file: its bytes, those with Unix line ends, or a pointer of Git LFS."""
        now = self._draft.now
        if entry.is_link:
            yield len(target := os.fsencode(entry.text)), [target]
            return
        yield entry.size, now.chunks(entry)
        if b"\r\n" in (text := now.read(entry, _MAX_TEXT) or b""):
            yield len(text := text.replace(b"\r\n", b"\n")), [text]
        yield len(pointer := lfs.pointer(entry.size, now.chunks(entry))), [pointer]

    def _as_file(
        self, committed: TreeEntry | None, *like: FileEntry | None, keeps_mode: bool = False
    ) -> FileEntry | None:
        """A committed file as a work tree has it: one of `like`, or else with their line ends."""
        if committed is None or _is_submodule(committed):
            return None
        known = [one for one in like if one]
        if keeps_mode and known and self._is_file_of(known[0], committed):
            return known[0]
        mode = stat.S_IFREG | (0o777 if committed.mode & stat.S_IXUSR else 0o666)
        if keeps_mode:
            mode &= ~self._draft.ctx.owner.umask
        if same := next((one for one in known if self._has_content(one, committed)), None):
            return same if same.is_link else same._replace(mode=mode)
        if (content := self._git.blob(committed.id)) is None:
            raise Error("one of their files is too large to be merged")
        if stat.S_ISLNK(committed.mode):
            if not content or b"\0" in content:
                raise Error("one of their symlinks has no proper target")
            return FileEntry(stat.S_IFLNK | 0o777, text=os.fsdecode(content))
        sample = (self._draft.now.read(known[0], _MAX_TEXT) if known else None) or b""
        if (
            lines.is_text(content)
            and b"\r" not in content
            and 0 < sample.count(b"\n") == sample.count(b"\r\n")
        ):
            content = content.replace(b"\n", b"\r\n")
        return self._draft.now.with_content(FileEntry(mode), content)


def _is_submodule(entry: TreeEntry | None) -> bool:
    return entry is not None and entry.mode == SUBMODULE
