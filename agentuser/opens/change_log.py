"""The way that events about changed files take from the kernel to a session's recorder.

The kernel gives an event's pid as its reader's PID namespace has it. So the open checker, which is inside
the session's, reads them: there a pid of 0 means that the change came from outside. It appends them to a file
in memory. That never makes it wait, and outlasts it when it is killed with its session.
"""

import mmap
import os
import select
from contextlib import suppress
from typing import NamedTuple

_BATCH = 64 << 10
_MAX_BATCHES = 16  # between two looks at the opens that wait
_MAX_BACKLOG = 128 << 20
_PASSES, _LOST = 0, 8  # the offsets of two numbers in `state`


class ChangeLog(NamedTuple):
    group: int  # of fanotify, with marks on the folders of the session's checkpoints
    events: int
    state: int
    bell: int  # an eventfd, readable when there are new events

    @classmethod
    def on(cls, group: int) -> "ChangeLog":
        with open(os.memfd_create("changes"), "rb", 0) as file:
            events = os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDWR | os.O_APPEND)
        return cls(group, events, os.memfd_create("passes"), os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC))

    def pass_on(self) -> bool:
        """For the checker. Returns whether the kernel has no more."""
        self._set(_PASSES, passes := self.passes() | 1)
        for _ in range(_MAX_BATCHES):
            try:
                self.add(os.read(self.group, _BATCH))
            except BlockingIOError:
                self._set(_PASSES, passes + 1)
                return True
        return False

    def add(self, events: bytes) -> None:
        with suppress(OSError):
            is_behind = os.fstat(self.events).st_blocks * 512 > _MAX_BACKLOG
            if not (is_behind or self.has_lost()) and os.write(self.events, events) == len(events):
                return os.eventfd_write(self.bell, 1)
        self._set(_LOST, 1)

    def passes(self) -> int:
        """It grows when the checker begins to read, and again when it has passed on all that there was."""
        return self._get(_PASSES)

    def has_caught_up(self, since: int) -> bool:
        """Whether the log has all that happened before `passes` gave that number."""
        waiting = select.poll()
        waiting.register(self.group, select.POLLIN)
        is_idle, passes = not waiting.poll(0), self.passes()
        return (is_idle and not passes % 2) or passes >= since + 2 + since % 2

    def has_lost(self) -> bool:
        """Whether the log has ended early, because its reader had fallen too far behind."""
        return bool(self._get(_LOST))

    def forget(self, end: int) -> None:
        """Give back the memory of the events before that offset."""
        with mmap.mmap(self.events, end) as old:
            old.madvise(mmap.MADV_REMOVE, 0, end - end % mmap.PAGESIZE)

    def _get(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.state, 8, offset), "little")

    def _set(self, offset: int, number: int) -> None:
        os.pwrite(self.state, number.to_bytes(8, "little"), offset)
