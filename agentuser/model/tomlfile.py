"""Reading TOML as people save it, with checks whose errors name the key, and writing it."""

from collections.abc import Collection
from typing import Any, TypeVar

from agentuser.errors import Error

MAX_SIZE = 1 << 20

T = TypeVar("T")

# tomllib needs memory by the square of a dotted key's parts: gigabytes for 100 KB.
_DEEP_KEY = r"""(?:\.[ \t]*(?:[\w-]+|'[^'\n]*'|"(?:[^"\\\n]|\\.)*")[ \t]*){40}"""
_KINDS = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "a table"}


def parse(raw: bytes, source: str) -> dict[str, Any]:
    """Takes any line ending, a byte order mark, and UTF-16 as Windows editors write it."""
    import re
    import tomllib

    if len(raw) > MAX_SIZE:
        raise Error(f"{source} is larger than {MAX_SIZE >> 20} MiB", "check that it is the right file")
    try:
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        if text.count(".") >= 40 and re.search(_DEEP_KEY, text):
            raise RecursionError
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeError:
        raise Error(f"{source} is not UTF-8 text", "save it as UTF-8") from None
    except RecursionError:
        raise Error(f"{source} is nested too deeply", "check that it is the right file") from None
    except ValueError as error:
        raise Error(f"{source} is not valid TOML: {error}", "correct that line") from None


def check_keys(table: dict[str, Any], known: Collection[str], where: str) -> None:
    for key in table:
        if key not in known:
            raise Error(f"{where}: unknown key '{key}'", nearest(key, known))


def nearest(word: str, known: Collection[str]) -> str:
    """A hint for a word that is not among the known ones."""
    import difflib

    close = difflib.get_close_matches(word.lower()[:100], known, 1, 0.5)
    return f"did you mean '{close[0]}'?" if close else "choose from: " + ", ".join(sorted(known))


def get(table: dict[str, Any], key: str, default: T, where: str) -> T:
    """The key's value, which must have the default's type."""
    value: T = table.get(key, default)
    if type(value) is not type(default):
        raise Error(f"{where}: '{key}' must be {_KINDS[type(default)]}", "correct its value")
    return value


def strings(table: dict[str, Any], key: str, where: str) -> list[str]:
    """A list of strings. One string alone counts as a list of one."""
    value = table.get(key, [])
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list) or not all(isinstance(item, str) and "\0" not in item for item in items):
        raise Error(f"{where}: '{key}' must be a list of strings", f'for example: {key} = ["a", "b"]')
    return items


def render(table: dict[str, Any]) -> str:
    import tomli_w  # most launches write none

    return tomli_w.dumps(table)
