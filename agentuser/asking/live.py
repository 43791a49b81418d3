"""A running session's desk, as its supervisor sees it. It starts at the first request."""

import os
import signal

from agentuser.context import Context
from agentuser.linux import process
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.news import Asked, News, Notice
from agentuser.protocol.operations import Connect
from agentuser.protocol.requests import Signing
from agentuser.protocol.wire import Channel
from agentuser.session.live import LiveSession


class Desk:
    def __init__(self, session: LiveSession, signing: Signing | None) -> None:
        self._session, self._signing = session, signing
        self._listener = session.files.listen("desk")
        self._child: tuple[int, Channel] | None = None
        session.environment["AGENTUSER_DESK"] = f"{session.files.inside}/desk"
        session.loop.watch(self._listener.fileno(), self._start)

    def refresh(self) -> None:
        """It looks at the state file by itself."""

    def close(self) -> None:
        if self._child:
            (pid, channel), self._child = self._child, None
            self._session.loop.unwatch(channel.fileno())
            channel.close()
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)

    def _start(self) -> None:
        session, ctx, listener = self._session, self._session.ctx, self._listener
        ours, theirs = Channel.pair()
        ctx.store.close()
        monitor = Channel.on(ctx.monitor.open(Connect())[0])

        def serve() -> None:
            from agentuser.asking.desk import Clerk  # in the child, so that the supervisor does not wait

            own = Context(ctx.mandate, Monitor(monitor), theirs)
            Clerk(own, session.agent, session.record, self._signing).serve(listener)

        self._child = process.fork(serve, keep=[theirs.fileno(), monitor.fileno(), listener.fileno()]), ours
        session.loop.unwatch(listener.fileno())
        for unused in (theirs, monitor, listener):
            unused.close()
        session.loop.watch(ours.fileno(), self._hear)

    def _hear(self) -> None:
        match self._child[1].receive(News) if self._child else None:
            case Asked(text=text):
                self._session.alert(text, is_waiting=True)
            case Notice(text=text, hint=hint):
                self._session.ctx.notice_once(text, hint)
            case None:
                self.close()
