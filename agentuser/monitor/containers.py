"""What a session's container engine needs of root: a user namespace, and its first process in there.

In that namespace root is the agent, and the other users are ids that no account has. The namespace belongs to
the host's root, so the agent's own processes cannot enter it. It owns the session's network, whose only way
out is still the gateway.

Every session maps the same ids. Their processes are in different PID namespaces, and they can own files only
in an agent's home and /tmp: each writable folder of the owner's is mounted with a map that lacks them.
"""

import importlib
import os

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import process

ENGINE = "agentuser.session.engine"  # what the process runs as the agent
_FIRST, _COUNT = layout.CONTAINER_IDS.start, len(layout.CONTAINER_IDS)


def namespaces(agent: int) -> list[int]:
    """The engine's user namespace, the session's network in it, and the map for writable folders."""
    inside = f"0 {agent} 1\n1 {_FIRST + 1} {_COUNT - 1}\n"
    if agent >= _COUNT:  # the engine gives a container's files to the user that `-u $(id -u)` names
        inside += f"{agent} {_FIRST} 1\n"
    after = _FIRST + _COUNT
    others = f"0 0 {_FIRST}\n{after} {after} {0xFFFFFFFF - after}\n"
    try:
        return process.mapped_namespaces(inside, inside, True) + process.mapped_namespaces(others, others)
    except OSError as error:
        hint = "containers need user namespaces and all of the host's ids, which a container seldom has"
        raise Error(f"cannot make the container engine's namespaces: {error.strerror}", hint) from None


def start(syscalls: bytes, users: int, service: int) -> None:
    """Called by a session's first process, which is still root, once it has built the view."""

    def run() -> None:
        process.set_name("agentuser-dock")
        process.setns(users, process.CLONE_NEWUSER)  # from here on it has capabilities only in there
        os.setgroups([])
        os.setresgid(0, 0, 0)
        os.setresuid(0, 0, 0)
        process.load_seccomp(syscalls)
        main = importlib.import_module(ENGINE).main
        process.close_other_fds([service])
        main(service)

    process.fork(run)
