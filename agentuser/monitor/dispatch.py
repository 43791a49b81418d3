"""The monitor's loop, and the closed list of what it does. The service is taken to be hostile."""

import functools
import os
import select
from collections.abc import Callable
from typing import Any

from agentuser import errors
from agentuser.errors import Error
from agentuser.linux import process
from agentuser.monitor import accounts, audit, checks, inodes, processes
from agentuser.monitor.call import Call, require
from agentuser.monitor.children import Caller
from agentuser.monitor.session import MonitoredSession, Phase
from agentuser.protocol import operations as op
from agentuser.protocol import wire
from agentuser.protocol.child import Child
from agentuser.protocol.wire import Channel, Done, Message

Handlers = dict[type, Callable[[Call, Any], Message]]

_MAX_OPERATION = 1 << 20
_MAX_CHANNELS = 8
# In syslog whatever the service chooses to record.
_LOGGED = (op.AddAccount, op.RemoveAccount, op.EmptyHome, op.StartSession)
# An agent decides how long these take, and a running session's operations must not wait for them.
_SLOW = (op.RemoveAccount, op.EmptyHome, op.EndProcesses)


def serve(caller: Caller, service: Child) -> None:
    """Until the service and its children have hung up. The session ends with the service itself."""
    channels, session = [service.channel], MonitoredSession(caller, service.pid)
    handlers: Handlers = {
        op.ReserveUid: accounts.reserve,
        op.CountUids: accounts.count,
        op.AddAccount: accounts.add,
        op.RemoveAccount: accounts.remove,
        op.EmptyHome: accounts.empty_home,
        op.EndProcesses: processes.end,
        op.ViewProcesses: processes.view,
        op.OpenMemoryMap: processes.open_memory_map,
        op.ChangeInodes: inodes.change,
        op.OpenFile: inodes.open_file,
        op.GiveFile: inodes.give_file,
        op.PrepareSession: session.prepare,
        op.OpenChangeEvents: session.open_change_events,
        op.StartSession: session.start,
        op.ReachOpenChecker: session.reach_open_checker,
        op.AwaitSession: session.await_view,
        op.ChangeMounts: session.change_mounts,
        op.SetRedirects: session.set_redirects,
        op.StartGateway: session.start_gateway,
        op.StopGateway: session.stop_gateway,
        op.EndSession: session.end,
        op.Record: audit.record,
        op.OpenAuditLog: audit.open_log,
        op.CheckHost: checks.check,
        op.Connect: functools.partial(_connect, channels),
    }
    while channels:
        for channel in select.select(channels, [], [])[0]:
            if not _hear(caller, channel, handlers, session):
                channels.remove(channel)
                channel.close()
                if channel is service.channel:
                    session.abandon()
    service.wait()


def _hear(caller: Caller, channel: Channel, handlers: Handlers, session: MonitoredSession) -> bool:
    """Answer one message. False if the channel is of no more use."""
    body, channel.limit = None, _MAX_OPERATION
    try:
        if (body := channel.receive_body()) is not None:
            operation: op.Operation[Any] = wire.parse(body, op.Operation)
            require(type(operation) in handlers, "an operation that it does not know")
            wanted = operation.FDS
            require(
                wanted is None or len(channel.fds) == len(wanted), "an operation with the wrong descriptors"
            )
            session.check_order(operation)
            answer = functools.partial(_answer, Call(caller, channel.fds), channel, handlers, operation)
            if session.phase is Phase.RUNNING and isinstance(operation, _SLOW):
                # Not a `Child`: it answers on the service's channel, and has nothing to say to us.
                process.fork(answer, keep=[channel.fileno()])
            else:
                answer()
    except Exception as error:
        channel.tell(wire.failure(errors.explain(error)))
    for fd in channel.take_fds():
        os.close(fd)
    return body is not None


def _answer(call: Call, channel: Channel, handlers: Handlers, operation: Message) -> None:
    try:
        reply = handlers[type(operation)](call, operation)
        if isinstance(operation, _LOGGED):
            audit.to_syslog(call, operation=type(operation).__name__, uid=operation.agent)
    except Exception as error:
        reply = wire.failure(errors.explain(error))
    channel.tell(reply, call.given)
    for fd in call.given:
        os.close(fd)
    if isinstance(operation, op.PrepareSession) and operation.with_account:
        __import__("sh")  # for useradd: it loads now, after the reply, while the service is at work


def _connect(channels: list[Channel], call: Call, _: op.Connect) -> Done:
    if len(channels) >= _MAX_CHANNELS:
        raise Error("the monitor refuses more channels")
    ours, theirs = Channel.pair()
    channels.append(ours)
    call.given.append(theirs.sock.detach())
    return Done()
