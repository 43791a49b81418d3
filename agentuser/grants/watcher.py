"""The watcher: a child of the supervisor that does, for a running session, all that needs a lock.

It opens the agent's new files to the owner, guards what appears, and removes what expires.
"""

import os
import select
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting, survey
from agentuser.grants.changes import Changes
from agentuser.linux import process
from agentuser.model.records import Agent
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.news import News, Notice
from agentuser.protocol.operations import Connect
from agentuser.protocol.wire import Channel
from agentuser.session.live import LiveSession
from agentuser.store import agents, grants

Recover = Callable[[Context, str, bool], object]

_START_AFTER = 0.15  # most commands are over by then
_QUIET = 0.5  # lets a burst of changes share one look
_POLL = 2.0  # between looks, when the kernel has no watches left
_RESTARTS = 3
_AT_LIMIT = (
    "the kernel's limit on file watches is reached, so new files reach you more slowly",
    "raise fs.inotify.max_user_watches or fs.inotify.max_user_instances",
)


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
        """In the middle of a walk it finishes that first, under the lock that handback waits for."""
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
        own = Context(ctx.mandate, Monitor(monitor), theirs)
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
    os.nice(5)
    changes = Changes(lambda: ctx.notice(*_AT_LIMIT))
    while True:
        began = time.monotonic()
        try:
            _look(ctx, agent, changes, recover)
        except Error as error:
            ctx.notice(f"the watcher failed: {error.message}", error.hint)
            return
        took = time.monotonic() - began
        wait = max(_POLL, 4 * took) if changes.queue is None else 30.0
        if deadline := agents.next_deadline(ctx.store, agent.uid):
            wait = min(wait, max(deadline - time.time(), 0))
        events = select.poll()
        for fd in {channel.fileno(), channel.fileno() if changes.queue is None else changes.queue}:
            events.register(fd, select.POLLIN)
        if channel.fileno() in dict(events.poll(wait * 1000)) and not channel.sock.recv(4096):
            return
        time.sleep(min(max(_QUIET, took), 1.0))


def _look(ctx: Context, agent: Agent, changes: Changes, recover: Recover) -> None:
    """The survey needs no lock, so even a large tree holds up no other command."""
    began, events = survey.now(), changes.events()
    trees = granting.trees(ctx)
    work = {}
    for root in trees.roots(row for row in trees.rows if row.agent == agent.uid and row.state == "live"):
        since = trees.last_look(root, checked=True)
        if changed := changes.changed(root, events, since):
            work[root] = survey.Focus(frozenset(changed), since)
    deadline = agents.next_deadline(ctx.store, agent.uid)
    is_due = deadline is not None and deadline <= time.time()
    if is_due:
        with _uninterrupted():
            recover(ctx, agent.name, False)
    for root, focus in work.items():
        with trees.holding(root) as outermost, _uninterrupted():
            if outermost == root:
                trees.walk(root, focus)
                trees.mark(root, began, checked=True)
                granting.remount(ctx, trees.remount)
                trees.remount.clear()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
