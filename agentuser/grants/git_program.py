"""Asking git about one of the owner's repositories, in which an agent may have written all but the config."""

from agentuser import layout
from agentuser.linux import programs

# Only plumbing that reads is run. These keep it from starting anything, or fetching what is missing.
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
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    environment = _ENVIRONMENT | ({"GIT_INDEX_FILE": "/dev/stdin"} if index_is_given else {})
    return programs.output(
        ["git", f"--git-dir={folder}", *settings, *words], environment, given, seconds, most
    )
