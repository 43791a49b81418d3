"""One operation in progress, and the checks that all of them share."""

import os
from functools import cached_property
from typing import TypeVar

from agentuser.errors import Error
from agentuser.linux import descriptors
from agentuser.monitor import ledger
from agentuser.monitor.children import Caller

T = TypeVar("T")


def require(condition: T | None, what: str) -> T:
    """Refuse the operation unless `condition` holds. Only a faulty or hostile service is ever refused."""
    if not condition:
        raise Error(f"the monitor refuses {what}", "try again, and report it if it happens again")
    return condition


class Call:
    def __init__(self, caller: Caller, fds: list[int]) -> None:
        self.caller = caller
        self.owner = caller.caller_info.owner
        self.policy = caller.caller_info.policy
        self.fds = fds  # closed afterwards
        self.given: list[int] = []  # sent with the reply, and then closed
        self._not_proc: set[int] = set()  # devices. `fds` keep them mounted, so no number is reused

    @cached_property
    def entry(self) -> ledger.OwnerEntry:
        return ledger.read().owners[str(self.owner.uid)]

    def user_of(self, agent: int) -> str:
        """For a uid that the owner's agents ever had: its user's name, or nothing if it has no account.

        Any other uid is refused, so operations also call this just as a check.
        """
        require(self.entry.holds(agent), "a uid that is not one of this owner's agents")
        return self.entry.accounts.get(str(agent), "")

    def account(self, agent: int) -> str:
        return require(self.user_of(agent), "an agent that has no account")

    def inode(self, fd: int) -> os.stat_result:
        """In /proc, an inode's owner changes with its process, and so proves nothing."""
        if (found := os.fstat(fd)).st_dev not in self._not_proc:
            require(descriptors.filesystem(fd) != descriptors.PROC_SUPER_MAGIC, "a file in /proc")
            self._not_proc.add(found.st_dev)
        return found
