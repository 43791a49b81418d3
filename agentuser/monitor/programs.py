"""Run the host's own programs as root."""

import os
from collections.abc import Mapping

from agentuser.errors import Error, printable
from agentuser.layout import SYSTEM_PATH


def find(name: str) -> str | None:
    """Where a system program is. The caller's PATH plays no part."""
    paths = (os.path.join(folder, name) for folder in SYSTEM_PATH.split(":"))
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def run(name: str, *args: str, env: Mapping[str, str] | None = None, hint: str = "") -> str:
    """Run a program from `/` in a clean environment and return its output."""
    import sh  # 70 ms, which a launch of an agent that exists does not pay

    program = find(name)
    if program is None:
        raise Error(f"{name} is not installed", hint or f"install the package that provides {name}")
    environment = {**(env or {}), "PATH": SYSTEM_PATH, "LC_ALL": "C.UTF-8"}
    try:
        # In a session of its own, so that Ctrl-Z cannot stop useradd while it holds the host's lock.
        command = sh.Command(program)
        return str(command(*args, _env=environment, _cwd="/", _in="", _tty_out=False, _new_session=True))
    except sh.ErrorReturnCode as failure:
        lines = (failure.stderr or failure.stdout).decode(errors="replace").strip().splitlines()
        reason = printable(lines[-1]) if lines else f"exit code {failure.exit_code}"
        raise Error(f"{name} failed: {reason}", hint) from None
