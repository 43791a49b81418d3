"""What requests return: the results of `agentuser.api`, and what the command line prints with --json.

Times are text in UTC, as RFC 3339 has it; a `ttl` is in seconds. A `session` on a grant, port or token
means that it lasts for that one run.
"""

from typing import Literal, NotRequired, TypedDict

from agentuser.model.health import Finding as Finding
from agentuser.protocol.holdings import AgentInfo as AgentInfo
from agentuser.protocol.holdings import DenyInfo as DenyInfo
from agentuser.protocol.holdings import GrantInfo as GrantInfo
from agentuser.protocol.holdings import NetGrantInfo as NetGrantInfo
from agentuser.protocol.holdings import Pending as Pending
from agentuser.protocol.holdings import PortInfo as PortInfo
from agentuser.protocol.holdings import SessionInfo as SessionInfo
from agentuser.protocol.holdings import TokenInfo as TokenInfo


class Note(TypedDict):
    message: str
    hint: str


class Noted(TypedDict):
    notes: NotRequired[list[Note]]  # the client adds the notices that came before the result


class Changed(Noted):
    changed: bool


# Agents


class CreateResult(Changed, total=False):
    """As `AgentInfo`. A dry run for an agent that is yet to be made has only its `name`."""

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


class DestroyResult(Changed):
    agent: str
    unreachable: list[str]


class ResetResult(Changed):
    agent: str


class StopResult(Changed):
    agent: str
    sessions: list[int]
    processes: int


class GcAction(TypedDict):
    owner: str
    action: str


class GcResult(Changed):
    done: list[GcAction]
    pending: list[Pending]


class PurgedAgent(TypedDict):
    owner: str
    name: str


class PurgeResult(Changed):
    destroyed: list[PurgedAgent]


class ListAgentsResult(Noted):
    agents: list[AgentInfo]


class FromProfile(TypedDict):
    kind: str  # host, port or token
    name: str
    profile: str


class ShowResult(AgentInfo, Noted):
    from_profiles: NotRequired[list[FromProfile]]  # what every run gets besides; the client adds it


# Paths


class ClosedPath(TypedDict):
    path: str
    reason: str


class GrantResult(Changed):
    agent: str
    path: str
    rights: str
    expires: str | None
    traversed: list[str]
    opened: int
    written: int
    handed_back: int
    closed: list[ClosedPath]
    closed_count: int
    protected: list[str]
    skipped: dict[str, int]


class DenyResult(Changed):
    agent: str
    path: str
    written: int


class RevokeResult(Changed):
    agent: str
    path: str
    unreachable: list[str]
    ended: list[int]
    partial: bool


class SyncResult(Changed):
    agent: str
    written: int
    handed_back: int
    unreachable: list[str]


class DecidingGrant(TypedDict):
    path: str
    rights: str


class WhyPathResult(Noted):
    """`reasons` and `fixes` have the keys read, write and execute."""

    agent: str
    path: str
    reasons: dict[str, str]
    fixes: dict[str, str | None]
    grant: DecidingGrant | None
    read: bool
    write: bool
    execute: bool


# The network


class NetAllowResult(NetGrantInfo, Changed):
    agent: str


class NetRevokeResult(Changed):
    agent: str
    host: str
    remaining: list[str]
    tokens: list[str]


class UnpublishResult(Changed):
    agent: str
    port: int  # on the host


class PublishResult(UnpublishResult):
    session_port: int


class Attempt(TypedDict):
    time: str | None
    result: str


class NetListResult(Noted):
    agent: str
    net: list[NetGrantInfo]
    published: list[PortInfo]
    tokens: list[TokenInfo]
    profiles: list[str]
    from_profiles: list[FromProfile]


class WhyHostResult(Noted):
    agent: str
    host: str
    port: int
    allowed: bool
    hint: str
    grant: NetGrantInfo | None
    token: str | None
    last: Attempt | None
    reason: str
    profiles: list[str]  # the agent's; the client counts their hosts


# Secrets, tokens and exposure


class SecretInfo(TypedDict):
    name: str
    hosts: list[str]
    local: bool
    env: str | None
    header: str | None
    username: str | None
    issuer: str
    settings: dict[str, str]


class SecretAddResult(Changed):
    secret: SecretInfo


class SecretRemoveResult(Changed):
    name: str
    revoked: list[str]


class SecretListResult(Noted):
    secrets: list[SecretInfo]


class TokenIssueResult(Changed):
    token: TokenInfo


class TokenRevokeResult(Changed):
    agent: str
    secret: str


class TokenListResult(Noted):
    tokens: list[TokenInfo]


class ExposedPath(TypedDict):
    path: str
    granted: bool
    since: str | None
    writable: bool
    sensitive: bool


class RevealedSecret(TypedDict):
    secret: str
    granted: bool
    since: str | None


class Outlet(TypedDict):
    kind: str
    name: str
    sent: int | None
    granted: bool


class SharedPath(TypedDict):
    path: str
    agent: str
    writers: list[str]


class OpenedFiles(TypedDict):
    paths: list[str]
    complete: bool  # if not, a file may have been opened though it is not listed
    gaps: list[str]  # why: "unchecked", "earlier" or "full"


class ExposureResult(Noted):
    agent: str
    sensitive: bool
    reads: list[ExposedPath]
    revealed: list[RevealedSecret]
    outlets: list[Outlet]
    shared: list[SharedPath]
    profiles: list[str]  # the agent's; the client counts their outlets
    files: NotRequired[OpenedFiles]


# Sessions, the log and the host


class RunResult(Noted, total=False):
    """Only `profiles`, and no session, if the agent has profiles that the caller has yet to apply."""

    hard_limits: bool
    code: int
    agent: str
    session: int
    output: str  # the file of a detached session's
    profiles: list[str]
    resume: list[str]  # the caller adds it: the command with which the program says that it goes on


class Process(TypedDict):
    pid: int
    ppid: int
    name: str
    command: list[str]
    cpu_seconds: float
    cpu_percent: float
    memory: int


class RunningAgent(TypedDict):
    name: str
    owner: str
    sessions: list[SessionInfo]
    processes: list[Process]


class PsResult(Noted):
    agents: list[RunningAgent]


class ChangeRecord(TypedDict):
    id: int
    time: str | None
    actor: str
    owner: str
    agent: str
    action: str
    detail: dict[str, object]
    result: str
    kind: Literal["change"]


class TrafficRecord(TypedDict):
    id: int
    time: str | None
    owner: str
    agent: str
    action: str
    host: str
    port: int
    detail: str
    result: str
    denied: bool
    sent: int
    received: int
    count: int
    kind: Literal["traffic"]


LogRecord = ChangeRecord | TrafficRecord


class LogResult(Noted):
    records: list[LogRecord]
    times: list[float]  # each record's exact time, by which root's client merges owners' logs


class InspectResult(Noted):
    checks: list[Finding]
