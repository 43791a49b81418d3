"""What a session's supervisor says to its init, and to the owner's other services."""

import errno
import os
from typing import Literal, NamedTuple

from agentuser.protocol.wire import AnyText, Message

KILLED, TIMED_OUT = 137, 124  # exit codes of a session or a command that was ended


class Opening(Message):
    """From the service to init, before the command starts."""


class HomeHas(Opening, tag="HomeHas"):
    path: str


class Answer(Message, tag="Answer"):
    yes: bool


class Command(Opening, tag="Command"):
    """The command to run, which ends the opening. A bare session's brings a descriptor of its folder."""

    argv: list[str]  # empty for a session that only waits for commands to join it
    cwd: str
    stays: bool  # in the folder that came along, if it cannot reach `cwd` by its path
    defaults: dict[str, str]  # the environment that PAM may override
    environment: dict[str, str]  # and what it may not
    terminals: list[bool]  # for stdin, stdout and stderr
    joined: bool  # stdout and stderr are one file
    home_files: dict[str, str]  # written into the home where they are missing
    settings: dict[str, AnyText]  # the same, and kept current while the agent leaves them alone
    enforced: dict[str, str]  # by file, the settings that it gets at each launch, as JSON
    max_tasks: int
    cores: list[int]  # to start on, if not all
    umask: int
    owner: int | None  # whose files' modes and times the service may change for it
    groups: list[int]  # the owner's


class ToInit(Message):
    """From the supervisor, once the command is ready."""


class Signal(ToInit, tag="Signal"):
    """The first is 0, which starts the command."""

    number: int
    to_all: bool = False  # SIGSTOP for every process, and then SIGCONT for those that this has stopped


class Joined(ToInit, tag="Joined"):
    """Comes with a socket, on which a caller waits. See `join.py`."""

    program: str
    cwd: str  # empty for the session's


class InitEvent(Message):
    """From init, which is the agent's process and so is not trusted."""


class Ready(InitEvent, tag="Ready"):
    streams: list[str]  # the names of the descriptors that come along


class Suspended(InitEvent, tag="Suspended"):
    pass


class AllStopped(InitEvent, tag="AllStopped"):
    pass


class NoFolder(InitEvent, tag="NoFolder"):
    """The agent cannot enter the folder, so it starts in its home."""


class CannotRun(InitEvent, tag="CannotRun"):
    errno: int


def why_not_run(program: str, code: int) -> str:
    """The message for the errno of a `CannotRun`."""
    reason = "command not found in the session" if code == errno.ENOENT else os.strerror(code).lower()
    return f"{program}: {reason}"


class CannotEnter(InitEvent, tag="CannotEnter"):
    errno: int


class Running(InitEvent, tag="Running"):
    pid: int


class Exited(InitEvent, tag="Exited"):
    code: int  # as a shell gives it
    signal: int = 0  # that killed it

    @classmethod
    def of(cls, status: int) -> "Exited":
        code = os.waitstatus_to_exitcode(status)
        return cls(code) if code >= 0 else cls(128 - code, -code)


class NeedsChmodServer(InitEvent, tag="NeedsChmodServer"):
    """Comes with a socket. On it init sends each `ChmodRequest`, and an `Answer` says if it was done."""


class ChmodRequest(Message, tag="ChmodRequest"):
    """Comes with a descriptor of an inode of the owner's. With no field set, it asks for no change."""

    mode: int | None = None
    acl: str | None = None  # an access ACL, in hex
    times: tuple[int, int, int, int] | None = None  # as for utimensat


class SessionOrder(Message):
    """To a supervisor, from another service of the same owner."""


class Cut(SessionOrder, tag="Cut"):
    """Take this from the session at once, whatever the state file says."""

    kind: Literal["grant", "rights", "host", "port", "secret", "stored secret"]
    names: list[str]  # of a grant, the first that there is
    rights: int = 0  # for that kind, all that is left at the path
    keep_running: bool = False


class Follow(SessionOrder, tag="Follow"):
    """Bring the session in line with the state file."""

    keep_running: bool
    lifts: Cut | None = None  # the state file has it now


class Pause(SessionOrder, tag="Pause"):
    """Stop all its processes, until the asker hangs up."""


class Halt(SessionOrder, tag="Halt"):
    reason: AnyText


class OrderOutcome(Message, tag="Outcome"):
    ended: AnyText  # why, or nothing
    partial: list[str]  # paths that it may still be using though it has lost them


class StandIns(Message, tag="StandIns"):
    """To a supervisor, from the child that has made them."""

    shown: dict[str, str]  # for each path, what to mount there
    places: list[str]  # files that must seem to be there
    tracked: dict[str, list[str]]  # for each git folder, the paths in its tree that git cannot replace
    versions: dict[str, int]  # a checksum of git's version of each of those, by its full path


class Followed(NamedTuple):
    """An `OrderOutcome`, with the number of the session that gave it."""

    session: int
    ended: str
    partial: list[str]
