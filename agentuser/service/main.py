"""The root helper's entry point: find out who is asking, read one request, and answer it."""

import gc
import os
import resource
import signal
import socket
import sqlite3
import stat
import struct

from agentuser import __version__, layout
from agentuser.context import Context
from agentuser.errors import Error, usage
from agentuser.model import policy
from agentuser.monitor import owners
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel, Message
from agentuser.service import dispatch as requests
from agentuser.store import audit, database

# sudo passes these on. Set low, they would let a caller cut root short at a step of its choosing.
_LIMITS = (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU)
_OPEN_FILES = 1024
_IGNORED = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def main() -> None:
    gc.freeze()
    gc.set_threshold(50_000)  # start-up makes many objects and no garbage
    try:
        channel = Channel(socket.socket(fileno=os.dup(0)))
    except OSError:
        raise SystemExit("agentuser-helper is started by the agentuser command, not by hand") from None
    try:
        reply = {"result": _serve(channel)}
    except Error as error:
        reply = wire.failure(error)
    except Exception as error:
        reply = wire.failure(explain(error))
    channel.tell(reply)


def explain(error: BaseException) -> Error:
    if isinstance(error, Error):
        return error
    if isinstance(error, sqlite3.Error):
        return database.explain(error)
    if isinstance(error, OSError):
        where = f"{error.filename}: " if error.filename else ""
        return Error(
            f"{where}{error.strerror or error}", "mend that; the next command finishes or undoes this one"
        )
    import traceback

    last = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(last.filename)}:{last.lineno}"
    return Error(
        f"internal error at {place}: {type(error).__name__}: {error}",
        "please report it, and run `agentuser gc`",
    )


def _serve(channel: Channel) -> Message:
    caller = _caller(channel.sock)
    limits = _shed_callers_state()
    message = channel.receive() or {}
    if channel.fds:
        raise usage("a request carries no descriptors")
    if message.get("version") != __version__:
        raise Error(
            f"this command is not the version of the host's root helper ({__version__})",
            f"use {layout.LAUNCHER}, or have an admin run this command's `setup`",
        )
    ctx = _context(caller, message, channel)
    if message.get("request") == "run":
        from agentuser.monitor.pam_holder import Keeper

        ctx.keeper = Keeper(limits)
    request = requests.parse(message.get("request"), message.get("fields"))
    if request.name in ("destroy", "reset"):
        database.use_reserve()
    if request.kind == requests.OWN:
        return request.handler(ctx, **request.fields)
    from agentuser.service import recover as settle

    if request.kind == requests.READS:
        for each in ctx.visible():
            settle.if_free(each)
        return request.handler(ctx, **request.fields)
    with ctx.lock:
        settle.settle(ctx)
        return (
            request.handler(ctx, **request.fields)
            if request.fields.get("dry_run")
            else _audited(ctx, request)
        )


def _audited(ctx: Context, request: requests.Request) -> Message:
    detail = {k: v for k, v in request.fields.items() if v and k not in requests.UNLOGGED and k != "agent"}
    agent = request.fields.get("agent") or ""
    record = audit.begin(ctx.store, ctx.actor, ctx.owner.uid, agent, request.name, detail)
    try:
        result = request.handler(ctx, **request.fields)
    except Exception as error:
        failure = explain(error)
        audit.finish(ctx.store, record, f"failed: {failure.message}")
        raise failure from None
    audit.finish(ctx.store, record, "ok" if result["changed"] else "unchanged")
    return result


def _caller(sock: socket.socket) -> int:
    """sudo says who ran it, and the kernel who made the socket. Neither is enough alone.

    A caller could hand us a connection to another user's server, or, with SETENV, forge SUDO_UID.
    """
    if os.getresuid() != (0, 0, 0) or sock.family != socket.AF_UNIX or sock.type != socket.SOCK_STREAM:
        raise Error("the root helper was not started by the agentuser command", "run: sudo agentuser setup")
    peer = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
    if str(peer) != os.environ.get("SUDO_UID", "0"):
        raise Error("the request does not come from the user who ran sudo")
    return int(peer)


def _shed_callers_state() -> dict[int, tuple[int, int]]:
    os.environ.clear()
    os.environ["PATH"] = layout.SYSTEM_PATH
    os.umask(0o022)
    os.chdir("/")
    null = os.open("/dev/null", os.O_RDWR)
    for fd in range(3):
        if fd == 0 or not stat.S_ISREG(os.fstat(fd).st_mode):  # a full pipe would stall root
            os.dup2(null, fd)
    os.close(null)
    for number in _IGNORED:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, not passed on to programs
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    before = {limit: resource.getrlimit(limit) for limit in (*_LIMITS, resource.RLIMIT_NOFILE)}
    try:
        for limit in _LIMITS:
            resource.setrlimit(limit, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        files = max(before[resource.RLIMIT_NOFILE][1], _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    except ValueError:
        raise Error(
            "your resource limits are too low, and root cannot lift them here", "see `ulimit -aH`"
        ) from None
    for folder in (layout.RUN_DIR, f"{layout.RUN_DIR}/sessions"):
        os.makedirs(folder, 0o711, exist_ok=True)
    return before


def _context(caller: int, message: Message, channel: Channel) -> Context:
    name, actor, umask = message.get("owner"), message.get("actor"), message.get("umask")
    if not (
        requests.conforms(name, str | None) and requests.conforms(actor, str | None) and type(umask) is int
    ):
        raise usage("the request has a bad header")
    me = owners.by_uid(caller, umask & 0o077)
    if caller and name not in (None, me.name):
        raise Error("only root can act for another user", "leave out --owner, or use sudo")
    owner = owners.by_uid(owners.uid_of(name), me.umask) if name and not caller else me
    if owner.name.startswith("au-") and owner.home.startswith(layout.AGENTS_DIR):
        raise Error(f"{owner.name} is an agent, and agents own no agents")
    actor = f"{actor[:64]} (as root)" if actor and not caller else me.name
    return Context(owner, actor, not caller and name is None, database.Store(), _policy(), channel)


def _policy() -> policy.Policy:
    try:
        with open(layout.CONFIG, "rb") as file:
            found = os.fstat(file.fileno())
            if found.st_uid or found.st_mode & stat.S_IWOTH:
                raise Error(
                    f"{layout.CONFIG} can be changed by others than root", "chown root and chmod 644 it"
                )
            return policy.parse(file.read(2 << 20), layout.CONFIG)
    except FileNotFoundError:
        return policy.Policy()
