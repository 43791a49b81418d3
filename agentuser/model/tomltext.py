"""Writing TOML."""

import json
from typing import Any


def render(table: dict[str, Any], prefix: str = "") -> str:
    return "".join(
        render(value, f"{prefix}{_key(key)}.")
        if isinstance(value, dict)
        else f"{prefix}{_key(key)} = {_value(value)}\n"
        for key, value in table.items()
    )


def _key(key: str) -> str:
    return key if key.isascii() and key.isidentifier() else _value(key)


def _value(value: Any) -> str:
    """JSON's strings and numbers are TOML's too."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(key)} = {_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
