"""A session's first process, for as long as it is root: it builds the view, and becomes the agent."""

import array  # noqa: F401  (socket.send_fds would import it too late)
import importlib
import os
import signal
import sys
from typing import NamedTuple

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import credentials, descriptors, process
from agentuser.monitor import cgroup, open_checks, view
from agentuser.monitor.children import Caller
from agentuser.protocol import wire
from agentuser.protocol.stages import Built, SessionStart
from agentuser.protocol.wire import Channel

_INIT = "agentuser.session.init"  # what it runs as the agent


class Setting(NamedTuple):
    caller: Caller
    start: SessionStart
    from_pam: dict[str, str]
    syscalls: bytes
    checkers_syscalls: bytes
    engines_syscalls: bytes


def main(setting: Setting, monitor: Channel, to_service: int, others: list[int]) -> int:
    """`others` are the network's namespace and then any descriptors of the engine and the open checker."""
    start, holder = setting.start, os.getppid()
    split = 3 if start.containers else 1
    network, for_engine, for_checker = others[:1], others[1:split], others[split:]
    if for_checker:
        open_checks.start_checker(setting.caller, setting.checkers_syscalls, for_checker)
    process.close_other_fds([monitor.fileno(), to_service, *network, *for_engine])
    process.set_name("agentuser-init")
    os.setsid()
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    process.make_urgent(0)  # it takes a fork bomb along
    if for_engine:
        from agentuser.monitor import containers  # few sessions have any
    _keep_importable(_INIT, *([containers.ENGINE] if for_engine else []))
    try:
        cgroup.write("/proc/self/oom_score_adj", "800")  # short of memory, the host ends the agent first
        if start.cgroup:
            cgroup.write(f"{start.cgroup}/cgroup.procs", "0")
        handles = [] if start.bare else view.enter(setting.caller.caller_info, start, network[0])
        if for_engine:
            containers.start(setting.engines_syscalls, *for_engine)
        kept = credentials.CAP_DAC_READ_SEARCH if start.read_all else None
        credentials.become(start.agent, start.agent, keep=kept)
        process.die_with_parent()
        process.load_seccomp(setting.syscalls)
        monitor.send(Built(os.getpid()), [os.pidfd_open(os.getpid()), *handles])
    except OSError as error:
        what = f"{error.filename}: " if error.filename else ""
        message = f"cannot set up the session: {what}{error.strerror}"
        monitor.tell(wire.failure(Error(message, "see `agentuser doctor`")))
        return 125
    monitor.close()
    if start.bare and os.getppid() != holder:  # the holder died before `die_with_parent` took effect
        return 125
    return int(importlib.import_module(_INIT).main(to_service, layout.home_of(start.user), setting.from_pam))


def _keep_importable(*modules: str) -> None:
    """Init is imported as the agent, inside a view that may lack /opt. So imports go through descriptors."""
    if not __file__.startswith(layout.INSTALL + "/"):  # root's own copy, which the agent may not read at all
        for module in modules:
            importlib.import_module(module)
    for package in ("agentuser", "agentuser.linux", "agentuser.model", "agentuser.protocol"):
        search_path = sys.modules[package].__path__
        search_path[:] = [descriptors.link_to(os.open(search_path[0], os.O_PATH))]
