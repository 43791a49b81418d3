"""Answering a session's opens.

The kernel asks only after the ACL has allowed an open. So this closes what "other" bits would leave open to
the agent: a secret of the owner's that came after the last walk, and has no cover yet.
"""

import enum
import errno
import os
import time
from contextlib import suppress
from typing import TypeVar

from agentuser.linux import fanotify, fanotify_events, inodes, leases
from agentuser.linux.fanotify import FAN_MARK_EVICTABLE, FAN_MARK_IGNORED_MASK, FAN_ONDIR, FAN_OPEN_PERM
from agentuser.linux.loop import now
from agentuser.model import acl
from agentuser.model.rights import R, W
from agentuser.opens.places import GrantedPlace, GrantedPlaces
from agentuser.opens.record import OpenRecord
from agentuser.protocol.opens import CheckerStart, OpenRules, RecordIncomplete
from agentuser.protocol.wire import Channel
from agentuser.tree import classify
from agentuser.tree.renames import RenameLog
from agentuser.tree.survey import NEW, QUIET

_LONGEST = 3.0  # seconds that an open waits for the watcher to give a file its entry
_STEP = 10  # milliseconds between looks at the opens that wait
_MAX_REMEMBERED = 100_000  # inodes of each kind; and marks, where the kernel cannot drop them by itself
_DELETED = b" (deleted)"

T = TypeVar("T")


class OpenAnswer(enum.Enum):
    DENY = enum.auto()
    WAIT = enum.auto()
    ALLOW_ONCE = enum.auto()
    ALLOW = enum.auto()  # until the file is next written


