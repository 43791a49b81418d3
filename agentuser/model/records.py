"""What agentuser keeps track of. Times are seconds since the epoch."""

from typing import NamedTuple

from agentuser import layout

# The identity of every device grant. A node is made anew at each boot, so the grant is for its name.
DEVICE = "device"


class Agent(NamedTuple):
    uid: int  # also its gid; uid + 1 is its gateway's
    name: str
    user: str
    state: str  # adding, live or dropping: anything but live is work for the next command
    created: float
    ttl: int | None  # as asked for
    expires: float | None
    throwaway: bool  # destroyed when its session ends
    profiles: str  # names, separated by spaces

    @property
    def gateway_uid(self) -> int:
        return self.uid + 1

    @property
    def home(self) -> str:
        return layout.home_of(self.user)


class Grant(NamedTuple):
    """An agent's rights at a path. One with no rights is what `agentuser deny` makes."""

    id: int
    agent: int
    session: int | None  # set when it lasts for one run
    path: str
    rights: int
    identity: str
    state: str  # as for an agent
    ttl: int | None
    expires: float | None
    umask: int
    private_tree: bool  # all owner-only at the first grant, so owner-only means nothing here
    include_private: bool
    unprotect: str  # relative paths, separated by NUL
    traverse: bool
    sensitive: bool
    scanned: float  # every name that was in the tree at this time has been looked at
    checked: float  # and every change of mode made before this time
    disk: str = ""  # the mount that it was on, to tell a missing disk from a deleted folder
    inherit: bool = False  # its folders get default ACLs
    socket_user: int | None = None  # for a socket, whose it is
    walk_due: bool = False  # its ACLs are those of an earlier version, or have been taken off

    @property
    def is_device(self) -> bool:
        return self.identity == DEVICE


class Guard(NamedTuple):
    """A path inside a grant that needs special care, as the last walk found it."""

    agent: int
    path: str
    kind: str  # see model.guards
    identity: str


NO_COMMAND = "(none)"  # of a session that only waits for commands to join it


class SessionRecord(NamedTuple):
    id: int
    agent: int
    pid: int  # the supervisor's
    started: float
    ended: float | None  # set once its processes are known to be gone
    command: str  # the program's name: arguments can hold secrets
    bare: bool
    nested: bool
