"""The gateway as its supervisor sees it: a child that may be slow, dead or taken over."""

import os
import select
import signal
import socket
import time
from collections.abc import Callable, Sequence

from agentuser import layout
from agentuser.errors import Error, printable
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel, Message

PATIENCE = 10  # seconds

_MAX_REPORT = 1 << 20
_FORCE_SEND_BUFFER = 32


class _Buffered(Channel):
    """Reads only what has arrived, so that half a message cannot hold the supervisor; no descriptors."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock, _MAX_REPORT)
        self._buffer = bytearray()

    def arrived(self) -> list[Message]:
        """Call it when the socket is readable."""
        data = self.sock.recv(1 << 18)
        if not data:
            raise ConnectionResetError
        self._buffer += data
        messages = []
        while len(self._buffer) >= 4:
            if len(self._buffer) - 4 < int.from_bytes(self._buffer[:4], "big") <= self.limit:
                break
            messages.append(self.receive() or {})
        return messages

    def _read(self, size: int) -> bytes:
        data = bytes(self._buffer[:size])
        del self._buffer[:size]
        return data


class Child:
    """Every method but `kill` raises Error, with the reason, once the gateway is of no more use."""

    def __init__(self, on_report: Callable[[Message], None]) -> None:
        self._on_report = on_report
        self._unanswered = 0
        self._answer: Message = {}
        ours, theirs = socket.socketpair()
        ours.settimeout(PATIENCE)
        try:  # so that two large messages can cross without either side waiting for the other
            ours.setsockopt(socket.SOL_SOCKET, _FORCE_SEND_BUFFER, wire.MAX_REQUEST)
        except PermissionError:
            pass
        self._channel = _Buffered(ours)
        argv = layout.python_command("gateway.main")
        silence = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        actions = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0), *silence]
        try:
            self.pid = os.posix_spawn(argv[0], argv, {}, file_actions=actions, setsid=True, setsigmask=())
        except OSError as error:
            ours.close()
            raise Error(f"it could not be started: {error.strerror}") from None
        finally:
            theirs.close()

    def fileno(self) -> int:
        return self._channel.fileno()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """The gateway answers each message, in order."""
        self._unanswered += 1
        try:
            self._channel.send(message, fds)
        except OSError as error:
            raise _lost(error) from None

    def wait(self) -> Message:
        """The answer to the last message."""
        deadline = time.monotonic() + PATIENCE
        poll = select.poll()
        poll.register(self.fileno(), select.POLLIN)
        while self._unanswered:
            left = deadline - time.monotonic()
            if left <= 0 or not poll.poll(left * 1000):
                raise _lost(TimeoutError())
            self.read()
        return self._answer

    def read(self) -> None:
        """Call it when `fileno` is readable."""
        try:
            messages = self._channel.arrived()
        except OSError as error:
            raise _lost(error) from None
        for message in messages:
            if "fatal" in message:
                raise Error(printable(str(message["fatal"]))[:300])
            if self._unanswered and isinstance(message.get("answer"), dict):
                self._unanswered -= 1
                self._answer = message["answer"]
            else:
                self._on_report(message)

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)  # ours until it is reaped, so the pid cannot be another's
        os.waitpid(self.pid, 0)
        self._channel.close()


def _lost(error: OSError) -> Error:
    silent = isinstance(error, TimeoutError)
    return Error(f"it did not answer for {PATIENCE} s" if silent else "its process ended")
