"""Other programs' settings files: parsing them as those programs do, and merging their values.

A session's init imports this, so at its top it imports no more of the library than init may.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from agentuser.errors import Error
from agentuser.model import tomlfile

Table = dict[str, Any]

_STRING = r'("(?:[^"\\]|\\.)*+")'
_ASSIGNMENT = r"""(?m)^[ \t]*(?:export[ \t]+)?(\w+)[ \t]*=[ \t]*(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|(.*))"""


def parse(name: str, raw: bytes) -> Table:
    """Parse a file in the format that its name's ending says.

    Raises ValueError with the reason, which never quotes the file.
    """
    try:
        if name.endswith(".toml"):
            return tomlfile.parse(raw, "it")
        text = raw.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
        table = (
            _dotenv(text)
            if name.endswith(".env")
            else _options(text)
            if name.endswith(".yml")
            else _json(text)
        )
    except Error as error:
        raise ValueError(error.message) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    if not isinstance(table, dict):
        raise ValueError("it holds no settings")
    return table


def render(name: str, table: Table) -> str:
    if name.endswith(".toml"):
        return tomlfile.render(table)
    return json.dumps(table, indent=2, default=str) + "\n"


def find(table: object, dotted: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The path and value of each setting with that name, in which `*` stands for any one part."""
    first, _, rest = dotted.partition(".")
    for key, value in table.items() if isinstance(table, dict) else ():
        if first in (key, "*") and value is not None:
            for path, inner in find(value, rest) if rest else [((), value)]:
                yield (key, *path), inner


def nested(path: Iterable[str], value: Any) -> Any:
    for part in reversed(list(path)):
        value = {part: value}
    return value


def merged(base: Table, over: Table, add_lists: bool = False) -> Table:
    """Both tables in one, with the settings of `over` last: opencode goes by the last rule that matches."""
    result = {key: value for key, value in base.items() if key not in over}
    for key, value in over.items():
        old = base.get(key)
        if isinstance(value, dict) and isinstance(old, dict):
            value = merged(old, value, add_lists)
        elif add_lists and isinstance(value, list) and isinstance(old, list):
            value = old + [item for item in value if item not in old]
        result[key] = value
    return result


def without(table: Table, gone: Table) -> Table:
    """The table without the settings that `gone` has, and without the tables that this leaves empty."""
    left = {}
    for key, value in table.items():
        if key not in gone:
            left[key] = value
        elif isinstance(value, dict) and isinstance(gone[key], dict) and (inner := without(value, gone[key])):
            left[key] = inner
    return left


def with_owners_home(rules: Any, home: str) -> Any:
    """In a session `~` is the agent's home, so each rule about `~` gets a twin for the owner's.

    In Claude Code and Qwen Code a full path starts with two slashes, as in Read(//home/you/notes).
    """
    if isinstance(rules, list):
        twins = (
            rule.replace("(~/", f"(/{home}/", 1) for rule in rules if isinstance(rule, str) and "(~/" in rule
        )
        return [*rules, *twins]
    if isinstance(rules, dict):
        return {
            name: with_owners_home(value, home)
            for key, value in rules.items()
            for name in (key, re.sub(r"^(~|\$HOME)(?=/)", lambda _: home, key))
        }
    return rules


def _json(text: str) -> object:
    """Parse JSON with comments and trailing commas, which most of these programs allow."""
    try:
        return json.loads(text)
    except ValueError:
        text = re.sub(rf"(?s){_STRING}|//[^\n]*|/\*.*?\*/", lambda m: m[1] or "\n" * m[0].count("\n"), text)
        text = re.sub(rf"{_STRING}|,(?=\s*[\]}}])", lambda match: match[1] or "", text)
    try:
        return json.loads(text if text.strip() else "{}")
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON at line {error.lineno}") from None


def _dotenv(text: str) -> Table:
    return {
        name: double.replace("\\n", "\n") or single or bare.partition(" #")[0].strip()
        for name, double, single, bare in re.findall(_ASSIGNMENT, text)
    }


def _options(text: str) -> Table:
    """aider's flat YAML, as variables: an option is AIDER_NAME, and `set-env` and `api-key` set others."""
    found, option = {}, ""
    for line in text.splitlines():
        line = re.sub(r"(^|\s)#.*", "", line).strip()
        if not line.startswith("- "):
            option, _, line = line.partition(":")
        items = line.removeprefix("- ").strip()
        for item in items.strip("[]").split(",") if items.startswith("[") else [items]:
            name, _, value = (item := item.strip().strip("\"'")).partition("=")
            if option == "set-env":
                found[name] = value
            elif option == "api-key":
                found[f"{name.upper()}_API_KEY"] = value
            elif item:
                name = option.upper().replace("-", "_")
                found[name if "_API_" in name else f"AIDER_{name}"] = item
    return found
