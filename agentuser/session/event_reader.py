"""The sentry: a child of the watcher that withholds protected files as they appear.

It waits for no tree's lock and changes no other file, so neither a long walk nor a busy agent holds it up.
All else that it hears goes to the watcher, which asks for a batch whenever it is ready for one.
"""

import marshal
import os
import select
import socket
import time
from collections import deque

from agentuser.context import Context
from agentuser.grants.trees import Trees
from agentuser.linux import opening, process
from agentuser.model import budget, guards, names
from agentuser.model.records import Agent
from agentuser.protect.file_events import MAX_NAMES, Batch, FileEvents
from agentuser.running import control
from agentuser.store import grants
from agentuser.tree import survey

WANT_BATCH, GRANTS_CHANGED = b"?", b"!"

# A file is armed for a moment each time that an agent puts it in place. These many are too many.
MAX_ARMED_PATH, MAX_ARMED, ARMED_WINDOW = 20, 300, 30.0

_GATHER = 0.01  # seconds between looks, on average; git has then finished the file that it was writing
_SLICE = 0.02  # of scanning, between two reads of the events
_QUIET = 0.3  # lets a burst of changes share one walk
_LONGEST, _LONGEST_IN_SEQUENCE = 1.5, 10.0  # that a batch waits for quiet
_POLL = 2.0  # between scans, when the kernel has no watches left
_MAX_BEHIND = 60.0
_AT_LIMIT = (
    "the kernel's limit on file watches is reached, so new files reach you more slowly",
    "raise fs.inotify.max_user_watches or fs.inotify.max_user_instances",
)


