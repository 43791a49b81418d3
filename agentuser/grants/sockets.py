"""Granting one Unix socket. Whatever listens there acts with its own user's rights, so that user decides."""

import errno
import os
import socket
import stat

from agentuser import layout
from agentuser.linux import descriptors
from agentuser.linux.sockets import peer_uid
from agentuser.model.owner import Owner
from agentuser.model.policy import Policy
from agentuser.model.rights import R, W
from agentuser.quoting import quote

_PATIENCE = 2.0


def obstacle(
    fd: int, path: str, wanted: int, owner: Owner, policy: Policy, include_private: bool
) -> tuple[str, str] | None:
    """Why it may not be granted, and a hint."""
    found, again = os.fstat(fd), f"agentuser grant {quote(path)} rw"
    if wanted != R | W:
        return "it is a socket, which can only be granted rw", again
    if found.st_uid != owner.uid and not found.st_mode & stat.S_IWOTH:
        return "its mode keeps other users out, and an agent is in no group", "have its server open it to all"
    try:
        users = {found.st_uid, _listener(fd)}
    except OSError as error:
        if error.errno == errno.EPROTOTYPE:
            return "it is a datagram socket, whose listener cannot be told", "grant a stream socket"
        return f"it takes no connection ({(error.strerror or 'timed out').lower()})", "start its server first"
    if 0 in users and path not in map(os.path.realpath, policy.socket_paths):
        hint = f"an admin can add it to socket_paths in {layout.CONFIG}"
        return "root is behind it, and host policy does not list it", hint
    if owner.uid in users and not include_private:
        return "what listens on it acts as you", f"if you mean it: {again} --include-private"
    return None


def may_be_connected(view_root: int, path: str) -> bool:
    """Whether a session holds a connection. The kernel lists the server's end in the session's network."""
    try:
        with open(os.open("proc/1/net/unix", os.O_RDONLY, dir_fd=view_root), "rb") as table:
            name = os.fsencode(os.path.basename(path)) + b"\n"
            return any(line.endswith(name) for line in table)
    except OSError:
        return True


def _listener(fd: int) -> int:
    def ask(kind: int) -> int:
        with socket.socket(socket.AF_UNIX, kind) as probe:
            probe.settimeout(_PATIENCE)
            probe.connect(descriptors.link_to(fd))
            return peer_uid(probe)

    try:
        return ask(socket.SOCK_STREAM)
    except OSError as error:
        if error.errno != errno.EPROTOTYPE:
            raise
    return ask(socket.SOCK_SEQPACKET)
