"""A session's supervisor: the service itself, which stays in the host's view while the session lives.

Once the session is ready, the caller speaks in single bytes: 0 to start, otherwise a signal's number.
So nothing that a caller sends, or fails to send, can stall the loop that enforces deadlines.
"""

import os
import signal
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from agentuser.errors import Error
from agentuser.protocol.loop_channel import LoopChannel
from agentuser.protocol.news import Stopped, Streams, Up
from agentuser.protocol.recorder import RecorderOrder
from agentuser.protocol.session import (
    KILLED,
    TIMED_OUT,
    AllStopped,
    CannotRun,
    Command,
    Cut,
    Exited,
    Follow,
    Halt,
    InitEvent,
    NeedsChmodServer,
    NoFolder,
    OrderOutcome,
    Pause,
    Ready,
    Running,
    SessionOrder,
    Signal,
    Suspended,
)
from agentuser.protocol.wire import Channel
from agentuser.running.live import LiveSession, LiveView
from agentuser.session.handle import SessionHandle
from agentuser.session.joins import Joins
from agentuser.session.limits import Limits
from agentuser.session.recorder import RecorderLink
from agentuser.store import agents

if TYPE_CHECKING:
    from agentuser.session.detached import DetachedOutput

STOPPED, HUNG_UP = 128 + signal.SIGTERM, 128 + signal.SIGHUP

