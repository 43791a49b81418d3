"""Who has changed which path of one tree, since the journal's last record."""

import fnmatch
import os
import re
import stat
import time
from contextlib import suppress

from agentuser.context import Context
from agentuser.copies.history.journal import AMENDS, AUTHORS, HANDBACK, INSIDE, OUTSIDE, SETS_MODE, UNKNOWN
from agentuser.copies.marks import MarkedTree
from agentuser.copies.store import build_dirs, scan
from agentuser.copies.store.closed import ClosedFiles
from agentuser.copies.store.reading import MAX_DEPTH, OwnPermissions
from agentuser.copies.store.snapshots import OWN
from agentuser.copies.store.tree_paths import absolute, join, within
from agentuser.linux import descriptors, files, inodes, walker
from agentuser.linux import fanotify_events as events
from agentuser.linux.fanotify import FAN_ONDIR
from agentuser.linux.walker import Folder
from agentuser.model import acl, guards
from agentuser.protect import set_aside
from agentuser.tree import survey

Touched = dict[str, dict[str, int]]  # the journal's bits, by folder and name

_MOVED = 1 << 16  # beside the author of a folder that has arrived
_ALONE = (
    0.4  # seconds for which only the agent can write in its new folder; then the watcher lets the owner in
)
_FIRST_WRITE = 0.03  # the open checker keeps the agent out of a new file of the owner's for longer
_MAX_SHUT = 1000
_COPY = re.compile(fnmatch.translate(guards.COPY_GLOB))


class _NewFolder(Folder):
    """Its path is relative to the tree."""

    keeps_path = True

    authors: dict[str, int]  # of its subfolders


