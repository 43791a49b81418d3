"""The monitor's two unprivileged children. Each gives up root before it imports its own code."""

import importlib
import os
import resource
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from agentuser import layout
from agentuser.linux import credentials, process
from agentuser.model.policy import CallerInfo
from agentuser.protocol.wire import Channel

_GATEWAY_FILES = 3584  # two sockets and two pipes for each of 512 connections, and some to spare
_GATEWAY_STACK = 1 << 19

Limits = dict[int, tuple[int, int]]


class Caller(NamedTuple):
    caller_info: CallerInfo
    actor: str  # who typed the command, for the audit log
    service_uid: int
    limits: Limits  # the caller's own, which its sessions get


def service(caller: Caller, front: Channel, monitor: Channel) -> None:
    owner = caller.caller_info.owner
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # its memory holds secrets
    preload_unless_readable(caller, owner.uid, owner.gid, owner.groups)
    credentials.become(owner.uid, owner.gid, owner.groups, real=caller.service_uid)
    importlib.import_module("agentuser.service.main").main(caller.caller_info, front, monitor)


def gateway(caller: Caller, uid: int, channel: Channel, network: int) -> None:
    """Its main thread stays in the host's network. Another stays in the session's, to make sockets there."""
    import queue  # the service does not wait for these
    import threading

    for fd in (1, 2):
        os.dup2(0, fd)
    os.setsid()
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (_GATEWAY_FILES, _GATEWAY_FILES))
    except (OSError, ValueError):
        pass  # it has the hard limit already
    preload_unless_readable(caller, uid, uid, ())
    threading.stack_size(_GATEWAY_STACK)
    credentials.forbid_gains()  # this holds for each thread alone, so it comes before the next one starts
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    def run_jobs() -> None:
        while True:
            jobs.get()()

    host = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    process.setns(network, process.CLONE_NEWNET)
    threading.Thread(target=run_jobs, daemon=True).start()
    process.setns(host, process.CLONE_NEWNET)
    process.close_other_fds([channel.fileno()])
    credentials.become(uid, uid)
    process.die_with_parent()
    importlib.import_module("agentuser.gateway.main").main(channel, jobs.put)


def preload_unless_readable(caller: Caller, uid: int, gid: int, groups: Sequence[int]) -> None:
    """Root may run a copy from a closed folder. Members run the installed one, which all can read."""
    if not caller.caller_info.by_root or __file__.startswith(layout.INSTALL + "/"):
        return
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(uid)
    readable = {path for path in (__file__, *sys.path) if os.access(path, os.R_OK, effective_ids=True)}
    os.seteuid(0)
    if any(os.path.exists(path) for path in {__file__, *sys.path} - readable):
        importlib.import_module("agentuser.service.preload")
