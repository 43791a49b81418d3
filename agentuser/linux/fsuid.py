"""The service's switch between its two uids."""

import os

from agentuser.linux.libc import libc


class AsService:
    """Inside `with AsService():` this thread opens files as the real uid, and not as the owner."""

    def __enter__(self) -> None:
        self._before = libc.setfsuid(os.getuid())

    def __exit__(self, *_: object) -> None:
        libc.setfsuid(self._before)