class Authors:
    """Raises OSError if the tree is gone."""

    def __init__(self, ctx: Context, marked: MarkedTree, agent: int, closed_files: ClosedFiles) -> None:
        self.marked, self._agent, self._owner, self._closed_files = marked, agent, ctx.owner.uid, closed_files
        self.top, self._only = scan.open_top(marked.row.root)
        self._permissions, self._room = OwnPermissions(ctx), len(marked.folders) + ctx.policy.checkpoint_files
        self._kept = set(marked.folders.values())  # which never count as build output
        self.touched: Touched = {}
        self.moved_away: dict[str, int] = {}
        self.unstored: Touched = {}  # in the journal, but not yet with their contents
        self.skipped: set[str] = set()  # new folders of build output
        self.shut: dict[str, tuple[int, float]] = {}  # new folders that could not be entered: whose, and when
        self._arrived: dict[str, int] = {}
        self._carried: dict[int, int] = {}  # by who has just moved a file, those who had changed it
        self._copies: set[str] = set()  # the tags of the files whose inodes the service is replacing

    def take(self) -> tuple[Touched, dict[str, int]]:
        taken, self.touched, self.moved_away = (self.touched, self.moved_away), {}, {}
        self._carried.clear()
        self._copies.clear()
        return taken

    def hear(self, folder: str, name: str, mask: int, author: int) -> bool:
        """Returns whether the event is of any account. Call `look_into_new` after each batch."""
        is_chmod = bool(mask & events.FAN_ATTRIB) and author == INSIDE
        if (self._only and name != self._only) or not (is_chmod or mask & (events.NAMING | events.WRITING)):
            return False
        if mask & FAN_ONDIR:
            return self._hear_of_folder(folder if name == "." else join(folder, name), mask, author, is_chmod)
        bits = author | (SETS_MODE if is_chmod or mask & events.NAMING else 0)
        if author in (OUTSIDE, HANDBACK) and _COPY.match(name):
            self._copies.add(name[name.index(".", 1) :])
            return False
        if author == OUTSIDE and self._is_swapped(name, mask):
            bits = AMENDS
        elif mask & events.FAN_MOVED_FROM:
            self._carried[author] = self._waiting(folder, name)
        elif mask & events.FAN_MOVED_TO:
            bits |= self._carried.pop(author, 0)
        if author == UNKNOWN and self._is_agents(join(folder, name)):
            bits = bits & ~UNKNOWN | INSIDE
        self._touch(folder, name, bits)
        if name in build_dirs.lists()["markers"] and mask & events.NAMING and folder not in self._kept:
            self._look_for_marker(folder)
        return True

    def look_into_new(self) -> None:
        arrived, self._arrived = self._arrived, {}
        for path, author in arrived.items():
            self._look_into(path, author, None)

    def try_shut_again(self) -> None:
        shut, self.shut = self.shut, {}
        for path, (author, moment) in shut.items():
            self._look_into(path, author, moment)

    def go_by_ownership(self) -> None:
        """Where there are no events. What the watcher has handed back already can no longer be told."""
        root = self.marked.row.root
        for changed in () if self._only else survey.changed_folders(root, self.marked.row.started - 1):
            folder = changed[len(root) + 1 :]
            with suppress(OSError), os.scandir(changed) as entries:
                for entry in () if self._is_agents(folder) else entries:
                    if entry.stat(follow_symlinks=False).st_uid != self._agent:
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        self._arrived[join(folder, entry.name)] = INSIDE | _MOVED
                    else:
                        self._touch(folder, entry.name, INSIDE | SETS_MODE)
        self.look_into_new()

    def has_entry(self, path: str) -> bool:
        """Whether the file at an absolute path has the agent's ACL entry."""
        try:
            return self._agent in dict(acl.decode(os.getxattr(path, acl.ACCESS, follow_symlinks=False)).users)
        except OSError:
            return False

    def _hear_of_folder(self, path: str, mask: int, author: int, is_chmod: bool) -> bool:
        if not (is_chmod or mask & events.NAMING):
            return False
        self._touch(path, OWN, author | SETS_MODE)
        if mask & events.FAN_MOVED_FROM:
            self.moved_away[path] = self.moved_away.get(path, 0) | author
        if mask & (events.FAN_CREATE | events.FAN_MOVED_TO):
            self._arrived[path] = (
                self._arrived.get(path, 0) | author | (_MOVED if mask & events.FAN_MOVED_TO else 0)
            )
        return True

    def _is_swapped(self, name: str, mask: int) -> bool:
        """Whether it is the service that has put a checked copy of the agent's file in its place."""
        is_only_moved = mask & events.MOVING and not mask & events.WRITING
        return bool(is_only_moved) and set_aside.tag_of(name) in self._copies

    def _touch(self, folder: str, name: str, bits: int) -> None:
        names = self.touched.setdefault(folder, {})
        names[name] = names.get(name, 0) | bits

    def _waiting(self, folder: str, name: str) -> int:
        """Who has changed a file since its last stored version."""
        return (
            self.touched.get(folder, {}).get(name, 0) | self.unstored.get(folder, {}).get(name, 0)
        ) & AUTHORS

    def _is_agents(self, path: str) -> bool:
        try:
            return os.lstat(path or ".", dir_fd=self.top).st_uid == self._agent
        except OSError:
            return False

    def _look_for_marker(self, folder: str) -> None:
        """A tool makes its folder first, and then the file that shows it to be build output."""
        with suppress(OSError):
            if build_dirs.is_build_dir("", os.listdir(f"{descriptors.link_to(self.top)}/{folder}")):
                marked = self.marked
                marked.folders = {
                    key: path for key, path in marked.folders.items() if not within(path, folder)
                }
                self.touched = {
                    path: one
                    for path, one in self.touched.items()
                    if not within(path, folder) or path == folder
                }
                self.unstored = {path: one for path, one in self.unstored.items() if not within(path, folder)}
                self.skipped.add(folder)

    def _look_into(self, path: str, author: int, shut_at: float | None) -> None:
        """Mark a folder that has arrived. All that is in it by then has come without an event."""
        above, _, name = path.rpartition("/")
        try:
            fd = files.open_exact(above or ".", dir_fd=self.top, resolve=files.RESOLVE_NO_XDEV)
        except OSError:
            return
        start = _NewFolder(fd, above, os.fstat(fd))
        start.pending, start.authors = [name], {name: author}
        walker.walk(start, lambda parent, inner: self._enter(parent, inner, shut_at))

    def _enter(self, parent: _NewFolder, name: str, shut_at: float | None) -> _NewFolder | None:
        path, arrival = join(parent.path, name), parent.authors[name]
        if path.count("/") >= MAX_DEPTH or len(self.marked.folders) > self._room:
            return None
        self.skipped.discard(path)
        try:
            fd = walker.open_folder(parent.fd, name)
        except OSError as error:
            if isinstance(error, PermissionError) and len(self.shut) < _MAX_SHUT:
                self.shut[path] = arrival, time.time()
            return None
        folder = _NewFolder(fd, path, os.fstat(fd))
        folder.authors = {}
        with suppress(OSError):  # what is not listed stays unexplained
            if not self._is_left_out(folder, name, arrival):
                earlier = self.marked.mark(fd, path)
                if earlier != path or arrival & _MOVED:
                    self._list(folder, arrival & ~_MOVED, earlier, shut_at)
        return folder

    def _is_left_out(self, folder: _NewFolder, name: str, arrival: int) -> bool:
        path, was_left_out = folder.path, folder.path in self.marked.left_out
        may_go = path not in self._kept and ".git" not in path.split("/")
        if may_go and build_dirs.is_build_dir(name, os.listdir(folder.fd), lambda: was_left_out):
            self.skipped.add(path)
            return True
        if folder.stat.st_uid == self._agent or arrival & INSIDE:
            return False
        mode = self._permissions.access(folder.fd, folder.stat.st_mode)[0]
        is_closed = self._closed_files.is_closed(absolute(self.marked.row.root, path), folder.fd, mode)
        if is_closed and len(self.shut) < _MAX_SHUT:
            self.shut[path] = arrival, time.time()
        return is_closed

    def _list(self, folder: _NewFolder, author: int, earlier: str | None, shut_at: float | None) -> None:
        """What a marked folder holds is its mover's. In a new one, ownership and age tell whose each is."""
        found, link = folder.stat, descriptors.link_to(folder.fd)
        is_agents = found.st_uid == self._agent
        if earlier is None and shut_at is None and author & INSIDE and not is_agents:
            author = UNKNOWN  # the agent has moved a folder that no checkpoint holds
        is_alone = acl.DEFAULT not in os.listxattr(folder.fd) and not found.st_mode & stat.S_IWOTH
        alone_until = (shut_at or inodes.born(folder.fd)[1] / 1e9) + _ALONE * is_alone if is_agents else 0.0
        is_granted = not is_agents and self.has_entry(f"{link}/.")
        with os.scandir(folder.fd) as entries:
            for entry in entries:
                is_folder, whose = entry.is_dir(follow_symlinks=False), author
                with suppress(FileNotFoundError):
                    if earlier is not None:
                        whose |= 0 if is_folder else self._waiting(earlier, entry.name)
                    elif (inner := entry.stat(follow_symlinks=False)).st_uid == found.st_uid:
                        if is_granted and author == OUTSIDE and self.has_entry(f"{link}/{entry.name}"):
                            is_later = inner.st_mtime > _born(folder.fd, entry.name) + _FIRST_WRITE
                            whose = UNKNOWN if is_later and not is_folder else OUTSIDE
                    elif is_agents and inner.st_uid == self._owner:  # moved in, or handed back already
                        whose = author if _born(folder.fd, entry.name) < alone_until else UNKNOWN
                    else:
                        whose = INSIDE if inner.st_uid == self._agent else OUTSIDE
                if is_folder:
                    folder.pending.append(entry.name)
                    folder.authors[entry.name] = whose | _MOVED
                    self._touch(join(folder.path, entry.name), OWN, whose | SETS_MODE)
                elif not _COPY.match(entry.name):
                    self._touch(folder.path, entry.name, whose | SETS_MODE)


def _born(folder: int, name: str) -> float:
    """Infinity where the filesystem keeps no such time."""
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        return inodes.born(fd)[1] / 1e9 or float("inf")
    finally:
        os.close(fd)
