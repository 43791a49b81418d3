"""Work done in a fresh interpreter, which shares no memory, lock or fate with the process that asks."""

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from typing import NoReturn

from agentuser import layout
from agentuser.errors import Error
from agentuser.model import units
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel, Message


class Job:
    """Starts `main` of a module in this package with one request, which it answers once."""

    def __init__(self, module: str, request: Message, timeout: float) -> None:
        self.timeout = timeout
        self.deadline = time.time() + timeout
        self.channel, theirs = Channel.pair()
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        argv = layout.python_command(f"tokens.{module}")
        try:
            self.pid = os.posix_spawn(
                argv[0],
                argv,
                {"LANG": "C.UTF-8"},
                file_actions=actions,
                setsid=True,
                setsigmask=(),
                setsigdef=signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP},
            )
        finally:
            theirs.close()
        self.channel.tell(request)

    def answered(self) -> bool:
        """Waits until the deadline at most."""
        poll = select.poll()
        poll.register(self.channel, select.POLLIN)
        return bool(poll.poll(max(self.deadline - time.time(), 0) * 1000))

    def late(self) -> Error:
        return Error(
            f"no answer within {units.show_duration(self.timeout)}",
            "try again, or add the secret again with a longer --timeout",
        )

    def result(self, kill: bool = False) -> Message:
        """The answer. A job that is late goes on alone, unless `kill` ends it and all that it started."""
        if not self.answered():
            self.channel.close()
            if kill:
                os.killpg(self.pid, signal.SIGKILL)
                self._reap()
            raise self.late()
        answer = self.channel.receive()
        self.channel.close()
        self._reap()
        if answer is None:
            raise Error("its process ended early", "try again")
        return answer

    def _reap(self) -> None:
        try:
            os.waitpid(self.pid, 0)
        except ChildProcessError:
            pass


def serve(work: Callable[[Message], Message]) -> NoReturn:
    """The job's side."""
    os.chdir("/")
    channel = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    try:
        if (request := channel.receive()) is not None:
            channel.tell(work(request))
    except Error as error:
        channel.tell(wire.failure(error))
    except Exception as error:  # its text could quote a secret
        channel.tell(wire.failure(Error(f"unexpected {type(error).__name__}", "try again")))
    os._exit(0)
