"""From a request to its handler. Each kind has its own dealings with the lock and the audit log."""

from collections.abc import Callable
from typing import TypeVar

from agentuser.agents import folder
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.protocol import requests, results
from agentuser.protocol.requests import Request
from agentuser.service import revoke_first
from agentuser.service.recover import recover, recover_all
from agentuser.store import database

UNLOGGED = frozenset({"value", "env", "argv", "proxy", "keys"})  # fields that can hold secrets

Q = TypeVar("Q", bound=Request[results.Noted])


def carry_out(ctx: Context, request: Request[results.Noted]) -> object:
    if isinstance(request, (*revoke_first.TAKING_AWAY, requests.Run)):
        database.use_reserve(ctx.store)
    folder.note_shorthand(ctx)
    if isinstance(request, requests.Run):
        return _handle(ctx, request)
    from agentuser.service import wrong_agent  # a launch does not need it

    try:
        return _handle(ctx, request)
    finally:
        wrong_agent.warn(ctx, request)


def _handle(ctx: Context, request: Request[results.Noted]) -> object:
    """Handlers are imported late, so that a launch loads no other, and no other request loads a launch."""
    if isinstance(request, requests.Run):
        from agentuser.service.run import run

        return run(ctx, request)

    if isinstance(request, requests.AboutSession | requests.Checkpoints):
        return _about_copies(ctx, request)

    from agentuser.agents import exposure
    from agentuser.asking import requests as asking
    from agentuser.grants import requests as grants
    from agentuser.grants import why
    from agentuser.network import requests as network
    from agentuser.service import agents, doctor, log, reports
    from agentuser.tokens import requests as tokens
    from agentuser.tokens import secrets

    match request:
        # These lock, recover and audit by themselves, as `run` does.
        case requests.Stop():
            return agents.stop(ctx, request)
        case requests.Gc():
            return agents.gc(ctx, request)
        case requests.Purge():
            return agents.purge(ctx, request)

        case requests.Create():
            return _changes(agents.create, ctx, request)
        case requests.Destroy():
            return _changes(agents.destroy, ctx, request)
        case requests.Reset():
            return _changes(agents.reset, ctx, request)
        case requests.GrantPath():
            return _changes(grants.grant, ctx, request)
        case requests.Deny():
            return _changes(grants.deny, ctx, request)
        case requests.Revoke():
            return _changes(grants.revoke, ctx, request)
        case requests.Sync():
            return _changes(grants.sync, ctx, request)
        case requests.NetAllow():
            return _changes(network.allow, ctx, request)
        case requests.NetRevoke():
            return _changes(network.revoke, ctx, request)
        case requests.Publish():
            return _changes(network.publish, ctx, request)
        case requests.Unpublish():
            return _changes(network.unpublish, ctx, request)
        case requests.SecretAdd():
            return _changes(secrets.add, ctx, request)
        case requests.SecretRemove():
            return _changes(secrets.remove, ctx, request)
        case requests.TokenIssue():
            return _changes(tokens.issue, ctx, request)
        case requests.TokenRevoke():
            return _changes(tokens.revoke, ctx, request)
        case requests.Approve():
            request.agent = asking.asker(ctx, request.id)
            return _changes(asking.approve, ctx, request)

        case requests.ListRequests():
            return _reads(asking.waiting, ctx, request)
        case requests.ListAgents():
            return _reads(reports.list_agents, ctx, request)
        case requests.Show():
            return _reads(reports.show, ctx, request)
        case requests.Ps():
            return _reads(reports.ps, ctx, request)
        case requests.Log():
            return _reads(log.log, ctx, request)
        case requests.WhyPath():
            return _reads(why.why_path, ctx, request)
        case requests.NetList():
            return _reads(reports.net_list, ctx, request)
        case requests.WhyHost():
            return _reads(network.why_host, ctx, request)
        case requests.SecretList():
            return _reads(secrets.list_secrets, ctx, request)
        case requests.TokenList():
            return _reads(tokens.list_tokens, ctx, request)
        case requests.Exposure():
            return _reads(exposure.exposure, ctx, request)
        case requests.Inspect():
            return _reads(doctor.inspect, ctx, request)
    raise usage("the service does not know this request", "run `sudo agentuser setup` to update it")


def _about_copies(ctx: Context, request: object) -> results.Noted:
    """These hold a tree's shelf, and no agent's lock while they copy."""
    from agentuser.copies import diff, review
    from agentuser.copies.drafts import accept
    from agentuser.copies.undo import undo

    recover_all(ctx)
    match request:
        case requests.Undo():
            return undo.undo(ctx, request) if request.dry_run else _audited(undo.undo, ctx, request)
        case requests.Accept():
            return accept.accept(ctx, request) if request.dry_run else _audited(accept.accept, ctx, request)
        case requests.Diff():
            return diff.diff(ctx, request)
        case requests.Review():
            return review.review(ctx, request)
    assert isinstance(request, requests.Checkpoints)
    return diff.list_checkpoints(ctx, request)


def _reads(handler: Callable[[Context, Q], results.Noted], ctx: Context, request: Q) -> results.Noted:
    recover_all(ctx)
    return handler(ctx, request)


def _changes(handler: Callable[[Context, Q], results.Changed], ctx: Context, request: Q) -> results.Changed:
    """Under its agent's lock, or the owner's if it names none; after recovering; and audited."""
    name = vars(request).get("agent")
    if not isinstance(request, revoke_first.TAKING_AWAY):
        recover_all(ctx)
    with ctx.lock if name is None else ctx.agent_lock(name):
        if name is not None and not any(reply.ended for reply in ctx.cut_off):
            recover(ctx, name)
        return handler(ctx, request) if vars(request).get("dry_run") else _audited(handler, ctx, request)


def _audited(handler: Callable[[Context, Q], results.Changed], ctx: Context, request: Q) -> results.Changed:
    """The first record is written before the host is changed, so that a crash leaves one too."""
    detail = {name: value for name, value in vars(request).items() if value and name not in UNLOGGED}
    agent = detail.pop("agent", "")
    record = ctx.record_if_able if isinstance(request, revoke_first.TAKING_AWAY) else ctx.record
    number = record(agent, request.ACTION, detail, result=None)
    ctx.left_pending = False
    try:
        result = handler(ctx, request)
    except Exception as error:
        failure = ctx.explain(error)
        try:
            ctx.record(agent, request.ACTION, detail, f"failed: {failure.message}", finishes=number)
        except (Error, OSError):
            pass  # the log shows it as unfinished, and the caller needs the first failure
        raise failure from None
    outcome = "pending" if ctx.left_pending else "ok" if result["changed"] else "unchanged"
    record(agent, request.ACTION, detail, outcome, finishes=number)
    return result
