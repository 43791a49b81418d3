"""The watcher: a child of the supervisor that does, for a running session, all that needs a lock.

It gives new files their entries, guards what appears, and removes what expires. Its sentry tells it where.
"""

import os
import select
import signal
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting
from agentuser.linux import process
from agentuser.linux.walker import Folder
from agentuser.model import names
from agentuser.model.records import Agent
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.news import News, Notice
from agentuser.protocol.operations import Connect
from agentuser.protocol.wire import Channel
from agentuser.running.live import LiveSession
from agentuser.store import agents, grants
from agentuser.tree import survey

if TYPE_CHECKING:
    from agentuser.protect.file_events import Batch

Recover = Callable[[Context, str, bool], object]

_START_AFTER = 0.15  # most commands are over by then
_SETTLE = 0.5  # a new file is left alone for this long
_BACKLOG = 1.5  # a batch has all that happened this long before it came
_RESTARTS = 3


class _InterruptibleContext(Context):
    def progress(self, done: int) -> None:
        """Once the session has ended, a long walk is given up: handback waits, and does it all again."""
        if signal.SIGTERM in signal.sigpending():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


class Watcher:
    def __init__(self, session: LiveSession, recover: Recover) -> None:
        self.session = session
        self._recover = recover
        self._channel: Channel | None = None
        self._pid = 0
        self._restarts = _RESTARTS

    def refresh(self) -> None:
        if self._channel:
            try:
                self._channel.sock.send(b"!", socket.MSG_DONTWAIT)
            except OSError:
                pass
        elif self._restarts >= 0:
            self.session.loop.call_in(_START_AFTER, self._start)

    def close(self) -> None:
        """In the middle of a short walk it finishes that first, under the lock that handback waits for."""
        if self._channel:
            self.session.loop.unwatch(self._channel.fileno())
            self._channel.close()
            self._channel = None
            os.kill(self._pid, signal.SIGTERM)

    def _start(self) -> None:
        ctx, agent = self.session.ctx, self.session.agent
        if not grants.has_any(ctx.store, agent.uid):
            return
        self._channel, theirs = Channel.pair()
        ctx.store.close()
        monitor = Channel.on(ctx.monitor.open(Connect())[0])
        own = _InterruptibleContext(ctx.caller_info, Monitor(monitor), theirs)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})  # until it has dropped our handler
        self._pid = process.fork(
            lambda: _watch(own, agent, theirs, self._recover), keep=[theirs.fileno(), monitor.fileno()]
        )
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
        theirs.close()
        monitor.close()
        self.session.loop.watch(self._channel.fileno(), self._hear)

    def _hear(self) -> None:
        message = self._channel.receive(News) if self._channel else None
        if message is None:
            self.close()
            os.waitpid(self._pid, 0)
            self._restarts -= 1
            self.refresh()
            if self._restarts < 0:
                self.session.end(125, "its watcher keeps failing, so protected files would go unguarded")
        elif isinstance(message, Notice):
            self.session.ctx.notice(message.text, message.hint)


def _watch(ctx: Context, agent: Agent, channel: Channel, recover: Recover) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    process.set_name("agentuser-watch")
    from agentuser.protect.file_events import Batch
    from agentuser.session import event_reader  # most sessions end before they have a watcher

    link = _start_sentry(ctx, agent, channel)
    os.nice(5)
    events, batch = select.poll(), Batch()
    for fd in (channel.fileno(), link.fileno()):
        events.register(fd, select.POLLIN)
    try:
        link.send(event_reader.WANT_BATCH)
        while True:
            wait = _SETTLE if batch else 30.0
            if deadline := agents.next_deadline(ctx.store, agent.uid):
                wait = min(wait, max(deadline - time.time(), _SETTLE / 5))
            ready = dict(events.poll(wait * 1000))
            if channel.fileno() in ready:
                if not channel.sock.recv(4096):
                    return
                link.send(event_reader.GRANTS_CHANGED)
            heard = event_reader.receive(link) if link.fileno() in ready else Batch()
            if heard is None:
                return
            if (deadline := agents.next_deadline(ctx.store, agent.uid)) and deadline <= time.time():
                with _uninterrupted():
                    recover(ctx, agent.name, False)
            if heard.folders or not ready:
                heard.folders, batch.folders = heard.folders | batch.folders, set()
            batch.folders |= _look(ctx, agent, heard) if heard else set()
            if link.fileno() in ready:
                link.send(event_reader.WANT_BATCH)
    except ConnectionError:
        pass
    except (Error, OSError, sqlite3.Error) as error:
        _report(ctx, error)


def _start_sentry(ctx: Context, agent: Agent, channel: Channel) -> socket.socket:
    from agentuser.session import event_reader
    from agentuser.tree import walk  # noqa: F401  (both processes walk)

    ours, theirs = socket.socketpair()
    monitor = Channel.on(ctx.monitor.open(Connect())[0])
    own = Context(ctx.caller_info, Monitor(monitor), channel)

    def stand_guard() -> None:
        try:
            event_reader.EventReader(own, agent, theirs).run()
        except ConnectionError:
            pass
        except (Error, OSError, sqlite3.Error) as error:
            _report(own, error)

    process.fork(stand_guard, keep=[theirs.fileno(), monitor.fileno(), channel.fileno()])
    theirs.close()
    monitor.close()
    return ours


def _report(ctx: Context, error: Exception) -> None:
    failure = ctx.explain(error)
    ctx.notice(f"the watcher failed: {failure.message}", failure.hint)


def _look(ctx: Context, agent: Agent, batch: "Batch") -> set[str]:
    """Returns the folders that need another look. A survey takes no lock, so it holds up no command."""
    covered, trees, unsettled = survey.now() - _BACKLOG, granting.trees(ctx), set[str]()
    for root in trees.roots(row for row in trees.rows if row.agent == agent.uid and row.state == "live"):
        since = trees.last_look(root, checked=True)
        folders, deep, alone = (
            {path for path in paths if names.inside(path, root)}
            for paths in (batch.folders, batch.deep, batch.urgent)
        )
        if batch.lost:
            folders |= (found := _survey(root, since))
            deep |= {root} if len(found) >= survey.MAX_CHANGED else set()
        if not (folders or deep or alone):
            continue
        with trees.holding(root) as outermost, _uninterrupted():
            if outermost == root:
                focus = survey.Focus(frozenset(folders), since, False, frozenset(deep), frozenset(alone))
                unsettled |= trees.walk(root, focus._replace(until=survey.now() - _SETTLE)).unsettled
                if folders and not unsettled and covered > since:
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
