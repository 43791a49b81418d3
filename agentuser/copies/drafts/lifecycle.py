"""Making, opening and deleting drafts.

On disk a draft's files are the owner's, in a folder that only the service can enter. A session sees them as
the agent's own, through an id-mapped mount. So a draft needs no ACL and no handback, and outlives its agent.
"""

import json
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypedDict

from agentuser import layout
from agentuser.context import Context
from agentuser.copies.drafts import commits, copier
from agentuser.copies.drafts.copier import Copier
from agentuser.copies.store import compare, snapshot_store, snapshots, summary
from agentuser.copies.store.closed import AgentAccess, ClosedFiles
from agentuser.copies.store.compare import GitFolders, PathChange
from agentuser.copies.store.reading import FOLDER, ProgressMeter, open_by_force
from agentuser.copies.store.scan import Scanner, ScanOptions
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.snapshots import FileEntry
from agentuser.copies.store.tree_paths import upwards
from agentuser.copies.store.writer import Writer, WriteRefused
from agentuser.errors import Error
from agentuser.git import repository, tracked_secrets
from agentuser.git.refs import is_object
from agentuser.git.repository import Repository
from agentuser.linux import files
from agentuser.linux.fsuid import AsService
from agentuser.model import names
from agentuser.model.rights import W
from agentuser.running import control
from agentuser.store import copies
from agentuser.store.copies import Draft
from agentuser.store.places import DRAFT_BOX, DRAFT_TREE


class DraftNotes(TypedDict):
    """What a draft's row keeps as JSON."""

    limits: dict[str, int]  # the agent's rights at paths inside it that it may not write
    refs: dict[str, str]  # at the start
    taken: list[str]  # the commits that were brought over since
    merges: dict[str, str]  # by an `accept` that has not finished: a path, and the digests that go with it
    in_git: float  # when such an `accept` last had git take a lock
    undos: dict[str, list[str]]  # for each undo of some of its paths, the snapshots before and after


class OpenDraft:
    """A draft whose snapshot store is locked.

    `base` is what it started from, with all that has been accepted since. `now` is its latest snapshot.
    """

    def __init__(self, ctx: Context, row: Draft, storage: SnapshotStore, tree: int) -> None:
        self.ctx, self.row, self.storage, self.tree = ctx, row, storage, tree
        self.notes: DraftNotes = json.loads(row.notes)
        self.base = snapshots.load(storage, row.base)
        self.now = snapshots.load(storage, row.latest, self.base)
        if self.now is self.base:  # `accept` changes the base
            self.base = self.now.copy()

    def look(self, needed: frozenset[str] = frozenset()) -> None:
        """Bring `now` up to date. Whatever the agent has changed is kept, however large."""
        most = max(self.ctx.policy.checkpoint_files, 2 * self.base.count)
        options = ScanOptions(max_files=most, needed=needed, after_session=True, git_objects=False)
        self.now = Scanner(self.ctx, self.storage, self.row.root, self.now, options, False).run(self.tree)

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
        kept = [name for pair in self.notes["undos"].values() for name in pair]
        self.storage.sweep({self.base.name, self.now.name, self.base.pack.name, *kept})

    @contextmanager
    def unloaded(self) -> Iterator[None]:
        """Save both snapshots, and drop them from memory while the project's own are there."""
        self.save(durably=True)
        self.base.folders = self.now.folders = {}
        yield
        base = snapshots.load(self.storage, self.base.name)
        self.now.folders = snapshots.load(self.storage, self.now.name, base).folders
        self.base.folders = dict(base.folders)

    def save_notes(self) -> None:
        copies.update_draft(self.ctx.store, self.row._replace(notes=json.dumps(self.notes)))

    def changes(self, backwards: bool = False) -> Iterator[PathChange]:
        """The changes to files. Those in `.git` are left out: the project's come as commits, others never."""
        repositories = GitFolders(self.base, self.now)
        for change in compare.changes(self.base, self.now, backwards):
            inside = repositories.split(change.path)
            is_git = inside and repository.is_dot_git(inside[0]) and (inside[1] or change.is_folder)
            if not is_git and not (change.old and not change.old.mode):
                yield change

    def other_repositories(self) -> list[str]:
        """The git folders with commits of the agent's that `accept` cannot bring, such as a submodule's."""
        found = []
        for git in self.now.repositories:
            is_projects = git == ".git" and self.notes["refs"] and ".git/reftable" not in self.now.folders
            if repository.is_dot_git(git) and not is_projects:
                known = set(compare.refs(self.base, git).values())
                tables = (set(one.entries(f"{git}/reftable")) for one in (self.base, self.now))
                refs = filter(is_object, compare.refs(self.now, git).values())
                found += [git] * (not known.issuperset(refs) or next(tables) != next(tables))
        return found

    def commits(self) -> dict[str, str]:
        """Those that the owner lacks, as `commits.waiting` gives them."""
        return commits.waiting(self.now, self.notes["refs"], self.notes["taken"])

    def work(self) -> int:
        """How many changes have not been accepted. A new folder of build output is none."""
        files = sum(not (one.old is None and is_build_dir(one.new)) for one in self.changes())
        return files + len(self.commits()) + len(self.other_repositories())


