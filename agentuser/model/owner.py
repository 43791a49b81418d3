"""The user whom a service acts for."""

from typing import NamedTuple

from agentuser.model.policy import Policy


class Owner(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    umask: int = 0o022


class Mandate(NamedTuple):
    """What a monitor knows before it forks its service. None of it comes from a member."""

    owner: Owner
    by_root: bool  # the caller is root, acting for itself or for the owner
    policy: Policy
    host_lists: bytes | None  # the host's paths.toml, which may be readable by root alone
