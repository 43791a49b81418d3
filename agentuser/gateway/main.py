"""The gateway's process. It starts as root, since its code may be in a closed folder, and gives root up."""

import importlib
import importlib.util
import os
import queue
import resource
import socket
import threading

from agentuser.gateway.server import MAX_CONNECTIONS, Gateway
from agentuser.linux import process
from agentuser.monitor.network import Inside
from agentuser.protocol.wire import Channel

_LATE_MODULES = [f"agentuser.gateway.{name}" for name in ("plain", "swap", "conversation")]
_THEIR_LIBRARIES = ("ssl", "h11", "cryptography")
_STACK = 1 << 19


class _Insider:
    """A thread that stays in the session's network namespace, where it makes sockets for the others."""

    def __init__(self, namespace: int) -> None:
        self._orders: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[socket.socket | OSError] = queue.SimpleQueue()
        self._lock = threading.Lock()
        with Inside(namespace):
            threading.Thread(target=self._work, daemon=True).start()
        os.close(namespace)

    def make_socket(self, family: int) -> socket.socket:
        with self._lock:
            self._orders.put(family)
            result = self._results.get()
        if isinstance(result, OSError):
            raise result
        return result

    def _work(self) -> None:
        while True:
            family = self._orders.get()
            try:
                self._results.put(socket.socket(family))
            except OSError as error:
                self._results.put(error)


def main() -> None:
    """The supervisor is on stdin. Its first message names our uid, and brings the session's sockets."""
    channel = Channel(socket.socket(fileno=0))
    try:
        process.close_other_fds(())
        os.chdir("/")
        if start := channel.receive():
            _raise_descriptor_limit()
            if not _can_import_later(start["uid"]):
                for module in _LATE_MODULES:
                    importlib.import_module(module)
            threading.stack_size(_STACK)
            process.set_name("agentuser-gw")
            process.become(0, 0)  # no_new_privs is per thread, so it must be set before the next one starts
            insider = _Insider(channel.fds.pop(0))
            process.become(start["uid"], start["uid"])
            process.die_with_parent()
            Gateway(channel, start, insider.make_socket).run()
    except BaseException as error:
        channel.tell({"fatal": f"{type(error).__name__}: {error}"})
    os._exit(0)


def _raise_descriptor_limit() -> None:
    wanted = MAX_CONNECTIONS * 6 + 512  # two sockets and two pipes each
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, wanted))
    except (OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _can_import_later(uid: int) -> bool:
    """Whether `uid` can read the heavy modules, which most sessions never need."""
    specs = [importlib.util.find_spec(name) for name in (*_LATE_MODULES, *_THEIR_LIBRARIES)]
    os.setgroups([])
    os.setegid(uid)
    os.seteuid(uid)
    try:
        for spec in specs:
            if spec and spec.origin:
                os.close(os.open(spec.origin, os.O_RDONLY))
                os.listdir(os.path.dirname(spec.origin))
    except OSError:
        return False
    finally:
        os.seteuid(0)
    return True