class EventReader:
    def __init__(self, ctx: Context, agent: Agent, watcher: socket.socket) -> None:
        self.ctx, self.agent, self.watcher = ctx, agent, watcher
        self.trees = Trees(ctx)
        self.changes = FileEvents(self.trees.lists(), lambda: ctx.notice(*_AT_LIMIT))
        self.roots: list[str] = []
        self.is_wanted = False
        self.first_event = self.last_event = 0.0  # of the batch
        self.caught_up = 0.0  # when no folder last waited for a scan
        self.next_poll = time.monotonic() + _POLL
        self.armed: deque[tuple[float, int, str]] = deque()
        self.shut: dict[str, int] = {}

    def run(self) -> None:
        """Until the watcher hangs up."""
        process.set_name("agentuser-event")
        self.ctx.store.stop_syncing()
        changes = self.changes
        self._follow_grants()
        while self._wait():
            changes.hear()
            began = time.monotonic()
            while changes.waiting and time.monotonic() < began + _SLICE and changes.size <= MAX_NAMES:
                changes.scan()
            reopened = self._reopened()
            if changes.suspect:
                self._look(reopened)
            self._check_limits()
            self._poll()
            self._pass_on()

    def _wait(self) -> bool:
        changes, events = self.changes, select.poll()
        events.register(self.watcher, select.POLLIN)
        if changes.queue is not None:
            events.register(changes.queue, select.POLLIN)
        is_polling = changes.queue is None or changes.unwatched
        idle = 50 if changes.batch or self.shut else 500 if is_polling else None
        ready = dict(events.poll(0 if changes.waiting else _GATHER * 1000 if changes.suspect else idle))
        if changes.queue in ready:
            self.last_event = time.monotonic()
            # At a moment that an agent cannot foresee, or it could take its file away just in time.
            time.sleep(0 if changes.waiting else _GATHER * os.urandom(1)[0] / 128)
        if self.watcher.fileno() in ready:
            if not (said := self.watcher.recv(4096)):
                return False
            self.is_wanted = self.is_wanted or WANT_BATCH in said
            self._follow_grants()
        return True

    def _follow_grants(self) -> None:
        trees = self.trees
        trees.read_state()
        self.roots = trees.roots(r for r in trees.rows if r.agent == self.agent.uid and r.state == "live")
        named = grants.guarded_paths(self.ctx.store, self.agent.uid, guards.NAMED)
        self.changes.follow(self.roots, named)

    def _reopened(self) -> set[str]:
        """A chmod through a hard link raises no event at the first name."""
        found = set()
        for path, ctime in list(self.shut.items()):
            if path in self.changes.suspect or (now := opening.lstat(path)) is None:
                del self.shut[path]
            elif now.st_ctime_ns != ctime:
                del self.shut[path]
                found.add(path)
        self.changes.suspect |= found
        return found

    def _look(self, reopened: set[str]) -> None:
        suspect, self.changes.suspect = self.changes.suspect, set()
        now, counted = time.monotonic(), {(self.agent.uid, path) for path in reopened}
        for root in self.roots:
            if paths := {path for path in suspect if names.inside(path, root)}:
                whole = frozenset(path[:-1] for path in paths if path.endswith("/"))
                alone = frozenset(path for path in paths if not path.endswith("/"))
                tally = self.trees.hurry(root, survey.Focus(whole, alone=alone), self.agent.uid)
                counted.update(tally.armed)
                self.changes.suspect |= tally.again
                self.shut |= tally.shut
                for path in tally.private:
                    self.changes.block(path)
        for agent, path in counted:
            self.armed.append((now, agent, path))
        while self.armed and self.armed[0][0] < now - ARMED_WINDOW:
            self.armed.popleft()
        for agent in {agent for agent, _ in counted}:
            self._check_forcing(agent, next(path for uid, path in counted if uid == agent))

    def _check_forcing(self, agent: int, latest: str) -> None:
        """Many files at once, as in a clone, count as one: what matters is for how long any is armed."""
        theirs = [(moment, path) for moment, uid, path in self.armed if uid == agent]
        again = sum(path == latest for _, path in theirs)
        if again >= MAX_ARMED_PATH or len({moment for moment, _ in theirs}) >= MAX_ARMED:
            self.armed.clear()
            control.halt(
                self.ctx, agent, f"it kept putting {budget.shorten(latest)} in place, which would run as you"
            )

    def _check_limits(self) -> None:
        now, changes = time.monotonic(), self.changes
        if not changes.waiting:
            self.caught_up = now
        is_behind = changes.queue is not None and self.caught_up and now > self.caught_up + _MAX_BEHIND
        if changes.size > MAX_NAMES or is_behind:
            control.halt(self.ctx, self.agent.uid, "its grants have more folders than can be watched")
            changes.give_up()
        if sum(map(budget.weight, self.shut)) > budget.MAX_GUARDS:
            control.halt(self.ctx, self.agent.uid, "it made more git configs than can be watched")
            self.shut.clear()

    def _poll(self) -> None:
        now, changes = time.monotonic(), self.changes
        if changes.waiting:
            self.next_poll = now + _POLL
        elif now >= self.next_poll:
            self.next_poll = now + _POLL
            changes.batch.deep |= changes.unwatched
            if changes.queue is None:
                changes.rescan()

    def _pass_on(self) -> None:
        """The watcher is reading by now, so sending cannot block for long."""
        batch, now = self.changes.batch, time.monotonic()
        batch.bound()
        self.first_event = (self.first_event or now) if batch else 0.0
        if not (batch and self.is_wanted):
            return
        longest = _LONGEST_IN_SEQUENCE if batch.in_sequence else _LONGEST
        is_due = now >= self.last_event + _QUIET or now >= self.first_event + longest
        if is_due and not (batch.lost and self.changes.waiting):  # a survey must come after the watches
            self.changes.batch, self.first_event = Batch(), 0.0
        elif batch.urgent:
            batch, whole = Batch(), batch
            batch.urgent, whole.urgent = whole.urgent, set()
        else:
            return
        raw = marshal.dumps(vars(batch))
        self.watcher.sendall(len(raw).to_bytes(4, "big") + raw)
        self.is_wanted = False


def receive(sentry: socket.socket) -> Batch | None:
    """None if the sentry has gone."""
    size = int.from_bytes(sentry.recv(4, socket.MSG_WAITALL), "big")
    if not size or len(raw := sentry.recv(size, socket.MSG_WAITALL)) < size:
        return None
    batch = Batch()
    vars(batch).update(marshal.loads(raw))
    return batch
