"""Work done in a child that shares no descriptor, lock or fate with the process that asks.

It is a fork: a fresh interpreter would either lose the service's own uid, or be one that the owner can trace.
"""

import gc
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from agentuser.errors import Error
from agentuser.linux import process
from agentuser.model import display
from agentuser.protocol.wire import Channel, Message, failure

A = TypeVar("A", bound=Message)

_PYTHON_IGNORES = (signal.SIGPIPE, signal.SIGXFSZ)  # so that the call fails, and the job can say why


class BackgroundJob(Generic[A]):
    """Runs `work`, which must use nothing that is open here, and passes on its one answer."""

    def __init__(self, name: str, work: Callable[[], A], answer: type[A], timeout: float) -> None:
        self.timeout = timeout
        self.deadline = time.time() + timeout
        self._answer = answer
        self.channel, theirs = Channel.pair()
        # Until the child has dropped our handlers, a signal to it would act as if it had come to us.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = process.fork(lambda: _serve(name, work, theirs))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            theirs.close()

    def answered(self) -> bool:
        """Waits until the deadline at most."""
        poll = select.poll()
        poll.register(self.channel, select.POLLIN)
        return bool(poll.poll(max(self.deadline - time.time(), 0) * 1000))

    def late(self) -> Error:
        return Error(
            f"no answer within {display.show_duration(self.timeout)}",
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
            self.channel.close()
            self._reap()
        if answer is None:
            raise Error("its process ended early", "try again")
        return answer

    def _kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        try:
            os.killpg(self.pid, signal.SIGKILL)
        except ProcessLookupError:
            pass  # it had yet to make its group
        self._reap()

    def _reap(self) -> None:
        try:
            os.waitpid(self.pid, 0)
        except ChildProcessError:
            pass


def _serve(name: str, work: Callable[[], Message], channel: Channel) -> None:
    _detach(channel)
    process.set_name(name)
    try:
        channel.tell(work())
    except Error as error:
        channel.tell(failure(error))
    except Exception as error:  # its text could quote a secret
        channel.tell(failure(Error(f"unexpected {type(error).__name__}", "try again")))


def _detach(channel: Channel) -> None:
    gc.freeze()  # collecting an inherited socket would close whatever has its number by then
    os.setsid()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_IGN if number in _PYTHON_IGNORES else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    null = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(null, fd)
    process.close_other_fds([channel.fileno()])
    os.chdir("/")
