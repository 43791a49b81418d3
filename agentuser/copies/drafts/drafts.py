"""A draft's life. On disk it is the owner's, on a shelf that nobody can enter; a session sees it as the
agent's own, through an id-mapped mount. So it needs no ACL and no handback, and outlives its agent as it is.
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
from agentuser.copies.store import closed, compare, snapshots, summary
from agentuser.copies.store import snapshot_store as shelves
from agentuser.copies.store.closed import Closer
from agentuser.copies.store.compare import PathChange, Repositories
from agentuser.copies.store.reading import FOLDER, Meter, open_by_force
from agentuser.copies.store.scan import Scan, Terms
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.snapshots import FileEntry
from agentuser.copies.store.writer import Writer, WriteRefused
from agentuser.copies.undo.checkpoints import Standing
from agentuser.errors import Error
from agentuser.git import git_settings, gitconfig, tracked_secrets
from agentuser.linux import files
from agentuser.linux.fsuid import AsService
from agentuser.model import names
from agentuser.model.rights import W
from agentuser.running import control
from agentuser.store import copies
from agentuser.store.copies import Draft
from agentuser.store.places import DRAFT_BOX, DRAFT_TREE

_MAX_CONFIG = 1 << 20


class Notes(TypedDict):
    """What a draft's row keeps as JSON."""

    limits: dict[str, int]  # the agent's rights at paths inside it that it may not write
    refs: dict[str, str]  # at the start
    taken: list[str]  # the commits that were brought over since
    merges: dict[str, str]  # by an `accept` that has not finished: a path, and the digests that go with it
    in_git: float  # when such an `accept` last had git take a lock
    undos: dict[str, list[str]]  # for each undo of some of its paths, the snapshots before and after


class Opened:
    """A draft whose shelf is held."""

    def __init__(self, ctx: Context, row: Draft, shelf: SnapshotStore, tree: int) -> None:
        self.ctx, self.row, self.shelf, self.tree = ctx, row, shelf, tree
        self.notes: Notes = json.loads(row.notes)
        self.base = snapshots.load(shelf, row.base)
        self.now = snapshots.load(shelf, row.latest, self.base)
        if self.now is self.base:  # `accept` changes the base
            self.base = self.now.twin()

    def look(self, needed: frozenset[str] = frozenset()) -> None:
        """Bring `now` up to date. Whatever the agent has changed is kept, however large."""
        most = max(self.ctx.policy.checkpoint_files, 2 * self.base.count)
        terms = Terms(max_files=most, needed=needed, afterwards=True, git_objects=False)
        self.now = Scan(self.ctx, self.shelf, self.row.root, self.now, terms, False).run(self.tree)

    def save(self, state: str | None = None, durably: bool = False) -> None:
        for snapshot in (self.base, self.now):
            snapshot.save(self.shelf, durably)
        self.row = self.row._replace(
            base=self.base.name,
            latest=self.now.name,
            notes=json.dumps(self.notes),
            state=state or self.row.state,
        )
        copies.update_draft(self.ctx.store, self.row)
        kept = [name for pair in self.notes["undos"].values() for name in pair]
        self.shelf.sweep({self.base.name, self.now.name, self.base.pack.name, *kept})

    @contextmanager
    def put_away(self) -> Iterator[None]:
        """Saved, and out of memory while another tree's listing is there."""
        self.save(durably=True)
        self.base.folders = self.now.folders = {}
        yield
        base = snapshots.load(self.shelf, self.base.name)
        self.now.folders = snapshots.load(self.shelf, self.now.name, base).folders
        self.base.folders = dict(base.folders)

    def save_notes(self) -> None:
        copies.update_draft(self.ctx.store, self.row._replace(notes=json.dumps(self.notes)))

    def changes(self, backwards: bool = False) -> Iterator[PathChange]:
        """To files. What the project's own git folder holds comes as commits, and others' not at all."""
        repositories = Repositories(self.base, self.now)
        for change in compare.changes(self.base, self.now, backwards):
            inside = repositories.split(change.path)
            is_git = inside and ".git" in inside[0].split("/") and (inside[1] or change.is_folder)
            if not is_git and not (change.old and not change.old.mode):
                yield change

    def other_repositories(self) -> list[str]:
        """Those with commits of the agent's, which no `accept` brings."""
        found = []
        for git in self.now.repositories:
            is_projects = git == ".git" and self.notes["refs"] and ".git/reftable" not in self.now.folders
            if ".git" in git.split("/") and not is_projects:
                known = set(compare.refs(self.base, git).values())
                tables = (set(one.entries(f"{git}/reftable")) for one in (self.base, self.now))
                refs = filter(compare.is_object, compare.refs(self.now, git).values())
                found += [git] * (not known.issuperset(refs) or next(tables) != next(tables))
        return found

    def commits(self) -> dict[str, str]:
        return commits.waiting(self.now, self.notes["refs"], self.notes["taken"])

    def work(self) -> int:
        """How many changes have not been accepted. A new folder of build output is none."""
        files = sum(not (one.old is None and is_rebuilt(one.new)) for one in self.changes())
        return files + len(self.commits()) + len(self.other_repositories())


def is_rebuilt(entry: FileEntry | None) -> bool:
    return entry is not None and entry.left_out == snapshots.REBUILT


