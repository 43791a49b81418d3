"""A session's time, memory and process limits."""

import os
import time
from typing import TYPE_CHECKING, NamedTuple

from agentuser.errors import Error
from agentuser.linux import descriptors
from agentuser.model import units
from agentuser.model.policy import Policy
from agentuser.protocol.requests import Run
from agentuser.protocol.session import KILLED, TIMED_OUT
from agentuser.running.live import LiveSession
from agentuser.session.handle import SessionHandle

if TYPE_CHECKING:
    from agentuser.running.usage import Usage


_MOST_TASKS = 4_000_000
_SLACK = 16  # the kernel's limit is this much above ours, so that we see ours crossed and can name it


class RunLimits(NamedTuple):
    timeout: float
    memory: int
    max_procs: int
    cpu_percent: int


def choose(policy: Policy, request: Run) -> RunLimits:
    """What was asked for, or host policy's defaults."""
    asked = request.timeout, request.memory, request.max_procs, request.cpu_percent
    if any(value is not None and value <= 0 for value in asked):
        raise Error("a limit must be more than zero", "leave it out to get the host's default", 2)
    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return RunLimits(
        request.timeout or policy.timeout,
        request.memory or policy.memory or host_memory * 3 // 4,
        min(request.max_procs or policy.max_procs, _MOST_TASKS),
        min(request.cpu_percent or round(policy.cpus * 100), 100 * (os.cpu_count() or 1)),
    )


def kernel_task_limit(policy: Policy, max_procs: int, other_sessions: int) -> int:
    """The kernel counts all of a uid's threads, in whichever session."""
    return max_procs + _SLACK + other_sessions * policy.max_procs


class Limits:
    """The kernel enforces the limits if the session has a cgroup. Otherwise we poll its processes."""

    def __init__(self, session: LiveSession, handle: SessionHandle, chosen: RunLimits, closely: bool) -> None:
        self.session = session
        self.handle = handle
        self.timeout, self.memory, self.max_procs, self.cpu_percent = chosen
        self.interval = 0.1 if closely else 0.5
        self.tmp_is_full = False
        self._spent = 0.0
        self._niceness = os.getpriority(os.PRIO_PROCESS, 0)  # the monitor raises our priority for the run
        self._usage: Usage | None = None

    def start(self) -> None:
        self.session.loop.call_in(self.interval, self.check)
        if self.timeout:
            self.session.loop.call_in(self.timeout, self._time_is_up)

    def cores(self) -> list[int]:
        """Without a cgroup, the command starts on as many cores as --cpus rounds up to."""
        if self.handle.cgroup or not self.cpu_percent:
            return []
        allowed = sorted(os.sched_getaffinity(0))
        first = self.session.record.id % len(allowed)
        return (allowed[first:] + allowed[:first])[: -(-self.cpu_percent // 100)]

    def refresh(self) -> None:
        """Limits are fixed for the run."""

    def close(self) -> None:
        os.setpriority(os.PRIO_PROCESS, 0, self._niceness)

    def check_at_exit(self) -> None:
        """A fork bomb's first process often dies of the kernel's limit before we have looked."""
        crowded = True
        if mounts := self.handle.mounts:
            try:
                room = os.statvfs(f"{descriptors.link_to(mounts.root)}/dev/shm")  # one filesystem with /tmp
                self.tmp_is_full = not (room.f_bavail and room.f_favail)
                crowded = sum(map(str.isdigit, os.listdir(f"{descriptors.link_to(mounts.root)}/proc"))) > 3
            except OSError:
                pass
        if crowded or self.handle.cgroup:
            self.check()

    def check(self) -> None:
        if self.handle.cgroup:
            if self._count("memory.events", "oom"):
                self._over_memory()
            elif self._count("pids.events", "max"):
                self._over_tasks()
            self.session.loop.call_in(self.interval, self.check)
            return
        if self._usage is None:
            from agentuser.running.usage import Usage  # psutil takes 22 ms, and most commands end sooner

            session, handle = self.session, self.handle
            root = handle.mounts.root if handle.mounts else None
            self._usage = Usage(
                session.ctx.monitor, session.agent.uid, handle.pid, root, self.max_procs, self.memory
            )
        began = time.process_time()
        found = self._usage.measure()
        self._spent += time.process_time() - began
        if found is None:
            self.session.loop.call_in(0, self.check)
        elif found[0] > self.max_procs:
            self._over_tasks()
        elif found[1] > self.memory:
            self._over_memory()
        else:  # looking at many processes must not take more than a fifth of a core
            self.session.loop.call_in(max(self.interval, 4 * self._spent), self.check)
            self._spent = 0.0

    def _count(self, name: str, event: str) -> int:
        with open(f"{self.handle.cgroup}/{name}") as lines:
            return int(dict(map(str.split, lines))[event])

    def _over_tasks(self) -> None:
        reason = f"it went over its limit of {self.max_procs:,} processes and threads"
        self.session.end(KILLED, reason, "raise it with --max-procs")

    def _over_memory(self) -> None:
        reason = f"it went over its memory limit of {units.show_size(self.memory)}"
        self.session.end(KILLED, reason, "raise it with --memory")

    def _time_is_up(self) -> None:
        reason = f"it reached its time limit of {units.show_duration(self.timeout)}"
        self.session.end(TIMED_OUT, reason, "raise it with --timeout")
