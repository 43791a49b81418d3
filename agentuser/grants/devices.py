"""Granting a character device. The session gets a node of its own, so no ACL is written anywhere."""

import os
import stat

from agentuser import layout
from agentuser.linux import opening
from agentuser.model.policy import Policy
from agentuser.model.rights import W, X
from agentuser.monitor import mounts, view
from agentuser.quoting import quote


def is_in_every_session(path: str) -> bool:
    return path in (f"/dev/{name}" for name in (*view.DEVICES, "ptmx"))


def obstacle(path: str, wanted: int, policy: Policy) -> tuple[str, str] | None:
    """Why no session may have the device at this real path with these rights, and a hint."""
    found = opening.lstat(path)
    if found is None:
        return "it is not there", "plug the device in, or load its driver"
    if not stat.S_ISCHR(found.st_mode):
        return "it is not a character device", "name one device, such as /dev/kvm; for a disk, grant a folder"
    if is_in_every_session(path) or path.startswith("/dev/pts/"):
        return "every session has its own already", "leave it out"
    if wanted & X:
        return "a device can only be granted r or rw", f"agentuser grant {quote(path)} rw"
    if path not in mounts.listed_devices(policy):
        return "host policy does not list it", f"an admin can add it to device_paths in {layout.CONFIG}"
    if not os.access(path, wanted, effective_ids=True):
        return f"you cannot {'read and write' if wanted & W else 'read'} it yourself", _way_in(found)
    return None


def _way_in(found: os.stat_result) -> str:
    import grp

    try:
        group = grp.getgrgid(found.st_gid).gr_name
    except KeyError:
        group = str(found.st_gid)
    if found.st_gid and found.st_mode & stat.S_IWGRP:
        return f"an admin can add you to its group: sudo usermod -aG {quote(group)} $USER"
    return "ask an admin for access to it"
