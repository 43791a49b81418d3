"""Owners, and acting with an owner's credentials."""

import os
import pwd

from agentuser.errors import Error
from agentuser.model.owner import Owner


def by_uid(uid: int, umask: int = 0o022) -> Owner:
    """An owner whose account is gone gets no groups and no home, so that its agents can still be removed."""
    try:
        entry = pwd.getpwuid(uid)
    except KeyError:
        return Owner(str(uid), uid, uid, (), "/nonexistent", umask)
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Owner(entry.pw_name, uid, entry.pw_gid, groups, entry.pw_dir, umask)


def uid_of(name: str) -> int:
    try:
        return pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        if name.isascii() and name.isdigit() and int(name[:11]) < 1 << 32:
            return int(name)  # an owner whose account has been deleted
        raise Error(f"there is no user '{name}'", "check the name with `getent passwd`") from None


class AsOwner:
    """Inside `with AsOwner(owner):` the kernel checks the owner's rights, and no capability applies.

    The real and saved uids stay 0, so the owner can neither signal nor trace the process.
    """

    def __init__(self, owner: Owner) -> None:
        self._wanted = (owner.uid, owner.gid, list(owner.groups))

    def __enter__(self) -> None:
        self._before = (os.geteuid(), os.getegid(), os.getgroups())
        _switch(*self._wanted)

    def __exit__(self, *_: object) -> None:
        _switch(*self._before)


class AsRoot:
    """Step back up from inside `AsOwner`, for one act on a descriptor that has been checked."""

    def __enter__(self) -> None:
        self._before = os.geteuid()
        os.seteuid(0)

    def __exit__(self, *_: object) -> None:
        os.seteuid(self._before)


def _switch(uid: int, gid: int, groups: list[int]) -> None:
    os.seteuid(0)
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(uid)
