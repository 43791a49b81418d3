"""Asking git about one of the owner's repositories, in which an agent may have written all but the config."""

import os

from agentuser import layout
from agentuser.linux import programs

# Only plumbing is run. These keep it from starting anything, or fetching what is missing.
_SETTINGS = ("core.fsmonitor=false", "core.hooksPath=/dev/null", "protocol.allow=never")
_ENVIRONMENT = {
    "PATH": layout.SYSTEM_PATH,
    "GIT_CONFIG_GLOBAL": "/dev/null",
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
    "GIT_LITERAL_PATHSPECS": "1",
    "GIT_ALLOW_PROTOCOL": "",
}


def ask(
    folder: str,
    *words: str,
    given: bytes = b"",
    seconds: float = 10,
    most: int = 64 << 20,
    index_is_given: bool = False,
) -> bytes | None:
    """`folder` is the git folder. None if git is missing, fails, takes too long or says too much."""
    environment = _ENVIRONMENT | ({"GIT_INDEX_FILE": "/dev/stdin"} if index_is_given else {})
    return programs.output(_argv(folder, words), environment, given, seconds, most)


def feed(folder: str, fd: int, *words: str) -> str | None:
    """With a file as its input. Returns git's complaint, or None if it succeeds."""
    with open(os.memfd_create("said"), "w+b", 0) as said:
        if not programs.start(_argv(folder, words), _ENVIRONMENT, fd, said.fileno(), said.fileno()).wait():
            return None
        return " ".join(os.pread(said.fileno(), 500, 0).decode(errors="replace").split())


def _argv(folder: str, words: tuple[str, ...]) -> list[str]:
    return ["git", f"--git-dir={folder}", *(word for one in _SETTINGS for word in ("-c", one)), *words]
