"""Hearing which names change in the granted trees while a session runs, and which of them cannot wait."""

import errno
import os
import stat
from collections.abc import Callable, Iterable

from agentuser.git import repository
from agentuser.linux import files, inotify, opening
from agentuser.linux.inotify import (
    IN_ATTRIB,
    IN_CLOSE_WRITE,
    IN_CREATE,
    IN_DELETE,
    IN_ISDIR,
    IN_MOVED_FROM,
    IN_MOVED_TO,
)
from agentuser.model import names
from agentuser.protect.protection import INERT
from agentuser.tree import classify, survey
from agentuser.tree.classify import ORDINARY, Classifier, PathKind

MAX_NAMES = 32 << 20  # characters, in the paths of all folders that are watched or wait for it

_SEQUENCES = ("rebase-merge", "rebase-apply", "sequencer")


class HeardChanges:
    """What has changed, for the watcher."""

    def __init__(self) -> None:
        self.folders: set[str] = set()
        self.deep: set[str] = set()  # new or moved
        self.urgent: set[str] = set()  # may need a mount
        self.lost = False  # not all is known, so the trees need a survey

    def __bool__(self) -> bool:
        return bool(self.folders or self.deep or self.urgent or self.lost)

    def bound(self) -> None:
        if max(len(self.folders), len(self.deep), len(self.urgent)) > survey.MAX_CHANGED:
            self.clear()
            self.lost = True

    def clear(self) -> None:
        self.folders, self.deep, self.urgent, self.lost = set(), set(), set(), False


