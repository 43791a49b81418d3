"""A session's filesystem before its grants: system folders, home, and private /tmp, /run, /dev and /proc.

All these paths are root's, and no process of the agent's exists yet.
"""

import os

from agentuser import layout
from agentuser.linux import mounts, process
from agentuser.linux.mounts import NO_DEV, NO_EXEC, NO_SUID, READ_ONLY
from agentuser.model.policy import CallerInfo
from agentuser.protocol.stages import SessionStart

_HIDDEN = "run/.hidden"  # root's alone
_SCRATCH = f"{_HIDDEN}/scratch"
DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))
}
_CPUS = "/sys/devices/system/cpu"  # where libc and runtimes count processors
_NEVER_SHOWN = ("/proc", "/sys", "/dev", "/run")


def enter(caller_info: CallerInfo, start: SessionStart, network: int) -> list[int]:
    """As the first process of a new PID namespace, leave the host's other namespaces and build the view.

    Returns descriptors of the mount namespace, its root and its hidden folder, for `MountSteps`.
    """
    os.umask(0o022)
    process.setns(network, process.CLONE_NEWNET)
    process.unshare(
        process.CLONE_NEWNS | process.CLONE_NEWIPC | process.CLONE_NEWUTS | process.CLONE_NEWCGROUP
    )
    namespace = os.open("/proc/self/ns/mnt", os.O_RDONLY)
    mounts.make_private()
    mounts.mount("tmpfs", layout.RUN_DIR, NO_SUID | NO_DEV, "mode=755,size=1m")
    os.chdir(layout.RUN_DIR)
    os.makedirs(_HIDDEN, 0o700)
    _system(caller_info.policy.system_paths, start.read_all)
    _scratch(caller_info.policy.tmp_size, start.agent, start.read_all)
    _devices()
    os.mkdir("proc")
    # The service has the owner's group, and so can count and measure the session's processes.
    mounts.mount("proc", "proc", NO_SUID | NO_DEV | NO_EXEC, f"hidepid=2,gid={caller_info.owner.gid}")
    _bind(layout.home_of(start.user), layout.home_of(start.user), NO_SUID | NO_DEV)
    mounts.pivot_here()
    return [namespace, os.open("/", os.O_PATH), os.open(_HIDDEN, os.O_PATH)]


def _system(system_paths: tuple[str, ...], read_all: bool) -> None:
    paths = [f"/{name}" for name in os.listdir("/")] if read_all else system_paths
    for path in sorted(paths):
        if path in _NEVER_SHOWN or not os.path.lexists(path) or os.path.lexists("." + path):
            continue
        if os.path.islink(path) and not os.path.isabs(os.readlink(path)):
            os.makedirs("." + os.path.dirname(path), exist_ok=True)
            os.symlink(os.readlink(path), "." + path)
        elif os.path.exists(path):
            _bind(path, path, NO_SUID | NO_DEV | READ_ONLY, recursive=True)
    if os.path.isdir(_CPUS):
        _bind(_CPUS, _CPUS, NO_SUID | NO_DEV | READ_ONLY)
    for state in {layout.STATE_DIR, os.path.realpath(layout.STATE_DIR)}:
        if os.path.isdir("." + state) and not os.path.islink("." + state):
            mounts.mount("tmpfs", "." + state, NO_SUID | NO_DEV, "mode=755,size=64k")


def _scratch(size: int, agent: int, read_all: bool) -> None:
    """One tmpfs, so that one cap holds for all that the agent keeps in memory as files."""
    os.mkdir(_SCRATCH)
    inodes = max(size // 4096, 1024)
    mounts.mount("tmpfs", _SCRATCH, NO_SUID | NO_DEV, f"mode=755,size={size},nr_inodes={inodes}")
    runtime = f"/run/user/{agent}"
    for path in ("/dev/shm", runtime) if read_all else ("/tmp", "/var/tmp", "/dev/shm", runtime):
        source = f"{_SCRATCH}/{path.replace('/', '-')}"
        os.mkdir(source)
        os.chmod(source, 0o700 if path == runtime else 0o1777)
        if path == runtime:
            os.chown(source, agent, agent)
        _bind(source, path, NO_SUID | NO_DEV)
    mounts.unmount(_SCRATCH)  # Codex's sandbox fails on a second name for /tmp that it cannot enter
    if not os.path.lexists("var/run"):
        os.symlink("../run", "var/run")


def _devices() -> None:
    for name in DEVICES:
        _bind(f"/dev/{name}", f"/dev/{name}", NO_SUID | NO_EXEC | READ_ONLY)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"dev/{name}")
    os.mkdir("dev/pts")
    mounts.mount("devpts", "dev/pts", NO_SUID | NO_EXEC, "newinstance,ptmxmode=0666,mode=0600,max=256")


def _bind(source: str, path: str, flags: int, recursive: bool = False) -> None:
    mounts.place(mounts.clone_path(source, flags, recursive), "." + path)
