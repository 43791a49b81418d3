"""Filling an agent's home, as the agent, who may have made it anything: what cannot be written is skipped."""

import json
import os

_RECORD = ".cache/agentuser/given.json"
_MAX_SIZE = 16 << 20


def fill(home: str, files: dict[str, str]) -> None:
    """Write each file that the home does not have yet."""
    for name, content in files.items():
        if not os.path.lexists(f"{home}/{name}"):
            _write(f"{home}/{name}", content)


def keep_current(home: str, files: dict[str, str]) -> None:
    """Update or remove the agent's copy of each of the owner's settings, unless the agent has changed it."""
    try:
        before = dict(json.loads(_read(f"{home}/{_RECORD}") or "{}"))
    except (ValueError, TypeError, RecursionError):
        before = {}
    for name in before.keys() | files.keys():
        found, wanted = _read(f"{home}/{name}"), files.get(name)
        if found != wanted and found in (None, before.get(name)):
            _write(f"{home}/{name}", wanted)
    if before != files:
        _write(f"{home}/{_RECORD}", json.dumps(files))


def _read(path: str) -> str | None:
    """The file's content, or None only if it is missing."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            return os.fsdecode(file.read(_MAX_SIZE) or b"")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError):
        return ""


def _write(path: str, content: str | None) -> None:
    try:
        if content is None:
            return os.unlink(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = f"{path}.{os.urandom(4).hex()}"
        mode = 0o700 if content.startswith("#!") else 0o600  # Python's netrc refuses a wider one
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(os.fsencode(content))
        os.rename(draft, path)
    except (OSError, ValueError):
        pass
