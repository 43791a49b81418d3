"""A session's first process: it builds the view, becomes the agent, starts the command and reaps.

Nothing is imported once it is in the session's view.
"""

import array  # noqa: F401  (socket.send_fds would import it too late)
import errno
import fcntl
import os
import resource
import select
import signal
import socket
import termios

from agentuser.errors import Error
from agentuser.linux import process
from agentuser.monitor import view as root
from agentuser.monitor.owners import AsOwner
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel
from agentuser.session.spec import Spec

_RESET = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def main(
    spec: Spec, from_pam: dict[str, str], syscalls: bytes, to_supervisor: int, network: list[int]
) -> int:
    process.close_other_fds([to_supervisor, *network])
    channel = Channel(socket.socket(fileno=to_supervisor))
    try:
        keeper = os.getppid()
        _prepare(spec, network)
        outer, inner = _streams(spec)
        process.close_other_fds([to_supervisor, *outer.values(), *inner])
        _become_agent(spec, syscalls)
        if spec.bare and os.getppid() != keeper:
            return 125
        channel.send({"ready": list(outer)}, list(outer.values()))
    except Error as error:
        channel.tell(wire.failure(error))
        return 125
    except OSError as error:
        what = f"{error.filename}: " if error.filename else ""
        channel.tell(
            wire.failure(
                Error(f"cannot set up the session: {what}{error.strerror}", "see `agentuser doctor`")
            )
        )
        return 125
    for number, fd in enumerate(inner):
        os.dup2(fd, number)
    process.close_other_fds([to_supervisor])
    if channel.receive() is None:  # the caller sets up the terminal first
        return 125
    _supervise(spec, channel, {**spec.defaults, **from_pam, **spec.environment})
    return 0


def _prepare(spec: Spec, network: list[int]) -> None:
    process.set_name("agentuser-init")
    os.setsid()
    for number in _RESET:
        signal.signal(number, signal.SIG_DFL)
    with open("/proc/self/oom_score_adj", "w") as score:
        score.write("800")  # when memory runs out, the agent goes before the owner's programs
    open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (open_files[1], open_files[1]))
    os.umask(0o022)
    if spec.bare:
        process.adopt_orphans()
        with AsOwner(spec.owner):
            _change_folder(spec.cwd)
    else:
        root.enter(spec, network[0])
    os.umask(spec.owner.umask)
    resource.setrlimit(resource.RLIMIT_NOFILE, open_files)


def _streams(spec: Spec) -> tuple[dict[str, int], list[int]]:
    """Our ends by name, and the agent's three. The agent owns them, so `> /dev/stdout` works."""
    outer: dict[str, int] = {}
    inner: list[int] = []
    terminal = -1
    if any(spec.terminals):
        outer["terminal"], terminal = os.openpty()
        fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)
    for name, is_terminal in zip(("stdin", "stdout", "stderr"), spec.terminals, strict=True):
        if is_terminal:
            fd = terminal
        elif name == "stderr" and spec.joined:
            fd = inner[1]
        else:
            read, write = os.pipe()
            fd, outer[name] = (read, write) if name == "stdin" else (write, read)
        os.fchown(fd, spec.agent.uid, spec.agent.uid)
        inner.append(fd)
    return outer, inner


def _become_agent(spec: Spec, syscalls: bytes) -> None:
    uid = spec.agent.uid
    process.drop_capability_bounds(keep=process.CAP_DAC_READ_SEARCH if spec.read_all else -1)
    if spec.read_all:
        process.become_with(uid, process.CAP_DAC_READ_SEARCH)
    else:
        process.become(uid, uid)
    process.die_with_parent()
    process.load_seccomp(syscalls)
    limits = [
        spec.max_tasks if old < 0 else min(old, spec.max_tasks)
        for old in resource.getrlimit(resource.RLIMIT_NPROC)
    ]
    resource.setrlimit(resource.RLIMIT_NPROC, (limits[0], limits[1]))


def _supervise(spec: Spec, channel: Channel, environment: dict[str, str]) -> None:
    wake, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    command = process.fork(lambda: _execute(spec, channel, environment))
    try:
        os.setpgid(command, command)
    except OSError:
        pass  # it was quicker
    null = os.open("/dev/null", os.O_RDWR)
    for number, is_terminal in enumerate(spec.terminals):
        if not is_terminal:
            os.dup2(null, number)  # so that a pipe closes when the command closes it
    while True:
        readable, _, _ = select.select([wake, channel.fileno()], [], [])
        if wake in readable:
            os.read(wake, 4096)
            _reap(channel, command)
        if channel.fileno() in readable:
            if (message := channel.receive()) is None:
                return
            _signal(command, message["signal"])


def _signal(command: int, number: int) -> None:
    try:
        (os.killpg if os.getpgid(command) == command else os.kill)(command, number)
    except OSError:
        pass


def _reap(channel: Channel, command: int) -> None:
    try:
        while (event := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if event[0] == command and os.WIFSTOPPED(event[1]):
                channel.tell({"stopped": os.WSTOPSIG(event[1])})
            elif event[0] == command:
                code = os.waitstatus_to_exitcode(event[1])
                channel.tell({"exit": code if code >= 0 else 128 - code})
    except ChildProcessError:
        pass


def _execute(spec: Spec, channel: Channel, environment: dict[str, str]) -> int:
    signal.set_wakeup_fd(-1)
    os.setpgid(0, 0)
    if any(spec.terminals):
        signal.pthread_sigmask(signal.SIG_SETMASK, {signal.SIGTTOU})
        os.tcsetpgrp(spec.terminals.index(True), os.getpid())
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    _fill_home(spec)
    if not _change_folder(spec.cwd) and not spec.bare:
        channel.tell({"no_cwd": True})
        _change_folder(spec.agent.home)
        environment["PWD"] = spec.agent.home
    program = spec.argv[0]
    folders = (
        [""] if "/" in program else [f"{folder or '.'}/" for folder in environment.get("PATH", "").split(":")]
    )
    failure = errno.ENOENT
    for path in (folder + program for folder in folders):
        try:
            try:
                os.execve(path, spec.argv, environment)
            except OSError as error:
                if error.errno != errno.ENOEXEC:
                    raise
                os.execve("/bin/sh", ["sh", path, *spec.argv[1:]], environment)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR) and ("/" in program or os.path.isfile(path)):
                failure = error.errno or failure
    channel.tell({"cannot_run": failure})
    return 127 if failure == errno.ENOENT else 126


def _change_folder(path: str) -> bool:
    try:
        os.chdir(path)
    except OSError:
        return False
    return True


def _fill_home(spec: Spec) -> None:
    """As the agent, who may have made its home anything: a file that cannot be written is skipped."""
    for name, content in spec.home_files.items():
        path = f"{spec.agent.home}/{name}"
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "xb") as file:
                file.write(os.fsencode(content))
        except OSError:
            pass
