"""Finding, measuring and ending an agent's processes."""

import os
import signal
import time
from collections.abc import Callable, Iterator

import psutil

from agentuser.errors import Error
from agentuser.protocol.wire import Message

_PATIENCE = 20.0
_CROWD = 16 * (os.cpu_count() or 1)
_SLICE = 0.05  # seconds of measuring, between which the supervisor does its other work


def of_uid(uid: int) -> list[psutil.Process]:
    found = []
    for pid in psutil.pids():
        try:
            if (
                uid in (candidate := psutil.Process(pid)).uids()
                and candidate.status() != psutil.STATUS_ZOMBIE
            ):
                found.append(candidate)
        except psutil.Error:
            pass
    return found


def end_all_of(uid: int) -> int:
    """Also those started outside any session, as with `sudo -u`. The uid is the agent's alone."""
    return _end(lambda: of_uid(uid))


def end_descendants() -> None:
    """For a caller that adopts orphans, and so is an ancestor of all that it ever started."""

    def remaining() -> list[psutil.Process]:
        try:
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        except ChildProcessError:
            return []
        return psutil.Process().children(recursive=True) or remaining()

    _end(remaining)


def _end(find: Callable[[], list[psutil.Process]]) -> int:
    ended, deadline = set(), time.monotonic() + _PATIENCE
    while victims := find():
        if time.monotonic() > deadline:
            raise Error(
                f"process {victims[0].pid} does not end",
                "it may be stuck on a dead mount; then run `agentuser gc`",
            )
        for victim in victims:
            try:
                handle = os.pidfd_open(victim.pid)
            except ProcessLookupError:
                continue
            try:
                if victim.is_running():  # the pid was not reused before the handle was taken
                    signal.pidfd_send_signal(handle, signal.SIGKILL)
                    ended.add(victim.pid)
            except ProcessLookupError:
                pass
            finally:
                os.close(handle)
        time.sleep(0.005)
    return len(ended)


def describe(uid: int) -> list[Message]:
    rows = []
    for found in of_uid(uid):
        try:
            with found.oneshot():
                times, age = found.cpu_times(), max(time.time() - found.create_time(), 1.0)
                used = times.user + times.system
                rows.append(
                    {
                        "pid": found.pid,
                        "ppid": found.ppid(),
                        "name": found.name(),
                        "command": [word[:1000] for word in found.cmdline()[:100]],
                        "cpu_seconds": round(used, 2),
                        "cpu_percent": round(100 * used / age, 1),
                        "memory": found.memory_info().rss,
                    }
                )
        except psutil.Error:
            pass
    return rows


class Usage:
    """One session's processes. psutil reads the session's own /proc, so the host's size costs nothing."""

    def __init__(self, first: int, bare: bool, task_limit: int, memory_limit: int) -> None:
        self.first, self.task_limit, self.memory_limit = first, task_limit, memory_limit
        own = f"/proc/{first}/root/proc"  # closed to a root without CAP_SYS_PTRACE
        self.procfs = own if not bare and os.path.isdir(f"{own}/1") else None
        self._round: Iterator[tuple[int, int] | None] | None = None

    def measure(self) -> tuple[int, int] | None:
        """Threads and bytes; None if it needs another call. A busy process can make a reader wait."""
        psutil.PROCFS_PATH, deadline = self.procfs or "/proc", time.monotonic() + _SLICE
        try:
            if self.procfs and (count := len(psutil.pids()) - 1) > self.task_limit:
                return count, 0
            self._round = self._round or self._look()
            while (result := next(self._round)) is None:
                if time.monotonic() > deadline:
                    return None
        except (OSError, IndexError, psutil.Error):  # it has just ended
            result = 0, 0
        finally:
            psutil.PROCFS_PATH = "/proc"
        self._round = None
        return result

    def _look(self) -> Iterator[tuple[int, int] | None]:
        """Shared pages are shared out only near the limit, since that is slow."""
        if self.procfs:
            pids = psutil.pids()[1:]
        else:
            pids = [child.pid for child in psutil.Process(self.first).children(recursive=True)]
        resident, tasks, busy = {}, 0, 0
        for pid in pids:
            try:
                member = psutil.Process(pid)
                resident[member] = member.memory_info()
                busy += member.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
                tasks += member.num_threads()
            except (OSError, psutil.Error):
                pass
            yield None
        memory = sum(info.rss for info in resident.values())
        if busy > _CROWD:  # a close look waits for each one's turn on a core, which takes seconds now
            mapped = [info.shared for info in resident.values()]
            memory -= sum(mapped) - max(mapped)
        for member, (size, *_) in resident.items():
            if memory <= self.memory_limit or busy > _CROWD:
                break
            try:
                memory -= size - (full := member.memory_full_info()).pss - full.swap
            except psutil.AccessDenied:
                pass
            except (OSError, psutil.Error):
                memory -= size
            yield None
        yield tasks, memory