class OpenChecker:
    def __init__(
        self, start: CheckerStart, supervisor: Channel, opens: int, renames: int, files: list[int]
    ) -> None:
        self._start, self._opens, self._renames = start, opens, renames
        self._places = GrantedPlaces(start)
        self._log = RenameLog(files[0], start.began)
        self._record = OpenRecord(
            files[1] if files[1:] else None, lambda: supervisor.tell(RecordIncomplete())
        )
        self._made: set[str] = set()  # the identities of the agent's own secrets, as walks have found them
        self._made_here: dict[str, None] = {}  # and of those that we have seen it make
        self._folder_renamed = 0.0  # when the session last renamed any
        self._waiting: list[tuple[int, float]] = []  # each descriptor, and since when
        self._next_look = 0.0
        self._quiet_since: dict[str, float] = {}
        self._mark_flags, self._marks_left = FAN_MARK_IGNORED_MASK | FAN_MARK_EVICTABLE, _MAX_REMEMBERED
        self._own_fds = os.open("/proc/self/fd", os.O_PATH)

    def follow(self, rules: OpenRules) -> None:
        self._places.follow(rules)
        self._made = set(rules.made.values())

    def patience(self) -> int | None:
        """How many milliseconds may pass until `look_again`."""
        return _STEP if self._waiting else None

    def hear_renames(self) -> None:
        while events := list(fanotify_events.read(self._renames, 1 << 16)):
            sessions = [event for event in events if event.pid]
            self._log.add(sessions)
            if any(event.mask & FAN_ONDIR for event in sessions):
                self._folder_renamed = time.time()

    def hear_opens(self) -> None:
        for event in fanotify_events.read(self._opens):
            if event.fd >= 0:
                self._answer(event.fd, None)

    def look_again(self) -> None:
        if self._waiting and now() >= self._next_look:
            waiting, self._waiting = self._waiting, []
            for fd, since in waiting:
                self._answer(fd, since)
            self._next_look = now() + _STEP / 2000

    def _answer(self, fd: int, since: float | None) -> None:
        try:
            answer = self._decide(fd, 0.0 if since is None else now() - since)
        except OSError:
            answer = OpenAnswer.DENY
        if answer is OpenAnswer.WAIT:
            self._waiting.append((fd, now() if since is None else since))
            return
        fanotify_events.answer(self._opens, fd, answer is not OpenAnswer.DENY)
        if answer is OpenAnswer.ALLOW:
            self._stop_asking(fd)
        os.close(fd)

    def _decide(self, fd: int, waited: float) -> OpenAnswer:
        try:
            path = os.readlink(b"%d" % fd, dir_fd=self._own_fds)
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            path = b""
        found = os.fstat(fd)
        path = path if found.st_nlink else path.removesuffix(_DELETED)
        place = self._places.of_file(os.fsdecode(path))
        if found.st_uid == self._start.agent:
            if place.kind.secret or place.kind.settings or place.kind.in_secret or not found.st_mode & 0o077:
                _remember(self._made_here, inodes.identity(fd), None)  # it may be handed back at any moment
            if place.grant and place.grant.is_draft:  # all of a draft shows as the agent's
                self._record.add(path)
            return OpenAnswer.ALLOW if found.st_size else OpenAnswer.ALLOW_ONCE
        if self._is_closed(fd, path, place):
            return OpenAnswer.DENY
        if found.st_ctime >= self._start.began - NEW and (held := self._hold(fd, path, found, place, waited)):
            return held
        if place.grant:
            self._record.add(path)
        return OpenAnswer.ALLOW_ONCE if place.kind.settings or place.kind.git_config else OpenAnswer.ALLOW

    def _is_closed(self, fd: int, path: bytes, place: GrantedPlace) -> bool:
        grant, kind = place
        if grant is None:  # its mount has been taken away, or its path is too long to know
            return kind.secret or not self._has_entry(fd)
        if not grant.rights:
            return True
        if kind.git_config:
            is_owners = self._places.is_owners_repository(os.fsdecode(path).rpartition("/")[0])
            return (is_owners or not (self._has_entry(fd) or grant.include_private)) and _holds_credential(fd)
        if grant.include_private or not (kind.secret or kind.in_secret or kind.settings):
            return False
        identity = inodes.identity(fd)
        if (identity in self._made or identity in self._made_here) and self._has_entry(fd):
            return False
        return kind.secret or kind.in_secret or _holds_credential(fd)

    def _hold(
        self, fd: int, path: bytes, found: os.stat_result, place: GrantedPlace, waited: float
    ) -> OpenAnswer | None:
        """For a file that has changed during the session, and whose present name is ordinary."""
        if place.grant and place.grant.include_private:
            return None
        number, born_ns = inodes.born(fd)
        born, moment = born_ns / 1e9 or found.st_ctime, time.time()
        if born <= moment < born + NEW and waited < NEW and not self._is_quiet(fd, f"{number}:{born_ns}"):
            return OpenAnswer.WAIT
        gets_entry = found.st_uid == self._start.owner and found.st_nlink <= 1
        if not (place.grant and place.grant.rights & W and gets_entry) or self._has_entry(fd):
            return None
        if os.fstatvfs(fd).f_flag & os.ST_RDONLY:  # a protected path, which cannot be renamed
            return None
        # No walk has checked this name yet, and the agent may have chosen it. See `tree/renames.py`.
        if not found.st_nlink and path not in self._record:
            return OpenAnswer.DENY
        if found.st_ctime != found.st_mtime and moment < found.st_ctime + QUIET and waited < NEW:
            return OpenAnswer.WAIT  # a rename shows before its event comes
        self.hear_renames()
        if self._log.renamed_at(fd, found.st_ctime) or born <= self._log.known_since():
            return OpenAnswer.DENY
        if born <= self._folder_renamed:  # only the watcher can tell whether it was a folder above this file
            return OpenAnswer.WAIT if waited < _LONGEST else OpenAnswer.DENY
        return None

    def _is_quiet(self, fd: int, identity: str) -> bool:
        if not leases.has_no_writer(fd):
            self._quiet_since.pop(identity, None)
            return False
        if identity not in self._quiet_since:
            _remember(self._quiet_since, identity, now())
        return now() >= self._quiet_since[identity] + QUIET

    def _has_entry(self, fd: int) -> bool:
        with suppress(OSError):
            entries = dict(acl.decode(os.getxattr(fd, acl.ACCESS)).users)
            return bool(entries.get(self._start.agent, 0) & R)
        return False

    def _stop_asking(self, fd: int) -> None:
        """The kernel takes the mark off at the next write. It refuses one on a file that we cannot read."""
        if self._marks_left:
            try:
                fanotify.mark(self._opens, self._mark_flags, FAN_OPEN_PERM, fd)
            except OSError as error:
                if error.errno == errno.EINVAL:  # before Linux 5.19, each mark keeps its inode in memory
                    self._mark_flags = FAN_MARK_IGNORED_MASK
            self._marks_left -= not self._mark_flags & FAN_MARK_EVICTABLE


def _holds_credential(fd: int) -> bool:
    return classify.holds_credential(os.pread(fd, classify.MAX_SEARCHED + 1, 0))


def _remember(known: dict[str, T], key: str, value: T) -> None:
    if len(known) >= _MAX_REMEMBERED:
        known.clear()
    known[key] = value
