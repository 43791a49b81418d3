"""The fast path for ordinary files, whose ACL depends on nothing but the one that they have now."""

import errno
import marshal
import os
import select
import socket
from collections import deque
from collections.abc import Callable, Collection
from typing import Generic, NamedTuple, TypeVar

from agentuser.linux import process
from agentuser.model import acl

BATCH = 200
OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

_QUEUED = 4
_MAX_PACKET = 1 << 17

T = TypeVar("T")

Plans = dict[tuple[int, int, bytes], bytes]  # (mode, gid, ACL) to the ACL to write; empty for none


class Outcome(NamedTuple):
    others: list[str]  # names that need the full rules
    done: int
    written: int
    executables: int
    with_acls: bool = False


def apply(
    folder: int,
    names: list[str],
    plans: Plans,
    owner: int,
    journalled: Collection[int],
    dry_run: bool,
    until: float,
) -> Outcome:
    others, raw = [], b""
    written = executables = 0
    with_acls = False
    for name in names:
        try:
            fd = os.open(name, OPEN, dir_fd=folder)
        except OSError:
            others.append(name)
            continue
        try:
            mode, inode, _, links, uid, gid, _, _, _, _ = os.fstat(fd)
            try:  # neighbours are alike, and a guess saves a system call or an exception
                raw = os.getxattr(fd, acl.ACCESS) if raw or acl.ACCESS in os.listxattr(fd) else b""
            except OSError as error:
                if error.errno != errno.ENODATA:
                    raise
                raw = b""
            plan = plans.get((mode, gid, raw))
            if plan is None or uid != owner or links != 1 or inode in journalled:
                others.append(name)
                continue
            if plan:
                if until and os.fstat(fd).st_ctime > until:
                    others.append(name)
                    continue
                if not dry_run:
                    os.setxattr(fd, acl.ACCESS, plan)
                written += 1
            if raw:
                with_acls = True
            executables += mode >> 6 & 1
        except OSError:
            others.append(name)
        finally:
            os.close(fd)
    return Outcome(others, len(names) - len(others), written, executables, with_acls or bool(written))


class Worker(Generic[T]):
    """A second process for the fast path. It shares the tree's lock, so no walk can overtake it."""

    def __init__(self, work: Callable[[int, list[str], Plans], Outcome]) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._queue: deque[tuple[T, list[str]]] = deque()

        def serve() -> None:
            self._socket.close()
            try:
                while (packet := socket.recv_fds(theirs, _MAX_PACKET, 1))[0]:
                    theirs.send(marshal.dumps(tuple(work(packet[1][0], *marshal.loads(packet[0])))))
                    os.close(packet[1][0])
            except ConnectionError:
                pass

        self._pid = process.fork(serve)
        theirs.close()

    def offer(self, folder: int, names: list[str], plans: Plans, context: Callable[[], T]) -> bool:
        if (
            len(self._queue) >= _QUEUED
            or len(packet := marshal.dumps((names, plans))) > _MAX_PACKET // _QUEUED
        ):
            return False
        try:
            socket.send_fds(self._socket, [packet], [folder])
        except OSError:
            return False
        self._queue.append((context(), names))
        return True

    def collect(self, wait: bool = False) -> list[tuple[T, Outcome]]:
        """Finished batches. If the worker has died, all their names come back undone."""
        finished = []
        ready = select.poll()
        ready.register(self._socket, select.POLLIN)
        while self._queue and (wait or ready.poll(0)):
            context, names = self._queue.popleft()
            try:
                packet = self._socket.recv(_MAX_PACKET)
            except ConnectionError:
                packet = b""
            finished.append((context, Outcome(*marshal.loads(packet)) if packet else Outcome(names, 0, 0, 0)))
        return finished

    def close(self) -> None:
        self._socket.close()
        os.waitpid(self._pid, 0)
