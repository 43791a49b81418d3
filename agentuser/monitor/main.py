"""The monitor's entry point: find out who is asking, fork that owner's service, and serve it."""

import gc
import os
import resource
import signal
import socket
import stat

from agentuser import errors, layout
from agentuser.errors import Error
from agentuser.linux import process, sockets
from agentuser.model import policy
from agentuser.model.policy import CallerInfo
from agentuser.monitor import children, ledger, owners
from agentuser.monitor.children import Caller, Limits
from agentuser.protocol import wire
from agentuser.protocol.child import Child
from agentuser.protocol.wire import Channel

# sudo passes these on. Set low, they would let a caller cut root short at a step of its choosing.
_LIMITS = (resource.RLIMIT_FSIZE, resource.RLIMIT_AS, resource.RLIMIT_DATA, resource.RLIMIT_CPU)
_OPEN_FILES = 1024
_IGNORED = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)


def main() -> None:
    gc.freeze()
    gc.set_threshold(50_000)  # start-up makes many objects and no garbage
    try:
        front = Channel.on(os.dup(0))  # the monitor never reads from it
    except OSError:
        raise SystemExit("agentuser-helper is started by the agentuser command, not by hand") from None
    try:
        caller = _admit(front.sock)
        service = Child(
            "agentuser-svc", lambda monitor: children.service(caller, front, monitor), [front.fileno()]
        )
    except Exception as error:
        front.tell(wire.failure(errors.explain(error)))
        return
    front.close()
    process.set_name("agentuser-root")
    from agentuser.monitor import dispatch  # only now, so that the service loads meanwhile

    dispatch.serve(caller, service)
    os._exit(0)


def _admit(sock: socket.socket) -> Caller:
    uid = _peer(sock)
    # Only root can name another owner, and root starts us without sudo.
    name = os.environ.get("AGENTUSER_OWNER") if uid == 0 else None
    actor = os.environ.get("AGENTUSER_ACTOR") if uid == 0 else None
    limits = _shed_callers_state()
    owner = owners.by_uid(owners.uid_of(name) if name else uid)
    host = host_policy()
    caller_info = CallerInfo(owner, not uid, host, _roots_file(f"{layout.CONFIG_DIR}/paths.toml"))
    typed_by = owner.name if uid else owners.by_uid(0).name
    if actor:
        typed_by = f"{actor[:64]} (as root)"
    return Caller(caller_info, typed_by, ledger.enrol(owner, host), limits)


def _peer(sock: socket.socket) -> int:
    """sudo says who ran it, and the kernel who made the socket. Neither is enough alone.

    A caller could hand us a connection to another user's server, or, with SETENV, forge SUDO_UID.
    """
    if os.getresuid() != (0, 0, 0) or sock.family != socket.AF_UNIX or sock.type != socket.SOCK_STREAM:
        raise Error("the monitor was not started by the agentuser command", "run: sudo agentuser setup")
    peer = sockets.peer_uid(sock)
    if str(peer) != os.environ.get("SUDO_UID", "0"):
        raise Error("the request does not come from the user who ran sudo")
    return peer


def _shed_callers_state() -> Limits:
    """Undo all that a caller can pass through sudo. Returns its resource limits, which its sessions get."""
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
        signal.signal(number, process.disregard)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    before = {limit: resource.getrlimit(limit) for limit in (*_LIMITS, resource.RLIMIT_NOFILE)}
    try:
        for limit in _LIMITS:
            resource.setrlimit(limit, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        files = max(before[resource.RLIMIT_NOFILE][1], _OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    except ValueError:
        message = "your resource limits are too low, and root cannot lift them here"
        raise Error(message, "see `ulimit -aH`") from None
    return before


def host_policy() -> policy.Policy:
    rules = _roots_file(layout.CONFIG)
    return policy.Policy() if rules is None else policy.parse(rules, layout.CONFIG)


def _roots_file(path: str) -> bytes | None:
    try:
        with open(path, "rb") as file:
            found = os.fstat(file.fileno())
            if path == layout.CONFIG and (found.st_uid or found.st_mode & stat.S_IWOTH):
                raise Error(f"{path} can be changed by others than root", "chown root and chmod 644 it")
            return file.read(2 << 20)
    except FileNotFoundError:
        return None
