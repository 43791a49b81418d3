"""How a service runs git: as the owner, with no global settings, and unable to start another program."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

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
_MERGE_SECONDS = 60


def output(folder: str, words: Sequence[str], given: bytes, seconds: float, most: int) -> bytes | None:
    """`folder` is the git folder. Use it through `Repository.ask`."""
    return programs.output(_argv(folder, words), _ENVIRONMENT, given, seconds, most)


def feed(folder: str, fd: int, *words: str) -> str | None:
    """Run git with an open file as its input. Returns git's complaint, or None if it succeeds."""
    with open(os.memfd_create("said"), "w+b", 0) as said:
        if not programs.start(_argv(folder, words), _ENVIRONMENT, fd, said.fileno(), said.fileno()).wait():
            return None
        return " ".join(os.pread(said.fileno(), 500, 0).decode(errors="replace").split())


def _argv(folder: str, words: Sequence[str]) -> list[str]:
    return ["git", f"--git-dir={folder}", *(word for one in _SETTINGS for word in ("-c", one)), *words]


def merge_file(base: bytes, ours: bytes, theirs: bytes) -> bytes | None:
    """Merge two versions of a text line by line. None for a conflict, and also if git is missing or fails."""
    # The files have no names, so a kill leaves no copy of them behind. Without a git folder, git reads no
    # repository's config, and takes the paths as they are.
    with ExitStack() as opened:
        fds = []
        for content in (ours, base, theirs):
            file = opened.enter_context(open(os.memfd_create("version"), "wb"))
            file.write(content)
            file.flush()
            fds.append(file.fileno())
        words = ("merge-file", "--stdout", "--quiet", *(f"/proc/self/fd/{fd}" for fd in fds))
        most = 2 * (len(ours) + len(theirs))
        return programs.output(_argv(os.devnull, words), _ENVIRONMENT, b"", _MERGE_SECONDS, most, fds)


def is_installed() -> bool:
    folders = _ENVIRONMENT["PATH"].split(":")
    return any(os.access(f"{folder}/git", os.X_OK, effective_ids=True) for folder in folders)
