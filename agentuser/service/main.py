"""The service's entry point: read a request, and answer it. The monitor has dropped root already."""

import importlib
import select
import time

from agentuser import __version__, layout
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.model import names
from agentuser.model.policy import CallerInfo
from agentuser.protocol import wire
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.news import CutMade, Result
from agentuser.protocol.operations import PrepareSession
from agentuser.protocol.requests import Hello, Request, Run
from agentuser.protocol.results import Noted
from agentuser.protocol.wire import Channel
from agentuser.store.database import Store
from agentuser.store.places import Places

# Seconds for which a service invites further requests. Membership and host policy were read at its start.
_SEVERAL_FOR = 5


def main(caller_info: CallerInfo, caller: Channel, to_monitor: Channel) -> None:
    monitor, began = Monitor(to_monitor), time.monotonic()
    if not select.select([caller], [], [], 0)[0]:  # the caller is still loading, so no cut waits for this
        importlib.import_module("agentuser.service.dispatch")
    store = Store(Places(caller_info.owner.uid).state)
    try:
        hello = _hear_hello(caller)
        if hello.launches:
            monitor.ask(PrepareSession(hello.throwaway))
            importlib.import_module("agentuser.service.run")  # while PAM and the caller are at work
        caller_info = caller_info._replace(owner=caller_info.owner._replace(umask=hello.umask & 0o077))
        takes_more = True
        while takes_more:
            request: Request[Noted] | None = caller.receive(Request)
            if request is None or caller.fds:
                raise usage("a request must follow, and it carries no descriptors")
            if isinstance(request, Run) and not hello.launches:
                monitor.ask(PrepareSession(request.rm))
            cwd = request.cwd if isinstance(request, Run) else hello.cwd
            is_early = time.monotonic() < began + _SEVERAL_FOR
            takes_more = hello.several and is_early and not isinstance(request, Run)
            takes_more &= _answer(
                Context(caller_info, monitor, caller, cwd, store), caller, request, takes_more
            )
    except Error as error:
        caller.tell(wire.failure(error))
    store.close()  # or the next command would have to replay the write-ahead log


def _answer(ctx: Context, caller: Channel, request: Request[Noted], takes_more: bool) -> bool:
    """False if the request failed."""
    from agentuser.service import request_table, revoke_first  # only now, so that PAM loads meanwhile

    try:
        if vars(request).get("agent") == names.HERE:
            from agentuser.agents import folder  # a cut for a named agent does not wait for it

            vars(request)["agent"] = folder.resolve(ctx)
        traits = request_table.traits_of(request)
        with revoke_first.sessions_cut(ctx, request, traits):
            if traits.takes_away:
                caller.tell(CutMade())
            from agentuser.service import dispatch  # only now, so that no cut waits for it

            result = dispatch.carry_out(ctx, request, traits)
        caller.tell(Result(result, takes_more))
        return True
    except Exception as error:
        failure = ctx.explain(error)
        caller.tell(wire.Failure(failure.message, ctx.shortened(failure.hint), failure.code))
        return False


def _hear_hello(caller: Channel) -> Hello:
    try:
        hello = caller.receive(Hello)
    except Error:
        hello = None
    if hello is None or hello.version != __version__:
        raise Error(
            f"this command is not the version of the host's agentuser ({__version__})",
            f"use {layout.LAUNCHER}, or have an admin run this command's `setup`",
        )
    return hello
