"""Starting the root helper. This imports next to nothing, so that the helper can load while we do."""

import _socket
import os
import sys

from agentuser import layout
from agentuser.errors import Error, quote

_started_ahead: list[tuple[int, int, int]] = []


def start() -> tuple[int, int, int]:
    """The helper's pid, our end of the socket pair that is its stdin, and a file with what it printed."""
    if _started_ahead:
        return _started_ahead.pop()
    argv = _command()
    ours, theirs = _socket.socketpair()
    printed = os.memfd_create("helper-output")
    actions = [(os.POSIX_SPAWN_DUP2, *pair) for pair in ((theirs.fileno(), 0), (printed, 1), (printed, 2))]
    try:
        # In a session of its own, the helper gets none of the terminal's signals.
        pid = os.posix_spawn(argv[0], argv, {"PATH": layout.SYSTEM_PATH}, file_actions=actions, setsid=True)
    except OSError as error:
        os.close(printed)
        raise Error(f"cannot start {argv[0]}: {error.strerror}", "see `agentuser doctor`") from None
    finally:
        theirs.close()
    return pid, ours.detach(), printed


def start_ahead() -> None:
    """For the next `start`, which reports any failure. A helper that gets no request does nothing."""
    try:
        _started_ahead.append(start())
    except Error:
        pass


def not_set_up() -> Error:
    program = os.path.abspath(sys.argv[0]) if sys.argv[0].endswith("/agentuser") else "agentuser"
    hint = f"install sudo if need be, then run: sudo {quote(program)} setup"
    return Error("this host is not set up for agentuser", hint)


def _command() -> list[str]:
    if os.geteuid() == 0:
        # Root runs the code that it already runs, so it needs no setup.
        return layout.python_command("service.main")
    for folder in layout.SYSTEM_PATH.split(":"):
        if os.path.exists(f"{folder}/sudo") and os.path.exists(layout.MONITOR):
            return [f"{folder}/sudo", "-n", layout.MONITOR]
    raise not_set_up()
