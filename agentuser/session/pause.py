"""Stopping all of a session's processes for a moment, and letting them go on. Init does this."""

import os
import signal
import time

from agentuser.linux import process

_PATIENCE = 2.0  # seconds for one that is inside a system call
_STILL = "TtZX"  # the states of a process that is stopped or has ended


def stop_all() -> list[int]:
    """Returns those that it has stopped, parents first. So no shell sees its job stop."""
    stopped: list[int] = []
    others, deadline = {os.getpid()}, time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        running = {
            pid: parent for pid, state, parent in process.every() if state not in _STILL and pid not in others
        }
        if not running:
            break
        is_late = time.monotonic() > deadline - _PATIENCE / 2  # the parent of a vfork cannot stop
        for pid, parent in running.items():
            if is_late or parent not in running:
                try:
                    os.kill(pid, signal.SIGSTOP)
                    stopped += [pid] * (pid not in stopped)
                except OSError:  # the open checker, or one that has just ended
                    others.add(pid)
        time.sleep(0.001)
    return stopped


def go_on(stopped: list[int]) -> None:
    while stopped:
        try:
            os.kill(stopped.pop(), signal.SIGCONT)
        except OSError:
            pass
