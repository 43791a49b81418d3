"""Starting the monitor. This imports next to nothing, so that the monitor can load while we do."""

import _socket
import _thread
import os
import sys

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux.memory import memory_file
from agentuser.quoting import quote

Started = tuple[int, int, int]  # its pid, our end of the socket pair that is its stdin, and what it printed

_MAX_NAME = 4096  # longer than any user's, and short enough for an environment

_started_ahead: list[tuple[dict[str, str], Started]] = []  # with its environment


def start(owner: str | None = None) -> Started:
    """A monitor for the caller; if that is root, for the owner that it acts for."""
    environment = _environment(owner)
    if not _started_ahead:
        return _spawn(environment)
    its_environment, ahead = _started_ahead.pop()
    if its_environment == environment:
        return ahead
    pid, *fds = ahead
    for fd in fds:
        os.close(fd)
    try:
        return _spawn(environment)
    finally:
        reap(pid)


def start_ahead() -> None:
    """Start a monitor early, for the next `start` to take. If none does, it exits without doing anything."""
    try:
        environment = _environment(None)
        _started_ahead.append((environment, _spawn(environment)))
    except Error:
        pass


def reap(pid: int) -> None:
    try:
        os.waitpid(pid, 0)
    except ChildProcessError:
        pass


def reap_later(pid: int) -> None:
    """It waits for its thread to start, since Python before 3.11.6 crashes if it exits just then."""
    started = _thread.allocate_lock()

    def work() -> None:
        started.release()
        reap(pid)

    started.acquire()
    _thread.start_new_thread(work, ())
    started.acquire()


def acting_for(owner: str | None) -> str | None:
    """The user that root acts for: the one that it names, or else the one who ran sudo."""
    return (owner or os.environ.get("SUDO_USER") or None) if os.geteuid() == 0 else None


def owners_uid(owner: str | None) -> int:
    """For a request that starts no monitor."""
    if not (name := owner or acting_for(None)):
        return os.geteuid()
    from agentuser.monitor import owners  # only root, as a rule, names one

    if (uid := owners.uid_of(name)) != os.geteuid() != 0:
        raise Error("only root can act for another user", "leave out --owner, or use sudo")
    return uid


def not_set_up() -> Error:
    program = os.path.abspath(sys.argv[0]) if sys.argv[0].endswith("/agentuser") else "agentuser"
    hint = f"install sudo if need be, then run: sudo {quote(program)} setup"
    return Error("this host is not set up for agentuser", hint)


def _environment(owner: str | None) -> dict[str, str]:
    """The monitor reads no request, so this is where root names the owner."""
    environment = {"PATH": layout.SYSTEM_PATH}
    if name := acting_for(owner):
        if not _fits_environment(name):
            raise Error(f"there is no user '{name}'", "check the name with `getent passwd`")
        environment["AGENTUSER_OWNER"] = name
        if actor := os.environ.get("SUDO_USER"):
            environment["AGENTUSER_ACTOR"] = actor
    return environment


def _fits_environment(name: str) -> bool:
    try:
        return len(name) <= _MAX_NAME and b"\0" not in os.fsencode(name)
    except UnicodeEncodeError:
        return False


def _spawn(environment: dict[str, str]) -> Started:
    argv = _command()
    ours, theirs = _socket.socketpair()
    printed = memory_file("monitor-output")
    actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((theirs.fileno(), 0), (printed, 1), (printed, 2))]
    try:
        # In a session of its own, the monitor gets none of the terminal's signals.
        pid = os.posix_spawn(argv[0], argv, environment, file_actions=actions, setsid=True)
    except OSError as error:
        os.close(printed)
        raise Error(f"cannot start {argv[0]}: {error.strerror}", "see `agentuser doctor`") from None
    finally:
        theirs.close()
    return pid, ours.detach(), printed


def _command() -> list[str]:
    if os.geteuid() == 0:
        if all(hasattr(os, call) for call in ("memfd_create", "pidfd_open", "copy_file_range")):
            return layout.python_command(
                "monitor.main"
            )  # the code that root runs already, so it needs no setup
        if os.path.exists(layout.MONITOR):
            return [layout.MONITOR]
        raise Error(
            "this Python lacks system calls that the monitor needs",
            "run `agentuser setup`, which uses the system's",
        )
    for folder in layout.SYSTEM_PATH.split(":"):
        if os.path.exists(f"{folder}/sudo") and os.path.exists(layout.MONITOR):
            return [f"{folder}/sudo", "-n", layout.MONITOR]
    raise not_set_up()
