"""A forked process that runs our own code, and the typed channel between it and its parent."""

import gc
import os
import signal
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from agentuser.linux import process
from agentuser.protocol.wire import MAX_REQUEST, Channel, M

if TYPE_CHECKING:
    from agentuser.linux.loop import Loop


class Child:
    """Runs `work` in a fork, with its end of `channel`. The process exits with what `work` returns.

    `name` is what `ps` shows, in at most 15 characters. Above stderr, the child has only its channel and the
    descriptors in `keep`, so it holds no lock of its parent's by accident; None keeps them all. It has none
    of its parent's signal handlers either. `limit` is the size of the largest message that each end accepts.
    """

    def __init__(
        self,
        name: str,
        work: Callable[[Channel], int | None],
        keep: Iterable[int] | None = (),
        limit: int = MAX_REQUEST,
    ) -> None:
        self.channel, theirs = Channel.pair()
        self.channel.limit = theirs.limit = limit
        self._loop: Loop | None = None
        self._is_stopped = False
        self._exit_code: int | None = None
        handled = _handled_signals()
        # Until the child has dropped our handlers, a signal to it would act as if it had come to us.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, handled)

        def start() -> int | None:
            gc.freeze()  # collecting an inherited socket would close whatever has its number by then
            if keep is None:
                self.channel.close()
            signal.set_wakeup_fd(-1)
            for number in handled:
                signal.signal(number, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            process.set_name(name)
            return work(theirs)

        try:
            self.pid = process.fork(start, keep=None if keep is None else [theirs.fileno(), *keep])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            theirs.close()

    def listen(self, loop: "Loop", family: type[M], hear: Callable[[M | None], object]) -> None:
        """Have the loop pass each of the child's messages to `hear`, and None once the child has hung up.

        By then the child has been stopped. After `stop`, `hear` is not called again.
        """

        def receive() -> None:
            message = self.channel.receive(family)
            if message is None:
                self.stop()
            hear(message)

        self._loop = loop
        loop.watch(self.channel.fileno(), receive)

    def stop(self, number: int = signal.SIGKILL) -> None:
        """Hang up and signal the child, without waiting. The loop of `listen` reaps it, or else `wait`."""
        if self._is_stopped:
            return
        self._hang_up()
        os.kill(self.pid, number)  # it has not been reaped, so the pid is still its own
        if loop := self._loop:
            exited = os.pidfd_open(self.pid)

            def reap() -> None:
                loop.unwatch(exited)
                os.close(exited)
                self.wait()

            loop.watch(exited, reap)

    def wait(self) -> int:
        """Hang up, and block until the child exits. Returns its exit code, or minus the fatal signal."""
        self._hang_up()
        if self._exit_code is None:
            self._exit_code = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._exit_code

    def _hang_up(self) -> None:
        if self._loop and not self._is_stopped:
            self._loop.unwatch(self.channel.fileno())
        self._is_stopped = True
        self.channel.close()


def _handled_signals() -> list[int]:
    """Those that are disregarded stay so: Ctrl-Z must not stop a child of the monitor's."""
    handlers = ((number, signal.getsignal(number)) for number in range(1, signal.NSIG))
    return [number for number, handler in handlers if callable(handler) and handler is not process.disregard]
