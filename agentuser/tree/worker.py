"""A second process for the executor's batches, so that a large walk uses two cores.

It is a fork of the walk, and so makes the same decisions. It shares the tree's lock: no walk overtakes it.
"""

import os
import select
import socket
from collections import deque
from contextlib import suppress
from typing import Any, cast

from agentuser.protocol.child import Child
from agentuser.protocol.wire import AnyText, Channel, Message
from agentuser.tree.executor import BatchResult, Executor
from agentuser.tree.memo import Decisions
from agentuser.tree.state import DirState

# A message costs as much as a folder of ten files, so each carries several folders.
_FOLDERS, _NAMES = 32, 300
_QUEUED = 3  # messages. The replies to these fit the socket's buffer, so the worker never waits to send

Batch = tuple[DirState, list[str]]  # the folder has a descriptor of its own


class _Batches(Message, tag="Batches"):
    """Comes with a descriptor for each folder."""

    decisions: list[int]  # their numbers
    names: list[AnyText]  # joined by slashes


class _BatchesDone(Message, tag="BatchesDone"):
    results: object  # each a BatchResult, as a list. Checking them would take the walk a tenth longer


class Worker:
    def __init__(self, executor: Executor, family: list[Decisions]) -> None:
        def serve(walk: Channel) -> None:
            while batches := walk.receive(_Batches):
                results = []
                for fd, number, names in zip(walk.take_fds(), batches.decisions, batches.names, strict=True):
                    results.append(executor.write_batch(fd, "", names.split("/"), family[number], False))
                    os.close(fd)
                walk.tell(_BatchesDone(results))

        self._known = len(family)  # the worker has no later ones
        self._child = Child("agentuser-walk", serve, executor.config.ctx.tree_lock.descriptors())
        self._gathered: list[Batch] = []
        self._names = 0
        self._sent: deque[list[Batch]] = deque()
        self._ready = select.poll()
        self._ready.register(self._child.channel, select.POLLIN)

    @property
    def is_between_messages(self) -> bool:
        """While one is being filled it has its place in the queue, so replies can wait."""
        return not self._gathered

    def offer(self, folder: DirState, names: list[str]) -> bool:
        """False if the caller had better do these itself."""
        if len(self._sent) >= _QUEUED or folder.decisions.number >= self._known:
            return False
        kept = DirState(os.dup(folder.fd), folder.path, folder.stat, folder.decisions, folder.depth)
        kept.originals, kept.deep, kept.listed = folder.originals, folder.deep, True
        kept.renamed_at = folder.renamed_at
        self._gathered.append((kept, names))
        self._names += len(names)
        if len(self._gathered) == _FOLDERS or self._names >= _NAMES:
            self._send()
        return True

    def collect(self, wait: bool = False) -> list[tuple[Batch, BatchResult]]:
        """The caller closes each folder. If the worker has died, all the names come back undone."""
        if wait:
            self._send()
        finished: list[tuple[Batch, BatchResult]] = []
        while self._sent and (wait or self._ready.poll(0)):
            batches, done = self._sent.popleft(), self._child.channel.receive(_BatchesDone)
            if done is None:
                self._known = 0
                done = _BatchesDone([BatchResult(list(range(len(n))), 0, 0, False) for _, n in batches])
            finished += zip(batches, map(BatchResult._make, cast(list[Any], done.results)), strict=True)
        return finished

    def close(self) -> None:
        self._child.wait()

    def _send(self) -> None:
        batches, self._gathered, self._names = self._gathered, [], 0
        if not batches:
            return
        self._sent.append(batches)
        message = _Batches([f.decisions.number for f, _ in batches], ["/".join(n) for _, n in batches])
        try:
            self._child.channel.send(message, [folder.fd for folder, _ in batches])
        except OSError:
            with suppress(OSError):
                self._child.channel.sock.shutdown(socket.SHUT_WR)  # one that lives on must not be waited for
