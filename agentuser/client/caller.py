"""Whose home the front end looks in, and with whose rights."""

import os
import pwd

from agentuser.client import spawn
from agentuser.model.owner import Owner
from agentuser.model.toolchains import NeededAccess
from agentuser.monitor import owners


class AsOwner:
    """Inside `with AsOwner(owner):` the kernel checks the owner's rights, and none of root's apply.

    The real and saved uids stay 0, so the owner can neither signal nor trace the process.
    """

    def __init__(self, owner: Owner) -> None:
        self._wanted = (owner.uid, owner.gid, list(owner.groups))

    def __enter__(self) -> None:
        self._before = (os.geteuid(), os.getegid(), os.getgroups())
        _switch(*self._wanted)

    def __exit__(self, *_: object) -> None:
        _switch(*self._before)


class FrontEndUser:
    """Inside `with`, root has only the rights of the owner that it acts for, who chose what is read."""

    def __init__(self, owner: str | None) -> None:
        uid = os.geteuid()
        name = spawn.acting_for(owner)
        self._switch = None
        self.unread: list[NeededAccess] = []  # the owner's settings files that could not be read
        if name:
            found = owners.by_uid(owners.uid_of(name))
            uid, self._switch = found.uid, AsOwner(found)
        self.is_switched = uid != os.geteuid()
        self.acts_for_another = self.is_switched and name != os.environ.get("SUDO_USER")
        try:
            self.named_home = pwd.getpwuid(uid).pw_dir
        except KeyError:
            self.named_home = "/nonexistent"
        self.home = os.path.realpath(self.named_home)

    def __enter__(self) -> None:
        if self._switch:
            self._switch.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._switch:
            self._switch.__exit__()


def _switch(uid: int, gid: int, groups: list[int]) -> None:
    os.seteuid(0)
    os.setgroups(groups)
    os.setegid(gid)
    os.seteuid(uid)
