"""What a command needs in view, and the folders that are never given for its sake."""

from typing import NamedTuple

from agentuser.model import names

COMMAND, PROJECT, REMOTE, TOOL = "command", "project", "remote", "tool"
HELPER = "helper"  # a program that the owner's settings name: a git hook, or an MCP server

_MIXED = (".local", ".local/share", ".local/state", ".config", ".cache")  # many programs' data, and logins


class NeededPath(NamedTuple):
    kind: str  # of the command itself, of the project, of its remote, or of a program that a profile lists
    what: str  # for a message
    path: str  # a real place, or a symlink in one
    folder: str  # to suggest for a grant, if any
    rights: str = "rx"


class LeftOutCredential(NamedTuple):
    """A credential, and the line with which a token for its host would take its place."""

    source: str
    host: str
    header: str
    file: str = ""  # in the agent's home
    line: str = ""  # with {} for the token


class NeededAccess(NamedTuple):
    """A host, or a secret in a variable, that part of an agent's program needs. With neither, a message."""

    what: str
    host: str = ""
    variable: str = ""
    header: str = ""


class RequiredKey(NamedTuple):
    """The run is refused with this message and hint, unless one of the variables has a key for the host."""

    message: str
    hint: str
    variables: str  # separated by spaces
    host: str


def is_too_wide(folder: str, home: str) -> bool:
    return names.inside(home, folder) or folder.removeprefix(home.rstrip("/") + "/") in _MIXED
