"""A channel for a process with an event loop, which must not wait for a peer that is slow or hostile."""

import os
import socket
import sys
from collections import deque
from collections.abc import Sequence

from agentuser.linux.loop import Loop
from agentuser.protocol.wire import MAX_REQUEST, Channel, M, Message, encode

_RETRY = 0.01  # seconds between tries to send, while the socket is full
_MAX_QUEUED = 4 * MAX_REQUEST


class LoopChannel(Channel):
    """Reads only what has arrived, and queues what the socket cannot take yet. Accepts no descriptors."""

    def __init__(self, sock: socket.socket, loop: Loop, limit: int = MAX_REQUEST) -> None:
        super().__init__(sock, limit)
        sock.settimeout(None)
        self._loop = loop
        self._received = bytearray()
        self._queue: deque[tuple[bytes, list[int]]] = deque()  # with our own copies of the descriptors
        self._queued = 0  # bytes

    def arrived(self, family: type[M]) -> list[M | None]:
        """The messages that are whole by now. Call it when the socket is readable. OSError at its end."""
        data = self.sock.recv(1 << 18)
        if not data:
            raise ConnectionResetError
        self._received += data
        messages = []
        while len(self._received) >= 4:
            if len(self._received) - 4 < int.from_bytes(self._received[:4], "big") <= self.limit:
                break
            messages.append(self.receive(family))
        return messages

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        """Raises TimeoutError once the peer has left too much unread. That it is gone shows in `arrived`."""
        if self._queued > _MAX_QUEUED:
            raise TimeoutError
        frame = encode(message)
        self._queue.append((frame, [os.dup(fd) for fd in fds]))
        self._queued += len(frame)
        self.flush()

    def flush(self, wait: bool = False) -> None:
        """Send what is queued. Waiting is for when the loop has ended."""
        flags = socket.MSG_NOSIGNAL | (0 if wait else socket.MSG_DONTWAIT)
        while self._queue:
            data, fds = self._queue[0]
            try:
                if fds:
                    rights = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
                    sent = self.sock.sendmsg([data], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, rights)], flags)
                else:
                    sent = self.sock.send(data, flags)
            except BlockingIOError:
                return self._loop.call_in(_RETRY, self.flush)
            except OSError:
                return self._drop_queue()  # the peer is gone, or has let the socket's timeout pass
            self._queue.popleft()
            self._queued -= sent
            for fd in fds:
                os.close(fd)
            if sent < len(data):
                self._queue.appendleft((data[sent:], []))

    @property
    def has_queued(self) -> bool:
        return bool(self._queue)

    def close(self) -> None:
        super().close()
        self._drop_queue()

    def _drop_queue(self) -> None:
        while self._queue:
            for fd in self._queue.pop()[1]:
                os.close(fd)
        self._queued = 0

    def _read(self, size: int) -> bytes:
        data = bytes(self._received[:size])
        del self._received[:size]
        return data
