"""agentuser-dock: waits for the first use of a session's Docker socket, and then becomes dockerd.

It is the agent, and root only in the user namespace that `monitor/containers.py` makes.
"""

import fcntl
import os
import resource
import select
import socket
from contextlib import suppress

from agentuser.linux import process
from agentuser.protocol.engine import StartEngine
from agentuser.protocol.wire import Channel

_LISTENER = 3  # where `dockerd -H fd://` looks for it
_BUSY = "another session of this agent has its container engine; use `docker` there, or end that session"


def main(to_service: int) -> None:
    null = os.open("/dev/null", os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    channel = Channel.on(to_service)
    if (start := channel.receive(StartEngine)) is None:
        return
    listener = socket.socket(fileno=channel.take_fds()[0])
    process.unshare(process.CLONE_NEWNS)  # the kernel locks these copies together, so no cover comes off
    channel.sock.send(b".")
    channel.close()
    if start.cores:
        os.sched_setaffinity(0, start.cores)
    limits = resource.getrlimit(resource.RLIMIT_NPROC)
    soft, hard = (start.max_tasks if old < 0 else min(old, start.max_tasks) for old in limits)
    resource.setrlimit(resource.RLIMIT_NPROC, (soft, hard))
    os.setsid()
    os.makedirs(data := start.environment["DATA"], exist_ok=True)
    lock = os.open(f"{data}/agentuser.lock", os.O_RDWR | os.O_CREAT, 0o600)
    while not _is_ours(lock):  # a second dockerd on the same folder would wait for ever
        _refuse(listener)
    kept = [fcntl.fcntl(fd, fcntl.F_DUPFD, _LISTENER + 1) for fd in (lock, listener.detach())]
    os.dup2(kept[1], _LISTENER)
    process.close_other_fds([_LISTENER, kept[0]])
    os.execve("/bin/sh", ["sh", start.script], start.environment)


def _is_ours(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _refuse(listener: socket.socket) -> None:
    """Answer one request as Docker's API reports an error, and wait for the next connection."""
    head = f"HTTP/1.1 503 Busy\r\nConnection: close\r\nContent-Length: {len(_BUSY)}\r\n\r\n"
    with suppress(OSError), listener.accept()[0] as client:
        client.settimeout(2)
        client.recv(1 << 16)
        client.sendall((head + _BUSY).encode())
    select.select([listener], [], [])
