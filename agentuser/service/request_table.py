"""Every request that the service takes, with its handler and all that sets it apart from the others.

A handler is given by name and imported only for its own request. So a launch loads no other handler, and
taking access from a running session waits for no import.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from agentuser.context import Context
from agentuser.errors import Error, Refused
from agentuser.linux import opening
from agentuser.model import hosts, rights
from agentuser.protocol import requests
from agentuser.protocol.session import Cut, Halt

STOPPED, DESTROYED, RESET = "it was stopped", "its agent was destroyed", "its agent was reset"

# "agent": the handler runs under the lock of the request's agent, or under the owner's if it names none.
# "none": it needs no such lock. Before either kind, the service finishes whatever work is overdue.
# "own": the handler locks, recovers and audits by itself.
Locking = Literal["agent", "none", "own"]


class RequestTraits(NamedTuple):
    handler: str  # as MODULE:FUNCTION
    locking: Locking
    audit: str = ""  # its name in the audit log, where the service is to record it
    takes_away: bool = False  # so neither a full disk nor other agents' overdue work may stop it
    cut: Callable[[Context, Any], Cut | Halt | None] | None = None  # what running sessions lose at once
    cut_lifted_by: type[Exception] = Refused  # the failures after which they get it back
    command: tuple[str, ...] = ()  # as typed, then its arguments' fields, for the warning of `wrong_agent`
    find_agent: str = ""  # a function from the request's id to its agent's name, for one that names none


def load(name: str) -> Callable[..., Any]:
    module, _, function = name.partition(":")
    found: Callable[..., Any] = getattr(importlib.import_module(module), function)
    return found


def traits_of(request: object) -> RequestTraits:
    if type(request) not in TABLE:
        raise Error("the service does not know this request", "run `sudo agentuser setup` to update it", 2)
    return TABLE[type(request)]


def _cut_for_reset(ctx: Context, request: requests.Reset) -> Halt | None:
    agent = ctx.find(request.agent)
    return Halt(RESET) if agent and not agent.throwaway else None


def _cut_for_grant(_: Context, request: requests.GrantPath) -> Cut | None:
    """A grant without w may replace one with it."""
    left = rights.parse(request.rights)
    if left & rights.W or not os.path.exists(request.path):
        return None
    return Cut("rights", [os.path.realpath(request.path)], left)


def _cut_for_deny(_: Context, request: requests.Deny) -> Cut | None:
    if not (request.path.startswith("/") and os.path.exists(request.path)):
        return None
    return Cut("rights", [os.path.realpath(request.path)])


def _cut_for_revoke(_: Context, request: requests.Revoke) -> Cut | None:
    if not request.path.startswith("/"):
        return None
    return Cut("grant", opening.spellings(request.path), keep_running=request.keep_running)


TABLE: dict[type, RequestTraits] = {
    # Agents
    requests.Create: RequestTraits("agentuser.service.agents:create", "agent", audit="create"),
    requests.Destroy: RequestTraits(
        "agentuser.service.agents:destroy",
        "agent",
        audit="destroy",
        takes_away=True,
        cut=lambda _, __: Halt(DESTROYED),
    ),
    requests.Reset: RequestTraits(
        "agentuser.service.agents:reset",
        "agent",
        audit="reset",
        takes_away=True,
        cut=_cut_for_reset,
        command=("reset",),
    ),
    requests.Stop: RequestTraits(
        "agentuser.service.agents:stop",
        "own",
        takes_away=True,
        cut=lambda _, __: Halt(STOPPED),
        command=("stop",),
    ),
    requests.Gc: RequestTraits("agentuser.service.agents:gc", "own"),
    requests.Purge: RequestTraits("agentuser.service.agents:purge", "own"),
    # Paths
    requests.GrantPath: RequestTraits(
        "agentuser.grants.requests:grant",
        "agent",
        audit="grant",
        cut=_cut_for_grant,
        cut_lifted_by=Exception,
        command=("grant", "path", "rights"),
    ),
    requests.Deny: RequestTraits(
        "agentuser.grants.requests:deny",
        "agent",
        audit="deny",
        takes_away=True,
        cut=_cut_for_deny,
        command=("deny", "path"),
    ),
    requests.Revoke: RequestTraits(
        "agentuser.grants.requests:revoke",
        "agent",
        audit="revoke",
        takes_away=True,
        cut=_cut_for_revoke,
        command=("revoke", "path"),
    ),
    requests.Sync: RequestTraits("agentuser.grants.requests:sync", "agent", audit="sync"),
    requests.WhyPath: RequestTraits("agentuser.grants.why:why_path", "none"),
    # The network
    requests.NetAllow: RequestTraits(
        "agentuser.network.requests:allow", "agent", audit="net.allow", command=("net allow", "host")
    ),
    requests.NetRevoke: RequestTraits(
        "agentuser.network.requests:revoke",
        "agent",
        audit="net.revoke",
        takes_away=True,
        cut=lambda _, request: Cut("host", [hosts.parse(request.host).text]),
        command=("net revoke", "host"),
    ),
    requests.Publish: RequestTraits(
        "agentuser.network.requests:publish", "agent", audit="net.publish", command=("net publish", "port")
    ),
    requests.Unpublish: RequestTraits(
        "agentuser.network.requests:unpublish",
        "agent",
        audit="net.unpublish",
        takes_away=True,
        cut=lambda _, request: Cut("port", [str(request.port)]),
        command=("net unpublish", "port"),
    ),
    requests.NetList: RequestTraits("agentuser.service.reports:net_list", "none"),
    requests.WhyHost: RequestTraits("agentuser.network.requests:why_host", "none"),
    # Secrets and tokens
    requests.SecretAdd: RequestTraits("agentuser.tokens.secrets:add", "agent", audit="secret.add"),
    requests.SecretRemove: RequestTraits(
        "agentuser.tokens.secrets:remove",
        "agent",
        audit="secret.remove",
        takes_away=True,
        cut=lambda _, request: Cut("stored secret", [request.name]),
    ),
    requests.SecretList: RequestTraits("agentuser.tokens.secrets:list_secrets", "none"),
    requests.TokenIssue: RequestTraits(
        "agentuser.tokens.requests:issue", "agent", audit="token.issue", command=("token issue", "secret")
    ),
    requests.TokenRevoke: RequestTraits(
        "agentuser.tokens.requests:revoke",
        "agent",
        audit="token.revoke",
        takes_away=True,
        cut=lambda _, request: Cut("secret", [request.secret]),
        command=("token revoke", "secret"),
    ),
    requests.TokenList: RequestTraits("agentuser.tokens.requests:list_tokens", "none"),
    # Sessions
    requests.Run: RequestTraits("agentuser.service.run:run", "own"),
    requests.Approve: RequestTraits(
        "agentuser.asking.requests:approve",
        "agent",
        audit="approve",
        find_agent="agentuser.asking.requests:asker",
    ),
    requests.ListRequests: RequestTraits("agentuser.asking.requests:waiting", "none"),
    # What a session did. These lock a tree's snapshot store, and hold no agent's lock while they copy.
    requests.Diff: RequestTraits("agentuser.copies.diff:diff", "none"),
    requests.Undo: RequestTraits("agentuser.copies.undo.take_back:undo", "none", audit="undo"),
    requests.Accept: RequestTraits("agentuser.copies.drafts.accept:accept", "none", audit="accept"),
    requests.Review: RequestTraits("agentuser.copies.review:review", "none"),
    requests.Checkpoints: RequestTraits("agentuser.copies.diff:list_checkpoints", "none"),
    # Reports
    requests.ListAgents: RequestTraits("agentuser.service.reports:list_agents", "none"),
    requests.Show: RequestTraits("agentuser.service.reports:show", "none"),
    requests.Ps: RequestTraits("agentuser.service.reports:ps", "none"),
    requests.Log: RequestTraits("agentuser.service.log:log", "none"),
    requests.Exposure: RequestTraits("agentuser.agents.exposure:exposure", "none"),
    requests.Inspect: RequestTraits("agentuser.service.doctor:inspect", "none"),
}