# Between asking the command to end and killing all that is left.
_GRACE, _GRACE_AT_DEADLINE, _GRACE_AT_STOP = 2.0, 0.5, 0.05
_CALLERS_PATIENCE = 1  # seconds for each message to the caller, before and after the loop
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
        self,
        session: LiveSession,
        caller: Channel,
        handle: SessionHandle,
        limits: Limits,
        view: LiveView,
        recorder: RecorderLink,
        joins: Joins,
        start_chmod_server: Callable[[int], None],
    ) -> None:
        self.session = session
        self.caller = caller
        self.handle = handle
        self.limits = limits
        self.code: int | None = None  # the command's own
        self.cannot_run = 0  # the errno
        self._view, self._recorder, self._joins = view, recorder, joins
        self._pausers: list[Channel] = []
        self._output: DetachedOutput | None = None
        self._start_chmod_server = start_chmod_server
        self._grace = _GRACE
        self._init = handle.init
        self._started = self._ending = self._gone = False
        view.on_outdated(self._refresh)

    @property
    def has_run(self) -> bool:
        return self._started and not self.cannot_run

    def start(self, command: Command, folder: list[int], detach: bool) -> None:
        self._init.tell(command, folder)
        self._joins.listen(command.cwd)
        if (ready := self._init.receive(Ready)) is None:
            raise Error("the session ended while it was being set up", "see `agentuser doctor`")
        streams = dict(zip(ready.streams, self._init.take_fds(), strict=True))
        if detach:
            from agentuser.session.detached import DetachedOutput  # most sessions keep their caller

            self._output = DetachedOutput(self.session, self.caller, streams.pop("stdout"))
        self.caller.sock.settimeout(_CALLERS_PATIENCE)
        try:
            self.caller.send(Streams(list(streams)), list(streams.values()))
        finally:
            for fd in streams.values():
                os.close(fd)

    def run(self) -> None:
        """Until the session's processes are gone. Meanwhile, news is queued for a caller that is stopped."""
        session, caller = self.session, self.caller
        self.caller = session.ctx.channel = queued = LoopChannel(caller.sock, session.loop)
        session.is_supervised = True
        try:
            self._run_loop()
        finally:
            session.is_supervised = False
            if self.caller is queued:
                self.caller = session.ctx.channel = caller
            caller.sock.settimeout(_CALLERS_PATIENCE)
            queued.flush(wait=True)
            if self._output:
                self._output.copy()
                if self.caller is caller and (text := self._output.text()):  # it never came up
                    session.ctx.notice(text)

    def _run_loop(self) -> None:
        loop = self.session.loop
        loop.watch(self.caller.fileno(), self._hear_caller)
        loop.watch(self._init.fileno(), self._hear_init)
        loop.watch(self.handle.listener.fileno(), self._accept)
        loop.watch(self.handle.pidfd, self._all_gone)
        signal.signal(signal.SIGTERM, lambda *_: self.session.end(STOPPED, "its supervisor was told to stop"))
        self.session.ctx.store.stop_syncing()
        self._schedule()
        while not self._gone:
            loop.step()
            if self.session.ending and not self._ending:
                self._ending = True
                polite = _POLITE.get(self.session.ending[0]) if self._started else None
                if polite:
                    self._signal(polite)
                    self._signal(signal.SIGCONT)
                grace = _GRACE_AT_DEADLINE if self.session.ending[0] == TIMED_OUT else self._grace
                loop.call_in(grace if polite else 0, self.handle.kill)

    def _all_gone(self) -> None:
        self._gone = True
        if self.handle.cgroup and self.code is None:  # out of memory, the kernel ends init too
            self.limits.check()

    def _signal(self, number: int, to_all: bool = False) -> None:
        self._init.sock.setblocking(False)
        self._init.tell(Signal(number, to_all))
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
                self._signal(0)
                self.limits.start()
            elif number == signal.SIGHUP or not self._started:
                self.session.end(HUNG_UP)
            elif number in _FORWARDED:
                self._signal(number)

    def _hear_init(self) -> None:
        match self._init.receive(InitEvent):
            case None:
                self.session.loop.unwatch(self._init.fileno())
            case Exited(code=code):
                self.code = code
                if code:
                    self.limits.check_at_exit()
                mounts = self.handle.mounts
                self._recorder.after_last_events(mounts.root if mounts else None, self.handle.kill)
            case AllStopped():
                for pauser in self._pausers:
                    pauser.tell(OrderOutcome("", []))
            case Running():
                self._come_up()
            case Suspended():
                self.caller.tell(Stopped())
            case CannotRun(errno=errno):
                self.cannot_run = errno
            case NeedsChmodServer():
                self._start_chmod_server(self._init.take_fds()[0])
            case NoFolder():
                self.session.ctx.notice("the agent cannot enter the current folder, so it starts in its home")

    def _come_up(self) -> None:
        session, output = self.session, self._output
        self._joins.open()
        self.caller.tell(
            Up(session.ctx.owner.uid, session.agent.name, session.record.id, output.path if output else "")
        )
        if output:
            session.loop.unwatch(self.caller.fileno())
            self.caller = session.ctx.channel = output

    def _accept(self) -> None:
        """Another of the owner's services, or our own watcher. It may connect long before it speaks."""
        channel = Channel(self.handle.listener.accept()[0])
        self.session.loop.watch(channel.fileno(), lambda: self._hear_order(channel))

    def _hear_order(self, channel: Channel) -> None:
        self.session.loop.unwatch(channel.fileno())
        session, order, partial = self.session, channel.receive(SessionOrder), list[str]()

        def answer() -> None:
            ending = session.ending
            channel.tell(OrderOutcome((ending[1] or "it was hung up") if ending else "", partial))
            channel.close()

        def answer_once_applied() -> None:
            session.network_applied.then(answer)

        match order:
            case RecorderOrder():
                return self._recorder.pass_on(order, channel)
            case Pause():
                return self._pause(channel)
            case Halt():
                self._stop(order.reason, _GRACE_AT_STOP)
            case Cut():
                session.cuts.append(order)
                partial += self._refresh(order.keep_running, with_view=order.kind in ("grant", "rights"))
            case Follow():
                session.cuts = [cut for cut in session.cuts if cut != order.lifts]
                partial += self._refresh(order.keep_running)
                if not session.ending:
                    return self._view.when_done(answer_once_applied)
        if session.ending:
            answer()
        else:
            answer_once_applied()

    def _pause(self, asker: Channel) -> None:
        def go_on() -> None:
            self.session.loop.unwatch(asker.fileno())
            self._pausers.remove(asker)
            asker.close()
            if not self._pausers and self._started:
                self._signal(signal.SIGCONT, to_all=True)

        if self.session.record.bare or not self._started:  # a bare one's /proc has other sessions too
            return asker.close()
        self._pausers.append(asker)
        self.session.loop.watch(asker.fileno(), go_on)
        self._signal(signal.SIGSTOP, to_all=True)

    def _stop(self, reason: str, grace: float) -> None:
        if self._ending:
            self.handle.kill()
        self._grace = grace
        self.session.end(STOPPED, reason)

    def _refresh(self, keep_running: bool = False, with_view: bool = True) -> list[str]:
        """Follow the state file, or end the session. Returns lost paths that it may still be using."""
        session = self.session
        if self.code is not None:
            self.handle.kill()  # it may be waiting for the checker's last events
            return []
        try:
            in_use = self._view.update(keep_running) if with_view else []
            if in_use and not keep_running:
                why = "under --nested it could have kept" if session.record.nested else "it was still using"
                session.end(KILLED, f"{why} {in_use[0]}, which was taken from it")
            for part in session.parts:
                part.refresh()
        except Exception as error:
            failure = session.ctx.explain(error)
            session.end(KILLED, failure.message, failure.hint)
            return []
        self._schedule()
        return in_use

    def _schedule(self) -> None:
        session, now = self.session, time.time()
        agent = session.ctx.find(session.agent.name)
        if agent is None or agent.uid != session.agent.uid or (agent.expires and agent.expires <= now):
            self._stop("its agent has expired", _GRACE_AT_DEADLINE)
        session.loop.call_at(agents.next_deadline(session.ctx.store, session.agent.uid, now), self._refresh)
