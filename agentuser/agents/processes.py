"""An agent's processes, for `ps`."""

import time

import psutil

from agentuser.context import Context
from agentuser.protocol.results import Process
from agentuser.running.usage import living_thread, reading


def describe(ctx: Context, uid: int) -> list[Process]:
    rows: list[Process] = []
    with reading(ctx.monitor, uid, None):
        for pid in psutil.pids():
            try:
                if uid in (member := psutil.Process(pid)).uids():
                    with (found := living_thread(member)).oneshot():
                        if found.status() != psutil.STATUS_ZOMBIE:
                            rows.append({**_row(found), "pid": pid})
            except (OSError, psutil.Error):
                pass
    return rows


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
