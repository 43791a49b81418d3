"""The recorder's loop. It hears who changes what, and stores a file's version as soon as it has settled.

So the owner's edit and the agent's stay apart, and a step costs only its own files. It takes no lock on the
store, and nothing that takes access away waits for it.
"""

import os
import select
import time
from contextlib import suppress

from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.copies.history.journal import HANDBACK, INSIDE, OUTSIDE, UNKNOWN
from agentuser.copies.marks import Marks
from agentuser.copies.recording.versions import Versions
from agentuser.copies.store.closed import AgentAccess, ClosedFiles
from agentuser.copies.store.tree_paths import upwards
from agentuser.linux import fanotify_events as events
from agentuser.linux.loop import now
from agentuser.model import names, view
from agentuser.model.records import Agent, SessionRecord
from agentuser.protocol.recorder import (
    AddCheckpoint,
    NoteAuthors,
    Recorded,
    RecorderOrder,
    SaveVersions,
    Seal,
    SessionOver,
)
from agentuser.protocol.wire import Channel
from agentuser.store import copies, grants
from agentuser.store.copies import Checkpoint

_QUIET, _LONGEST = 0.05, 0.25  # seconds that a record waits for the next change, and in all
_READING, _FORCED_READING = 0.2, 10.0  # for one record. What is left is stored later
_CATCH_UP = 0.5  # for the open checker to pass on what has happened
_RETRY = 1.0  # at most, between looks at what could not be stored
_BURST, _RATE = 200, 2  # so many records at once, and then so many a second
_BATCH = 1 << 20  # bytes of events


class _RecordersContext(Context):
    """Its notices go with the answer to an order."""

    notices: list[tuple[str, str]]

    def notice(self, text: str, hint: str = "") -> None:
        self.notices.append((text, hint))


