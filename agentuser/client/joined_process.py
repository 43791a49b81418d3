"""A command in a running session, with the interface of `subprocess.Popen`."""

import io
import locale
import os
import select
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, TypedDict, Unpack

from agentuser.client.join import AFTER_KILL, JoinedLink
from agentuser.errors import Error
from agentuser.protocol.join import Join, JoinedCommand
from agentuser.protocol.session import CannotEnter, CannotRun, Exited, Ready, Running

StrPath = str | os.PathLike[str]
Args = StrPath | Sequence[StrPath]
Stream = int | IO[Any] | None

_CHUNK = 1 << 20  # no pipe holds more
_TURN = 0.05  # seconds for which one of several waiting threads listens to the keeper


class PopenOptions(TypedDict, total=False):
    """As for `subprocess.Popen`. But `env` adds to the session's variables, and stdin is empty by default."""

    stdin: Stream
    stdout: Stream
    stderr: Stream
    cwd: StrPath | None
    env: Mapping[str, str] | None
    shell: bool
    text: bool | None
    encoding: str | None
    errors: str | None
    bufsize: int


class JoinedProcess:
    """`pid` is the one inside the session. A signal goes to the command's whole process group."""

    def __init__(
        self,
        owner: int,
        session: int,
        on_notice: Callable[[str, str], object],
        args: Args,
        **options: Unpack[PopenOptions],
    ) -> None:
        if unknown := options.keys() - PopenOptions.__annotations__.keys():
            raise TypeError(f"a session's command takes no option {min(unknown)!r}")
        self.args, self.pid = args, 0
        self.returncode: int | None = None
        self.stdin: IO[Any] | None = None
        self.stdout: IO[Any] | None = None
        self.stderr: IO[Any] | None = None
        is_text = options.get("text") or options.get("encoding") or options.get("errors")
        self._encoding = (options.get("encoding") or locale.getpreferredencoding(False)) if is_text else None
        self._errors = options.get("errors") or "strict"
        self._listening = threading.Lock()
        self._given_up_at = float("inf")
        self._copiers: list[_StreamCopier] = []
        self._unsent: memoryview | None = None  # of the input, from the first `communicate` on
        self._read: dict[IO[Any], list[bytes]] = {}
        words = [os.fspath(word) for word in ([args] if isinstance(args, str | os.PathLike) else args)]
        words = ["/bin/sh", "-c", *words] if options.get("shell") else words
        cwd = os.path.realpath(folder) if (folder := options.get("cwd")) else ""
        is_joined = options.get("stderr") == subprocess.STDOUT
        command = JoinedCommand(words[1:], dict(options.get("env") or {}), [False] * 3, is_joined)
        self._link = JoinedLink(owner, session, Join("".join(words[:1]), cwd, False), command, on_notice)
        ends: dict[str, int] = {}
        try:
            self._await_start(words[0], cwd, ends)
            self._connect(ends, options)
        except BaseException:
            self._link.close()
            for fd in ends.values():
                os.close(fd)
            raise

    def _await_start(self, program: str, cwd: str, ends: dict[str, int]) -> None:
        while not self.pid:
            match self._link.event():
                case Ready(streams=streams):
                    ends.update(zip(streams, self._link.channel.take_fds(), strict=True))
                case Running(pid=pid):
                    self.pid = pid
                case CannotEnter(errno=code):
                    raise OSError(code, os.strerror(code), cwd)
                case CannotRun(errno=code):
                    raise OSError(code, os.strerror(code), program)
                case Exited():
                    raise Error("the session ended before the command could start", "start another")

    def _connect(self, ends: dict[str, int], options: PopenOptions) -> None:
        """The agent gets none of our descriptors, so all but a pipe is copied by a thread."""
        given = options.get("stdin"), options.get("stdout"), options.get("stderr")
        for number, (name, wanted) in enumerate(zip(("stdin", "stdout", "stderr"), given, strict=True)):
            if name not in ends:
                continue
            if wanted == subprocess.PIPE:
                setattr(
                    self, name, self._open(ends.pop(name), "r" if number else "w", options.get("bufsize", -1))
                )
            elif not number and wanted in (None, subprocess.DEVNULL):
                os.close(ends.pop(name))
            elif number:
                self._copiers.append(_StreamCopier(sink=_own_copy(wanted, number), source=ends.pop(name)))
            else:
                _StreamCopier(source=_own_copy(wanted, number), sink=ends.pop(name))

    def _open(self, fd: int, mode: str, bufsize: int) -> IO[Any]:
        if self._encoding is None:
            return open(fd, mode + "b", -1 if bufsize == 1 else bufsize)
        binary: Any = open(fd, mode + "b")  # noqa: SIM115  (the wrapper closes it)
        return io.TextIOWrapper(
            binary, self._encoding, self._errors, line_buffering=bufsize in (0, 1), write_through=True
        )

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> int:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        while self.returncode is None:
            if self._listening.acquire(timeout=min(_TURN, max(deadline - time.monotonic(), 0))):
                try:
                    self._listen(min(deadline, time.monotonic() + _TURN))
                finally:
                    self._listening.release()
            if self.returncode is None and time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(self.args, timeout or 0)
        return self.returncode

    def _listen(self, until: float) -> None:
        if self.returncode is not None:
            return
        event = (
            self._link.event(until)
            if until < self._given_up_at
            else self._link.event(0) or Exited.of(signal.SIGKILL)
        )
        if isinstance(event, Exited):
            for copier in self._copiers:
                copier.catch_up()
            self._link.close()
            self.returncode = -event.signal or event.code

    def communicate(self, input: str | bytes | None = None, timeout: float | None = None) -> tuple[Any, Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        if self._unsent is None:
            text = (
                input.encode(self._encoding, self._errors)
                if self._encoding and isinstance(input, str)
                else input
            )
            self._unsent = memoryview(text or b"")  # type: ignore[arg-type]  # a str without text= is a TypeError
        while files := [file for file in (self.stdin, self.stdout, self.stderr) if file and not file.closed]:
            waiting = select.poll()
            for file in files:
                waiting.register(file, select.POLLOUT if file is self.stdin else select.POLLIN)
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                output, errors = (
                    b"".join(self._read.get(file, ())) or None if file else None
                    for file in (self.stdout, self.stderr)
                )
                raise subprocess.TimeoutExpired(self.args, timeout or 0, output, errors)
            ready = dict(waiting.poll(left and left * 1000))
            for file in [file for file in files if file.fileno() in ready]:
                self._serve(file)
        self.wait(deadline and max(deadline - time.monotonic(), 0))
        return self._gathered(self.stdout), self._gathered(self.stderr)

    def _serve(self, file: IO[Any]) -> None:
        if file is not self.stdin:
            self._read.setdefault(file, []).append(data := os.read(file.fileno(), 1 << 16))
            if not data:
                file.close()
            return
        assert self._unsent is not None
        try:
            file.flush()
            self._unsent = self._unsent[os.write(file.fileno(), self._unsent[: select.PIPE_BUF]) :]
        except BrokenPipeError:
            self._unsent = memoryview(b"")
        if not self._unsent:
            with suppress(BrokenPipeError):
                file.close()

    def _gathered(self, file: IO[Any] | None) -> str | bytes | None:
        data = None if file is None else b"".join(self._read.get(file, ()))
        if data is None or self._encoding is None:
            return data
        return data.decode(self._encoding, self._errors).replace("\r\n", "\n").replace("\r", "\n")

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            self._link.say(number)
            if number == signal.SIGKILL:
                self._given_up_at = min(self._given_up_at, time.monotonic() + AFTER_KILL)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        """Also all that it has started."""
        self.send_signal(signal.SIGKILL)

    def __enter__(self) -> "JoinedProcess":
        return self

    def __exit__(self, *_: object) -> None:
        for file in filter(None, (self.stdout, self.stderr, self.stdin)):
            with suppress(BrokenPipeError):
                file.close()
        self.wait()


def _own_copy(stream: Stream, default: int) -> int:
    if stream == subprocess.DEVNULL:
        return os.open(os.devnull, os.O_RDWR)
    return os.dup(default if stream is None else stream if isinstance(stream, int) else stream.fileno())


class _StreamCopier:
    """Copies in a thread until either end closes, and then closes both."""

    def __init__(self, source: int, sink: int) -> None:
        self._source, self._sink, self._is_open = source, sink, True
        self._lock = threading.Lock()
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while self._is_open:
            self._is_readable(None)
            self.catch_up()
        os.close(self._source)

    def catch_up(self) -> None:
        """Pass on what has been written by now."""
        with self._lock:
            if not (self._is_open and self._is_readable(0)):
                return
            try:
                self._is_open = bool(data := os.read(self._source, _CHUNK))
                while data:
                    data = data[os.write(self._sink, data) :]
            except OSError:
                self._is_open = False
            if not self._is_open:
                os.close(self._sink)

    def _is_readable(self, timeout: int | None) -> bool:
        waiting = select.poll()
        waiting.register(self._source, select.POLLIN)
        return bool(waiting.poll(timeout))
