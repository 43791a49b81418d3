"""Naming the host's setting behind a failure that says only what the kernel or PAM said."""

import os

from agentuser import layout
from agentuser.errors import Error

SSSD_HINT = (
    "with Active Directory, SSSD refuses a PAM service that it does not know: "
    "add `ad_gpo_map_permit = +agentuser` to the domain in /etc/sssd/sssd.conf"
)

_WRITTEN = ("/etc", os.path.dirname(layout.STATE_DIR), "/run")
_OF_READ_ONLY = ("read-only file system", "filesystem is read-only", "readonly database", "cannot lock /etc/")
_ACCOUNT_STACKS = ("/etc/pam.d/common-account", "/etc/pam.d/system-auth")


def explained(error: Error) -> Error:
    """Add the likely cause as a hint. The monitor shares our mounts, so we can check those for it."""
    hint = error.hint
    if any(sign in error.message.lower() for sign in _OF_READ_ONLY) and (closed := _read_only()):
        hint = (
            f"{closed} is read-only here. Under systemd, take ProtectSystem= out of the unit, "
            f"or add: ReadWritePaths=/etc /run {layout.STATE_DIR} and the granted folders"
        )
    elif error.message.startswith("PAM refuse") and uses_sssd():
        hint = f"{hint}; {SSSD_HINT}"
    return Error(error.message, hint, error.code)


def without_new_privileges() -> Error | None:
    if "\nNoNewPrivs:\t1" not in _text("/proc/self/status"):
        return None
    return Error(
        "sudo cannot start agentuser's monitor: this process may gain no privileges, as in a sandbox",
        "under systemd, take NoNewPrivileges= out of the unit, with the options that imply it "
        "(such as DynamicUser=, SystemCallFilter= and PrivateDevices=); in Docker, no-new-privileges",
    )


def uses_sssd() -> bool:
    lines = (line for path in _ACCOUNT_STACKS for line in _text(path).splitlines())
    return any("pam_sss" in line and line.lstrip("-").startswith("account") for line in lines)


def _read_only() -> str:
    return next((path for path in _WRITTEN if os.statvfs(path).f_flag & os.ST_RDONLY), "")


def _text(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""
