"""Between the monitor and a session: it holds the PAM session, and outlives the agent's processes.

PAM modules change the process that calls them, and their limits are not meant for the monitor.
"""

import os
import resource
import select
import shlex
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import process
from agentuser.monitor import first_process, processes, seccomp
from agentuser.monitor.children import Caller
from agentuser.monitor.pam_file import PAM_TEXT
from agentuser.protocol import wire
from agentuser.protocol.stages import Ended, SessionStart
from agentuser.protocol.wire import Channel


def hold(caller: Caller, monitor: Channel) -> None:
    from agentuser.linux import pam  # 20 ms, spent beside the service's work

    start = monitor.receive(SessionStart)
    if start is None:
        return
    owner = caller.caller_info.owner.name
    try:
        syscalls = seccomp.program(start.nested, start.read_all)
        _ensure_pam_file()
        with _refusal_explained(owner):
            owners = pam.Transaction("agentuser", owner, requester=owner)
            owners.check_account()
        with _refusal_explained(start.user):
            agents = pam.Transaction("agentuser", start.user, requester=owner)
            agents.check_account()
            for limit, values in caller.limits.items():  # first, so that pam_limits has the last word
                resource.setrlimit(limit, values)
            environment = agents.open_session()
        try:
            engines = seccomp.program(True, False, is_engine=True) if start.containers else b""
            filters = syscalls, seccomp.for_checker(), engines
            _run(first_process.Setting(caller, start, environment, *filters), monitor)
        finally:
            agents.close_session()
            agents.end()
            owners.end()
    except Error as error:
        monitor.tell(wire.failure(error))


@contextmanager
def _refusal_explained(user: str) -> Iterator[None]:
    from agentuser.linux.pam import PamError

    try:
        yield
    except PamError as error:
        hint = f"ask an admin to check `chage -l {shlex.quote(user)}` and {layout.PAM_FILE}"
        if os.path.exists("/run/nologin"):
            hint = "the host is starting or stopping; give a unit After=systemd-user-sessions.service"
        raise Error(f"PAM refused a session for {user}: {error}", hint) from None


def _run(setting: first_process.Setting, monitor: Channel) -> None:
    """Start the first process, and hold the session's lock until the last one is gone."""
    lock, to_service, *others = monitor.take_fds()
    bare = setting.start.bare
    pid = _fork(bare, lambda: first_process.main(setting, monitor, to_service, others))
    for fd in (to_service, *others):
        os.close(fd)
    _wait(monitor, pid, bare)
    os.close(lock)
    monitor.tell(Ended())


def _ensure_pam_file() -> None:
    """Root needs no setup. Without the file, PAM would use the `other` service, which often denies all."""
    if not os.path.exists(layout.PAM_FILE):
        with open(draft := f"{layout.PAM_FILE}.{os.getpid()}", "w") as file:
            file.write(PAM_TEXT)
        os.rename(draft, layout.PAM_FILE)


def _fork(bare: bool, work: Callable[[], int]) -> int:
    """Into a new PID namespace. A bare session has none, so its orphans must come to us to be found.

    This is no `Child`: the first process reports to the monitor and the service, and never to us.
    """
    if bare:
        process.adopt_orphans()
        return process.fork(work)
    own = os.open("/proc/self/ns/pid", os.O_RDONLY)
    try:
        process.unshare(process.CLONE_NEWPID)
    except OSError as error:
        raise no_namespaces(error) from None
    pid = process.fork(work)
    process.setns(own, process.CLONE_NEWPID)  # PAM modules may start programs when the session closes
    return pid


def no_namespaces(error: OSError) -> Error:
    hint = "in a container without CAP_SYS_ADMIN, `agentuser run --bare` runs with the uid and ACLs alone"
    return Error(f"cannot make a session's namespaces: {error.strerror}", hint)


def _wait(monitor: Channel, pid: int, bare: bool) -> None:
    """Return once the session has no process left. A PID namespace ends with its first process."""
    process.make_urgent(0)
    first = os.pidfd_open(pid)
    select.select([first, monitor.fileno()], [], [])  # until it exits, or the monitor hangs up
    signal.pidfd_send_signal(first, signal.SIGKILL)
    os.waitpid(pid, 0)
    if bare:
        processes.end_descendants()
