"""Opening and deleting drafts, and what counts as work in one.

On disk a draft's files are the owner's, in a folder that only the service can enter. A session sees them as
the agent's own, through an id-mapped mount. So a draft needs no ACL and no handback, and outlives its agent.
"""

import copy
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypedDict

from agentuser.context import Context
from agentuser.copies.drafts import commits, copier
from agentuser.copies.drafts.commits import DraftRepository, RepositoryNotes
from agentuser.copies.store import compare, snapshot_store, snapshots, summary
from agentuser.copies.store.compare import PathChange
from agentuser.copies.store.reading import FOLDER, open_by_force
from agentuser.copies.store.scan import Scanner, ScanOptions
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.snapshots import FILES, SUBFOLDERS, FileEntry, Snapshot
from agentuser.copies.store.tree_paths import join, upwards, within
from agentuser.errors import Error
from agentuser.git import config_changes, config_format, outside_folders, repository, setting_rules
from agentuser.git.config_format import Settings
from agentuser.linux.fsuid import AsService
from agentuser.running import control
from agentuser.store import copies
from agentuser.store.copies import Draft
from agentuser.store.places import DRAFT_BOX, DRAFT_TREE

CONFIG = ".git/config"
DELETED = FileEntry(0)  # in a snapshot of committed files

_GRACE = 86400.0  # for which the timer leaves an accepted draft, so that an undo of the accept finds it
_NOT_LOOKED_AT = (snapshots.OVER_BUDGET, snapshots.TOO_DEEP, snapshots.UNREADABLE)


class BeforeAccept(TypedDict):
    """All that an `accept` changes about a draft."""

    base: str
    taken: list[str]
    repositories: dict[str, RepositoryNotes]


class DraftNotes(TypedDict):
    """What a draft's row keeps as JSON."""

    limits: dict[str, int]  # the agent's rights at paths in it, where they are not the same all over
    not_copied: list[str]  # the project's paths that it lacks
    stand_ins: list[str]  # those of them in whose place it has another file
    outside: list[str]  # the git folders outside the project of which it has a copy
    fingerprint: str  # of the project's refs at the start
    repositories: dict[str, RepositoryNotes]  # by their git folders, once `accept` has looked at them
    taken: list[str]  # the objects that refs have brought over
    merges: dict[str, str]  # by an `accept` that has not finished: a path, and the digests that go with it
    in_git: float  # when such an `accept` last had git take a lock
    accepts: dict[str, BeforeAccept]  # by their numbers, for as long as each has a checkpoint
    accepted_at: float
    undos: dict[str, list[str]]  # for each undo of some of its paths, the snapshots before and after


def notes_of(row: Draft) -> DraftNotes:
    notes = DraftNotes(
        limits={}, not_copied=[], outside=[], fingerprint="", repositories={}, taken=[], merges={},
        stand_ins=[], in_git=0, accepts={}, accepted_at=0, undos={},
    )  # fmt: skip
    notes.update(json.loads(row.notes))
    return notes


