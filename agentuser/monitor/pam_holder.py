"""Between the monitor and a session: it holds the PAM session, and outlives the agent's processes.

PAM modules change the process that calls them, and their limits are not meant for the monitor.
"""

import os
import resource
import select
import shlex
import signal
from collections.abc import Callable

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
    from agentuser.linux.pam import PamError, Transaction  # 20 ms, spent beside the service's work

    process.set_name("agentuser-pam")
    if (start := monitor.receive(SessionStart)) is None:
        return
    lock, to_service, *network = monitor.take_fds()
    user = owner = caller.caller_info.owner.name
    try:
        syscalls = seccomp.program(start.nested, start.read_all)
        _ensure_pam_file()
        owners = Transaction("agentuser", user, owner)
        owners.check_account()
        agents = Transaction("agentuser", user := start.user, owner)
        agents.check_account()
        for limit, values in caller.limits.items():
            resource.setrlimit(limit, values)
        environment = agents.open_session()
        try:
            first = first_process.Setting(caller, start, environment, syscalls)
            pid = _fork(start.bare, lambda: first_process.main(first, monitor, to_service, network))
            os.close(to_service)
            _wait(monitor, pid, start.bare)
            os.close(lock)
            monitor.tell(Ended())
        finally:
            agents.close_session()
            agents.end()
            owners.end()
    except PamError as error:
        hint = f"ask an admin to check `chage -l {shlex.quote(user)}` and {layout.PAM_FILE}"
        if os.path.exists("/run/nologin"):
            hint = "the host is starting or stopping; give a unit After=systemd-user-sessions.service"
        monitor.tell(wire.failure(Error(f"PAM refused a session for {user}: {error}", hint)))
    except Error as error:
        monitor.tell(wire.failure(error))


def _ensure_pam_file() -> None:
    """Root needs no setup. Without the file, PAM would use the `other` service, which often denies all."""
    if not os.path.exists(layout.PAM_FILE):
        with open(draft := f"{layout.PAM_FILE}.{os.getpid()}", "w") as file:
            file.write(PAM_TEXT)
        os.rename(draft, layout.PAM_FILE)


def _fork(bare: bool, work: Callable[[], int]) -> int:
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
    select.select([first := os.pidfd_open(pid), monitor.fileno()], [], [])
    signal.pidfd_send_signal(first, signal.SIGKILL)
    os.waitpid(pid, 0)
    if bare:
        processes.end_descendants()
