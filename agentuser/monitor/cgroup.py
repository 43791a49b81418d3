"""A session's own cgroup, in which the kernel holds its limits."""

import os
from contextlib import suppress

from agentuser.protocol.operations import StartSession

_TOP = "/sys/fs/cgroup"
_UNSET = {"memory.max": "max", "memory.high": "max", "memory.swap.max": "max", "cpu.max": "max"}
_UNSET |= {"cpu.weight": "100", "cpuset.cpus": "", "cpuset.mems": "", "io.max": "", "pids.max": "max"}


def make(asked: StartSession) -> str:
    """In the caller's slice. Nothing, where there is no cgroup v2 or it would lead out of a unit's limits."""
    with open("/proc/self/cgroup") as lines:
        names = f"{_TOP}/{lines.read().rpartition('0::/')[2].strip()}".rstrip("/").split("/")
    way = ["/".join(names[:depth]) for depth in range(_TOP.count("/") + 1, len(names) + 1)]
    inner = 1 + max(n for n, path in enumerate(way) if not n or path.endswith(".slice"))
    usual = 0.15 * min(int(_read(f"/proc/sys/kernel/{name}", "0")) for name in ("pid_max", "threads-max"))
    limits = {"memory.max": asked.memory, "memory.oom.group": 1, "pids.max": asked.max_procs + 1}
    limits |= {"cpu.max": asked.cpu_percent * 1000} if asked.cpu_percent else {}
    for name, value in ((key, _read(f"{unit}/{key}", _UNSET[key])) for unit in way[inner:] for key in _UNSET):
        if name == "pids.max" and value.isdigit() and abs(int(value) - usual) < 2:  # systemd's default
            limits[name] = min(limits[name], int(value))
        elif value != _UNSET[name]:
            return ""
    new = f"{way[inner - 1]}/agentuser-{os.getpid()}"
    try:
        for above in way[:inner]:
            write(f"{above}/cgroup.subtree_control", "+memory +pids" + " +cpu" * bool(asked.cpu_percent))
        for _, _, pid in (name.partition("agentuser-") for name in os.listdir(way[inner - 1])):
            if pid.isdigit() and not os.path.exists(f"/proc/{pid}"):  # its monitor was killed
                remove(f"{way[inner - 1]}/agentuser-{pid}")
        os.makedirs(new, exist_ok=True)
        limits |= {"memory.swap.max": 0} if os.path.exists(f"{new}/memory.swap.max") else {}
        for name, limit in limits.items():
            write(f"{new}/{name}", str(limit))
    except OSError:
        return ""
    return new


def remove(path: str) -> None:
    with suppress(OSError):
        os.rmdir(path)


def write(path: str, text: str) -> None:
    with open(path, "r+") as file:
        file.write(text)


def _read(path: str, default: str) -> str:
    with suppress(FileNotFoundError), open(path) as file:
        return "".join(file.read().split()[:1])
    return default