class StepRecorder:
    """`wanted` is as for `checkpoints.take`."""

    def __init__(
        self,
        parent: Context,
        agent: Agent,
        session: SessionRecord,
        marks: Marks,
        wanted: bool | None,
        supervisor: Channel,
    ) -> None:
        self._ctx = _RecordersContext(
            parent.caller_info, parent.monitor, None
        )  # it asks the monitor for nothing
        self._ctx.notices = []
        self._agent, self._session, self._marks, self._wanted = agent, session, marks, wanted
        self._supervisor, self._orders = supervisor, select.poll()
        self._orders.register(supervisor, select.POLLIN)
        self._trees: list[Versions] = []
        self._follow(0, self._access())
        self._heard = 0  # the offset in the log
        self._first = self._last = 0.0  # on the boot clock, of the changes that the next record is to have
        self._inside = self._last_inside = 0.0  # and on the wall clock, of the session's among them
        self._not_before, self._next_try, self._delay = 0.0, 0.0, _QUIET
        self._is_over = False

    def run(self) -> None:
        """Until the supervisor hangs up."""
        waiting = select.poll()
        for fd in (self._supervisor.fileno(), *([self._marks.log.bell] if self._marks.log else [])):
            waiting.register(fd, select.POLLIN)
        while True:
            due = self._due()
            ready = dict(waiting.poll(None if due is None else max(due - now(), 0) * 1000))
            self._hear()
            if self._supervisor.fileno() in ready:
                if (order := self._supervisor.receive(RecorderOrder)) is None:
                    return self._record(0)
                askers = [Channel.on(fd) for fd in self._supervisor.take_fds()]
                (askers[0] if askers else self._supervisor).tell(self._obey(order))
                for asker in askers:
                    asker.close()
            elif (due := self._due()) is not None and due <= now():
                self._record(_READING)

    def _due(self) -> float | None:
        if self._is_over:
            return None
        if self._first:
            return max(min(self._last + _QUIET, self._first + _LONGEST), self._not_before)
        is_waiting = any(tree.authors.unstored or tree.authors.shut for tree in self._trees)
        return max(self._next_try, self._not_before) if is_waiting else None

    def _obey(self, order: RecorderOrder) -> Recorded:
        was_over = self._is_over
        match order:
            case AddCheckpoint():
                self._add_checkpoint(order)
            case SaveVersions():
                time.sleep(_QUIET)  # a file that has only just changed is not stored
                self._catch_up()
                self._record(_FORCED_READING)
            case SessionOver() | NoteAuthors():
                if isinstance(order, SessionOver):
                    self._is_over = True
                    self._hear_rest(order.is_settled)
                elif not self._catch_up():
                    return Recorded({})
                for tree in self._trees:
                    if not (was_over or self._has_events(tree)):
                        tree.authors.go_by_ownership()
                self._record(0)
        seals = {
            tree.authors.marked.row.root: Seal(
                tree.journal.count, "events" if self._has_events(tree) else "ownership"
            )
            for tree in self._trees
            if tree.is_whole and not (self._marks.log and self._marks.log.has_lost())
        }
        notices, self._ctx.notices = self._ctx.notices, []
        return Recorded(seals, notices)

    def _has_events(self, tree: Versions) -> bool:
        return self._marks.log is not None and tree.authors.marked.is_whole

    def _hear(self) -> None:
        if (log := self._marks.log) is None:
            return
        with suppress(BlockingIOError):
            os.eventfd_read(log.bell)
        start, end = self._heard, os.fstat(log.events).st_size
        while self._heard < end and (data := os.pread(log.events, _BATCH, self._heard)):
            before = self._heard
            for event in events.parse(data):
                self._heard += event.size
                self._note(event, INSIDE if event.pid else OUTSIDE)
            self._look_into_new()
            if self._heard == before:  # the rest is still being written
                break
        if start // _BATCH != self._heard // _BATCH:
            log.forget(self._heard)

    def _hear_rest(self, is_settled: bool) -> None:
        """Once the checker is gone, we read the kernel's queue, and see each pid as the host has it."""
        self._hear()
        if (log := self._marks.log) is None:
            return
        for event in events.read_waiting(log.group):
            if event.pid == os.getppid():
                self._note(event, HANDBACK)
            elif is_settled or events.is_alive(event.pid):
                self._note(event, OUTSIDE)
            elif event.mask != events.FAN_CLOSE_WRITE:  # which is raised for each file of a killed process
                self._note(event, UNKNOWN)
        self._look_into_new()

    def _catch_up(self) -> bool:
        """Hear all that has happened until now. False if the checker is too slow."""
        log, deadline = self._marks.log, now() + _CATCH_UP
        if self._is_over or log is None:
            self._hear_rest(True)
            return True
        since = log.passes()
        while not (has_caught_up := log.has_caught_up(since)) and now() < deadline:
            time.sleep(0.001)
        self._hear()
        return has_caught_up and not log.has_lost()

    def _note(self, event: events.FanotifyEvent, author: int) -> None:
        handle, name = event.handle, event.name
        for tree in self._trees:
            folders = tree.authors.marked.folders
            if (folder := folders.get(handle)) is None:
                continue
            if event.mask & events.FAN_DELETE_SELF:
                del folders[handle]
            elif tree.authors.hear(folder, name, event.mask, author):
                self._last = now()
                self._first = self._first or self._last
                if author == INSIDE:
                    self._last_inside = time.time()
                    self._inside = self._inside or self._last_inside

    def _look_into_new(self) -> None:
        for tree in self._trees:
            tree.authors.look_into_new()

    def _record(self, seconds: float) -> None:
        """Write a record of all that has been heard, with the versions that can be stored in that time."""
        for tree in self._trees:
            tree.authors.try_shut_again()
            tree.begin()
        moment, last, is_news = self._inside or time.time(), self._last_inside, bool(self._first)
        self._first = self._inside = self._last_inside = 0.0
        deadline, is_forced = now() + seconds, seconds == _FORCED_READING

        def has_time() -> bool:
            return now() < deadline and (is_forced or not self._orders.poll(0))

        has_read = sum(tree.read(has_time, is_forced) for tree in self._trees) > 0
        is_sure = has_read and self._catch_up()
        for tree in self._trees:
            tree.write(moment, last, is_sure)
        self._delay = _QUIET if is_news or has_read else min(2 * self._delay, _RETRY)
        self._next_try = now() + self._delay
        if is_news:
            self._not_before = max(self._not_before, now() - _BURST / _RATE) + 1 / _RATE

    def _follow(self, first: int, access: AgentAccess) -> None:
        """Begin the journals of the marked trees from that one on."""
        closed_files = ClosedFiles(self._ctx, access)
        for marked in self._marks.trees[first:]:
            with suppress(OSError):  # then its changes stay unexplained
                self._trees.append(Versions(self._ctx, marked, self._agent.uid, closed_files))

    def _access(self, order: AddCheckpoint | None = None) -> AgentAccess:
        store, uid = self._ctx.store, self._agent.uid
        held = view.in_session(grants.in_force(store, uid, time.time()), self._session.id)
        if order:
            new = view.plain_grant(order.path)._replace(
                agent=uid, include_private=order.include_private, private_tree=order.private_tree
            )
            held = [*(grant for grant in held if grant.path != order.path), new]
        return AgentAccess(held, grants.guards(store, uid))

    def _add_checkpoint(self, order: AddCheckpoint) -> None:
        ctx, path, known = self._ctx, order.path, len(self._marks.trees)
        rows = [row for row in copies.checkpoints(ctx.store) if row.session == self._session.id]
        if any(row.root == path for row in rows) or any(
            names.inside(path, tree.row.root)
            and tree.left_out.isdisjoint(upwards(path[len(tree.row.root) + 1 :]))
            for tree in self._marks.trees
        ):
            return
        access = self._access(order)
        inner = [row.root for row in rows if row.before and names.inside(row.root, path)]
        row = Checkpoint(0, self._session.id, self._agent.name, self._session.command, path, time.time())
        wanted = False if self._wanted is False else None  # a session that is running cannot refuse to start
        checkpoints.take_one(ctx, row, access, wanted, self._marks, inner)
        self._follow(known, access)
