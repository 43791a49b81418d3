"""The checks of `doctor` that need root. They repair nothing."""

import os
from shlex import quote

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import mounts, process
from agentuser.monitor import pam_holder, programs, seccomp
from agentuser.monitor.call import Call
from agentuser.monitor.open_checks import OpenChecks
from agentuser.protocol import operations as op

_SETUP = "sudo agentuser setup"


def check(call: Call, asked: op.CheckHost) -> op.Text:
    """Replies with nothing where the thing to check is missing."""
    checks = {
        "sudoers": _sudoers,
        "pam": _pam,
        "namespaces": _namespaces,
        "seccomp": _seccomp,
        "opens": _opens,
    }
    return op.Text(checks[asked.check](call))


def _sudoers(_: Call) -> str:
    if not os.path.exists(layout.SUDOERS):
        return ""
    if (found := os.stat(layout.SUDOERS)).st_uid or found.st_mode & 0o022:
        raise Error(f"{layout.SUDOERS} can be changed by others than root", _SETUP)
    programs.run("visudo", "-c", "-f", layout.SUDOERS, hint=_SETUP)
    with open(layout.SUDOERS, errors="replace") as lines:
        if not any(line.startswith(f"%{layout.GROUP} ") and layout.MONITOR in line for line in lines):
            raise Error(f"{layout.SUDOERS} does not let the group run the monitor", _SETUP)
    return f"the group {layout.GROUP} may run the monitor"


def _pam(call: Call) -> str:
    from agentuser.linux.pam import PamError, Transaction  # on the launch path, only the PAM holder loads it

    if not os.path.exists(layout.PAM_FILE):
        return ""
    name = call.owner.name
    try:
        (transaction := Transaction("agentuser", name, name)).check_account()
        transaction.end()
    except PamError as error:
        fix = f"check `chage -l {quote(name)}`, /etc/nologin, /etc/security/access.conf, {layout.PAM_FILE}"
        raise Error(f"PAM refuses {name}: {error}", fix) from None
    return f"{name} passes the account checks"


def _namespaces(_: Call) -> str:
    def attempt() -> None:
        process.unshare(sum(process.NAMESPACES) - process.CLONE_NEWUSER)
        mounts.make_private()
        mounts.clone_path("/usr", mounts.READ_ONLY, recursive=True)

    if code := process.attempt(attempt):
        raise pam_holder.no_namespaces(OSError(code, os.strerror(code)))
    return "mount, PID, network and IPC namespaces can be made"


def _opens(_: Call) -> str:
    return "" if process.attempt(OpenChecks) else "each open in a session is checked, through fanotify"


def _seccomp(_: Call) -> str:
    return f"a filter of {len(seccomp.program(False, False)) // 8} instructions is ready"