class OpenDraft:
    """A draft whose snapshot store is locked.

    `base` is what it started from, with all that has been accepted since. `now` is its latest snapshot.
    """

    def __init__(self, ctx: Context, row: Draft, storage: SnapshotStore, tree: int) -> None:
        self.ctx, self.row, self.storage, self.tree = ctx, row, storage, tree
        self.notes = notes_of(row)
        self.base = snapshots.load(storage, row.base)
        self.now = snapshots.load(storage, row.latest, self.base)
        if self.now is self.base:  # `accept` changes the base
            self.base = self.now.copy()

    def look(self, needed: frozenset[str] = frozenset()) -> None:
        """Bring `now` up to date. Whatever the agent has changed is kept, however large."""
        self._scan(needed)
        if not all(map(repository.is_dot_git, self.now.repositories)):  # a bare one's objects come as files
            unkept = {one.path for one in self.changes() if one.new and one.new.left_out == snapshots.LARGE}
            if unkept:
                self._scan(needed | unkept)
        for folder, why in list(self.base.left_out()):
            if why == snapshots.BUILD_DIR and (entry := self.now.get(folder, True)) and entry.mode:
                self._add_to_base(folder)

    def _scan(self, needed: frozenset[str]) -> None:
        most = max(self.ctx.policy.checkpoint_files, 2 * self.base.count)
        options = ScanOptions(
            max_files=most,
            needed=needed,
            after_session=True,
            opens_folders=True,
            git_objects=False,
            ignored_in=self.base,
        )
        self.now = Scanner(self.ctx, self.storage, self.row.root, self.now, options, False).run(self.tree)

    def _add_to_base(self, top: str) -> None:
        """For a folder that was left out as build output and counts now, as when git has come to track it.

        A copy keeps its file's time, so what is older than the draft came from the project.
        """
        started = self.row.started * 1e9
        self.base.put(top, True, self.now.get(top, True))
        for folder in [one for one in self.now.folders if within(one, top)]:
            for name, entry in self.now.entries(folder).items():
                if name and entry.mtime < started:
                    self.take(join(folder, name), entry)

    def take(self, path: str, entry: FileEntry | None) -> None:
        """Make a file part of the base, with the folders on its way: the owner has it now."""
        self.base.put(path, False, entry)
        for folder in upwards(path.rpartition("/")[0]) if entry else ():
            if self.base.get(folder, True) is None:
                self.base.put(folder, True, self.now.get(folder, True))

    def save(self, state: str | None = None, durably: bool = False) -> None:
        for snapshot in (self.base, self.now):
            snapshot.save(self.storage, durably)
        self.row = self.row._replace(
            base=self.base.name,
            latest=self.now.name,
            notes=json.dumps(self.notes),
            state=state or self.row.state,
        )
        copies.update_draft(self.ctx.store, self.row)
        kept = {name for pair in self.notes["undos"].values() for name in pair}
        for one in (self._state(), *self.notes["accepts"].values()):
            kept |= {one["base"], *(notes["committed"] for notes in one["repositories"].values())}
        self.storage.sweep({self.now.name, self.base.pack.name, *kept})

    @contextmanager
    def unloaded(self) -> Iterator[None]:
        """Save both snapshots, and drop them from memory while the project's own are there."""
        self.save(durably=True)
        self.base.folders = self.now.folders = {}
        yield
        base = snapshots.load(self.storage, self.base.name)
        self.now.folders = snapshots.load(self.storage, self.now.name, base).folders
        self.base.folders = dict(base.folders)

    def remember(self, accept: int) -> None:
        """Keep the draft's state as it was last saved, for an undo of the accept with that number."""
        accepts = self.notes["accepts"]
        stored = {row.session for row in copies.checkpoints(self.ctx.store, self.row.root)}
        for expired in [number for number in accepts if int(number) not in stored]:
            del accepts[expired]
        accepts[str(accept)] = copy.deepcopy(self._state())

    def _state(self) -> BeforeAccept:
        return {
            "base": self.base.name,
            "taken": self.notes["taken"],
            "repositories": self.notes["repositories"],
        }

    def changes(self) -> Iterator[PathChange]:
        """The changes to files. Those in a `.git` are left out: what matters there comes as refs."""
        stand_ins = set(self.notes["stand_ins"])
        for change in compare.changes(self.base, self.now):
            if change.new is None and change.path in stand_ins:  # as after `git clean -x`
                continue
            if not repository.is_dot_git(change.path) and not (change.old and not change.old.mode):
                yield change

    def repositories(self) -> list[DraftRepository]:
        known = self.notes["repositories"]
        found = commits.find(self.row.root, self.base, self.now, () if known else self.notes["taken"])
        for one in found:
            one.notes = known.get(one.git, one.notes)
        return found

    def files_with_work(self) -> list[PathChange]:
        """The changes that have not reached the owner, as files or on a branch, and cannot be rebuilt."""
        names = filter(None, (notes["committed"] for notes in self.notes["repositories"].values()))
        committed = [snapshots.load(self.storage, name, self.now) for name in names]

        def is_work(change: PathChange) -> bool:
            if is_rebuildable(change):
                return False
            if change.is_folder:  # one that only comes or goes with its contents is no work by itself
                record = (self.now if change.new else self.base).folders[change.path]
                return bool(change.old and change.new) or not (record[FILES] or record[SUBFOLDERS])
            return not any(is_committed(one, self.now, change) for one in committed)

        return list(filter(is_work, self.changes()))

    def unseen(self) -> dict[str, str]:
        """The folders that could not be looked at in full, and why. There may be work in them."""
        found = ((path, why) for path, why in self.now.left_out() if why in _NOT_LOOKED_AT)
        return {path: why for path, why in found if path in self.now.folders}

    def settings(self) -> Settings:
        """The agent's changes to git's config that `accept` can take, and that the project's config lacks."""
        start, now = (
            config_format.parse(os.fsdecode(one.read(one.get(CONFIG), config_changes.MAX_CONFIG) or b""))
            for one in (self.base, self.now)
        )
        real = config_changes.parsed(path) if start != now and (path := self.real_config()) else {}
        return {
            name: given
            for name, given in now.items()
            if real and not name.startswith("branch.")
            if given not in (start.get(name), real.get(name)) and setting_rules.may_go_back(name, given)
        }

    def real_config(self) -> str:
        """The path of the project's git config. Empty if it is no repository."""
        git = outside_folders.repository_of(self.row.root)
        return f"{git.common()}/config" if git else ""

    def has_new_remote(self) -> bool:
        return any(config_format.split(name)[::2] == ("remote", "url") for name in self.settings())

    def has_work_besides_files(self) -> bool:
        in_git = any(one.problem or one.waiting() for one in self.repositories())
        return in_git or bool(self.unseen()) or self.has_new_remote()

    def has_work(self) -> bool:
        """Whether the agent has made anything that has not reached the owner, and cannot be rebuilt."""
        return bool(self.files_with_work()) or self.has_work_besides_files()


