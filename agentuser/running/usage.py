"""Measuring an agent's processes: for a session's limits, and for `ps`."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from agentuser import layout
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.linux import descriptors
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import OpenMemoryMap, ViewProcesses
from agentuser.protocol.results import Process

_CROWD = 16 * (os.cpu_count() or 1)
_SLICE = 0.05  # seconds of measuring, between which the supervisor does its other work


@contextmanager
def reading(monitor: Monitor, agent: int, root: int | None) -> Iterator[None]:
    """Point psutil at the /proc under a session's root, or else at one that shows the agent's processes."""
    is_hidden = root is None and not os.access("/proc/1/stat", os.R_OK, effective_ids=True)  # by hidepid
    view = monitor.open(ViewProcesses(agent)) if is_hidden else []
    psutil.PROCFS_PATH = (
        descriptors.link_to(view[0])
        if view
        else "/proc"
        if root is None
        else f"{descriptors.link_to(root)}/proc"
    )
    try:
        yield
    finally:
        psutil.PROCFS_PATH = "/proc"
        for fd in view:
            os.close(fd)


def living_thread(member: psutil.Process) -> psutil.Process:
    """Once its main thread has ended, a process looks like a zombie with no memory. /proc/TID still tells."""
    if member.status() == psutil.STATUS_ZOMBIE:
        for name in os.listdir(f"{psutil.PROCFS_PATH}/{member.pid}/task"):
            with suppress(psutil.Error):
                if (thread := psutil.Process(int(name))).status() != psutil.STATUS_ZOMBIE:
                    return thread
    return member


class Usage:
    """One session's processes. psutil reads the session's own /proc, so the host's size costs nothing."""

    def __init__(
        self, monitor: Monitor, agent: int, first: int, root: int | None, task_limit: int, memory_limit: int
    ) -> None:
        self.monitor, self.agent, self.first, self.root = monitor, agent, first, root
        self.task_limit, self.memory_limit = task_limit, memory_limit
        self._round: Iterator[tuple[int, int] | None] | None = None

    def measure(self) -> tuple[int, int] | None:
        """Threads and bytes; None if it needs another call. A busy process can make a reader wait."""
        with reading(self.monitor, self.agent, self.root):
            deadline = time.monotonic() + _SLICE
            try:
                if self.root is not None and (count := len(psutil.pids()) - 2) > self.task_limit:
                    return count, 0
                self._round = self._round or self._measure_in_steps()
                while (result := next(self._round)) is None:
                    if time.monotonic() > deadline:
                        return None
            except (OSError, IndexError, psutil.Error):  # it has just ended
                result = 0, 0
        self._round = None
        return result

    def _share(self, pid: int) -> int:
        """Its bytes in memory and in swap, with shared pages shared out. Only root may open the file."""
        folder = os.open(f"{psutil.PROCFS_PATH}/{pid}", os.O_PATH)
        try:
            with open(self.monitor.open(OpenMemoryMap(), folder)[0], "rb") as lines:
                return sum(
                    int(line.split()[1]) << 10 for line in lines if line.startswith((b"Pss:", b"Swap:"))
                )
        finally:
            os.close(folder)

    def _measure_in_steps(self) -> Iterator[tuple[int, int] | None]:
        """Shared pages are shared out only near the limit, since that is slow."""
        if self.root is None:
            pids = [child.pid for child in psutil.Process(self.first).children(recursive=True)]
        else:
            pids = psutil.pids()[1:]
        resident, tasks, busy = {}, 0, 0
        for pid in pids:
            try:
                member = living_thread(psutil.Process(pid))
                if pid == 2 and self.root is not None and member.uids().real != self.agent:
                    continue  # the open checker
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
                memory -= size - self._share(member.pid)
            except Error:  # a root without CAP_SYS_PTRACE cannot open it either
                pass
            except OSError:
                memory -= size
            yield None
        yield tasks, memory


def list_processes(ctx: Context, uid: int) -> list[Process]:
    """All of an agent's, in a session or not, for `ps`."""
    rows: list[Process] = []
    with reading(ctx.monitor, uid, None):
        for pid in psutil.pids():
            try:
                if uid in (member := psutil.Process(pid)).uids() or _is_in_container(member, uid):
                    with (found := living_thread(member)).oneshot():
                        if found.status() != psutil.STATUS_ZOMBIE:
                            rows.append({**_row(found), "pid": pid})
            except (OSError, psutil.Error):
                pass
    return rows


def _is_in_container(member: psutil.Process, agent: int) -> bool:
    """All agents' containers have the same users, so the first ancestor with another uid tells whose."""
    if member.uids().real not in layout.CONTAINER_IDS:
        return False
    uids = (parent.uids().real for parent in member.parents())
    return next((uid for uid in uids if uid not in layout.CONTAINER_IDS), None) == agent


def _row(found: psutil.Process) -> Process:
    times, age = found.cpu_times(), max(time.time() - found.create_time(), 1.0)
    used = times.user + times.system
    return {
        "pid": found.pid,
        "ppid": found.ppid(),
        "name": found.name(),
        "command": [word[:1000] for word in found.cmdline()[:100]],
        "cpu_seconds": round(used, 2),
        "cpu_percent": round(100 * used / age, 1),
        "memory": found.memory_info().rss,
    }
