"""Having the kernel report each change in the folders that a session's checkpoints hold."""

import os

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.linux import descriptors, fanotify, fanotify_events
from agentuser.linux import fanotify_events as events
from agentuser.opens.change_log import ChangeLog
from agentuser.protocol.operations import OpenChangeEvents
from agentuser.store.copies import Checkpoint

# Not FAN_ATTRIB, which each grant and revoke would raise for every file. The agent changes the mode of a file
# of the owner's only through the chmod server, which says so itself.
_EVENTS = (
    events.NAMING | events.WRITING | events.FAN_DELETE_SELF | events.FAN_EVENT_ON_CHILD | fanotify.FAN_ONDIR
)


class MarkedTree:
    """A folder is marked while the checkpoint has it open, so no change falls between the two."""

    row: Checkpoint
    left_out: set[str]  # by the checkpoint

    def __init__(self, group: int | None) -> None:
        self.group = group
        self.folders: dict[bytes, str] = {}  # by the handle that events name each with
        self.is_whole = group is not None  # whether every folder has its mark

    def mark(self, fd: int, path: str, more_events: int = 0) -> str | None:
        """Returns the path under which the folder was marked before, if it was."""
        if self.group is None:
            return None
        try:
            # The top may be open with O_PATH.
            fanotify.mark(self.group, 0, _EVENTS | more_events, fd if path else descriptors.link_to(fd))
        except OSError:  # overlayfs and Btrfs subvolumes, on older kernels
            self.is_whole = False
            return None
        handle = fanotify_events.handle_of(fd)
        before, self.folders[handle] = self.folders.get(handle), path
        self.is_whole = self.is_whole and bool(handle)
        return before

    def hear_chmods(self, fd: int, path: str) -> None:
        """For a folder in which the agent has made files, whose chmod needs no server.

        One that has just taken that path stays unmarked. If it had a mark when the event of its arrival is
        heard, nobody would list what was made in it before the mark.
        """
        if self.folders.get(fanotify_events.handle_of(fd)) == path:
            self.mark(fd, path, events.FAN_ATTRIB)


class Marks:
    """For one session. A bare one has no PID namespace, so no event could say who made a change."""

    def __init__(self, ctx: Context, has_events: bool) -> None:
        self.trees: list[MarkedTree] = []
        try:
            self.log = ChangeLog.on(ctx.monitor.open(OpenChangeEvents())[0]) if has_events else None
        except Error:  # a container without fanotify
            self.log = None

    def give_up(self) -> None:
        """For a session without an open checker, in which nobody would read the events."""
        for fd in self.log or ():
            os.close(fd)
        self.log = None
        for tree in self.trees:
            tree.group, tree.is_whole = None, False

    def new_tree(self) -> MarkedTree:
        """The caller adds it to `trees` once its checkpoint is taken."""
        return MarkedTree(self.log.group if self.log else None)
