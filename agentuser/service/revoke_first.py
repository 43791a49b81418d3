"""Taking access from running sessions, before anything that could wait or fail.

This comes before the locks, the state file, the audit log and the handlers' imports. A session keeps a cut
until the request has been recorded, and for good if it never is.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from agentuser.context import Context
from agentuser.linux import opening
from agentuser.model import hosts, names, rights
from agentuser.protocol import requests
from agentuser.protocol.session import Cut, Follow, Halt
from agentuser.running import control

TAKING_AWAY = (
    requests.Revoke,
    requests.Deny,
    requests.NetRevoke,
    requests.Unpublish,
    requests.TokenRevoke,
    requests.SecretRemove,
    requests.Stop,
    requests.Destroy,
    requests.Reset,
)

STOPPED, DESTROYED, RESET = "it was stopped", "its agent was destroyed", "its agent was reset"


@contextmanager
def pulled(ctx: Context, request: object) -> Iterator[None]:
    """Around the request's handler, which finds the sessions' answers in `ctx.cut_off`."""
    name = vars(request).get("agent")
    order = None if vars(request).get("dry_run") else _order(ctx, request)
    asked = control.announced(ctx, name and names.check_name(name)) if order else {}
    if not (order and asked):
        yield
        return
    # With the lock, a session that this ends cannot tidy away what the handler is about to look for.
    is_locked = name is not None and ctx.agent_lock(name).acquire(wait=False)
    try:
        ctx.cut_off = control.cut(ctx, asked, order)
        try:
            yield
        except Exception:
            if isinstance(order, Cut) and isinstance(request, requests.GrantPath):  # it was refused
                control.tell(ctx, asked, Follow(True, order))
            raise
        if isinstance(order, Cut):
            control.tell(ctx, asked, Follow(order.keep_running, order))
    finally:
        if name is not None and is_locked:
            ctx.agent_lock(name).release()


def _order(ctx: Context, request: object) -> Cut | Halt | None:
    match request:
        case requests.Stop():
            return Halt(STOPPED)
        case requests.Destroy():
            return Halt(DESTROYED)
        case requests.Reset() if (agent := ctx.find(request.agent)) and not agent.throwaway:
            return Halt(RESET)
        case requests.NetRevoke():
            return Cut("host", [hosts.parse(request.host).text])
        case requests.Unpublish():
            return Cut("port", [str(request.port)])
        case requests.TokenRevoke():
            return Cut("secret", [request.secret])
        case requests.SecretRemove():
            return Cut("stored secret", [request.name])
        case requests.Revoke(path=path) if path.startswith("/"):
            return Cut("grant", opening.spellings(path), keep_running=request.keep_running)
        case requests.Deny(path=path) if path.startswith("/") and os.path.exists(path):
            return Cut("rights", [os.path.realpath(path)])
        case requests.GrantPath(path=path) if not rights.parse(request.rights) & rights.W and os.path.exists(
            path
        ):
            return Cut("rights", [os.path.realpath(path)], rights.parse(request.rights))
    return None