def is_rebuildable(change: PathChange) -> bool:
    """Whether it is a new folder of dependencies or build output, or a new socket or FIFO."""
    if change.old or change.new is None:
        return False
    if change.is_folder:
        return change.new.left_out == snapshots.BUILD_DIR
    return bool(change.new.mode) and not (change.new.is_file or change.new.is_link)


def is_committed(committed: Snapshot, now: Snapshot, change: PathChange) -> bool:
    """Whether a snapshot of committed files has a file as the draft has it now."""
    entry = committed.get(change.path)
    return entry is not None and compare.same(committed, None if entry == DELETED else entry, now, change.new)


@contextmanager
def _locked(ctx: Context, number: int) -> Iterator[tuple[Draft, SnapshotStore] | None]:
    """A draft's row as it is now, with its store, which is another each time that it starts afresh."""
    while row := copies.draft(ctx.store, number):
        with SnapshotStore(ctx.places, row.shelf) as storage:
            if (current := copies.draft(ctx.store, number)) and current.shelf == row.shelf:
                yield current, storage
                return
            empty(storage)
    yield None


@contextmanager
def opened(ctx: Context, row: Draft) -> Iterator[OpenDraft]:
    with _locked(ctx, row.id) as found:
        if found is None:
            raise Error(f"the draft of {row.name} has just been removed", "see `agentuser checkpoints`")
        current, storage = found
        tree = open_by_force(storage.open(DRAFT_BOX, os.O_PATH), DRAFT_TREE, FOLDER)
        yield OpenDraft(ctx, current, storage, storage.keep(tree))


def running_in(ctx: Context, row: Draft) -> list[int]:
    """The running sessions that see this draft."""
    agent = None if row.dropped else ctx.find(row.name)
    sessions = control.running(ctx, agent.uid) if agent else []
    return [session.id for session in sessions if 0 < row.first_session <= session.id]


