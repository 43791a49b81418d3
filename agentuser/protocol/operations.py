"""All that a service can ask of root. `monitor/dispatch.py` names the function that checks and does each.

`agent` is a uid, which the ledger must hold for the service's owner. FDS names the descriptors that go along.
"""

from typing import ClassVar, Generic, Literal, NamedTuple, TypeVar

from agentuser.protocol.wire import AnyText, Done, Message

R = TypeVar("R", bound=Message)


Step = Literal[
    "folder", "file", "bind", "map", "device", "cover", "flag", "park", "move",
    "unmount", "detach", "copy", "pin", "unpin",
]  # fmt: skip


class Operation(Message, Generic[R]):
    """R is its reply, which may bring descriptors too."""

    FDS: ClassVar[tuple[str, ...] | None] = ()  # None for a batch


class Number(Message, tag="Number"):
    value: int


class Numbers(Message, tag="Numbers"):
    values: list[int]


class Text(Message, tag="Text"):
    value: str


# Accounts


class ReserveUid(Operation[Number], tag="ReserveUid"):
    """Two uids that were never used: an agent's, and after it its gateway's."""


class Uids(Message, tag="Uids"):
    first: int
    last: int
    room: int  # for this many more agents
    users: list[str]  # of other owners' agents, as /etc/passwd shows them to anyone


class CountUids(Operation[Uids], tag="CountUids"):
    """For `doctor`."""


class AddAccount(Operation[Text], tag="AddAccount"):
    """For the uid that was reserved last. Replies with the user's name."""

    agent: int
    name: str


class RemoveAccount(Operation[Done], tag="RemoveAccount"):
    """With its home. Also after half an `AddAccount`, and again."""

    agent: int


class EmptyHome(Operation[Number], tag="EmptyHome"):
    """Replies 1 if it had anything in it."""

    agent: int


# Processes


class EndProcesses(Operation[Number], tag="EndProcesses"):
    """All of the agent's, in a session or not. Replies with their number."""

    agent: int


class ViewProcesses(Operation[Done], tag="ViewProcesses"):
    """For a host whose /proc hides them. Replies with a /proc that holds this agent's alone."""

    agent: int


class OpenMemoryMap(Operation[Done], tag="OpenMemoryMap"):
    """Replies with smaps_rollup of an agent's process."""

    FDS = ("the process's folder in /proc",)


# An agent's inodes


class InodeChange(Message, tag="Change"):
    """Made in this order. ACLs are in hex, and an empty default ACL removes it."""

    mode: int | None = None
    group: int | None = None  # with this, the inode becomes the owner's
    access: str | None = None
    default: str | None = None
    if_mode: int | None = None  # nothing is changed unless this is still the inode's st_mode


class ChangeInodes(Operation[Numbers], tag="ChangeInodes"):
    """The descriptors are changed in order. Replies with an errno, or 0, for each."""

    FDS = None
    changes: list[InodeChange]
    chosen: list[int]  # for each descriptor, its change's place in that list


class OpenFile(Operation[Done], tag="OpenFile"):
    """Replies with an agent's file, open for reading."""

    FDS = ("the file",)


class GiveFile(Operation[Done], tag="GiveFile"):
    """Each descriptor's file, which must be the owner's, becomes the agent's."""

    FDS = None
    agent: int


# A session. A monitor runs one at most.


class PrepareSession(Operation[Done], tag="PrepareSession"):
    """Start loading PAM on one core, while the service works on another."""

    with_account: bool = False  # and what `AddAccount` needs


class OpenChangeEvents(Operation[Done], tag="OpenChangeEvents"):
    """Replies, once, with a fanotify group that reports names, and has no mark yet."""


class StartSession(Operation[Text], tag="StartSession"):
    """Replies with any cgroup, a channel to the first process, the network's sockets, and git's folder."""

    FDS = ("the session's lock", "the folder of its files, which the agent is to read")
    agent: int
    bare: bool
    nested: bool
    read_all: bool
    memory: int = 1 << 60
    max_procs: int = 1 << 20
    cpu_percent: int = 0
    containers: bool = False  # then a channel to the engine follows the one to the first process


class ReachOpenChecker(Operation[Done], tag="ReachOpenChecker"):
    """Replies, once, with a channel to it and its group of renames. With nothing if the session has none."""


class AwaitSession(Operation[Number], tag="AwaitSession"):
    """Replies with the first process's pid (as it sees it) and pidfd and, unless bare, its view's root."""


class ChangeMounts(Operation[Number], tag="ChangeMounts"):
    """One step in the session's view, as `monitor/mounts.py` describes. Replies with an errno, or 0."""

    FDS = None
    step: Step
    read_only: bool = False
    name: str = ""  # of an entry in a folder that is passed
    check_opens: bool = False  # through the mount that `bind` or `map` makes


class SetRedirects(Operation[Done], tag="SetRedirects"):
    """Send the agent's connections to the gateway: all that leave loopback, and these on it."""

    loopback: list[tuple[int, int, int]]  # an IPv4 address, its prefix length and a port
    wait: bool  # until it is in force


class StartGateway(Operation[Done], tag="StartGateway"):
    """Replies with a channel to it."""


class StopGateway(Operation[Done], tag="StopGateway"):
    pass


class EndSession(Operation[Number], tag="EndSession"):
    """With `wait`, replies 1 once its last process is known to be gone."""

    wait: bool


# The audit log and the host


class AuditLine(NamedTuple):
    """In the log, as a JSON object. A change has two lines with one id: before it, and with its result."""

    id: int
    time: float
    actor: str
    agent: str
    action: str
    detail: str  # JSON
    result: str


UNFINISHED = "unfinished"


class Record(Operation[Number], tag="Record"):
    """The monitor adds the time and who is asking. Replies with the record's number."""

    name: AnyText
    action: AnyText
    detail: AnyText  # JSON
    result: AnyText | None  # None for a change that has only begun
    finishes: int | None = None  # the number of such a record


class OpenAuditLog(Operation[Done], tag="OpenAuditLog"):
    """Replies with the files of the owner's own log, the newest first."""


class CheckHost(Operation[Text], tag="CheckHost"):
    """For `doctor`. Changes nothing, and replies with what it found."""

    check: Literal["sudoers", "pam", "namespaces", "seccomp", "opens"]


class Connect(Operation[Done], tag="Connect"):
    """Replies with another channel to this monitor, for a child of the service."""
