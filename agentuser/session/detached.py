"""The output of a session that has no caller: a bounded file that the owner can read."""

import os
from collections.abc import Sequence
from contextlib import suppress

from agentuser.errors import printable
from agentuser.linux.fsuid import AsService
from agentuser.model.rights import R
from agentuser.protocol.news import Notice
from agentuser.protocol.wire import Channel, Message
from agentuser.running import control, files
from agentuser.running.live import LiveSession

_MOST = 4 << 20  # bytes; past this the older half goes
_KEPT = 10  # files of sessions that have ended


class DetachedOutput(Channel):
    """It takes the caller's place, so that notices go into the file too."""

    def __init__(self, session: LiveSession, caller: Channel, source: int) -> None:
        """`source` is the pipe of the command's output, which this takes over."""
        super().__init__(caller.sock)
        ctx, self._loop, self._source = session.ctx, session.loop, source
        self.path = ctx.places.output(session.record.id)
        start = os.path.basename(self.path).removesuffix(str(session.record.id))
        with AsService():
            numbers = [
                int(name[len(start) :]) for name in os.listdir(ctx.places.run) if name.startswith(start)
            ]
        ended = sorted(number for number in numbers if not control.is_alive(ctx, number))
        with AsService():
            for number in ended[:-_KEPT]:
                with suppress(FileNotFoundError):
                    os.unlink(ctx.places.output(number))
            self._file = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600)
            files.open_to(ctx.owner.uid, self.path, R)
        os.set_blocking(source, False)
        self._loop.watch(source, self.copy)

    def copy(self) -> None:
        """One read, which empties a pipe of any size."""
        with suppress(BlockingIOError):
            if data := os.read(self._source, 1 << 20):
                self._write(data)
            else:
                self._loop.unwatch(self._source)

    def text(self) -> str:
        return os.pread(self._file, 2000, 0).decode(errors="replace").strip()

    def send(self, message: Message, fds: Sequence[int] = ()) -> None:
        if isinstance(message, Notice):
            hint = f"hint: {printable(message.hint)}\n" * bool(message.hint)
            self._write(f"agentuser: {printable(message.text)}\n{hint}".encode())

    def _write(self, data: bytes) -> None:
        with suppress(OSError):  # a full /run must not end the session
            if (size := os.fstat(self._file).st_size) + len(data) > _MOST:
                newer = os.pread(self._file, _MOST // 2, size - _MOST // 2)
                os.ftruncate(self._file, 0)
                data = b"agentuser: older output has been dropped\n" + newer + data
            os.write(self._file, data)
