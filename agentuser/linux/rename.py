"""renameat2(2)."""

import os

from agentuser.linux.libc import AT_FDCWD, check, libc

_RENAME_EXCHANGE = 2


def exchange(first: str, second: str, folder: int = AT_FDCWD) -> None:
    """Swap two paths in one step."""
    check(libc.renameat2(folder, os.fsencode(first), folder, os.fsencode(second), _RENAME_EXCHANGE), second)
