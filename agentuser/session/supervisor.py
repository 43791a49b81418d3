"""A session's supervisor: it stays in the host's view, and lives exactly as long as the session.

Once the session is ready, the caller speaks in single bytes: 0 to start, otherwise a signal's number.
So nothing that a caller sends, or fails to send, can stall the loop that enforces deadlines.
"""

import os
import signal
import socket
import time

from agentuser.errors import Error
from agentuser.grants.live import View
from agentuser.monitor.pam_holder import Keeper
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel, Message
from agentuser.service import recover as settle
from agentuser.session.limits import KILLED, TIMED_OUT, Limits
from agentuser.session.live import LiveSession
from agentuser.session.spec import Spec

STOPPED, HUNG_UP = 128 + signal.SIGTERM, 128 + signal.SIGHUP

_GRACE = 2.0  # between asking the command to end and killing all that is left
_POLITE = {STOPPED: signal.SIGTERM, TIMED_OUT: signal.SIGTERM, HUNG_UP: signal.SIGHUP}
_FORWARDED = frozenset(
    {
        signal.SIGINT,
        signal.SIGQUIT,
        signal.SIGTERM,
        signal.SIGUSR1,
        signal.SIGUSR2,
        signal.SIGTSTP,
        signal.SIGCONT,
    }
)


class Supervisor:
    def __init__(
        self, session: LiveSession, caller: Channel, keeper: Keeper, view: View, limits: Limits
    ) -> None:
        self.session = session
        self.caller = caller
        self.keeper = keeper
        self.view = view
        self.limits = limits
        self.code: int | None = None  # the command's own
        self.cannot_run = 0  # the errno
        self.confirmed = False  # the keeper lived to see the last process go
        self._init, self._inits_end = Channel.pair()
        self._first_pid = 0
        self._started = self._ending = self._gone = False

    def start(self, spec: Spec, fds: list[int]) -> None:
        """`fds` are the session's lock and, unless it is bare, its network namespace."""
        try:
            self.keeper.channel.send({"spec": spec}, [fds[0], self._inits_end.fileno(), *fds[1:]])
        except OSError:
            pass  # it has failed already, and said why
        self._inits_end.close()
        self._first_pid = _expect(self.keeper.channel)["pid"]
        self.view.first_process = self.keeper.channel.take_fds()[0]
        names = _expect(self._init)["ready"]
        streams = self._init.take_fds()
        self.caller.sock.settimeout(1)
        try:
            self.caller.send({"streams": names}, streams)
        finally:
            for fd in streams:
                os.close(fd)

    def run(self, listener: socket.socket) -> None:
        loop = self.session.loop
        loop.watch(self.caller.fileno(), self._hear_caller)
        loop.watch(self._init.fileno(), self._hear_init)
        loop.watch(listener.fileno(), lambda: self._hear_helper(listener))
        loop.watch(self.view.first_process, self._all_gone)
        signal.signal(signal.SIGTERM, lambda *_: self.session.end(STOPPED, "its supervisor was told to stop"))
        self._schedule()
        while not self._gone:
            loop.step()
            if self.session.ending and not self._ending:
                self._ending = True
                polite = _POLITE.get(self.session.ending[0]) if self._started else None
                if polite:
                    self._signal(polite)
                    self._signal(signal.SIGCONT)
                loop.call_in(_GRACE if polite else 0, self.kill)

    def kill(self) -> None:
        try:
            if self.view.first_process >= 0:
                signal.pidfd_send_signal(self.view.first_process, signal.SIGKILL)
        except ProcessLookupError:
            pass

    def finish(self) -> None:
        """Wait until the session has no process left."""
        if self.keeper.channel.fileno() < 0:
            return
        self.kill()
        self._init.close()
        self._inits_end.close()
        self.keeper.channel.sock.shutdown(socket.SHUT_WR)
        while (message := self.keeper.channel.receive()) and "ended" not in message:
            pass
        self.keeper.close()
        self.confirmed = message is not None or self.view.first_process < 0

    def _all_gone(self) -> None:
        self._gone = True

    def _signal(self, number: int) -> None:
        self._init.sock.setblocking(False)
        self._init.tell({"signal": number})
        self._init.sock.setblocking(True)

    def _hear_caller(self) -> None:
        try:
            said = self.caller.sock.recv(16)
        except OSError:
            said = b""
        if not said:
            self.session.loop.unwatch(self.caller.fileno())
            self.session.end(KILLED, "its caller is gone")
        for number in said:
            if not self._started and number == 0:
                self._started = True
                self._init.tell({"go": True})
                self.limits.start(self._first_pid)
            elif number == signal.SIGHUP or not self._started:
                self.session.end(HUNG_UP)
            elif number in _FORWARDED:
                self._signal(number)

    def _hear_init(self) -> None:
        message = self._init.receive()
        if message is None:
            self.session.loop.unwatch(self._init.fileno())
        elif "exit" in message:
            self.code = int(message["exit"])
            if self.code:
                self.limits.check_at_exit()
            self.kill()
        elif "stopped" in message:
            self.caller.tell({"stopped": True})
        elif "cannot_run" in message:
            self.cannot_run = int(message["cannot_run"])
        elif "no_cwd" in message:
            self.session.ctx.notice("the agent cannot enter the current folder, so it starts in its home")

    def _hear_helper(self, listener: socket.socket) -> None:
        """Another of agentuser's root processes."""
        channel = Channel(listener.accept()[0])
        if message := channel.receive():
            partial = []
            if message["do"] == "stop":
                self.session.end(STOPPED, message["reason"])
            else:
                partial = self._refresh(message["keep_running"])
            ending = self.session.ending
            channel.tell({"ended": ending and (ending[1] or "it was hung up"), "partial": partial})
        channel.close()

    def _refresh(self, keep_running: bool = False) -> list[str]:
        """A session that cannot follow the state file does not go on."""
        session = self.session
        if self.code is not None:
            return []
        try:
            in_use = self.view.update(keep_running)
            if in_use and not keep_running:
                why = "it may nest namespaces, which keep" if session.record.nested else "it was still using"
                session.end(KILLED, f"{why} {in_use[0]}, which was taken from it")
            for part in session.parts:
                part.refresh()
        except Error as error:
            session.end(KILLED, error.message, error.hint)
            return []
        self._schedule()
        return in_use

    def _schedule(self) -> None:
        session, now = self.session, time.time()
        agent = session.ctx.find(session.agent.name)
        if agent is None or agent.uid != session.agent.uid or (agent.expires and agent.expires <= now):
            session.end(STOPPED, "its agent has expired")
        session.loop.call_at(settle.next_deadline(session.ctx, session.agent, now), self._refresh)


def _expect(channel: Channel) -> Message:
    message = channel.receive()
    if message is None:
        raise Error("the session ended while it was being set up", "see `agentuser doctor`")
    return wire.checked(message)
