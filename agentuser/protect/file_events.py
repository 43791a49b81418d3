"""Hearing which names change in the granted trees while a session runs, and which of them cannot wait."""

import errno
import os
from collections.abc import Callable, Iterable

from agentuser.linux import files, inotify
from agentuser.linux.inotify import IN_ATTRIB, IN_CREATE, IN_DELETE, IN_ISDIR, IN_MOVED_FROM, IN_MOVED_TO
from agentuser.model import names
from agentuser.model.lists import Lists
from agentuser.protect import protection
from agentuser.tree import survey

MAX_NAMES = 32 << 20  # characters, in the paths of all folders that are watched or wait for it

_GIT_SIGNS = frozenset({"HEAD", "refs", "objects", "commondir"})
_SEQUENCES = ("/rebase-merge", "/rebase-apply", "/sequencer")


class Batch:
    """What has changed, for the watcher."""

    def __init__(self) -> None:
        self.folders: set[str] = set()
        self.deep: set[str] = set()  # new or moved
        self.urgent: set[str] = set()  # may need a mount
        self.lost = False  # not all is known, so the trees need a survey
        self.in_sequence = False  # git is replaying commits, and would take a new ctime for an edit

    def __bool__(self) -> bool:
        return bool(self.folders or self.deep or self.urgent or self.lost)

    def bound(self) -> None:
        if max(len(self.folders), len(self.deep), len(self.urgent)) > survey.MAX_CHANGED:
            self.folders, self.deep, self.urgent, self.lost = set(), set(), set(), True


