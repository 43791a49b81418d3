"""Carrying out a request by its row in `request_table`: recovery, the lock, the handler, the audit log."""

from collections.abc import Callable
from typing import Any

from agentuser.agents import folder
from agentuser.context import Context
from agentuser.errors import Error
from agentuser.protocol import requests, results
from agentuser.protocol.requests import Request
from agentuser.service import policy_check
from agentuser.service.recover import recover, recover_all
from agentuser.service.request_table import RequestTraits, load
from agentuser.store import database

UNLOGGED = frozenset({"value", "env", "argv", "proxy", "keys"})  # fields that can hold secrets


def carry_out(ctx: Context, request: Request[results.Noted], traits: RequestTraits) -> object:
    if traits.takes_away or isinstance(request, requests.Run):
        database.use_reserve(ctx.store)
    if not traits.takes_away:
        policy_check.check(ctx.policy)
    folder.note_shorthand(ctx)
    try:
        return _with_lock(ctx, request, traits)
    finally:
        if traits.command:
            from agentuser.service import wrong_agent  # a launch does not need it

            wrong_agent.warn(ctx, request, traits)


def _with_lock(ctx: Context, request: Any, traits: RequestTraits) -> object:
    handler = load(traits.handler)  # before the lock, which others may be waiting for
    if traits.find_agent:
        request.agent = load(traits.find_agent)(ctx, request.id)
    if traits.locking != "own" and not traits.takes_away:
        recover_all(ctx)
    if traits.locking != "agent":
        return _with_audit(ctx, request, traits, handler)
    name = vars(request).get("agent")
    with ctx.lock if name is None else ctx.agent_lock(name):
        if name is not None and not any(reply.ended for reply in ctx.cut_off):
            recover(ctx, name)
        return _with_audit(ctx, request, traits, handler)


def _with_audit(ctx: Context, request: object, traits: RequestTraits, handler: Callable[..., Any]) -> object:
    """The first record is written before the host is changed, so that a crash leaves one too."""
    if not traits.audit or vars(request).get("dry_run"):
        return handler(ctx, request)
    detail = {name: value for name, value in vars(request).items() if value and name not in UNLOGGED}
    agent = detail.pop("agent", "")
    record = ctx.record_if_able if traits.takes_away else ctx.record
    number = record(agent, traits.audit, detail, result=None)
    ctx.left_pending = False
    try:
        result = handler(ctx, request)
    except Exception as error:
        failure = ctx.explain(error)
        try:
            ctx.record(agent, traits.audit, detail, f"failed: {failure.message}", finishes=number)
        except (Error, OSError):
            pass  # the log shows it as unfinished, and the caller needs the first failure
        raise failure from None
    outcome = "pending" if ctx.left_pending else "ok" if result["changed"] else "unchanged"
    record(agent, traits.audit, detail, outcome, finishes=number)
    return result