def is_build_dir(entry: FileEntry | None) -> bool:
    return entry is not None and entry.left_out == snapshots.BUILD_DIR


@contextmanager
def opened(ctx: Context, row: Draft) -> Iterator[OpenDraft]:
    with SnapshotStore(ctx.places, row.shelf) as storage:
        if (current := copies.draft(ctx.store, row.id)) is None:
            raise Error(f"the draft of {row.name} has just been removed", "see `agentuser checkpoints`")
        box = storage.open(DRAFT_BOX, os.O_PATH)
        tree = open_by_force(box, DRAFT_TREE, FOLDER)
        try:
            yield OpenDraft(ctx, current, storage, tree)
        finally:
            os.close(tree)


def make(ctx: Context, name: str, root: str, access: AgentAccess) -> Draft:
    storage_name = f"drafts/{os.urandom(8).hex()}"
    with SnapshotStore(ctx.places, storage_name) as storage:
        try:
            return _make(ctx, storage, Draft(0, name, root, storage_name, time.time(), time.time()), access)
        except BaseException as error:
            _empty(storage)
            if not isinstance(error, OSError):
                raise
            why = f"{error.filename}: " * bool(error.filename) + (error.strerror or "").lower()
            hint = f"a draft takes as much room in {layout.STATE_DIR} as the project"
            raise Error(f"cannot make a draft of {root}: {why}", hint) from None


def _make(ctx: Context, storage: SnapshotStore, row: Draft, access: AgentAccess) -> Draft:
    root = row.root
    with AsService():
        os.mkdir(DRAFT_BOX, dir_fd=storage.fd)
        os.chmod(DRAFT_BOX, 0o777, dir_fd=storage.fd)  # for the owner, who gets here by descriptor alone
    box = storage.open(DRAFT_BOX, os.O_PATH)
    os.mkdir(DRAFT_TREE, 0o755, dir_fd=box)
    tree = storage.keep(os.open(DRAFT_TREE, FOLDER, dir_fd=box))
    source = storage.keep(files.open_exact(root, os.O_RDONLY | os.O_DIRECTORY))
    inner = [grant for grant in access.grants if grant.path != root and names.inside(grant.path, root)]
    denied = {grant.path[len(root) + 1 :] for grant in inner if not grant.rights}
    copy = Copier(ctx, storage, root, ClosedFiles(ctx, access), access.covered(root) | denied)
    known = copy.copy(source, tree)
    with Writer(tree, row.shelf, ProgressMeter(ctx.progress)) as writer:
        _add_tracked_secrets(writer, root, set(copy.not_copied) - denied, denied)
    options = ScanOptions(max_file_size=ctx.policy.checkpoint_file_size, git_objects=False)
    base = Scanner(ctx, storage, root, known, options, False).run(tree)
    base.save(storage)
    notes: DraftNotes = {
        "limits": {grant.path: grant.rights for grant in inner if not grant.rights & W},
        "refs": compare.refs(base, ".git"),
        "taken": [],
        "merges": {},
        "in_git": 0,
        "undos": {},
    }
    return copies.add_draft(
        ctx.store, row._replace(base=base.name, latest=base.name, notes=json.dumps(notes))
    )


