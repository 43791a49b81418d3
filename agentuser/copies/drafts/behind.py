"""How far the project has moved on since a draft was made of it."""

import os
import stat
from typing import NamedTuple

from agentuser.copies.drafts import making
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.store import snapshot_store
from agentuser.copies.store.compare import GitFolders
from agentuser.copies.store.reading import FILE, FOLDER
from agentuser.copies.store.snapshots import OWN, FileEntry, Snapshot
from agentuser.copies.store.tree_paths import absolute, join, upwards
from agentuser.git import outside_folders
from agentuser.git.branches import Branches
from agentuser.linux import files, walker


class Distance(NamedTuple):
    files: int  # a new folder counts as one
    commits: int
    is_stale: bool  # by those, or by another ref or a folder of dependencies
    has_unmerged: bool  # commits of the draft's that the owner's branch lacks


def measure(draft: OpenDraft) -> Distance:
    root, commits, has_unmerged = draft.row.root, 0, False
    for source in draft.repositories():
        if source.top is None or (source.top and not source.has_moved):
            continue
        if git := outside_folders.repository_of(absolute(root, source.top)):
            owners = Branches(git)
            is_merged = not source.has_moved or owners.is_ancestor(source.tip, "HEAD")
            has_unmerged = has_unmerged or not is_merged
            if not source.top:
                commits = owners.count(source.tip if is_merged else source.notes["merged"], "HEAD")
    changed, has_other_dependencies = _compare_files(draft)
    has_moved = has_other_dependencies or making.fingerprint(root) != draft.notes["fingerprint"]
    return Distance(changed, commits, bool(changed or commits or has_moved), has_unmerged)


def _compare_files(draft: OpenDraft) -> tuple[int, bool]:
    """How many files differ from the base, and whether a folder that the base leaves out has changed."""
    base, skipped, git = draft.base, set(draft.notes["not_copied"]), GitFolders(draft.base)
    top = draft.storage.keep(files.open_exact(draft.row.root, FOLDER))
    changed, is_other = 0, False
    for folder in base.folders:
        if git.split(folder) or not skipped.isdisjoint(upwards(folder)):
            continue
        entries = dict(base.entries(folder))
        own = entries.pop(OWN, None)
        try:
            fd = files.open_exact(folder or ".", FOLDER, dir_fd=top)
        except OSError as error:
            if error.errno not in walker.GONE:
                raise
            changed += len(entries)
            continue
        try:
            if own and not own.mode:
                is_other = is_other or os.fstat(fd).st_mtime > draft.row.started
                continue
            with os.scandir(fd) as listing:
                for item in listing:
                    path, entry = join(folder, item.name), entries.pop(item.name, None)
                    if path in skipped or item.name == ".git" or git.split(path):
                        continue
                    if item.is_dir(follow_symlinks=False):
                        changed += path not in base.folders
                    else:
                        changed += entry is None or not _is_same(base, entry, fd, item)
            changed += sum(join(folder, name) not in skipped for name in entries)
        finally:
            os.close(fd)
    return changed, is_other


def _is_same(base: Snapshot, entry: FileEntry, folder: int, item: os.DirEntry[str]) -> bool:
    """A copy has its file's time. One that `accept` wrote has not, so its content is compared."""
    found = item.stat(follow_symlinks=False)
    if stat.S_IFMT(found.st_mode) != stat.S_IFMT(entry.mode) or (found.st_mode ^ entry.mode) & stat.S_IXUSR:
        return False
    if not entry.is_file:
        return not entry.is_link or os.readlink(item.name, dir_fd=folder) == entry.text
    if found.st_size != entry.size or found.st_mtime_ns == entry.mtime or entry.offset < 0:
        return (found.st_size, found.st_mtime_ns) == (entry.size, entry.mtime)
    fd = os.open(item.name, FILE, dir_fd=folder)
    try:
        return all(map(bytes.__eq__, snapshot_store.chunks(fd, 0, entry.size), base.chunks(entry)))
    finally:
        os.close(fd)
