"""Taking access from running sessions, before anything that could wait or fail.

This comes before the locks, the state file, the audit log and the handlers' imports. A session keeps a cut
until the request has been recorded or refused. If it can be neither, as on a full disk, the cut stays.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from agentuser.context import Context
from agentuser.model import names
from agentuser.protocol.session import Cut, Follow
from agentuser.running import control
from agentuser.service.request_table import RequestTraits


@contextmanager
def sessions_cut(ctx: Context, request: object, traits: RequestTraits) -> Iterator[None]:
    """Around the request's handler, which finds the sessions' answers in `ctx.cut_off`."""
    name = vars(request).get("agent")
    order = traits.cut(ctx, request) if traits.cut and not vars(request).get("dry_run") else None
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
        except traits.cut_lifted_by:
            if isinstance(order, Cut):
                control.tell(ctx, asked, Follow(True, order))
            raise
        if isinstance(order, Cut):
            control.tell(ctx, asked, Follow(order.keep_running, order))
    finally:
        if name is not None and is_locked:
            ctx.agent_lock(name).release()