def after_session(ctx: Context, row: Draft, is_throwaway: bool) -> None:
    with opened(ctx, row) as draft:
        seen = draft.now
        draft.look()
        is_waiting = draft.has_work()
        is_untouched = not is_waiting and not any(draft.changes()) and not draft.row.accepted
        draft.save(copies.UNTOUCHED if is_untouched else copies.WORKING)
        if is_waiting and summary.of_session(ctx, row.root, seen, draft.now, [], asks_git=False)[0]:
            option = f"-a {row.name}"
            ctx.notice(
                f"the work is in a draft; see `agentuser diff {option}`, then `agentuser accept {option}`"
            )
    if is_untouched and is_throwaway:
        delete(ctx, row)


def accept_undone(ctx: Context, number: int) -> None:
    """Call it before an accept is undone. What that one and all later ones took waits in the draft again."""
    for row in copies.drafts(ctx.store):
        if str(number) in notes_of(row)["accepts"]:
            with opened(ctx, row) as draft:
                accepts = draft.notes["accepts"]
                before = accepts[str(number)]
                draft.base = snapshots.load(draft.storage, before["base"], draft.now).copy()
                draft.notes["taken"], draft.notes["repositories"] = before["taken"], before["repositories"]
                accepts |= {later: before for later in accepts if int(later) > number}
                draft.save(copies.WORKING, durably=True)
            return
    ctx.notice(
        "no draft has this work any more, so from now on only this undo's checkpoint has it",
        "to have it again, take the undo back before that checkpoint expires",
    )


def has_work(ctx: Context, row: Draft) -> bool:
    """A draft that cannot be read counts as having some."""
    try:
        with opened(ctx, row) as draft:
            draft.look()
            return draft.has_work()
    except (OSError, Error):
        return True


def delete(ctx: Context, row: Draft) -> None:
    with _locked(ctx, row.id) as found:
        if found:
            copies.delete_draft(ctx.store, row)
            empty(found[1])


def expire(ctx: Context, is_routine: bool) -> list[str]:
    """Delete old dropped drafts, those with neither work nor an agent, and what a crash left. Says which.

    `is_routine` is for the timer's round. No draft that crowds the disk is kept only for an undo's sake.
    """
    done, rows, now = [], copies.drafts(ctx.store), time.time()
    for row in reversed(rows):
        if row.dropped:
            is_due = row.used + ctx.policy.checkpoint_ttl <= now or _crowds_the_disk(ctx, row)
        else:
            is_spared = is_routine and now < notes_of(row)["accepted_at"] + _GRACE
            is_due = bool(row.first_session) and ctx.find(row.name) is None
            is_due = is_due and (not is_spared or _crowds_the_disk(ctx, row)) and not has_work(ctx, row)
        if is_due:
            delete(ctx, row)
            done.append(
                f"removed the {'dropped ' * bool(row.dropped)}draft that {row.name} had of {row.root}"
            )
    for name in set(snapshot_store.every(ctx.places, "drafts")) - {row.shelf for row in rows}:
        if (storage := SnapshotStore(ctx.places, name)).acquire(wait=False):
            try:
                if all(row.shelf != name for row in copies.drafts(ctx.store)):
                    empty(storage)
                    done.append("removed an unfinished draft")
            finally:
                storage.release()
    return done


def _crowds_the_disk(ctx: Context, row: Draft) -> bool:
    """Whether its files take more room than the disk has left."""
    with _locked(ctx, row.id) as found, suppress(OSError):
        if found:
            storage, disk = found[1], os.fstatvfs(found[1].fd)
            if disk.f_bavail * 2 < disk.f_blocks:
                tree = storage.keep(open_by_force(storage.open(DRAFT_BOX, os.O_PATH), DRAFT_TREE, FOLDER))
                return storage.room() <= copier.room_taken(tree)
    return False


def empty(storage: SnapshotStore) -> None:
    with suppress(FileNotFoundError):
        box = storage.open(DRAFT_BOX, os.O_PATH)
        with suppress(FileNotFoundError):
            copier.delete(box, DRAFT_TREE)
        with AsService():
            os.rmdir(DRAFT_BOX, dir_fd=storage.fd)
    storage.sweep(())
