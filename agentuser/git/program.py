"""The only module that runs git.

A service runs it as the owner, with no global settings, and unable to start another program. The caller's
side only lists the owner's settings, at each launch, so `subprocess` is imported only where it is needed.
"""

import os
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack

from agentuser import layout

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
_PROGRAMS = ("/usr/bin/git", "/usr/local/bin/git")


def output(
    folder: str, words: Sequence[str], given: bytes, seconds: float, most: int, codes: Container[int] = (0,)
) -> bytes | None:
    """`folder` is the git folder, and `codes` are the exit codes that count as success."""
    from agentuser.linux import programs

    return programs.output(_argv(folder, words), _ENVIRONMENT, given, seconds, most, codes=codes)


def feed(folder: str, fd: int, *words: str) -> str | None:
    """Run git with an open file as its input. Returns git's complaint, or None if it succeeds."""
    from agentuser.linux import programs

    with open(os.memfd_create("said"), "w+b", 0) as said:
        if not programs.start(_argv(folder, words), _ENVIRONMENT, fd, said.fileno(), said.fileno()).wait():
            return None
        return " ".join(os.pread(said.fileno(), 500, 0).decode(errors="replace").split())


def merge_file(base: bytes, ours: bytes, theirs: bytes, markers: bool = False) -> bytes | None:
    """Merge two versions of a text line by line. None if git is missing or fails.

    None for a conflict too, unless it is to have `markers`.
    """
    from agentuser.linux import programs

    # The files have no names, so a kill leaves no copy of them behind. Without a git folder, git reads no
    # repository's config, and takes the paths as they are.
    with ExitStack() as opened:
        fds = []
        for content in (ours, base, theirs):
            file = opened.enter_context(open(os.memfd_create("version"), "wb"))
            file.write(content)
            file.flush()
            fds.append(file.fileno())
        labels = ("-L", "ours", "-L", "base", "-L", "theirs")
        words = ("merge-file", "--stdout", "--quiet", *labels, *(f"/proc/self/fd/{fd}" for fd in fds))
        most = (20 if markers else 2) * (len(ours) + len(theirs)) + 100
        codes = range(128 if markers else 1)  # it exits with the number of conflicts
        argv = _argv(os.devnull, words)
        return programs.output(argv, _ENVIRONMENT, b"", _MERGE_SECONDS, most, fds, codes)


def is_installed() -> bool:
    folders = _ENVIRONMENT["PATH"].split(":")
    return any(os.access(f"{folder}/git", os.X_OK, effective_ids=True) for folder in folders)


def list_settings(
    cwd: str, environment: Mapping[str, str], as_owner: AbstractContextManager[object]
) -> Iterator[tuple[str, str, str | None]]:
    """The scope, name and value of each setting that the owner's git has in that folder. None of them runs.

    git itself is asked, so that conditional includes count. It is started inside `as_owner`.
    """
    program = next(filter(os.path.exists, _PROGRAMS), None)
    if program is None:
        return
    read_end, write_end = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, write_end, 1), (os.POSIX_SPAWN_OPEN, 2, "/dev/null", os.O_WRONLY, 0)]
    argv = ["git", "-C", cwd if os.path.isdir(cwd) else "/", "config", "--null", "--list", "--show-scope"]
    with as_owner:  # the owner's file may include any other
        pid = os.posix_spawn(program, argv, environment, file_actions=actions)
    os.close(write_end)
    with open(read_end, "rb") as output:
        fields = os.fsdecode(output.read()).split("\0")
    os.waitpid(pid, 0)
    for scope, entry in zip(fields[::2], fields[1::2], strict=False):
        name, has_value, value = entry.partition("\n")
        yield scope, name, value if has_value else None


def _argv(folder: str, words: Sequence[str]) -> list[str]:
    return ["git", f"--git-dir={folder}", *(word for one in _SETTINGS for word in ("-c", one)), *words]
