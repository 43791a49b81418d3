"""All that a caller can ask of its service. `service/request_table.py` names the handler of each.

`agent` is a name, a `ttl` is in seconds, and paths are absolute. The audit log keeps the order of the fields.
"""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from agentuser.model.ports import Port, PortPair
from agentuser.model.toolchains import LeftOutCredential, NeededAccess, NeededPath, RequiredKey
from agentuser.protocol import asking, copies, results
from agentuser.protocol.wire import AnyText, Message

R_co = TypeVar("R_co", bound=results.Noted, covariant=True)

MAX_RECORDS = 10_000  # the highest `limit` of a `Log`


class Hello(Message, tag="Hello"):
    """Comes before the request."""

    version: str
    umask: int
    cwd: str = ""
    launches: bool = False  # a `Run` is being put together, so the service can get ready
    throwaway: bool = False
    several: bool = False  # more requests may follow the first, each after the result of the one before


class Request(Message, Generic[R_co]):
    """Its parameter is the type of its result."""


# Agents


class Create(Request[results.CreateResult], tag="Create"):
    """For an agent that exists, sets its lifetime and profiles."""

    agent: str
    ttl: int | None = None
    profiles: Sequence[str] = ()
    dry_run: bool = False


class Destroy(Request[results.DestroyResult], tag="Destroy"):
    agent: str
    dry_run: bool = False
    force: bool = False  # drop drafts that hold work too
    keep_drafts: bool = False  # or leave those for `accept`


class Reset(Request[results.ResetResult], tag="Reset"):
    agent: str
    force: bool = False


class Stop(Request[results.StopResult], tag="Stop"):
    agent: str


class Gc(Request[results.GcResult], tag="Gc"):
    wait: bool = True  # or else skip what another command is at work on


class Purge(Request[results.PurgeResult], tag="Purge"):
    """Every agent and secret of this owner. Only root may ask."""

    keep_data: bool = False  # only end the sessions and take the ACL entries off, until the next `gc`


# Paths


class GrantPath(Request[results.GrantResult], tag="Grant"):
    agent: str
    path: str
    rights: str
    ttl: int | None = None
    include_private: bool = False
    unprotect: Sequence[str] = ()
    traverse: bool = False
    inherit: bool = False
    sensitive: bool = False
    accept_exposure: bool = False
    dry_run: bool = False


class Deny(Request[results.DenyResult], tag="Deny"):
    agent: str
    path: str
    ahead: bool = False  # the grant around it is yet to come
    dry_run: bool = False


class Revoke(Request[results.RevokeResult], tag="Revoke"):
    agent: str
    path: str
    keep_running: bool = False
    dry_run: bool = False
    forget: bool = False  # give up the pending revokes of this path, whichever agent's


class Sync(Request[results.SyncResult], tag="Sync"):
    agent: str
    dry_run: bool = False


# The network


class NetAllow(Request[results.NetAllowResult], tag="NetAllow"):
    agent: str
    host: str
    ttl: int | None = None
    local: bool = False
    accept_exposure: bool = False
    dry_run: bool = False


class NetRevoke(Request[results.NetRevokeResult], tag="NetRevoke"):
    agent: str
    host: str
    dry_run: bool = False


class Publish(Request[results.PublishResult], tag="Publish"):
    agent: str
    port: Port  # as people write it: 5173, or "5174:5173"
    accept_exposure: bool = False
    dry_run: bool = False


class Unpublish(Request[results.UnpublishResult], tag="Unpublish"):
    agent: str
    port: int
    dry_run: bool = False


# Secrets and tokens


class SecretAdd(Request[results.SecretAddResult], tag="SecretAdd"):
    name: str
    value: str = ""
    hosts: Sequence[str] = ()
    local: bool = False
    variable: str = ""
    header: str = "bearer"
    username: str = ""
    issuer: str = "fixed"
    settings: Mapping[str, str] = {}
    dry_run: bool = False


class SecretRemove(Request[results.SecretRemoveResult], tag="SecretRemove"):
    name: str
    dry_run: bool = False


class TokenIssue(Request[results.TokenIssueResult], tag="TokenIssue"):
    agent: str
    secret: str
    ttl: int | None = None
    allow: Sequence[str] = ()
    reveal: bool = False
    renew: bool = False
    accept_exposure: bool = False
    dry_run: bool = False


class TokenRevoke(Request[results.TokenRevokeResult], tag="TokenRevoke"):
    agent: str
    secret: str
    dry_run: bool = False


# Sessions


class RunKey(NamedTuple):
    """A profile's key. Without a value, it stands for the stored secret that has its variable."""

    name: str
    header: str
    hosts: str  # separated by spaces
    env: str
    value: str = ""
    for_endpoint: bool = False  # a stored secret must then be one for these hosts


class Signing(NamedTuple):
    """How the owner's git signs."""

    format: str
    program: str
    key: str
    environment: dict[str, str]


