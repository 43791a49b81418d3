"""The service's switch between its two uids: the owner's, and its own, which guards the state."""

import errno
import os

from agentuser.linux.libc import libc

_UID_MASK = 0xFFFFFFFF  # the call returns a uid as a signed int


def set_fsuid(uid: int) -> int:
    """Have this thread open files as `uid`, and return the one before.

    setfsuid(2) reports no error. So this asks again with -1, which only returns the current one.
    """
    before: int = libc.setfsuid(uid) & _UID_MASK
    if libc.setfsuid(-1) & _UID_MASK != uid:
        raise OSError(errno.EPERM, os.strerror(errno.EPERM), "setfsuid")
    return before


class AsService:
    """Inside `with AsService():` this thread opens files as the real uid, and not as the owner."""

    def __enter__(self) -> None:
        self._before = set_fsuid(os.getuid())

    def __exit__(self, *_: object) -> None:
        set_fsuid(self._before)
