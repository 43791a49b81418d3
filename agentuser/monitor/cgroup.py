"""A session's own cgroup, in which the kernel holds its limits.

It is made in the nearest slice, beside the systemd unit that the caller runs in, since a cgroup with
processes cannot have limited children. The session thereby leaves that unit. So where the unit has limits of
its own, or there is no cgroup v2, none is made, and the service watches the session's processes instead.
"""

import os
from contextlib import suppress

from agentuser.protocol.operations import StartSession

_TOP = "/sys/fs/cgroup"
_PREFIX = "agentuser-"  # before the monitor's pid
_DEFAULT_TASKS_MAX = 0.15  # systemd gives each unit this share of the kernel's limit
# Each limit that a unit can have, and what its file holds when it is not set.
_UNSET = {
    "cpu.max": "max",
    "cpu.weight": "100",
    "cpuset.cpus": "",
    "cpuset.mems": "",
    "io.max": "",
    "memory.high": "max",
    "memory.max": "max",
    "memory.swap.max": "max",
    "pids.max": "max",
}


def make(asked: StartSession) -> str:
    """The new cgroup's path, or nothing if the session cannot have one."""
    slices, units = _callers_cgroups()
    max_tasks = asked.max_procs + 1  # and init
    for unit in units:
        for name, unset in _UNSET.items():
            value = _read(f"{unit}/{name}", unset)
            if name == "pids.max" and _is_systemds_default(value):
                max_tasks = min(max_tasks, int(value))
            elif value != unset:
                return ""

    controllers = "+memory +pids"
    limits = {"memory.max": asked.memory, "memory.oom.group": 1, "pids.max": max_tasks}
    if asked.cpu_percent:
        controllers += " +cpu"
        limits["cpu.max"] = asked.cpu_percent * 1000  # microseconds in each period of 100 ms
    new = f"{slices[-1]}/{_PREFIX}{os.getpid()}"
    try:
        for above in slices:
            write(f"{above}/cgroup.subtree_control", controllers)
        _remove_leftovers(slices[-1])
        os.makedirs(new, exist_ok=True)
        if os.path.exists(f"{new}/memory.swap.max"):
            limits["memory.swap.max"] = 0
        for name, limit in limits.items():
            write(f"{new}/{name}", str(limit))
    except OSError:
        return ""
    return new


def _callers_cgroups() -> tuple[list[str], list[str]]:
    """From the top down to our own cgroup: those as far as the innermost slice, and those below it."""
    with open("/proc/self/cgroup") as file:
        own = file.read().rpartition("0::/")[2].strip()
    slices, units, path = [_TOP], list[str](), _TOP
    for name in filter(None, own.split("/")):
        path += f"/{name}"
        units.append(path)
        if name.endswith(".slice"):
            slices, units = slices + units, []
    return slices, units


def _is_systemds_default(tasks_max: str) -> bool:
    kernels = min(int(_read(f"/proc/sys/kernel/{name}", "0")) for name in ("pid_max", "threads-max"))
    return tasks_max.isdigit() and abs(int(tasks_max) - _DEFAULT_TASKS_MAX * kernels) < 2


def _remove_leftovers(parent: str) -> None:
    """Those of monitors that were killed."""
    for name in os.listdir(parent):
        pid = name.removeprefix(_PREFIX)
        if name.startswith(_PREFIX) and pid.isdigit() and not os.path.exists(f"/proc/{pid}"):
            remove(f"{parent}/{name}")


def remove(path: str) -> None:
    with suppress(OSError):
        os.rmdir(path)


def write(path: str, text: str) -> None:
    with open(path, "r+") as file:
        file.write(text)


def _read(path: str, default: str) -> str:
    """The file's first word."""
    with suppress(FileNotFoundError), open(path) as file:
        return "".join(file.read().split()[:1])
    return default
