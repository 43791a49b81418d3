"""Loaded into the installed monitor by `support.steps`: before each step, ask the test for leave.

The monitor's forks inherit it. A session's first process does not report, since it loses sight of the
socket, and nothing that it does outlasts the session.
"""

import ctypes
import os
import socket
import sqlite3
import sys

SOCKET = "/run/test-steps"

CHANGE = "change"  # of a file, a mount or a process
STATE = "state"  # a commit to the state file
MESSAGE = "message"  # to another process, or the start of one
PROGRAM = "program"  # that is about to be started
OPEN = "open"  # of a name inside an open folder

_CHANGES = "mkdir rmdir remove rename link symlink chmod chown truncate setxattr removexattr kill"
_KINDS = {f"os.{name}": CHANGE for name in _CHANGES.split()}
_KINDS |= dict.fromkeys(("os.fork", "os.posix_spawn", "socket.sendmsg"), MESSAGE)
# A process that is not listed has the rest of its name as its role.
_ROLES = {"root": "monitor", "svc": "service", "run": "service", "pam": "pam_holder", "watch": "watcher"}
_ROLES |= {"gw": "gateway", "init": "first process", "walk": "worker"}
_OPENAT2, _MOVE_MOUNT = 437, 429

_monitor = os.getpid()
_service, _released = set(), set()


def role_named(name):
    """The role of a process with this name in `ps`, or None if it is not one of agentuser's."""
    prefix, _, rest = name.partition("-")
    return _ROLES.get(rest, rest) if prefix == "agentuser" else None


def _own_role():
    """None for a process that does not report, such as a fork that has yet to take its own name."""
    if os.getpid() == _monitor:
        return "monitor"
    with open("/proc/self/comm", "rb") as comm:
        role = role_named(os.fsdecode(comm.read()).strip())
    if role == "service" and os.getpid() not in _service:
        if os.getppid() != _monitor:
            return None
        _service.add(os.getpid())  # it is still the service once the monitor has been killed
    return None if role in ("monitor", "gateway", "first process") else role


def _step(kind, what):
    try:
        if os.getpid() in _released or not (role := _own_role()):
            return
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as test:
            test.connect(SOCKET)
            test.send(os.fsencode(f"{role} {kind} {what}")[:300])
            if test.recv(1):
                _released.add(os.getpid())
    except OSError:
        pass


def _audit(event, args):
    if event == "os.mkdir" and os.path.isdir(args[0]):
        return
    if event in _KINDS:
        _step(_KINDS[event], f"{event} {args[0] if args and isinstance(args[0], str) else ''}")
    elif event == "subprocess.Popen":
        _step(PROGRAM, " ".join(word for word in map(str, args[1]) if "=" not in word))
    elif event == "open" and isinstance(args[0], str):
        if args[2] & os.O_CREAT and not os.path.exists(args[0]):
            _step(CHANGE, f"create {args[0]}")
        elif not args[0].startswith("/"):
            _step(OPEN, args[0])


def _reporting(function, describe):
    def call(*args):
        if step := describe(*args):
            _step(*step)
        return function(*args)

    return call


class _Libc(ctypes.CDLL):
    """Calls through ctypes raise no audit event."""

    def __getitem__(self, name):
        function = super().__getitem__(name)
        if name == "syscall":
            function.restype = ctypes.c_long
            steps = {_OPENAT2: (OPEN, "openat2"), _MOVE_MOUNT: (CHANGE, "move_mount")}
            return _reporting(function, lambda number, *_: steps.get(number.value))
        if name in ("fchownat", "umount2", "renameat2", "unshare"):
            return _reporting(function, lambda *_: (CHANGE, name))
        return function


class _Connection(sqlite3.Connection):
    def execute(self, sql, *values):
        verb = sql.split()[0]
        if verb == "COMMIT" or (verb in ("INSERT", "UPDATE", "DELETE") and not self.in_transaction):
            _step(STATE, " ".join(sql.split())[:60])
        return super().execute(sql, *values)


if sys.orig_argv[-1].endswith("/agentuser-helper") and os.path.exists(SOCKET):
    _connect = sqlite3.connect
    sqlite3.connect = lambda *args, **options: _connect(*args, factory=_Connection, **options)
    ctypes.CDLL = _Libc
    socket.socket.sendall = _reporting(
        socket.socket.sendall, lambda _, data, *__: (MESSAGE, repr(data[4:50]))
    )
    sys.addaudithook(_audit)
