"""A session's time, memory and process limits."""

import os
import time
from typing import TYPE_CHECKING

from agentuser.errors import Error
from agentuser.linux import descriptors
from agentuser.model import display
from agentuser.model.policy import Policy
from agentuser.session.handle import Handle
from agentuser.session.live import LiveSession

if TYPE_CHECKING:
    from agentuser.session.usage import Usage

KILLED, TIMED_OUT = 137, 124

_SLACK = 16  # the kernel's limit is this much above ours, so that we see ours crossed and can name it


def choose(
    policy: Policy, timeout: int | None, memory: int | None, max_procs: int | None
) -> tuple[int, int, int]:
    """What was asked for, or host policy's defaults."""
    if any(value is not None and value <= 0 for value in (timeout, memory, max_procs)):
        raise Error("a limit must be more than zero", "leave it out to get the host's default", 2)
    host_memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return (
        timeout or policy.timeout,
        memory or policy.memory or host_memory * 3 // 4,
        max_procs or policy.max_procs,
    )


def kernel_task_limit(policy: Policy, max_procs: int, other_sessions: int) -> int:
    """The kernel counts all of a uid's threads, in whichever session."""
    return max_procs + _SLACK + other_sessions * policy.max_procs


class Limits:
    def __init__(
        self, session: LiveSession, handle: Handle, timeout: int, memory: int, max_procs: int, closely: bool
    ) -> None:
        self.session = session
        self.handle = handle
        self.timeout = timeout
        self.memory = memory
        self.max_procs = max_procs
        self.interval = 0.1 if closely else 0.5
        self.tmp_is_full = False
        self._spent = 0.0
        self._niceness = os.getpriority(os.PRIO_PROCESS, 0)  # the monitor raises our priority for the run
        self._usage: Usage | None = None

    def start(self) -> None:
        self.session.loop.call_in(self.interval, self.check)
        if self.timeout:
            self.session.loop.call_in(self.timeout, self._time_is_up)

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
                crowded = sum(map(str.isdigit, os.listdir(f"{descriptors.link_to(mounts.root)}/proc"))) > 2
            except OSError:
                pass
        if crowded:
            self.check()

    def check(self) -> None:
        if self._usage is None:
            from agentuser.session.usage import Usage  # psutil takes 22 ms, and most commands end sooner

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
            reason = f"it went over its limit of {self.max_procs:,} processes and threads"
            self.session.end(KILLED, reason, "raise it with --max-procs")
        elif found[1] > self.memory:
            reason = f"it went over its memory limit of {display.show_size(self.memory)}"
            self.session.end(KILLED, reason, "raise it with --memory")
        else:  # looking at many processes must not take more than a fifth of a core
            self.session.loop.call_in(max(self.interval, 4 * self._spent), self.check)
            self._spent = 0.0

    def _time_is_up(self) -> None:
        reason = f"it reached its time limit of {display.show_duration(self.timeout)}"
        self.session.end(TIMED_OUT, reason, "raise it with --timeout")
