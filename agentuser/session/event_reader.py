"""agentuser-event: the watcher's child, which hears the kernel and withholds protected files at once.

It waits for no tree's lock and changes no other file, so neither a long walk nor a busy agent holds it up.
All else that it hears goes to the watcher, which asks for the changes whenever it is ready for more.
"""

import os
import select
import time
from collections import deque

from agentuser.context import Context
from agentuser.grants.trees import Trees
from agentuser.linux import loop
from agentuser.model import budget, guards, names
from agentuser.model.records import Agent
from agentuser.protect.file_events import MAX_NAMES, FileEvents
from agentuser.protect.git_files import CheckedGitFiles
from agentuser.protect.in_walk import WalkProtection
from agentuser.protect.protection import ProtectConfig, ProtectResult
from agentuser.protect.quick_check import QuickCheck
from agentuser.protocol.wire import AnyText, Channel, M, Message
from agentuser.running import control
from agentuser.store import grants, reviews, versions
from agentuser.tree import survey
from agentuser.tree.executor import Executor
from agentuser.tree.state import WalkResult

# Each time that an agent puts a protected file in place, it could run for a moment. A session is ended if it
# does that so often, at one path or in all, within so many seconds.
MAX_ARMED_PATH, MAX_ARMED, ARMED_WINDOW = 20, 300, 30.0

_GATHER = 0.01  # seconds between looks, on average; git has then finished the file that it was writing
_SLICE = 0.02  # of scanning, between two reads of the events
# Each walk is followed by a rest of so many times its length, in which changes gather. So a single change
# is dealt with at once, and a build or an install is hardly slowed.
_REST_FOR_OWNER, _REST = 1, 12
_QUIET = 0.3  # ends a rest
_LONGEST, _LONGEST_IN_SEQUENCE = 1.5, 10.0  # that changes wait
_POLL = 2.0  # between scans, when the kernel has no watches left
_MAX_BEHIND = 60.0
_AT_LIMIT = (
    "the kernel's limit on file watches is reached, so new files reach you more slowly",
    "raise fs.inotify.max_user_watches or fs.inotify.max_user_instances",
)


class ToEventReader(Message, tag="ToEventReader"):
    """The grants may have changed."""

    wants_changes: bool


class Changes(Message, tag="Changes"):
    """To the watcher. The fields are those of `HeardChanges`."""

    folders: list[AnyText]
    deep: list[AnyText]
    urgent: list[AnyText]
    lost: bool = False
    is_all: bool = False  # no other change is waiting


class Pace:
    """When one kind of changes is next passed on."""

    def __init__(self, rest: int) -> None:
        self._rest = rest
        self._rests_until = self._sent = 0.0
        self.first = 0.0  # when the oldest change that waits was heard of

    def due(self, last_event: float, in_sequence: bool) -> float:
        if in_sequence:
            return min(last_event + _QUIET, self.first + _LONGEST_IN_SEQUENCE)
        rested = min(self._rests_until, last_event + _QUIET, self.first + _LONGEST)
        return max(rested, self.first + survey.QUIET)

    def sent(self) -> None:
        self.first, self._sent = 0.0, loop.now()

    def walked(self) -> None:
        if self._sent:
            self._rests_until, self._sent = loop.now() + (loop.now() - self._sent) * self._rest, 0.0


def all_waiting(channel: Channel, family: type[M]) -> list[M] | None:
    """The messages that have come, without waiting for more. None if the peer has hung up."""
    found, waiting = [], select.poll()
    waiting.register(channel, select.POLLIN)
    while waiting.poll(0):
        if (message := channel.receive(family)) is None:
            return None
        found.append(message)
    return found