class Run(Request[results.RunResult], tag="Run"):
    agent: str
    argv: list[str]
    cwd: str
    terminals: list[bool]  # which of the three streams is one
    joined: bool = False  # stdout and stderr are the same file
    rm: bool = False
    create: bool = False
    here: bool = False  # grant the current folder, for as long as the agent lasts
    profiles: Sequence[str] = ()  # those that the caller has applied already
    grants: Mapping[str, str] = {}
    hosts: Sequence[str] = ()
    ports: Sequence[PortPair] = ()
    secrets: Sequence[str] = ()
    keys: Sequence[RunKey] = ()
    endpoints: Sequence[str] = ()  # the model's servers that the owner has chosen, as SCHEME://HOST:PORT
    required_keys: Sequence[RequiredKey] = ()
    aliases: Sequence[Sequence[str]] = ()  # groups of variables that name the same key
    login_ports: Mapping[str, int] = {}
    login_keys: Sequence[str] = ()
    toolchains: Sequence[str] = ()  # granted rx, for as long as the agent lasts
    needs: Sequence[NeededPath] = ()  # only ever lead to a message
    env: Mapping[str, str] = {}
    path: Sequence[str] = ()
    git: Mapping[str, str] = {}  # the text of the owner's settings, and of the files that they name
    proxy: Mapping[str, str] = {}
    home_files: Mapping[str, str] = {}  # written into the agent's home where they are missing
    settings: Mapping[str, AnyText] = {}  # the same, and kept current
    enforced: Mapping[str, str] = {}  # by file in the agent's home, the settings that it must have, as JSON
    left_out: Sequence[LeftOutCredential] = ()  # of those settings
    instructions: Sequence[str] = ()  # those of them that get a note about the session
    wants: Sequence[NeededAccess] = ()  # only ever lead to a message
    own_hosts: Sequence[str] = ()  # refusals that the summary leaves out
    authorities: str = ""  # certificates that the owner's settings and variables name
    links: Sequence[str] = ()  # symlinks to folders, to be there in the session too
    store: str = ""  # where the owner's pnpm store is, and the session is to have one of its own
    offered: Mapping[str, str] = {}  # folders that git needs, with rights, for as long as the agent lasts
    idle: bool = False  # run no command, and wait for others to join
    detach: bool = False
    timeout: float | None = None
    memory: int | None = None
    max_procs: int | None = None
    cpu_percent: int | None = None
    bare: bool = False
    nested: bool = False
    gpu: bool = False
    containers: bool = False
    read_all: bool = False
    signing: Signing | None = None
    accept_exposure: bool = False
    draft: bool = False
    checkpoint: bool | None = None  # None takes one if it can


# What a session did


class AboutSession(Message):
    """Without a number, the latest session that changed `paths`, or else `cwd`."""

    agent: str | None = None
    session: int | None = None
    cwd: str = "/"
    paths: Sequence[str] = ()


class PartOfSession(AboutSession):
    steps: int | None = None  # the last so many
    since: int | None = None  # seconds ago
    everyones: bool = False  # not only the agent's changes


class Diff(PartOfSession, Request[copies.DiffResult], tag="Diff"):
    stat: bool = False


class Undo(PartOfSession, Request[copies.UndoResult], tag="Undo"):
    dry_run: bool = False


class Accept(AboutSession, Request[copies.AcceptResult], tag="Accept"):
    remotes: Sequence[str] = ()
    ours: Sequence[str] = ()  # paths whose conflicts are settled with the owner's version
    theirs: Sequence[str] = ()  # with the agent's
    markers: bool = False  # the other conflicts in texts are written with markers
    dry_run: bool = False


class Review(AboutSession, Request[copies.ReviewResult], tag="Review"):
    pass


class Checkpoints(Request[copies.CheckpointsResult], tag="Checkpoints"):
    agent: str | None = None
    session: int | None = None  # only this one, with its steps
    cwd: str = ""  # the sessions that worked there come first


class Approve(Request[asking.ApproveResult], tag="Approve"):
    id: int
    deny: bool = False
    for_session: bool = False
    ttl: int | None = None
    agent: str = ""  # the service fills it in


# Requests that only read


class ListRequests(Request[asking.RequestsResult], tag="ListRequests"):
    agent: str | None = None


class ListAgents(Request[results.ListAgentsResult], tag="ListAgents"):
    pass


class Show(Request[results.ShowResult], tag="Show"):
    agent: str


class Ps(Request[results.PsResult], tag="Ps"):
    agent: str | None = None


class Log(Request[results.LogResult], tag="Log"):
    agent: str | None = None
    limit: int = 100
    denied: bool = False
    follow: bool = False  # until the caller hangs up, send batches as `Partial`; the first even if empty


class WhyPath(Request[results.WhyPathResult], tag="WhyPath"):
    agent: str | None  # None is the folder's own, or else the default one
    path: str


class NetList(Request[results.NetListResult], tag="NetList"):
    agent: str


class WhyHost(Request[results.WhyHostResult], tag="WhyHost"):
    agent: str | None
    host: str


class SecretList(Request[results.SecretListResult], tag="SecretList"):
    pass


class TokenList(Request[results.TokenListResult], tag="TokenList"):
    agent: str | None = None


class Exposure(Request[results.ExposureResult], tag="Exposure"):
    agent: str
    files: bool = False


class Inspect(Request[results.InspectResult], tag="Inspect"):
    host: bool = True  # or else only the owner's "leftovers"
