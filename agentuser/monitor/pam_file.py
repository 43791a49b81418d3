"""The text of agentuser's PAM service file."""

import os

# `setup` replaces the file only while it starts with this line, so an admin's own bars outlive upgrades.
PAM_HEADER = "# Written by agentuser. Delete this line to keep your edits.\n"


def _account_checks() -> str:
    for stack in ("common-account", "system-auth"):
        if os.path.exists("/etc/pam.d/" + stack):
            return "include    " + stack
    return "required   pam_unix.so"


# The host's common session stack is left out: pam_systemd would start a user manager for the agent,
# outside its session, and pam_loginuid would hide which person started it.
PAM_TEXT = f"""{PAM_HEADER}\
# The account checks run for the owner and for the agent. Nobody authenticates through this service.
auth      required   pam_deny.so
password  required   pam_deny.so
account   requisite  pam_nologin.so
account   requisite  pam_access.so
account   {_account_checks()}
session   required   pam_limits.so
session   required   pam_env.so user_readenv=0
"""
