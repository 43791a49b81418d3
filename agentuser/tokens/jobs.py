"""Work done in a child that has none of its parent's descriptors or locks, and can outlive it.

It is a fork: a fresh interpreter would either lose the service's own uid, or be one that the owner can trace.
"""

import os
import select
import signal
from collections.abc import Callable
from typing import Generic, TypeVar

from agentuser.errors import Error
from agentuser.linux import loop
from agentuser.model import units
from agentuser.protocol.child import Child
from agentuser.protocol.wire import Channel, Message, failure

A = TypeVar("A", bound=Message)

_PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)  # so that the call fails, and the job can say why


class BackgroundJob(Generic[A]):
    """Runs `work`, which must use nothing that is open here, and passes on its one answer."""

    def __init__(self, name: str, work: Callable[[], A], answer: type[A], timeout: float) -> None:
        self.timeout = timeout
        self.deadline = loop.now() + timeout
        self._answer = answer
        self._child = Child(name, lambda channel: _serve(work, channel))
        self.channel = self._child.channel

    def answered(self) -> bool:
        """Waits until the deadline at most."""
        poll = select.poll()
        poll.register(self.channel, select.POLLIN)
        return bool(poll.poll(max(self.deadline - loop.now(), 0) * 1000))

    def late(self) -> Error:
        return Error(
            f"no answer within {units.show_duration(self.timeout)}",
            "try again, or add the secret again with a longer --timeout",
        )

    def result(self, kill: bool = False) -> A:
        """Raises its failure. A job that is late goes on alone, unless `kill` ends all that it started."""
        if not self.answered():
            self.channel.close()
            if kill:
                self._kill()
            raise self.late()
        try:
            answer = self.channel.receive(self._answer)
        finally:
            self._child.wait()
        if answer is None:
            raise Error("its process ended early", "try again")
        return answer

    def _kill(self) -> None:
        self._child.stop()
        try:
            os.killpg(self._child.pid, signal.SIGKILL)
        except ProcessLookupError:
            pass  # it had yet to make its group
        self._child.wait()


def _serve(work: Callable[[], Message], channel: Channel) -> None:
    _detach()
    try:
        channel.tell(work())
    except Error as error:
        channel.tell(failure(error))
    except Exception as error:  # its text could quote a secret
        channel.tell(failure(Error(f"unexpected {type(error).__name__}", "try again")))


def _detach() -> None:
    """The programs that a job starts must inherit no terminal, ignored signal, stream or folder."""
    os.setsid()
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN if number in _PYTHON_IGNORES else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    os.chdir("/")
