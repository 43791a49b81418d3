"""The host's GPUs: the nodes that `run --gpu` grants, and the parts of /sys that their libraries read."""

import os
import stat
import time
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from glob import glob

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import granting
from agentuser.grants.checks import Target
from agentuser.linux import opening
from agentuser.model import rules, view
from agentuser.model.policy import GPU_NODES
from agentuser.model.records import Agent
from agentuser.model.rights import R, W
from agentuser.store import grants

_NVIDIA_CARD, _RENDER_NODE = "/dev/nvidia[0-9]*", "/dev/dri/renderD*"
_NVIDIA_MEMORY = "/dev/nvidia-uvm"
# These hold only symlinks, of which those that lead to a GPU work in the session.
_INDEXES = ("/sys/bus/pci/devices", "/sys/dev/char", "/sys/class/drm")
_NUMA = "/sys/devices/system/node"
# For each kind of node: patterns for what CUDA, ROCm, Level Zero and Mesa read.
_IN_SYS = {
    _NVIDIA_CARD: (*_INDEXES, _NUMA, "/sys/module/nvidia*", "/sys/bus/pci/drivers/nvidia/*:*"),
    _RENDER_NODE: (*_INDEXES, "/sys/dev/char/{major}:{minor}/device"),
    "/dev/kfd": (_NUMA, "/sys/module/amdgpu", "/sys/class/kfd", "/sys/devices/virtual/kfd"),
}


def for_run(ctx: Context, agent: Agent | None, given: Collection[str]) -> list[tuple[Target, int]]:
    """The grants that `--gpu` adds to the `given` paths. A node that is refused is left out with a notice."""
    nodes = sorted({os.path.realpath(path) for pattern in GPU_NODES for path in glob(pattern)})
    if not any(map(_is_gpu, nodes)):
        raise Error(
            f"this host has no GPU: there is neither {_NVIDIA_CARD} nor {_RENDER_NODE}",
            "load its driver, or run without --gpu and without a profile that has gpu = true",
        )
    held = view.in_session(grants.in_force(ctx.store, agent.uid, time.time()), None) if agent else []
    wanted, refused = [], dict[str, Error]()
    for path in (path for path in nodes if path not in given):
        try:
            if (decided := rules.nearest(held, path)) and not decided.rights:
                raise Error(f"you have closed {path} with `agentuser deny`", "see `agentuser show`")
            wanted.append((granting.check(ctx, path, R | W), R | W))
        except Error as error:
            refused[path] = error
    usable = [path for path in nodes if path not in refused]
    if not any(map(_is_gpu, usable)):
        raise next(error for path, error in refused.items() if _is_gpu(path))
    for refusal in refused.values():
        ctx.notice(refusal.reason, refusal.hint)
    if any(fnmatchcase(path, _NVIDIA_CARD) for path in usable) and _NVIDIA_MEMORY not in nodes:
        ctx.notice(
            f"CUDA needs {_NVIDIA_MEMORY}, which is missing and which a session cannot make",
            "run `nvidia-modprobe -u -c=0`, and start the session again",
        )
    return wanted


def sys_folders(devices: Iterable[str]) -> list[str]:
    """The folders that a session with these devices sees, read-only. None unless one is a GPU's."""
    patterns = {
        pattern.format(major=os.major(found.st_rdev), minor=os.minor(found.st_rdev))
        for path in devices
        for node, needed in _IN_SYS.items()
        if fnmatchcase(path, node) and (found := opening.lstat(path))
        for pattern in needed
    }
    real = {os.path.realpath(path) for pattern in patterns for path in glob(pattern)}
    return rules.outermost(filter(_is_public_in_sys, real))


def _is_gpu(path: str) -> bool:
    """The other nodes belong to a driver, and are of no use alone."""
    return fnmatchcase(path, _NVIDIA_CARD) or fnmatchcase(path, _RENDER_NODE)


def _is_public_in_sys(path: str) -> bool:
    """The monitor mounts no other folder. In an unprivileged container, /sys is not root's."""
    found = opening.lstat(path) if path.startswith("/sys/") else None
    return bool(found and stat.S_ISDIR(found.st_mode) and found.st_uid == 0 and found.st_mode & stat.S_IROTH)
