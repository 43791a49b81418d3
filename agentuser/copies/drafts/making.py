"""Making a draft: copying the project, and the git folders outside it that belong to it."""

import errno
import json
import os
import stat
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress

from agentuser import layout
from agentuser.context import Context
from agentuser.copies.drafts import commits, lifecycle, stand_ins
from agentuser.copies.drafts.copier import Copier, room_taken
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.store.closed import AgentAccess, ClosedFiles
from agentuser.copies.store.reading import FOLDER, ProgressMeter
from agentuser.copies.store.scan import Scanner, ScanOptions
from agentuser.copies.store.snapshot_store import SnapshotStore
from agentuser.copies.store.snapshots import FileEntry, Snapshot
from agentuser.copies.store.tree_paths import absolute, upwards
from agentuser.copies.store.writer import Writer, WriteRefused
from agentuser.errors import Error
from agentuser.git import outside_folders, refs, standalone, tracked_secrets
from agentuser.git.repository import Repository
from agentuser.grants import granting
from agentuser.linux import files, inodes
from agentuser.linux.fsuid import AsService
from agentuser.model import filesystems, names, rights, rules, units
from agentuser.store import copies
from agentuser.store.copies import Draft
from agentuser.store.places import DRAFT_BOX, DRAFT_TREE
from agentuser.tree import name_lists

_MAX_STORED = 100 << 20  # a larger file has no second copy to merge against
_MAX_NOT_COPIED = 2000
_HAVE_REFLINKS = ("xfs", "btrfs")


def fingerprint(root: str) -> str:
    """Changes when the owner moves HEAD or any ref."""
    git = outside_folders.repository_of(root)
    return " ".join(map(refs.fingerprint, dict.fromkeys((git.folder, git.common())))) if git else ""


@contextmanager
def made(
    ctx: Context, name: str, root: str, access: AgentAccess, limits: dict[str, int]
) -> Iterator[OpenDraft]:
    """A new draft. It is deleted again unless its row has been stored by the end."""
    kind = filesystems.kind_at(os.path.realpath(layout.OWNERS_DIR), inodes.mount_table())
    if why_not := filesystems.why_no_drafts(kind, os.uname().release):
        raise Error(f"cannot make a draft of {root}: {why_not}", filesystems.DRAFTS_HOME_HINT)
    shelf = f"drafts/{os.urandom(8).hex()}"
    with SnapshotStore(ctx.places, shelf) as storage:
        try:
            row = Draft(0, name, root, shelf, time.time(), time.time())
            yield _DraftMaker(ctx, storage, row, access).make(limits)
        except OSError as error:
            why = f"{error.filename}: " * bool(error.filename) + (error.strerror or "").lower()
            hint = f"a draft takes up to twice the project's room in {layout.STATE_DIR}; see `agentuser gc`"
            raise Error(f"cannot make a draft of {root}: {why}", hint) from None
        finally:
            if all(row.shelf != shelf for row in copies.drafts(ctx.store)):
                lifecycle.empty(storage)