class FileEvents:
    """The service has the owner's effective uid, so its watches count against the owner's limit alone."""

    def __init__(self, classifier: Classifier, on_limit: Callable[[], object]) -> None:
        self.classifier = classifier
        self.on_limit = on_limit
        self.queue: int | None = None  # None once the kernel's limit is reached: then scans are repeated
        self.changed = HeardChanges()
        self.by_owner = (
            HeardChanges()
        )  # where the owner has added something, for which the agent may be waiting
        self.in_sequence = False  # git is replaying commits, and would take a new ctime for an edit
        self.suspect: set[str] = set()  # paths that may be protected; with a final slash, all in that folder
        self.blocked: set[str] = set()  # folders that could not be listed
        self.unwatched: set[str] = set()  # folders whose paths are too long for what they hold
        self.size = 0  # counts against MAX_NAMES
        self.waiting: list[tuple[str, PathKind]] = []  # folders to scan, each with its parent's kind
        self._roots: set[str] = set()
        self._watches: dict[int, tuple[str, PathKind]] = {}
        try:
            self.queue = inotify.start()
        except OSError:
            on_limit()

    def follow(self, roots: Iterable[str], named: set[str]) -> None:
        before, self._roots = self._roots, set(roots)
        fresh, self.classifier = named - self.classifier.named, self.classifier.with_named(named)
        for path in self._roots - before:
            self._scan_later(path, classify.above(path))
            self.changed.lost = True
        for path in fresh if before else ():
            self._scan_later(path, ORDINARY)

    def give_up(self) -> None:
        """Drop the folders that wait for a scan."""
        self.size -= sum(len(path) for path, _ in self.waiting)
        self.waiting.clear()

    def rescan(self) -> None:
        self.give_up()
        for root in self._roots:
            self._scan_later(root, classify.above(root))
        self.changed.lost = True

    def hear(self) -> None:
        heard: dict[tuple[int, bytes], int] = {}
        for number, mask, name in inotify.events(self.queue) if self.queue is not None else ():
            heard[number, name] = heard.get((number, name), 0) | mask
        for (number, name), mask in heard.items():
            if mask & inotify.IN_Q_OVERFLOW:
                self.rescan()
            elif number in self._watches:
                if name:
                    self._note(number, os.fsdecode(name), mask)
                elif self._watches[number][0] in self._roots:
                    self.changed.folders.add(self._watches[number][0])
        for (number, _), mask in heard.items():
            if mask & inotify.IN_IGNORED and number in self._watches:
                self.size -= len(self._watches.pop(number)[0])

    def scan(self) -> None:
        """One waiting folder, the newest first: a large tree must not hold up a small one that came later."""
        path, parent = self.waiting.pop()
        self.size -= len(path)
        try:
            fd = files.open_exact(path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            if isinstance(error, PermissionError) and path not in self.blocked:
                self.block(path)
                self.suspect.add(path)
            return
        try:
            number, has = self._watch(fd), repository.entries_of(fd)
            kind = self.classifier.classify(path, stat.S_IFDIR, parent, has)
            # One sign of a git folder is enough here: the others may come at any moment.
            kind = kind._replace(git_folder=kind.git_folder or any(map(has, repository.SIGNS)))
            if number is not None:
                self.size += len(path) - len(self._watches.get(number, ("",))[0])
                self._watches[number] = path, kind
            with os.scandir(fd) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        self._scan_later(f"{path}/{entry.name}", kind)
                    elif self._may_be_protected(path, kind, entry.name):
                        self._suspect(f"{path}/{entry.name}")
        except OSError:
            self.changed.folders.add(path)
        finally:
            os.close(fd)

    def block(self, path: str) -> None:
        if path not in self.blocked:
            self.blocked.add(path)
            self.size += len(path)

    def _note(self, number: int, name: str, mask: int) -> None:
        folder, kind = self._watches[number]
        path, changed = f"{folder}/{name}", self.changed
        is_owners = not kind.in_git and mask & (IN_CREATE | IN_MOVED_TO | IN_CLOSE_WRITE) and _is_owners(path)
        if is_owners:
            self.by_owner.folders.add(folder)
        else:
            changed.folders.add(folder)
        self.in_sequence |= kind.in_git and (name in _SEQUENCES or folder.endswith(_SEQUENCES))
        if name in repository.SIGNS and mask & (IN_CREATE | IN_MOVED_TO):  # it may have become a git folder
            self._watches[number] = folder, (kind := kind._replace(git_folder=True))
            self.suspect.update(f"{folder}/{setting}" for setting in self.classifier.lists.git)
            self._scan_later(f"{folder}/hooks", kind)
        if mask & IN_ISDIR:
            was_blocked = path in self.blocked
            if was_blocked and mask & (IN_ATTRIB | IN_DELETE | IN_MOVED_FROM):
                self.blocked.remove(path)
                self.size -= len(path)
            if mask & (IN_CREATE | IN_MOVED_TO) or (was_blocked and mask & IN_ATTRIB):
                (self.by_owner if is_owners else changed).deep.add(path)
                self._scan_later(path, kind)
        elif self._may_be_protected(folder, kind, name):
            self._suspect(path)
            changed.urgent.add(path)
        elif self.classifier.may_matter(kind, name):
            as_file = self.classifier.classify(path, stat.S_IFREG, kind)
            if as_file.secret or as_file.settings:
                changed.urgent.add(path)

    def _may_be_protected(self, folder: str, kind: PathKind, name: str) -> bool:
        """An event does not say whether the name is a symlink's, which is protected in more places."""
        classifier = self.classifier
        return (
            classifier.may_matter(kind, name)
            and classifier.classify(f"{folder}/{name}", stat.S_IFLNK, kind).protected
        )

    def _suspect(self, path: str) -> None:
        if not path.endswith(INERT):
            self.suspect.add(path if len(self.suspect) < survey.MAX_CHANGED else names.parent(path) + "/")

    def _scan_later(self, path: str, parent: PathKind) -> None:
        if len(path) < survey.MAX_PATH:
            self.waiting.append((path, parent))
            self.size += len(path)
        elif path not in self.unwatched:
            self.unwatched.add(path)
            self.changed.deep.add(path)
            self.size += len(path)

    def _watch(self, fd: int) -> int | None:
        if self.queue is None:
            return None
        try:
            return inotify.watch(self.queue, fd)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.ENOMEM):
                os.close(self.queue)  # the owner's editor needs watches too
                self.size -= sum(len(watched) for watched, _ in self._watches.values())
                self.queue, self._watches = None, {}
                self.on_limit()
            return None


def _is_owners(path: str) -> bool:
    """It decides only how soon the watcher hears of the path."""
    found = opening.lstat(path)
    return found is not None and found.st_uid == os.geteuid()
