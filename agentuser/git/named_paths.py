"""The files and folders that a repository's settings make git read as settings, or run.

The files are read here. git would follow only the conditional includes that hold just now,
and an agent can change that by switching the branch.
"""

import os
import re
import shlex
from collections.abc import Iterator

from agentuser.git import config_format, repository
from agentuser.git.repository import CONFIGS, Repository

_GLOBAL = ("/etc/gitconfig", "~/.config/git/config", "~/.gitconfig")
_MAX_FILES, _MAX_WORKTREES = 100, 100
# The settings whose value is a command that git runs without being asked to: each section's keys.
_COMMANDS = {
    "hook": ("command",),
    "core": ("fsmonitor", "sshcommand", "editor", "pager", "askpass", "alternaterefscommand"),
    "filter": ("clean", "smudge", "process"),
    "diff": ("textconv", "command", "external"),
    "merge": ("driver",),
    "credential": ("helper",),
    "gpg": ("program",),
    "sequence": ("editor",),
}
_INTERPRETERS = r"(ba|z|da)?sh|python[\d.]*|node|deno|bun|ruby|perl|php|env|exec|uv|run|source|\."
_TOP_OF_TREE = r"\$\(git rev-parse --show-toplevel\)|\$\{?PWD\}?"
_INSTALLED = {"node_modules", ".venv", "venv"}  # a package manager must be able to replace these


def of_repository(folder: str, home: str) -> set[str]:
    """Absolute paths, which may have symlinks in them and need not exist. `home` is the owner's."""
    settings, found = list[tuple[str, str, str]](), set[str]()
    pending = [*(_expanded(path, home) for path in _GLOBAL), *(f"{folder}/{name}" for name in CONFIGS)]
    for path in pending:
        for name, given in config_format.parse(repository.read_text(path)).items():
            section, _, key = config_format.split(name)
            values = [_expanded(value, home) for value in given if value]
            if section in ("include", "includeif") and key == "path":
                included = {os.path.join(os.path.dirname(path), value) for value in values} - found
                found |= included
                pending += list(included)[: max(0, _MAX_FILES - len(pending))]
            else:
                settings += [(section, key, value) for value in values]
    relative = [value for section, key, value in settings if (section, key) == ("core", "hookspath")]
    for section, key, value in settings:
        relative += _programs(value, home) if key in _COMMANDS.get(section, ()) else ()
    if relative:
        trees = [os.path.join(folder, value) for *name, value in settings if name == ["core", "worktree"]]
        tops = trees or [folder.removesuffix("/.git")]
        tops += [os.path.dirname(one.gitfile()) for one in Repository(folder).worktrees(_MAX_WORKTREES)]
        found.update(os.path.join(top, path) for top in tops for path in relative)
    return found


def _expanded(value: str, home: str) -> str:
    value = value.removeprefix(":(optional)")
    return home + value[1:] if value.startswith("~/") else value


def _programs(command: str, home: str) -> Iterator[str]:
    """In each part of a shell command, the program if it is given by a path, and an interpreter's script."""
    command = re.sub(r"\$\{?HOME\b\}?", lambda _: home, re.sub(_TOP_OF_TREE, ".", command.removeprefix("!")))
    for part in re.split(r"[;&|\n]+", command):
        try:
            words = shlex.split(part)
        except ValueError:  # a quote that spans several parts
            words = part.replace('"', " ").replace("'", " ").split()
        is_script = False
        for before, word in zip(["", *words], words, strict=False):
            if before == "-c":
                yield from _programs(word, home)
            elif re.fullmatch(_INTERPRETERS, os.path.basename(word)):
                is_script = True
                continue
            elif word.startswith("-") or re.match(r"\w+=", word):
                continue
            elif ("/" in word or (is_script and "." in word)) and _INSTALLED.isdisjoint(word.split("/")):
                yield _expanded(word, home)
            break
