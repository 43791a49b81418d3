"""Filling an agent's home, as the agent, who may have made it anything: what cannot be written is skipped."""

import json
import os

from agentuser.model import settings_files

_RECORD = ".cache/agentuser/given.json"
_ENFORCED = ".cache/agentuser/enforced.json"
_MAX_SIZE = 16 << 20


def fill(home: str, files: dict[str, str]) -> None:
    """Write each file that the home does not have yet."""
    for name, content in files.items():
        if not os.path.lexists(f"{home}/{name}"):
            _write(f"{home}/{name}", content)


def keep_current(home: str, files: dict[str, str]) -> None:
    """Update or remove the agent's copy of each of the owner's settings, unless the agent has changed it."""
    before = _given(home)
    for name in before.keys() | files.keys():
        found, wanted = _read(f"{home}/{name}"), files.get(name)
        if found != wanted and found in (None, before.get(name)):
            _write(f"{home}/{name}", wanted)
    if before != files:
        _write(f"{home}/{_RECORD}", json.dumps(files))


def has_own(home: str, name: str) -> bool:
    """Whether the home has that file, other than as `keep_current` wrote it."""
    return _read(f"{home}/{name}") not in (None, _given(home).get(name))


def _given(home: str) -> dict[str, str]:
    try:
        return dict(json.loads(_read(f"{home}/{_RECORD}") or "{}"))
    except (ValueError, TypeError, RecursionError):
        return {}


def enforce(home: str, wanted: dict[str, str], fresh: dict[str, str]) -> list[str]:
    """Put the owner's restrictions and providers into the agent's settings files, in place of the last ones.

    `wanted` has them as JSON. A file that cannot be parsed starts again from its `fresh` text. Returns the
    files that should have them and could not be written.
    """
    try:
        before = {
            name: dict(json.loads(text))
            for name, text in json.loads(_read(f"{home}/{_ENFORCED}") or "{}").items()
        }
    except (ValueError, TypeError, AttributeError, RecursionError):
        before = {}
    failed = []
    for name in before.keys() | wanted.keys():
        found, due = _read(f"{home}/{name}") or "", json.loads(wanted.get(name, "{}"))
        try:
            text = _with_settings(name, found, fresh.get(name, ""), before.get(name, {}), due)
        except ImportError:  # the TOML parser is not in the session's view
            text = None
        if text != found and (text is None or not _write(f"{home}/{name}", text)) and due:
            failed.append(name)
    if before or wanted:
        _write(f"{home}/{_ENFORCED}", json.dumps(wanted))
    return failed


def _with_settings(name: str, text: str, fresh: str, old: dict[str, object], due: dict[str, object]) -> str:
    first = settings_files.parse(name, os.fsencode(fresh))
    try:
        table = settings_files.parse(name, os.fsencode(text))
    except ValueError:
        table, text = first, ""
    # Where the owner has dropped a setting, the profile's own value counts again.
    usual = settings_files.without(first, settings_files.without(first, old))
    changed = settings_files.merged(settings_files.merged(settings_files.without(table, old), usual), due)
    return text if text and changed == table and old == due else settings_files.render(name, changed)


def _read(path: str) -> str | None:
    """The file's content, or None only if it is missing."""
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            return os.fsdecode(file.read(_MAX_SIZE) or b"")
    except FileNotFoundError:
        return None
    except (OSError, ValueError, TypeError):
        return ""


def _write(path: str, content: str | None) -> bool:
    try:
        if content is None:
            os.unlink(path)
            return True
        os.makedirs(os.path.dirname(path), exist_ok=True)
        draft = f"{path}.{os.urandom(4).hex()}"
        mode = 0o700 if content.startswith("#!") else 0o600  # Python's netrc refuses a wider one
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(os.fsencode(content))
        os.rename(draft, path)
    except (OSError, ValueError):
        return False
    return True
