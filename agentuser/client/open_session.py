"""A session that a Python program holds open, and runs commands in."""

import os
import queue
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Unpack

from agentuser.client import launch
from agentuser.client.connection import Requester
from agentuser.client.joined_process import Args, JoinedProcess, PopenOptions
from agentuser.errors import Error
from agentuser.model import units
from agentuser.protocol.news import Up
from agentuser.protocol.wire import Channel


class Session:
    """`agent` is its agent's name, and `id` its number, as `undo` and `diff` take it."""

    def __init__(self, client: Requester, up: Up) -> None:
        self.agent, self.id = up.agent, up.session
        self._owner, self._on_notice = up.owner, client.on_notice or (lambda *_: None)

    def popen(self, args: Args, **options: Unpack[PopenOptions]) -> JoinedProcess:
        """Start a command, as `subprocess.Popen` does."""
        return JoinedProcess(self._owner, self.id, self._on_notice, args, **options)

    def run(
        self,
        args: Args,
        *,
        input: str | bytes | None = None,
        capture_output: bool = False,
        timeout: float | str | None = None,
        check: bool = False,
        **options: Unpack[PopenOptions],
    ) -> subprocess.CompletedProcess[Any]:
        """As `subprocess.run`: past `timeout` it kills the command, and raises `TimeoutExpired`."""
        piped = ["stdin"] * (input is not None) + ["stdout", "stderr"] * capture_output
        if any(options.get(name) is not None for name in piped):
            raise ValueError("input and capture_output take the place of stdin, stdout and stderr")
        options.update(dict.fromkeys(piped, subprocess.PIPE))  # type: ignore[typeddict-item]
        seconds = units.parse_seconds(timeout) if isinstance(timeout, str) else timeout
        with self.popen(args, **options) as process:
            try:
                stdout, stderr = process.communicate(input, seconds)
            except BaseException:
                process.kill()
                raise
        done = subprocess.CompletedProcess(args, process.wait(), stdout, stderr)
        if check:
            done.check_returncode()
        return done


@contextmanager
def held_open(client: Requester, run: launch.RunSettings) -> Iterator[Session]:
    """A thread is the session's caller, so the session ends if this process dies."""
    outcomes: queue.SimpleQueue[tuple[Up, Channel] | BaseException | None] = queue.SimpleQueue()

    def hold() -> None:
        try:
            with open(os.devnull, "rb") as null:
                launch.launch(client, run, (null.fileno(), 2, 2), on_up=lambda *up: outcomes.put(up))
            outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    threading.Thread(target=hold, daemon=True).start()
    if not isinstance(first := outcomes.get(), tuple):
        raise first or Error("the session ended as it started", "see `agentuser log`")
    up, supervisor = first
    try:
        yield Session(client, up)
    finally:
        with suppress(OSError):
            supervisor.sock.send(bytes([signal.SIGTERM]))
        if isinstance(last := outcomes.get(), BaseException):
            raise last
