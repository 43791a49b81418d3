"""Looking up owners."""

import os
import pwd

from agentuser.errors import Error
from agentuser.model.owner import Owner


def by_uid(uid: int) -> Owner:
    """An owner whose account is gone gets no groups and no home, so that its agents can still be removed."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return Owner(str(uid), uid, uid, (), "/nonexistent")
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Owner(entry.pw_name, uid, entry.pw_gid, groups, entry.pw_dir)


def uid_of(name: str) -> int:
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        if name.isascii() and name.isdigit() and int(name[:11]) < 1 << 32:
            return int(name)  # an owner whose account has been deleted
        raise Error(f"there is no user '{name}'", "check the name with `getent passwd`") from None