class EventReader:
    def __init__(self, ctx: Context, agent: Agent, watcher: Channel) -> None:
        self.ctx, self.agent, self.watcher = ctx, agent, watcher
        self.trees = Trees(ctx)
        self.events = FileEvents(self.trees.classifier(), lambda: ctx.notice(*_AT_LIMIT))
        self.roots: list[str] = []
        self.is_wanted = False  # the watcher waits for changes
        self.last_event = 0.0
        self.pace, self.owners_pace = Pace(_REST), Pace(_REST_FOR_OWNER)
        self.caught_up = 0.0  # when no folder last waited for a scan
        self.next_poll = loop.now() + _POLL
        self.armed: deque[tuple[float, int, str]] = deque()  # when, by which agent, and where
        self.git_files = CheckedGitFiles()

    def run(self) -> None:
        """Until the watcher hangs up."""
        self.ctx.store.stop_syncing()
        events = self.events
        self._follow_grants()
        while self._wait():
            events.hear()
            began = loop.now()
            while events.waiting and loop.now() < began + _SLICE and events.size <= MAX_NAMES:
                events.scan()
            events.suspect |= self.git_files.changed()
            if events.suspect:
                self._look()
            self._check_limits()
            self._poll()
            self._pass_on()

    def _wait(self) -> bool:
        events, waiting = self.events, select.poll()
        waiting.register(self.watcher, select.POLLIN)
        if events.queue is not None:
            waiting.register(events.queue, select.POLLIN)
        is_polling = events.queue is None or events.unwatched
        paces = (pace for pace in (self.pace, self.owners_pace) if pace.first and self.is_wanted)
        waits = [max(pace.due(self.last_event, events.in_sequence) - loop.now(), 0) for pace in paces]
        waits += [0] if events.waiting else [_GATHER] if events.suspect else self.git_files.patience()
        waits += [0.5] if is_polling else []
        ready = dict(waiting.poll(min(waits) * 1000 if waits else None))
        if events.queue in ready:
            self.last_event = loop.now()
            # At a moment that an agent cannot foresee, or it could take its file away just in time.
            time.sleep(0 if events.waiting else _GATHER * os.urandom(1)[0] / 128)
        if self.watcher.fileno() in ready:
            if (said := all_waiting(self.watcher, ToEventReader)) is None:
                return False
            if any(message.wants_changes for message in said):
                self.is_wanted = True
                self.pace.walked()
                self.owners_pace.walked()
            self._follow_grants()
        return True

    def _follow_grants(self) -> None:
        trees = self.trees
        trees.read_state()
        self.roots = trees.roots(r for r in trees.rows if r.agent == self.agent.uid and r.state == "live")
        named = grants.guarded_paths(self.ctx.store, self.agent.uid, guards.NAMED)
        self.events.follow(self.roots, named)

    def _look(self) -> None:
        suspect, self.events.suspect = self.events.suspect, set()
        now, counted = loop.now(), set[tuple[int, str]]()
        for root in self.roots:
            if paths := {path for path in suspect if names.inside(path, root)}:
                counted.update(self._check(root, paths))
        for agent, path in counted:
            self.armed.append((now, agent, path))
        while self.armed and self.armed[0][0] < now - ARMED_WINDOW:
            self.armed.popleft()
        for agent in {agent for agent, _ in counted}:
            self._check_forcing(agent, next(path for uid, path in counted if uid == agent))

    def _check(self, root: str, suspect: set[str]) -> list[tuple[int, str]]:
        """Returns each agent and path whose file had to be stopped."""
        trees, store = self.trees, self.ctx.store
        trees.read_state()
        if self.agent.uid not in trees.running or trees.root_of(root) != root:
            return []
        config, noted = trees.config(root), ProtectResult()
        executor = Executor(config, result := WalkResult())
        protect = ProtectConfig(reviews.unfinished(store), trees.repositories(config))
        folders = {path[:-1] for path in suspect if path.endswith("/")}
        paths = {path for path in suspect if not path.endswith("/")}
        check = QuickCheck(executor, WalkProtection(executor, protect, noted), paths, folders)
        check.run()
        if result.findings or noted.kept:
            with store:
                reviews.add(store, result.findings)
                versions.keep(store, noted.kept)
        self.events.suspect |= noted.again
        self.git_files.add(noted.git_files)
        for path in check.private:
            self.events.block(path)
        return noted.armed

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
        now, events = loop.now(), self.events
        if not events.waiting:
            self.caught_up = now
        is_behind = events.queue is not None and self.caught_up and now > self.caught_up + _MAX_BEHIND
        if events.size > MAX_NAMES or is_behind:
            control.halt(self.ctx, self.agent.uid, "its grants have more folders than can be watched")
            events.give_up()
        if self.git_files.is_too_many:
            control.halt(self.ctx, self.agent.uid, "it made more git configs than can be watched")
            self.git_files = CheckedGitFiles()

    def _poll(self) -> None:
        now, events = loop.now(), self.events
        if events.waiting:
            self.next_poll = now + _POLL
        elif now >= self.next_poll:
            self.next_poll = now + _POLL
            events.changed.deep |= events.unwatched
            if events.queue is None:
                events.rescan()

    def _pass_on(self) -> None:
        """The watcher is reading by now, so sending cannot block for long."""
        events, now, message = self.events, loop.now(), Changes([], [], [])
        kinds = (events.changed, self.pace), (events.by_owner, self.owners_pace)
        for changed, pace in kinds:
            changed.bound()
            pace.first = (pace.first or max(self.last_event, now - survey.QUIET)) if changed else 0.0
        if not self.is_wanted:
            return
        message.urgent, events.changed.urgent = [*events.changed.urgent], set()
        for changed, pace in kinds:
            is_due = changed and now >= pace.due(self.last_event, events.in_sequence)
            if is_due and not (changed.lost and events.waiting):  # a survey must come after the watches
                message.folders += changed.folders
                message.deep += changed.deep
                message.lost |= changed.lost
                changed.clear()
                pace.sent()
        if message != Changes([], [], []):
            message.is_all = not (events.changed or events.by_owner)
            events.in_sequence &= not message.is_all
            self.watcher.send(message)
            self.is_wanted = False
