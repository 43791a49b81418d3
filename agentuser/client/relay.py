"""The caller's end of a session: relaying its three streams and its signals. The agent holds none of ours."""

import _thread
import os
import select
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, cast

from agentuser.protocol.news import Asked, News, Over, Result, Stopped, Streams, Up
from agentuser.protocol.wire import Channel

if TYPE_CHECKING:
    from agentuser.client.acp import EditorLink
    from agentuser.client.terminal import Terminal
    from agentuser.protocol.results import RunResult

Fds = tuple[int, int, int]

_CHUNK = 1 << 16
_LAST_READS = 64  # empty any pipe or terminal; what comes later is from a process in the background
_TAIL = 4096
_PASSED_ON = (
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGHUP,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGTSTP,
)


OnUp = Callable[[Up, Channel], object]


class NewsSource(Protocol):
    channel: Channel

    def step(self) -> News: ...


def terminals(fds: Fds) -> list[bool]:
    return [os.isatty(fd) for fd in fds]


class Relay:
    def __init__(
        self, connection: NewsSource, fds: Fds, hands_back: bool = False, speaks_acp: bool = False
    ) -> None:
        self._hands_back = hands_back
        self.connection = connection
        self.last_output = b""
        self._speaks_acp = speaks_acp
        self._editor: EditorLink | None = None
        self.fds = fds
        self.still_open: list[int] = []  # outputs that something in the background may go on writing
        self.terminal: Terminal | None = None
        self._over, self._end = os.pipe()  # readable once the session has no processes left
        self._threads: list[_thread.LockType] = []
        self._handlers: dict[int, Any] = {}
        self._suspending = False
        self._modes = _thread.allocate_lock()  # or one thread could save the raw modes that another has set

    def run(self, on_up: OnUp | None = None) -> "RunResult":
        """Returns the service's result, once all the output has been passed on."""
        connection, result = self.connection, None
        try:
            while not isinstance(news := connection.step(), Result):
                if isinstance(news, Streams):
                    self._start(dict(zip(news.names, connection.channel.take_fds(), strict=True)))
                elif isinstance(news, Up) and news.output:
                    return {"code": 0, "agent": news.agent, "session": news.session, "output": news.output}
                elif isinstance(news, Up) and on_up:
                    on_up(news, connection.channel)
                elif isinstance(news, Stopped):
                    self._suspend()
                elif isinstance(news, Asked):
                    from agentuser.client import terminal  # most sessions ask for nothing

                    terminal.alert(news.text, self.terminal.screen if self.terminal else None)
                elif isinstance(news, Over):
                    self._drain(news.code >= 124)
            result = cast("RunResult", news.value)
            return result
        finally:
            self._drain(result is None)
            os.close(self._over)

    def _start(self, streams: dict[str, int]) -> None:
        if "terminal" in streams:
            from agentuser.client.terminal import Terminal  # a launch from a script does not need it

            self.terminal = Terminal(streams["terminal"], self.fds, terminals(self.fds))
            self.terminal.take()
            self._spawn(self._copy_out, os.dup(self.terminal.master), self.terminal.screen)
            if self.terminal.keyboard is not None:
                self._spawn(self._copy_keys, self.terminal)
        log = self.fds[2] if "stderr" in streams else None
        if self._speaks_acp:
            self._editor = _editor_link(log)
        if "stdout" in streams:
            self._spawn(self._copy_out, streams["stdout"], self.fds[1], self._to_caller)
        if "stderr" in streams:
            self._spawn(self._copy_out, streams["stderr"], self.fds[2])
        if "stdin" in streams:
            self._spawn(self._copy_in, streams["stdin"], "stdout" in streams, log)
        self._handle(
            {number: self._pass_on for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN}
        )
        if terminal := self.terminal:
            self._handle(dict.fromkeys((signal.SIGWINCH, signal.SIGCONT), lambda *_: terminal.resize()))
        self._say(0)

    def _to_caller(self, data: bytes) -> bytes:
        return self._editor.to_editor(data) if self._editor else data

    def _drain(self, reset: bool) -> None:
        """Pass on the last output, and put the terminal and the signals back."""
        if self._end >= 0:
            os.close(self._end)
            self._end = -1
            if self.terminal is None:  # with nothing to put back, a stuck reader must not make us deaf
                self._restore_handlers()
            for finished in self._threads:
                finished.acquire()
            if self._editor:
                self._editor.close()
            if self.terminal:
                self.terminal.give_back(reset)
                os.close(self.terminal.master)
            self._restore_handlers()

    def _restore_handlers(self) -> None:
        while self._handlers:
            signal.signal(*self._handlers.popitem())

    def _handle(self, handlers: dict[signal.Signals, Any]) -> None:
        try:
            for number, handler in handlers.items():
                self._handlers[number] = signal.signal(number, handler) or signal.SIG_DFL
        except ValueError:
            pass  # only a program's main thread has signals

    def _pass_on(self, number: int, _: object) -> None:
        self._suspending = self._suspending or number == signal.SIGTSTP
        self._say(number)

    def _say(self, number: int) -> None:
        try:
            self.connection.channel.sock.send(bytes([number]))
        except OSError:
            pass

    def _suspend(self) -> None:
        """The command was stopped, by Ctrl-Z as a rule: stop too, so that the owner's shell takes over."""
        raw = self.terminal is not None and self.terminal.is_raw
        if signal.SIGTSTP in self._handlers and (raw or self._suspending):
            with self._modes:
                if self.terminal:
                    self.terminal.give_back()
                signal.signal(signal.SIGTSTP, signal.SIG_DFL)
                os.kill(0 if raw else os.getpid(), signal.SIGTSTP)  # the whole job, as a terminal does
                signal.signal(signal.SIGTSTP, self._pass_on)
                if self.terminal:
                    self.terminal.take()
        if raw or self._suspending:
            self._suspending = False
            self._say(signal.SIGCONT)

    def _spawn(self, work: Callable[..., None], *args: object) -> None:
        finished = _thread.allocate_lock()
        finished.acquire()
        self._threads.append(finished)

        def run() -> None:
            try:
                work(*args)
            except OSError:
                pass
            finally:
                finished.release()

        # Python runs handlers in the main thread only, so that is where signals must arrive.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGWINCH, signal.SIGCONT})
        _thread.start_new_thread(run, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _ready(self, fd: int, event: int, timeout: int | None = None) -> tuple[bool, bool]:
        """Whether `fd` is ready, and whether the session is over."""
        waiting = select.poll()
        waiting.register(fd, event)
        waiting.register(self._over, select.POLLIN)
        ready = dict(waiting.poll(timeout))
        return fd in ready, self._over in ready

    def _copy_out(self, source: int, sink: int, filtered: Callable[[bytes], bytes] | None = None) -> None:
        """Pass on one output stream. Once our reader has gone, close it, so that the agent gets SIGPIPE."""
        reads_left = _LAST_READS
        try:
            while reads_left and (ready := self._ready(source, select.POLLIN))[0]:
                reads_left -= self._hands_back and ready[1]
                if (data := _read(source)) == b"":
                    return
                data = filtered(data) if data and filtered else data
                self.last_output = (self.last_output + data[-_TAIL:])[-_TAIL:] if data else self.last_output
                while data:
                    try:
                        data = data[os.write(sink, data) :]
                    except BlockingIOError:
                        select.select([], [sink], [])
            if self._hands_back:
                self.still_open.append(os.dup(source))
        finally:
            os.close(source)

    def _feed(self, sink: int, data: bytes) -> bytes:
        """Write to the agent's input. Returns what was left unwritten when the session ended."""
        while data and self._ready(sink, select.POLLOUT) == (True, False):
            try:
                data = data[os.write(sink, data) :]
            except BlockingIOError:
                pass
            except BrokenPipeError:
                break
        return data

    def _copy_in(self, sink: int, may_be_editor: bool, log: int | None) -> None:
        """An editor's first message turns the ACP filter on, before the agent gets it.

        Until then the agent has no conversation with the editor, and each request must name one.
        """
        os.set_blocking(sink, False)
        waiting = select.poll()
        for fd in (self.fds[0], self._over, *([self._editor.answers] if self._editor else [])):
            waiting.register(fd, select.POLLIN)
        try:
            while self._over not in (ready := dict(waiting.poll())):
                is_answer = self._editor is not None and self._editor.answers in ready
                if (
                    data := _read(self._editor.answers if self._editor and is_answer else self.fds[0])
                ) == b"":
                    return
                if data is None:
                    continue
                if may_be_editor and self._editor is None and _is_from_editor(data):
                    self._editor = _editor_link(log)
                    self._editor.say("this input is an editor's, so --acp is on")
                    waiting.register(self._editor.answers, select.POLLIN)
                may_be_editor = False
                if self._feed(sink, self._editor.to_agent(data) if self._editor and not is_answer else data):
                    return
        finally:
            os.close(sink)

    def _copy_keys(self, terminal: "Terminal") -> None:
        os.set_blocking(terminal.master, False)
        while True:
            readable, over = self._ready(self.fds[0], select.POLLIN, 200)
            if over:
                return
            if not terminal.in_foreground():  # reading now would stop the job
                self._ready(self._over, select.POLLIN, 200)
                continue
            with self._modes:
                terminal.take()
            if readable and (data := _read(self.fds[0])) is not None:
                if not data and (terminal.is_raw or not os.isatty(self.fds[0])):
                    self._say(signal.SIGHUP)
                    return
                self._feed(terminal.master, data or terminal.end_of_file)


def _is_from_editor(data: bytes) -> bool:
    if b'"initialize"' not in data:
        return False
    from agentuser.client import acp  # only an editor needs it

    return acp.is_handshake(data)


def _editor_link(log: int | None) -> "EditorLink":
    from agentuser.client.acp import EditorLink

    return EditorLink(log)


def _read(fd: int) -> bytes | None:
    """None when there is nothing after all; empty at the end, or after a hang-up."""
    try:
        return os.read(fd, _CHUNK)
    except BlockingIOError:
        return None
    except OSError:
        return b""
