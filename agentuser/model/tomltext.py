"""Writing TOML."""

from typing import Any


def render(table: dict[str, Any]) -> str:
    import tomli_w  # most launches write none

    return tomli_w.dumps(table)
