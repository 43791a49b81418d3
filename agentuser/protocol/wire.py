"""Messages between agentuser's own processes: length-prefixed JSON objects, with descriptors."""

import json
import os
import socket
from collections.abc import Sequence
from typing import Any

from agentuser.errors import Error

Message = dict[str, Any]

MAX_REQUEST = 4 << 20  # twice what the kernel usually allows for a command's arguments
MAX_REPLY = 256 << 20
_MAX_FDS = 64


class Channel:
    """One end of a Unix stream socket. Descriptors that arrive are appended to `fds`."""

    def __init__(self, sock: socket.socket, limit: int = MAX_REQUEST) -> None:
        self.sock = sock
        self.limit = limit
        self.fds: list[int] = []

    @classmethod
    def pair(cls) -> tuple["Channel", "Channel"]:
        left, right = socket.socketpair()
        return cls(left), cls(right)

    def fileno(self) -> int:
        return self.sock.fileno()

    def close(self) -> None:
        self.sock.close()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        body = json.dumps(message).encode()
        frame = len(body).to_bytes(4, "big") + body
        sent = socket.send_fds(self.sock, [frame], fds) if fds else 0
        if sent < len(frame):
            self.sock.sendall(frame[sent:], socket.MSG_NOSIGNAL)

    def tell(self, message: Message) -> None:
        """Send to a peer that may be gone, where the work goes on either way."""
        try:
            self.send(message)
        except OSError:
            pass

    def receive(self) -> Message | None:
        """The next message, or None when the peer is gone."""
        header = self._read(4)
        if header is None:
            return None
        size = int.from_bytes(header, "big")
        if size > self.limit:
            raise Error(f"a message of {size} bytes is over the limit of {self.limit}")
        body = self._read(size)
        if body is None:
            return None
        try:
            message = json.loads(body)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise Error("a message is not a JSON object")
        return message

    def take_fds(self) -> list[int]:
        fds, self.fds = self.fds, []
        return fds

    def _read(self, size: int) -> bytes | None:
        data = bytearray()
        while len(data) < size:
            try:
                chunk, fds, _, _ = socket.recv_fds(self.sock, size - len(data), _MAX_FDS)
            except ConnectionError:
                return None
            for fd in fds:
                os.set_inheritable(fd, False)
            self.fds += fds
            if len(self.fds) > _MAX_FDS:
                raise Error(f"more than {_MAX_FDS} descriptors were sent")
            if not chunk:
                return None
            data += chunk
        return bytes(data)


def failure(error: Error) -> Message:
    return {"error": error.message, "hint": error.hint, "code": error.code}


def checked(message: Message) -> Message:
    """The message itself, unless it reports a failure: that is raised."""
    if "error" in message:
        raise Error(message["error"], message["hint"], message["code"])
    return message