@contextmanager
def opened(ctx: Context, row: Draft) -> Iterator[Opened]:
    with SnapshotStore(ctx.places, row.shelf) as shelf:
        if (current := copies.draft(ctx.store, row.id)) is None:
            raise Error(f"the draft of {row.name} has just been removed", "see `agentuser checkpoints`")
        box = shelf.open(DRAFT_BOX, os.O_PATH)
        tree = open_by_force(box, DRAFT_TREE, FOLDER)
        try:
            yield Opened(ctx, current, shelf, tree)
        finally:
            os.close(tree)


def make(ctx: Context, name: str, root: str, standing: Standing) -> Draft:
    shelf_name = f"drafts/{os.urandom(8).hex()}"
    with SnapshotStore(ctx.places, shelf_name) as shelf:
        try:
            return _make(ctx, shelf, Draft(0, name, root, shelf_name, time.time(), time.time()), standing)
        except BaseException as error:
            _empty(shelf)
            if not isinstance(error, OSError):
                raise
            why = f"{error.filename}: " * bool(error.filename) + (error.strerror or "").lower()
            hint = f"a draft takes as much room in {layout.STATE_DIR} as the project"
            raise Error(f"cannot make a draft of {root}: {why}", hint) from None


def _make(ctx: Context, shelf: SnapshotStore, row: Draft, standing: Standing) -> Draft:
    root = row.root
    with AsService():
        os.mkdir(DRAFT_BOX, dir_fd=shelf.fd)
        os.chmod(DRAFT_BOX, 0o777, dir_fd=shelf.fd)  # for the owner, who gets here by descriptor alone
    box = shelf.open(DRAFT_BOX, os.O_PATH)
    os.mkdir(DRAFT_TREE, 0o755, dir_fd=box)
    tree = shelf.keep(os.open(DRAFT_TREE, FOLDER, dir_fd=box))
    source = shelf.keep(files.open_exact(root, os.O_RDONLY | os.O_DIRECTORY))
    inner = [grant for grant in standing.grants if grant.path != root and names.inside(grant.path, root)]
    denied = {grant.path[len(root) + 1 :] for grant in inner if not grant.rights}
    copy = Copier(ctx, shelf, root, Closer(ctx, *standing), closed.covered(root, *standing) | denied)
    known = copy.copy(source, tree)
    with Writer(tree, row.shelf, Meter(ctx.progress)) as writer:
        for path in copy.configs:
            _hide_passwords(tree, path)
        git, left = tracked_secrets.git_folder(root), [f"{root}/{path}" for path in set(copy.left) - denied]
        for version in (
            tracked_secrets.versions(root, git, left, lambda place: names.inside(place, root))
            if git and left
            else ()
        ):
            path, mode = (
                version.path[len(root) + 1 :],
                stat.S_IFREG | (0o755 if version.executable else 0o644),
            )
            if denied.isdisjoint(snapshots.upwards(path)):
                for above in reversed(list(snapshots.upwards(path))[1:]):
                    with suppress(WriteRefused):
                        writer.put_folder(above, FileEntry(stat.S_IFDIR | 0o755), exists=False)
                with suppress(WriteRefused):
                    writer.put(path, FileEntry(mode), version.content, None)
    terms = Terms(max_file_size=ctx.policy.checkpoint_file_size, git_objects=False)
    base = Scan(ctx, shelf, root, known, terms, False).run(tree)
    base.save(shelf)
    notes: Notes = {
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


def _hide_passwords(tree: int, path: str) -> None:
    with open(files.open_exact(path, os.O_RDWR, dir_fd=tree), "r+b") as file:
        settings = gitconfig.parse(os.fsdecode(file.read(_MAX_CONFIG)))
        file.seek(0)
        file.truncate(file.write(os.fsencode(gitconfig.render(git_settings.for_agent(settings)))))


def running_in(ctx: Context, row: Draft) -> list[int]:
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
    """One that cannot be read may hold anything."""
    try:
        with opened(ctx, row) as draft:
            draft.look()
            return bool(draft.work())
    except (OSError, Error):
        return True


def delete(ctx: Context, row: Draft) -> None:
    with SnapshotStore(ctx.places, row.shelf) as shelf:
        copies.delete_draft(ctx.store, row)
        _empty(shelf)


def expire(ctx: Context) -> list[str]:
    """Dropped ones by their age, those that nobody is left to work in, and what a crash left."""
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
    for name in set(shelves.every(ctx.places, "drafts")) - {row.shelf for row in rows}:
        if (shelf := SnapshotStore(ctx.places, name)).acquire(wait=False):
            try:
                if all(row.shelf != name for row in copies.drafts(ctx.store)):
                    _empty(shelf)
                    done.append("removed an unfinished draft")
            finally:
                shelf.release()
    return done


def _empty(shelf: SnapshotStore) -> None:
    with suppress(FileNotFoundError):
        box = shelf.open(DRAFT_BOX, os.O_PATH)
        with suppress(FileNotFoundError):
            copier.delete(box, DRAFT_TREE)
        with AsService():
            os.rmdir(DRAFT_BOX, dir_fd=shelf.fd)
    shelf.sweep(())
