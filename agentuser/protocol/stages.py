"""What passes between the monitor and its own children, as a session starts and ends."""

from agentuser.protocol.wire import Message


class SessionStart(Message, tag="Start"):
    """To the PAM holder, with the lock and the service's channel.

    Unless it is bare, the network follows, and then what the open checker needs, if there is to be one.
    """

    agent: int
    user: str
    bare: bool
    nested: bool
    read_all: bool
    cgroup: str
    containers: bool = False  # then the engine's user namespace and channel follow the network


class Stage(Message):
    """To the monitor, from the PAM holder or from the first process while that is root."""


class Built(Stage, tag="Built"):
    """With the first process's pidfd and, unless bare, its mount namespace, root and hidden folder."""

    pid: int


class Ended(Stage, tag="Ended"):
    pass
