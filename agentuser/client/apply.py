"""The method of `agentuser.api.Client` for policy files."""

import os
from collections.abc import Callable

from agentuser.client.connection import Requester
from agentuser.protocol.wire import Message


class ApplyMethods(Requester):
    def apply(
        self,
        file: str | os.PathLike[str],
        *,
        check: bool = False,
        prune: bool = False,
        allow_missing: bool = False,
        on_change: Callable[[Message], object] | None = None,
    ) -> Message:
        """Make the agents of a policy file match it. Returns `changed`, `changes` and `notes`.

        Every step is tried as a dry run before the first is taken; `check` stops there, and with
        `allow_missing` takes paths and secrets that do not exist for ones that are yet to come. `prune`
        destroys the other agents of the file's owners. `on_change` hears of each change as it is made.
        """
        from agentuser.client.converge import converge  # slow to import, and no other command needs it

        return converge(self, os.fspath(file), check, prune, check and allow_missing, on_change)