class _DraftMaker:
    def __init__(self, ctx: Context, storage: SnapshotStore, row: Draft, access: AgentAccess) -> None:
        self._ctx, self._storage, self._row, self._access = ctx, storage, row, access
        self._notes = lifecycle.notes_of(row)
        with AsService():
            os.mkdir(DRAFT_BOX, dir_fd=storage.fd)
            os.chmod(DRAFT_BOX, 0o777, dir_fd=storage.fd)  # for the owner, who gets here by descriptor alone
        box = storage.open(DRAFT_BOX, os.O_PATH)
        os.mkdir(DRAFT_TREE, 0o755, dir_fd=box)
        self._tree = storage.keep(os.open(DRAFT_TREE, FOLDER, dir_fd=box))

    def make(self, limits: dict[str, int]) -> OpenDraft:
        root, notes = self._row.root, self._notes
        notes["fingerprint"] = fingerprint(root)
        inner = [one for one in self._access.grants if one.path != root and names.inside(one.path, root)]
        denied = {grant.path[len(root) + 1 :] for grant in inner if not grant.rights}
        known, not_copied = self._copy(root, self._tree, self._access, denied)
        self._copy_git_folder("")
        with Writer(self._tree, self._row.shelf, ProgressMeter(self._ctx.progress)) as writer:
            self._add_tracked_secrets(writer, set(not_copied) - denied, denied)
        base = self._scan(known)
        linked = [top for top, git in commits.gitfiles(root, base) if top and not names.inside(git, root)]
        if sum(map(self._copy_git_folder, linked)):
            base = self._scan(base)
        with Writer(self._tree, self._row.shelf, ProgressMeter(self._ctx.progress)) as writer:
            closed, lists = set(not_copied[:_MAX_NOT_COPIED]) - denied, name_lists.classifier(self._ctx).lists
            notes["stand_ins"] = stand_ins.add(writer, root, base, closed, lists)
        if notes["stand_ins"]:
            base = self._scan(base)
        base.save(self._storage)
        notes["limits"] = limits | {
            one.path: one.rights for one in inner if limits or not one.rights & rights.W
        }
        notes["not_copied"] = not_copied[:_MAX_NOT_COPIED]
        row = self._row._replace(base=base.name, latest=base.name, notes=json.dumps(notes))
        del base, known
        return OpenDraft(self._ctx, row, self._storage, self._tree)

    def _scan(self, previous: Snapshot) -> Snapshot:
        options = ScanOptions(max_file_size=_MAX_STORED, git_objects=False)
        return Scanner(self._ctx, self._storage, self._row.root, previous, options, False).run(self._tree)

    def _copy(
        self, path: str, target: int, access: AgentAccess, without: Collection[str]
    ) -> tuple[Snapshot, list[str]]:
        """Returns a snapshot for a scan to start from, and the paths that were not copied."""
        source = self._storage.keep(files.open_exact(path, os.O_RDONLY | os.O_DIRECTORY))
        closed = {*access.covered(path), *without}
        self._check_room(path, source, closed)
        copier = Copier(self._ctx, self._storage, path, ClosedFiles(self._ctx, access), closed)
        return copier.copy(source, target), copier.not_copied

    def _check_room(self, path: str, source: int, closed: Collection[str]) -> None:
        """Refuse before anything is written."""
        room, disk, device = self._storage.room(), os.fstatvfs(source), os.fstat(source).st_dev
        if 0 < (disk.f_blocks - disk.f_bfree) * disk.f_frsize < room:  # all of its filesystem would fit
            return
        is_same_disk = device == os.fstat(self._tree).st_dev
        has_reflinks = is_same_disk and filesystems.kind_at(path, inodes.mount_table()) in _HAVE_REFLINKS
        if (needed := room_taken(source, closed, has_reflinks)) > room:
            sizes = (
                f"at least {units.show_size(needed)}, and there is room for {units.show_size(max(room, 0))}"
            )
            raise OSError(errno.ENOSPC, f"it needs {sizes}")

    def _copy_git_folder(self, top: str) -> bool:
        """Where a work tree's `.git` is a file that names a folder outside the project, put a copy of that.

        Returns whether it did. Without one, git in the draft would have to write the real repository.
        """
        ctx, root, access = self._ctx, self._row.root, self._access
        git = outside_folders.repository_of(absolute(root, top))
        if git is None or names.inside(common := git.common(), root):
            return False
        if (around := rules.nearest(access.grants, common)) is None:
            around = granting.draft(ctx, 0, granting.check(ctx, common, rights.R, for_copy=True), rights.R)
            access = access._replace(grants=[*access.grants, around])
        if not around.rights:
            return False
        folder = self._storage.keep(files.open_exact(top or ".", dir_fd=self._tree))
        with suppress(FileNotFoundError):
            os.unlink(".git", dir_fd=folder)
        os.mkdir(".git", 0o755, dir_fd=folder)
        target = self._storage.keep(os.open(".git", FOLDER, dir_fd=folder))
        for path, without in standalone.parts(git):
            self._copy(path, target, access, without)
        standalone.finish(git, target)
        self._notes["outside"].append(common)
        return True

    def _add_tracked_secrets(self, writer: Writer, closed: set[str], denied: set[str]) -> None:
        """Give the draft git's version of each closed file that git tracks, so that none looks deleted."""
        root = self._row.root
        if not (closed and (git := Repository.of_work_tree(root))):
            return

        def is_copied(place: str) -> bool:
            return any(names.inside(place, one) for one in (root, *self._notes["outside"]))

        for version in tracked_secrets.versions(root, git, [f"{root}/{path}" for path in closed], is_copied):
            path = version.path[len(root) + 1 :]
            if denied.isdisjoint(upwards(path)):
                for above in reversed(list(upwards(path))[1:]):
                    with suppress(WriteRefused):
                        writer.put_folder(above, FileEntry(stat.S_IFDIR | 0o755), exists=False)
                with suppress(WriteRefused):
                    mode = stat.S_IFREG | (0o755 if version.executable else 0o644)
                    writer.put(path, FileEntry(mode), version.content, None)
