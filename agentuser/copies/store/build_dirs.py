"""Which folders hold only dependencies or build output."""

import functools
from collections.abc import Collection

from agentuser import layout
from agentuser.model import tomlfile


@functools.cache
def lists() -> dict[str, frozenset[str]]:
    path = f"{layout.DATA_DIR}/left_out.toml"
    with open(path, "rb") as file:
        return {key: frozenset(value) for key, value in tomlfile.parse(file.read(), path).items()}


def is_build_dir(name: str, holds: Collection[str]) -> bool:
    known = lists()
    return name in known["names"] or (
        not known["markers"].isdisjoint(holds) and known["sources"].isdisjoint(holds)
    )
