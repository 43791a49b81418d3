"""Names of agents, secrets and profiles, and lexical facts about absolute paths."""

from collections.abc import Iterator, Mapping

from agentuser.errors import usage

DEFAULT_AGENT = "default"
HERE = "."  # in place of a name: the agent of the current folder
MAX_NAME = 64

_ALPHANUMERIC = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789")


def check_name(name: str, kind: str = "agent") -> str:
    """A name that is safe in a file name, an account's comment and a command line."""
    if not (len(name) <= MAX_NAME and name[:1] in _ALPHANUMERIC and set(name) <= _ALPHANUMERIC | set("._-")):
        raise usage(
            f"'{name[:80]}' is not a valid {kind} name",
            f"use up to {MAX_NAME} letters, digits, '.', '-' and '_', starting with a letter or a digit",
        )
    return name


def check_agent(name: str) -> str:
    return name if name == HERE else check_name(name)


def folder_mark(folder: str) -> str:
    """What the name of an agent that a profile made for this folder ends with."""
    import hashlib  # most launches need none

    return hashlib.sha256(folder.encode(errors="surrogateescape")).hexdigest()[:8]


def check_variable(name: str) -> str:
    if not (name.isascii() and name.isidentifier()):
        raise usage(f"'{name[:80]}' is not a variable name", "use letters, digits and '_', as in MY_VAR")
    return name


def agent_option(name: str) -> str:
    """The `-a NAME` that a hint's command needs for that agent."""
    return "" if name == DEFAULT_AGENT else f" -a {name}"


def slug(text: str) -> str:
    return "".join(char if char in _ALPHANUMERIC else "-" for char in text.lower())


def inside(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or lies under it."""
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def after_moves(path: str, moved: Mapping[str, str]) -> str:
    """`moved` has the old and the new paths of folders."""
    old = next((one for one in (path, *ancestors(path)) if one in moved), None)
    return path if old is None else moved[old] + path[len(old) :]


def parent(path: str) -> str:
    return path.rpartition("/")[0] or "/"


def ancestors(path: str) -> Iterator[str]:
    """The folders above a path, nearest first, without `/`."""
    while (path := parent(path)) != "/":
        yield path