def _add_tracked_secrets(writer: Writer, root: str, closed: set[str], denied: set[str]) -> None:
    """Give the draft git's version of each closed file that git tracks, so that none looks deleted."""
    if not (closed and (git := Repository.of_work_tree(root))):
        return
    paths = [f"{root}/{path}" for path in closed]
    for version in tracked_secrets.versions(root, git, paths, lambda place: names.inside(place, root)):
        path = version.path[len(root) + 1 :]
        if denied.isdisjoint(upwards(path)):
            for above in reversed(list(upwards(path))[1:]):
                with suppress(WriteRefused):
                    writer.put_folder(above, FileEntry(stat.S_IFDIR | 0o755), exists=False)
            with suppress(WriteRefused):
                mode = stat.S_IFREG | (0o755 if version.executable else 0o644)
                writer.put(path, FileEntry(mode), version.content, None)


def running_in(ctx: Context, row: Draft) -> list[int]:
    """The running sessions that see this draft."""
    agent = None if row.dropped else ctx.find(row.name)
    sessions = control.running(ctx, agent.uid) if agent else []
    return [session.id for session in sessions if 0 < row.first_session <= session.id]


def after_session(ctx: Context, row: Draft, is_throwaway: bool) -> None:
    with opened(ctx, row) as draft:
        seen = draft.now
        draft.look()
        work = draft.work()
        is_untouched = not work and not any(draft.changes()) and not draft.row.accepted
        draft.save(copies.UNTOUCHED if is_untouched else copies.WORKING)
        if work and summary.of_session(ctx, row.root, seen, draft.now, [], asks_git=False)[0]:
            option = f"-a {row.name}"
            ctx.notice(
                f"the work is in a draft; see `agentuser diff {option}`, then `agentuser accept {option}`"
            )
    if is_untouched and is_throwaway:
        delete(ctx, row)


def has_work(ctx: Context, row: Draft) -> bool:
    """Whether it has work that was not accepted. A draft that cannot be read counts as having some."""
    try:
        with opened(ctx, row) as draft:
            draft.look()
            return bool(draft.work())
    except (OSError, Error):
        return True


def delete(ctx: Context, row: Draft) -> None:
    with SnapshotStore(ctx.places, row.shelf) as storage:
        copies.delete_draft(ctx.store, row)
        _empty(storage)


def expire(ctx: Context) -> list[str]:
    """Delete old dropped drafts, those with neither work nor an agent, and what a crash left. Says which."""
    done, rows = [], copies.drafts(ctx.store)
    for row in rows:
        if row.dropped:
            is_due = row.used + ctx.policy.checkpoint_ttl <= time.time()
        else:
            is_due = bool(row.first_session) and ctx.find(row.name) is None and not has_work(ctx, row)
        if is_due:
            delete(ctx, row)
            done.append(
                f"removed the {'dropped ' * bool(row.dropped)}draft that {row.name} had of {row.root}"
            )
    for name in set(snapshot_store.every(ctx.places, "drafts")) - {row.shelf for row in rows}:
        if (storage := SnapshotStore(ctx.places, name)).acquire(wait=False):
            try:
                if all(row.shelf != name for row in copies.drafts(ctx.store)):
                    _empty(storage)
                    done.append("removed an unfinished draft")
            finally:
                storage.release()
    return done


def _empty(storage: SnapshotStore) -> None:
    with suppress(FileNotFoundError):
        box = storage.open(DRAFT_BOX, os.O_PATH)
        with suppress(FileNotFoundError):
            copier.delete(box, DRAFT_TREE)
        with AsService():
            os.rmdir(DRAFT_BOX, dir_fd=storage.fd)
    storage.sweep(())
