"""Starting a command as the agent: the session's first, or one that joins it."""

import errno
import fcntl
import os
import signal
import termios
from collections.abc import Callable

from agentuser.linux import process
from agentuser.protocol.session import CannotRun, Ready
from agentuser.protocol.wire import Channel

_TRYING, _FAILED = b"t", b"f"


def open_streams(channel: Channel, terminals: list[bool], joined: bool) -> None:
    """Make our three streams anew, and send their far ends. The agent owns them, so `> /dev/stdout` works."""
    outer: dict[str, int] = {}
    inner: list[int] = []
    terminal = -1
    if any(terminals):
        outer["terminal"], terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for name, is_terminal in zip(("stdin", "stdout", "stderr"), terminals, strict=True):
        if is_terminal:
            fd = terminal
        elif name == "stderr" and joined:
            fd = inner[1]
        else:
            read, write = os.pipe()
            fd, outer[name] = (read, write) if name == "stdin" else (write, read)
        inner.append(fd)
    channel.send(Ready(list(outer)), list(outer.values()))
    for number, fd in enumerate(inner):
        os.dup2(fd, number)
    process.close_other_fds([channel.fileno()])


class RunningCommand:
    """A child in a process group of its own. `prepare` runs in it first, and ends it by returning a code.

    With no `argv` it only prepares.
    """

    def __init__(
        self,
        argv: list[str],
        environment: dict[str, str],
        terminals: list[bool],
        channel: Channel,
        prepare: Callable[[], int | None],
    ) -> None:
        self.wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)  # readable when a child has changed
        signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, process.disregard)
        self.progress, report = os.pipe()  # readable when `has_started` need not wait long

        def start() -> int:
            signal.set_wakeup_fd(-1)
            os.setpgid(0, 0)
            if any(terminals):
                take_terminal(terminals.index(True))
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            if code := prepare():
                return code
            os.write(report, _TRYING)
            if not argv:
                return 0
            channel.tell(CannotRun(failure := _execute(argv, environment)))
            os.write(report, _FAILED)
            return 127 if failure == errno.ENOENT else 126

        self.pid, self._has_ended = process.fork(start), False
        os.close(report)
        try:
            os.setpgid(self.pid, self.pid)
        except OSError:
            pass  # it was quicker
        close_streams([number for number, is_terminal in enumerate(terminals) if not is_terminal])

    def has_started(self) -> bool:
        """Waits until the program runs, or has failed to. Ask once."""
        with open(self.progress, "rb", 0) as file:
            return file.read() == _TRYING

    def signal(self, number: int) -> None:
        try:
            (os.killpg if os.getpgid(self.pid) == self.pid else os.kill)(self.pid, number)
        except OSError:
            pass

    def reap(self) -> list[int]:
        """Reap all our children. Returns the wait statuses of this one."""
        os.read(self.wake, 4096)
        statuses = []
        try:
            while (event := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if event[0] == self.pid and not self._has_ended:  # its pid may be used again
                    statuses.append(event[1])
                    self._has_ended = not os.WIFSTOPPED(event[1])
        except ChildProcessError:
            pass
        return statuses


def take_terminal(fd: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTTOU})
    os.tcsetpgrp(fd, os.getpgrp())


def close_streams(numbers: list[int]) -> None:
    """So that a pipe closes when the command closes it."""
    with open("/dev/null", "r+b", 0) as null:
        for number in numbers:
            os.dup2(null.fileno(), number)


def change_folder(path: str | int) -> int:
    """The errno, or 0."""
    try:
        os.chdir(path)
    except OSError as error:
        return error.errno or errno.ENOENT
    return 0


def _execute(argv: list[str], environment: dict[str, str]) -> int:
    """As a shell does. It returns only an errno."""
    program = argv[0]
    folders = (
        [""] if "/" in program else [f"{folder or '.'}/" for folder in environment.get("PATH", "").split(":")]
    )
    failure = errno.ENOENT
    for path in (folder + program for folder in folders):
        try:
            try:
                os.execve(path, argv, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve("/bin/sh", ["sh", path, *argv[1:]], environment)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) and ("/" in program or os.path.isfile(path)):
                failure = error.errno or failure
    return failure
