"""The user whom a service acts for."""

from typing import NamedTuple


class Owner(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    umask: int = 0o022