class FileEvents:
    """The service has the owner's effective uid, so its watches count against the owner's limit alone."""

    def __init__(self, lists: Lists, on_limit: Callable[[], object]) -> None:
        self.lists = lists
        self.on_limit = on_limit
        self.queue: int | None = None  # None once the kernel's limit is reached: then scans are repeated
        self.batch = Batch()
        self.suspect: set[str] = set()  # paths that may be protected
        self.blocked: set[str] = set()  # folders that could not be listed
        self.unwatched: set[str] = set()  # folders whose paths are too long for what they hold
        self.named: set[str] = set()  # protected because a setting points there
        self.size = 0  # counts against MAX_NAMES
        self.waiting: list[tuple[str, bool]] = []  # folders to scan, and whether each lies in a protected one
        self._roots: set[str] = set()
        self._watches: dict[int, tuple[str, bool]] = {}
        try:
            self.queue = inotify.start()
        except OSError:
            on_limit()

    def follow(self, roots: Iterable[str], named: set[str]) -> None:
        before, self._roots = self._roots, set(roots)
        fresh, self.named = named - self.named, named
        for path in self._roots - before:
            self._scan_later(path, False)
            self.batch.lost = True
        for path in fresh if before else ():
            self._scan_later(path, True)

    def give_up(self) -> None:
        """On the folders that wait for a scan."""
        self.size -= sum(len(path) for path, _ in self.waiting)
        self.waiting.clear()

    def rescan(self) -> None:
        self.give_up()
        for root in self._roots:
            self._scan_later(root, False)
        self.batch.lost = True

    def hear(self) -> None:
        heard: dict[tuple[int, bytes], int] = {}
        for number, mask, name in inotify.events(self.queue) if self.queue is not None else ():
            heard[number, name] = heard.get((number, name), 0) | mask
        for (number, name), mask in heard.items():
            if mask & inotify.IN_Q_OVERFLOW:
                self.rescan()
            elif number in self._watches:
                if name:
                    self._note(*self._watches[number], os.fsdecode(name), mask)
                elif self._watches[number][0] in self._roots:
                    self.batch.folders.add(self._watches[number][0])
        for (number, _), mask in heard.items():
            if mask & inotify.IN_IGNORED and number in self._watches:
                self.size -= len(self._watches.pop(number)[0])

    def scan(self) -> None:
        """One waiting folder, the newest first: a large tree must not hold up a small one that came later."""
        path, inside = self.waiting.pop()
        self.size -= len(path)
        try:
            fd = files.open_exact(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            if isinstance(error, PermissionError) and path not in self.blocked:
                self.block(path)
                self.suspect.add(path)
            return
        try:
            inside = inside or self._is_protected(path)
            self._watch(fd, path, inside)
            with os.scandir(fd) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        self._scan_later(f"{path}/{entry.name}", inside)
                    elif inside or self._may_be_protected(path, entry.name):
                        self._suspect(f"{path}/{entry.name}")
        except OSError:
            self.batch.folders.add(path)
        finally:
            os.close(fd)

    def block(self, path: str) -> None:
        if path not in self.blocked:
            self.blocked.add(path)
            self.size += len(path)

    def _note(self, folder: str, inside: bool, name: str, mask: int) -> None:
        path, batch = f"{folder}/{name}", self.batch
        batch.folders.add(folder)
        batch.in_sequence = batch.in_sequence or folder.endswith(_SEQUENCES)
        if name in _GIT_SIGNS and mask & (IN_CREATE | IN_MOVED_TO):  # it may have become a git folder
            self.suspect.update(f"{folder}/{setting}" for setting in self.lists.git)
            self._scan_later(f"{folder}/hooks", False)
        if mask & IN_ISDIR:
            was_blocked = path in self.blocked
            if was_blocked and mask & (IN_ATTRIB | IN_DELETE | IN_MOVED_FROM):
                self.blocked.remove(path)
                self.size -= len(path)
            if mask & (IN_CREATE | IN_MOVED_TO) or (was_blocked and mask & IN_ATTRIB):
                batch.deep.add(path)
                self._scan_later(path, inside)
        elif inside or self._may_be_protected(folder, name):
            self._suspect(path)
            batch.urgent.add(path)
        elif self.lists.may_match(name) and self._may_be_secret(path) and not self._is_vendored(folder):
            batch.urgent.add(path)

    def _may_be_secret(self, path: str) -> bool:
        return self.lists.is_secret(path, False) or self.lists.may_hold_token(path)

    def _suspect(self, path: str) -> None:
        if not path.endswith(protection.INERT):
            if len(self.suspect) < survey.MAX_CHANGED:
                self.suspect.add(path)
            else:
                self.suspect.add(names.parent(path) + "/")

    def _may_be_protected(self, folder: str, name: str) -> bool:
        lists = self.lists
        if name.lower() in lists.git or name.lower() == ".git":
            return True
        if self.named and any(names.inside(path, f"{folder}/{name}") for path in self.named):
            return True
        if not lists.may_match(name) or self._is_vendored(folder):
            return False
        return lists.protected.match(f"{folder}/{name}") or lists.leading.match(f"{folder}/{name}")

    def _is_vendored(self, folder: str) -> bool:
        root = next((root for root in self._roots if names.inside(folder, root)), "")
        return not self.lists.vendored.isdisjoint(folder[len(names.parent(root)) :].split("/"))

    def _is_protected(self, folder: str) -> bool:
        above, _, name = folder.rpartition("/")
        if folder in self.named or (self.lists.may_match(name) and self.lists.protected.match(folder)):
            return True
        return name.lower() in self.lists.git and (
            above.lower().endswith("/.git") or any(os.path.lexists(f"{above}/{sign}") for sign in _GIT_SIGNS)
        )

    def _scan_later(self, path: str, inside: bool) -> None:
        if len(path) < survey.MAX_PATH:
            self.waiting.append((path, inside))
            self.size += len(path)
        elif path not in self.unwatched:
            self.unwatched.add(path)
            self.batch.deep.add(path)
            self.size += len(path)

    def _watch(self, fd: int, path: str, inside: bool) -> None:
        if self.queue is None:
            return
        try:
            number = inotify.watch(self.queue, fd)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                os.close(self.queue)  # the owner's editor needs watches too
                self.size -= sum(len(watched) for watched, _ in self._watches.values())
                self.queue, self._watches = None, {}
                self.on_limit()
            return
        self.size += len(path) - len(self._watches.get(number, ("",))[0])
        self._watches[number] = path, inside
