"""A second process for the fast path. It shares the tree's lock, so no walk can overtake it."""

import marshal
import os
import select
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from agentuser.linux import process
from agentuser.tree.fast_path import BATCH, Outcome, Plans
from agentuser.tree.state import DirState

# A message costs as much as a folder of ten files, so each carries several folders.
_FOLDERS = 16
_QUEUED = 3
_MAX_PACKET = 1 << 15  # all that are queued fit the socket's buffer, so neither side waits to send


class Task(NamedTuple):
    place: DirState  # with a descriptor of its own
    names: list[str]
    packed: bytes


class Worker:
    def __init__(self, work: Callable[[int, list[str], Plans], Outcome]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._gathered: list[Task] = []
        self._queue: deque[list[Task]] = deque()
        self._is_gone = False
        self._ready = select.poll()
        self._ready.register(self._socket, select.POLLIN)

        def serve() -> None:
            self._socket.close()
            with suppress(ConnectionError):
                while (packet := socket.recv_fds(theirs, 2 * _MAX_PACKET, _FOLDERS))[0]:
                    tasks = zip(packet[1], marshal.loads(packet[0]), strict=True)
                    theirs.send(marshal.dumps([tuple(work(fd, *marshal.loads(one))) for fd, one in tasks]))
                    for fd in packet[1]:
                        os.close(fd)

        self._pid = process.fork(serve)
        theirs.close()

    def offer(self, place: DirState, names: list[str], plans: Plans) -> bool:
        """False if the caller had better do these itself."""
        if self._is_gone or len(self._queue) >= _QUEUED:
            return False
        packed = marshal.dumps((names, plans))
        if len(packed) + sum(len(task.packed) for task in self._gathered) > _MAX_PACKET:
            self._send()
            return False
        kept = object.__new__(DirState)
        vars(kept).update(vars(place), fd=os.dup(place.fd))
        self._gathered.append(Task(kept, names, packed))
        if len(self._gathered) == _FOLDERS or len(names) > BATCH // 4:
            self._send()
        return True

    def _send(self) -> None:
        tasks, self._gathered = self._gathered, []
        if not tasks:
            return
        self._queue.append(tasks)
        try:
            packet = marshal.dumps([task.packed for task in tasks])
            socket.send_fds(self._socket, [packet], [task.place.fd for task in tasks])
        except OSError:
            self._is_gone = True
            self._socket.shutdown(socket.SHUT_WR)  # one that lives on must not be waited for

    def collect(self, wait: bool = False) -> list[tuple[DirState, Outcome]]:
        """The caller closes each place. If the worker has died, all the names come back undone."""
        if wait:
            self._send()
        finished = []
        while self._queue and (wait or self._ready.poll(0)):
            tasks, packet = self._queue.popleft(), b""
            with suppress(ConnectionError):
                packet = self._socket.recv(2 * _MAX_PACKET)
            outcomes = marshal.loads(packet) if packet else [(task.names, 0, 0, 0) for task in tasks]
            finished += [(task.place, Outcome(*one)) for task, one in zip(tasks, outcomes, strict=True)]
        return finished

    def close(self) -> None:
        self._socket.close()
        os.waitpid(self._pid, 0)
