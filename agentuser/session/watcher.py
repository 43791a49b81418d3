"""agentuser-watch: a child of the supervisor that does, for a running session, all that needs a lock.

It gives new files their ACL entries, guards what appears, and removes what expires. Its own child, the event
reader, tells it where to look.
"""

import os
import select
import signal
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting
from agentuser.linux.walker import Folder
from agentuser.model import names
from agentuser.model.records import Agent
from agentuser.protocol import wire
from agentuser.protocol.child import Child
from agentuser.protocol.news import News, Notice
from agentuser.protocol.wire import Channel, Message
from agentuser.running.live import LiveSession
from agentuser.store import agents, grants
from agentuser.tree import survey

if TYPE_CHECKING:
    from agentuser.session.event_reader import Changes

Recover = Callable[[Context, str, bool], object]

_START_AFTER = 0.15  # most commands are over by then
_AGAIN, _AGAIN_AT_LAST = 0.005, 0.16  # seconds until a file that was in flux gets another look; it doubles
_BACKLOG = 1.5  # a message from the event reader has all that happened this long before it came
_RESTARTS = 3


class _GrantsChanged(Message, tag="GrantsChanged"):
    """From the supervisor."""


class _InterruptibleContext(Context):
    def progress(self, done: int) -> None:
        """Once the session has ended, a long walk is given up: handback waits, and does it all again."""
        if signal.SIGTERM in signal.sigpending():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


class Watcher:
    """The supervisor's side."""

    def __init__(self, session: LiveSession, recover: Recover) -> None:
        self.session = session
        self._recover = recover
        self._child: Child | None = None
        self._restarts = _RESTARTS

    def refresh(self) -> None:
        if self._child:
            with suppress(OSError):  # if its socket is full, it has this news waiting already
                self._child.channel.sock.send(wire.encode(_GrantsChanged()), socket.MSG_DONTWAIT)
        elif self._restarts >= 0:
            self.session.loop.call_in(_START_AFTER, self._start)

    def close(self) -> None:
        """In the middle of a short walk it finishes that first, under the lock that handback waits for."""
        if self._child:
            self._child.stop(signal.SIGTERM)
            self._child = None

    def _start(self) -> None:
        ctx, agent = self.session.ctx, self.session.agent
        if grants.has_any(ctx.store, agent.uid):
            self._child = ctx.start_child(
                "agentuser-watch", lambda own, channel: _watch(own, agent, channel, self._recover)
            )
            self._child.listen(self.session.loop, News, self._hear)

    def _hear(self, message: News | None) -> None:
        if message is None:
            self._child = None
            self._restarts -= 1
            self.refresh()
            if self._restarts < 0:
                self.session.end(
                    125, "its watcher keeps failing, so files that run as you would not be protected"
                )
        elif isinstance(message, Notice):
            self.session.ctx.notice(message.text, message.hint)


def _watch(own: Context, agent: Agent, supervisor: Channel, recover: Recover) -> None:
    """Until the supervisor or the event reader hangs up."""
    from agentuser.grants import walks  # noqa: F401  (loaded before the fork, so that both processes share it)
    from agentuser.session import event_reader  # most sessions end before they have a watcher
    from agentuser.session.event_reader import Changes, ToEventReader

    def read_events(its: Context, watcher: Channel) -> None:
        its.channel = supervisor  # its notices must not wait for a walk
        with _reporting(its):
            event_reader.EventReader(its, agent, watcher).run()

    ctx = _InterruptibleContext(own.caller_info, own.monitor, supervisor)
    reader = ctx.start_child("agentuser-event", read_events, [supervisor.fileno()]).channel
    reader.limit = wire.MAX_REPLY
    os.nice(5)
    events, unsettled, again = select.poll(), set[str](), _AGAIN
    for channel in (supervisor, reader):
        events.register(channel, select.POLLIN)
    with _reporting(ctx):
        reader.send(ToEventReader(wants_changes=True))
        while True:
            wait = again if unsettled else 30.0
            if deadline := agents.next_deadline(ctx.store, agent.uid):
                wait = min(wait, max(deadline - time.time(), 0.1))
            ready = dict(events.poll(wait * 1000))
            if supervisor.fileno() in ready:
                if event_reader.all_waiting(supervisor, _GrantsChanged) is None:
                    return
                reader.send(ToEventReader(wants_changes=False))
            changes = reader.receive(Changes) if reader.fileno() in ready else Changes([], [], [])
            if changes is None:
                return
            if (deadline := agents.next_deadline(ctx.store, agent.uid)) and deadline <= time.time():
                with _uninterrupted():
                    recover(ctx, agent.name, False)
            if changes.folders or not ready:
                again = _AGAIN if changes.folders else min(2 * again, _AGAIN_AT_LAST)
                changes.folders, unsettled = [*changes.folders, *unsettled], set()
            if changes != Changes([], [], []):
                unsettled |= _walk_changes(ctx, agent, changes)
            if reader.fileno() in ready:
                reader.send(ToEventReader(wants_changes=True))


@contextmanager
def _reporting(ctx: Context) -> Iterator[None]:
    try:
        yield
    except ConnectionError:
        pass
    except (Error, OSError, sqlite3.Error) as error:
        failure = ctx.explain(error)
        ctx.notice(f"the watcher failed: {failure.message}", failure.hint)


def _walk_changes(ctx: Context, agent: Agent, changes: "Changes") -> set[str]:
    """Returns the folders that need another look. A survey takes no lock, so it holds up no command."""
    covered, trees, unsettled = survey.now() - _BACKLOG, granting.trees(ctx), set[str]()
    for root in trees.roots(row for row in trees.rows if row.agent == agent.uid and row.state == "live"):
        since = trees.last_look(root, checked=True)
        folders, deep, alone = (
            {path for path in paths if names.inside(path, root)}
            for paths in (changes.folders, changes.deep, changes.urgent)
        )
        if changes.lost:
            folders |= (found := _survey(root, since))
            deep |= {root} if len(found) >= survey.MAX_CHANGED else set()
        if not (folders or deep or alone):
            continue
        with trees.holding(root) as outermost, _uninterrupted():
            if outermost == root:
                focus = survey.Focus(frozenset(folders), since, False, frozenset(deep), frozenset(alone))
                unsettled |= trees.walk(root, focus._replace(until=time.time())).unsettled
                if changes.is_all and folders and not unsettled and covered > since + 1:
                    trees.mark(root, covered, checked=True)
                granting.remount(ctx, trees.remount)
                trees.remount.clear()
    return unsettled


def _survey(root: str, since: float) -> set[str]:
    def has_changed(_: Folder, entry: os.DirEntry[str]) -> bool:
        return survey.newer(entry.stat(follow_symlinks=False).st_ctime, since)

    return survey.changed_folders(root, since, on_file=has_changed)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
