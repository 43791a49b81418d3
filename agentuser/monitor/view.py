"""Building a session's filesystem: system folders, home, and private /tmp, /run, /dev and /proc."""

import os
import stat

from agentuser import layout
from agentuser.grants.mounter import HIDDEN, Mounter
from agentuser.linux import files, mounts, process
from agentuser.linux.mounts import NO_DEV, NO_EXEC, NO_SUID, READ_ONLY
from agentuser.session.spec import Spec

_SCRATCH = f".{HIDDEN}/scratch"
_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {"fd": "/proc/self/fd", "ptmx": "pts/ptmx"} | {
    name: f"/proc/self/fd/{fd}" for fd, name in enumerate(("stdin", "stdout", "stderr"))
}
_CPUS = "/sys/devices/system/cpu"  # where libc and runtimes count processors
_NEVER_SHOWN = ("/proc", "/sys", "/dev", "/run")


def enter(spec: Spec, network: int) -> None:
    """Leave the host's namespaces. The caller is the first process of a new PID namespace."""
    granted = Mounter(spec.owner, {}, {mount.path: mount for mount in spec.mounts})
    process.setns(network, process.NEW_NET)
    process.unshare(process.NEW_MOUNT | process.NEW_IPC | process.NEW_UTS | process.NEW_CGROUP)
    mounts.make_private()
    root = f"{spec.folder}/root"
    os.mkdir(root)
    mounts.mount("tmpfs", root, NO_SUID | NO_DEV, "mode=755,size=1m")
    os.chdir(root)
    os.makedirs("." + HIDDEN, 0o700)
    _system(spec)
    _scratch(spec)
    _devices()
    os.mkdir("proc")
    mounts.mount("proc", "proc", NO_SUID | NO_DEV | NO_EXEC, "hidepid=2")
    _bind(spec.agent.home, spec.agent.home, NO_SUID | NO_DEV)
    _bind(f"{spec.folder}/files", layout.RUN_DIR, NO_SUID | NO_DEV | READ_ONLY)
    overlays = [
        (path, _clone(f"{spec.folder}/files/{name}", READ_ONLY)) for path, name in spec.overlays.items()
    ]
    mounts.pivot_here()
    for path, tree in overlays:
        _overlay(path, tree)
    granted.apply([], False)


def _system(spec: Spec) -> None:
    paths = [f"/{name}" for name in os.listdir("/")] if spec.read_all else spec.system_paths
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


def _scratch(spec: Spec) -> None:
    """One tmpfs, so that one cap holds for all that the agent keeps in memory as files."""
    os.mkdir(_SCRATCH)
    inodes = max(spec.tmp_size // 4096, 1024)
    mounts.mount("tmpfs", _SCRATCH, NO_SUID | NO_DEV, f"mode=755,size={spec.tmp_size},nr_inodes={inodes}")
    runtime = f"/run/user/{spec.agent.uid}"
    for path in ("/dev/shm", runtime) if spec.read_all else ("/tmp", "/var/tmp", "/dev/shm", runtime):
        source = f"{_SCRATCH}/{path.replace('/', '-')}"
        os.mkdir(source)
        os.chmod(source, 0o700 if path == runtime else 0o1777)
        if path == runtime:
            os.chown(source, spec.agent.uid, spec.agent.uid)
        _bind(source, path, NO_SUID | NO_DEV)
    mounts.unmount(_SCRATCH)  # Codex's sandbox fails on a second name for /tmp that it cannot enter
    if not os.path.lexists("var/run"):
        os.symlink("../run", "var/run")


def _devices() -> None:
    for name in _DEVICES:
        _bind(f"/dev/{name}", f"/dev/{name}", NO_SUID | NO_EXEC | READ_ONLY)
    for name, target in _DEVICE_LINKS.items():
        os.symlink(target, f"dev/{name}")
    os.mkdir("dev/pts")
    mounts.mount("devpts", "dev/pts", NO_SUID | NO_EXEC, "newinstance,ptmxmode=0666,mode=0600,max=256")


def _clone(source: str, flags: int, recursive: bool = False) -> int:
    fd = os.open(source, os.O_PATH)
    try:
        return mounts.clone(fd, flags, recursive=recursive)
    finally:
        os.close(fd)


def _bind(source: str, path: str, flags: int, recursive: bool = False) -> None:
    """All these paths are root's, and no process of the agent's exists yet."""
    _place(_clone(source, flags, recursive), "." + path)


def _place(tree: int, path: str) -> None:
    if stat.S_ISDIR(os.fstat(tree).st_mode):
        os.makedirs(path, exist_ok=True)
    elif not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.mknod(path)
    target = files.open_exact(path)
    mounts.attach(tree, target)
    os.close(target)
    os.close(tree)


def _overlay(path: str, tree: int) -> None:
    """resolv.conf is often a symlink into /run. A file that the host lacks is left out."""
    if os.path.lexists(path):
        _place(tree, os.path.realpath(path))
