"""Starting another command in a running session.

The caller sends `Join` to the supervisor, with one end of a socket pair, which init gives to a keeper. On
that pair the caller sends `JoinedCommand` and hears `InitEvent`s. After `Ready` it speaks in single bytes,
as it does to a supervisor. Its last one may bring the command's output back, for the keeper to throw away.
"""

from agentuser.protocol.wire import Message

SOCKET, ABOUT = "join", "about"  # in the session's folder


class SessionAbout(Message, tag="SessionAbout"):
    """The content of ABOUT."""

    session: int
    agent: str
    command: str
    folder: str  # where it started
    paths: list[str]  # those that it was granted then


class Join(Message, tag="Join"):
    """The supervisor may answer with a `Notice`, and sends `Over` if the session ends first."""

    program: str
    cwd: str  # empty for the session's
    may_move: bool  # to the session's folder, if it was not granted `cwd`


class JoinedCommand(Message, tag="JoinedCommand"):
    arguments: list[str]
    environment: dict[str, str]  # over the session's
    terminals: list[bool]
    joined: bool  # stdout and stderr are one file
