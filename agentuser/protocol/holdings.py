"""What an agent has: parts of several results, which `results.py` offers too."""

from typing import TypedDict


class GrantInfo(TypedDict):
    path: str
    rights: str
    ttl: int | None
    expires: str | None
    include_private: bool
    unprotect: list[str]
    traverse: bool
    inherit: bool
    no_inherit: bool  # its opposite
    sensitive: bool
    session: int | None
    stale: bool


class DenyInfo(TypedDict):
    path: str


class NetGrantInfo(TypedDict):
    host: str
    local: bool
    ttl: int | None
    expires: str | None
    session: int | None


class PortInfo(TypedDict):
    port: int  # on the host
    session_port: int
    session: int | None


class TokenInfo(TypedDict):
    agent: str
    secret: str
    issuer: str
    hosts: list[str]
    env: str | None
    allow: list[str]
    reveal: bool
    ttl: int | None
    expires: str | None
    session: int | None


class SessionInfo(TypedDict):
    id: int
    pid: int
    started: str | None
    command: str
    bare: bool
    nested: bool
    output: str | None  # the file of a detached session's


class Pending(TypedDict):
    """Tidying that has failed or cannot reach its tree."""

    agent: str
    path: str
    reason: str
    hint: str


class AgentInfo(TypedDict):
    name: str
    user: str
    uid: int
    gid: int
    home: str
    owner: str
    created: str | None
    ttl: int | None
    expires: str | None
    throwaway: bool
    profiles: list[str]
    grants: list[GrantInfo]
    denies: list[DenyInfo]
    net: list[NetGrantInfo]
    published: list[PortInfo]
    tokens: list[TokenInfo]
    sessions: list[SessionInfo]
    pending: list[Pending]
