"""Between the supervisor and a session: it holds the PAM session, and outlives the agent's processes.

PAM modules change the process that calls them, and their limits are not meant for the supervisor.
"""

import os
import resource
import select
import signal
from collections.abc import Callable

from agentuser import layout
from agentuser.errors import Error, quote
from agentuser.linux import process
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel

Limits = dict[int, tuple[int, int]]


class Keeper:
    """Started before anything else, so that PAM loads on one core while the supervisor works on another."""

    def __init__(self, callers_limits: Limits) -> None:
        self.channel, theirs = Channel.pair()
        process.fork(lambda: _keep(theirs, callers_limits))
        theirs.close()

    def close(self) -> None:
        """Without its supervisor, a keeper ends the session."""
        self.channel.close()


def _keep(channel: Channel, callers_limits: Limits) -> None:
    process.close_other_fds([channel.fileno()])
    process.set_name("agentuser-pam")
    from agentuser.linux.pam import PamError, Transaction
    from agentuser.monitor import init, seccomp
    from agentuser.session.spec import Spec

    if (who := channel.receive()) is None:
        return
    user = who["owner"]
    try:
        syscalls = seccomp.program(who["nested"], who["read_all"])
        _ensure_pam_file()
        owners = Transaction("agentuser", user, who["owner"])
        owners.check_account()
        user = who["user"]
        agents = Transaction("agentuser", user, who["owner"])
        agents.check_account()
        for limit, values in callers_limits.items():
            resource.setrlimit(limit, values)
        environment = agents.open_session()
    except PamError as error:
        hint = f"ask an admin to check `chage -l {quote(user)}` and {layout.PAM_FILE}"
        channel.tell(wire.failure(Error(f"PAM refused a session for {user}: {error}", hint)))
        return
    except Error as error:
        channel.tell(wire.failure(error))
        return
    try:
        if message := channel.receive():
            spec = Spec.load(message["spec"])
            lock, to_init, *network = channel.take_fds()
            pid = _start(spec.bare, lambda: init.main(spec, environment, syscalls, to_init, network))
            os.close(to_init)
            _wait(channel, pid, spec.bare)
            os.close(lock)
            channel.tell({"ended": True})
    except Error as error:
        channel.tell(wire.failure(error))
    finally:
        agents.close_session()
        agents.end()
        owners.end()


def _ensure_pam_file() -> None:
    """Root needs no setup. Without the file, PAM would use the `other` service, which often denies all."""
    if not os.path.exists(layout.PAM_FILE):
        from agentuser.monitor.pam_file import PAM_TEXT

        draft = f"{layout.PAM_FILE}.{os.getpid()}"
        with open(draft, "w") as file:
            file.write(PAM_TEXT)
        os.rename(draft, layout.PAM_FILE)


def _start(bare: bool, first_process: Callable[[], int]) -> int:
    if bare:
        process.adopt_orphans()
        return process.fork(first_process)
    own = os.open("/proc/self/ns/pid", os.O_RDONLY)
    try:
        process.unshare(process.NEW_PID)
    except OSError as error:
        raise no_namespaces(error) from None
    pid = process.fork(first_process)
    process.setns(own, process.NEW_PID)  # PAM modules may start programs when the session closes
    return pid


def no_namespaces(error: OSError) -> Error:
    return Error(
        f"cannot make a session's namespaces: {error.strerror}",
        "in a container without CAP_SYS_ADMIN, `agentuser run --bare` runs with the uid and ACLs alone",
    )


def _wait(channel: Channel, pid: int, bare: bool) -> None:
    """Return once the session has no process left. A PID namespace ends with its first process."""
    first = os.pidfd_open(pid)
    try:
        channel.send({"pid": pid}, [first])
        events = select.poll()
        events.register(first, select.POLLIN)
        events.register(channel, select.POLLIN)
        events.poll()
    except OSError:
        pass
    signal.pidfd_send_signal(first, signal.SIGKILL)
    os.waitpid(pid, 0)
    if bare:
        from agentuser.session import usage as processes

        processes.end_descendants()
