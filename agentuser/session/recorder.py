"""The supervisor's link to agentuser-steps, which it starts at the first change in a checkpointed tree."""

import os
import select
from contextlib import suppress
from typing import TYPE_CHECKING

from agentuser.copies.for_run import RunCopies
from agentuser.linux import descriptors, process
from agentuser.linux.loop import Callback, now
from agentuser.protocol.child import Child
from agentuser.protocol.recorder import AddCheckpoint, NoteAuthors, Recorded, RecorderOrder, Seal, SessionOver
from agentuser.protocol.wire import Channel
from agentuser.running.live import LiveSession
from agentuser.session.open_checker import OpenCheckerLink

if TYPE_CHECKING:
    from agentuser.opens.change_log import ChangeLog

_LAST_EVENTS = (
    2.0  # seconds that a session outlives its command, at most, so that the checker can pass them on
)
_STEP = 0.001


class RecorderLink:
    def __init__(self, session: LiveSession, copies: RunCopies, checker: OpenCheckerLink) -> None:
        self._session, self._copies, self._checker = session, copies, checker
        self._child: Child | None = None
        self._has_failed = self._is_settled = False
        self._connect()

    @property
    def log(self) -> "ChangeLog | None":
        return self._copies.marks.log if self._copies.marks else None

    def pass_on(self, order: RecorderOrder, asker: Channel) -> None:
        if (
            isinstance(order, AddCheckpoint)
            and not self._copies.is_drafted(order.path)
            and not self._copies.marks
        ):
            self._copies.begin_marks()
            self._connect()
        is_needless = isinstance(order, AddCheckpoint) and self._copies.is_drafted(order.path)
        if not is_needless and (child := self._start()):
            child.channel.tell(order, [asker.fileno()])
        asker.close()

    def after_last_events(self, root: int | None, then: Callback) -> None:
        """The command has exited. The checker is killed with the session, so first it passes on its events.

        `root` is that of the session's view.
        """
        if (log := self.log) is None or root is None:
            then()
            return
        is_alone = False  # whether only init and the checker are left, so that no more can come
        with suppress(OSError):
            is_alone = sum(map(str.isdigit, os.listdir(f"{descriptors.link_to(root)}/proc"))) <= 2
        since, deadline = log.passes(), now() + _LAST_EVENTS

        def look() -> None:
            has_caught_up = log.has_caught_up(since)
            self._is_settled = has_caught_up and is_alone
            then() if has_caught_up or now() > deadline else self._session.loop.call_in(_STEP, look)

        look()

    def before_handback(self) -> None:
        """While what the agent made is still its own."""
        if self._is_needed():
            self._ask(SessionOver(self._is_settled))

    def seals(self) -> dict[str, Seal]:
        """After a snapshot that is to be a session's last: how far each journal leads up to it."""
        if self._child is None and self._is_needed():  # the first change has come only after the session
            self._ask(SessionOver(True))
        if self._child or self._has_failed:
            return dict(self._ask(NoteAuthors()).seals)
        return (
            {tree.row.root: Seal(0, "events") for tree in self._copies.marks.trees}
            if self._copies.marks
            else {}
        )

    def close(self) -> None:
        if self._child:
            self._child.stop()
            self._child.wait()
            self._child = None

    def _connect(self) -> None:
        marks = self._copies.marks
        if marks and marks.log:
            if self._checker.pass_on_changes(marks.log):
                self._session.loop.watch(marks.log.bell, self._start)
            else:
                marks.give_up()

    def _is_needed(self) -> bool:
        marks = self._copies.marks
        if self._child or not (marks and marks.trees):
            return bool(self._child)
        if marks.log is None or not all(tree.is_whole for tree in marks.trees):
            return True
        waiting = select.poll()
        waiting.register(marks.log.group, select.POLLIN)
        return bool(os.fstat(marks.log.events).st_size or waiting.poll(0))

    def _start(self) -> Child | None:
        session, marks, wanted = self._session, self._copies.marks, self._copies.wanted
        if self._child or self._has_failed or marks is None:
            return self._child

        def work(supervisor: Channel) -> None:
            from agentuser.copies.recording.recorder import StepRecorder  # many sessions change nothing

            StepRecorder(session.ctx, session.agent, session.record, marks, wanted, supervisor).run()

        session.ctx.store.close()  # SQLite's locks break if a connection is carried across a fork
        process.trim_heap()  # or the child would keep its own copy of what the checkpoint has freed
        if marks.log:
            session.loop.unwatch(marks.log.bell)
        try:
            self._child = Child("agentuser-steps", work, marks.log or ())
        except OSError:
            self._fail()
        return self._child

    def _ask(self, order: RecorderOrder) -> Recorded:
        if child := self._start():
            child.channel.tell(order)
            if answer := child.channel.receive(Recorded):
                return answer
            self._fail()
        return Recorded({})

    def _fail(self) -> None:
        self.close()
        self._has_failed = True
        self._session.ctx.notice(
            "the process that notes who changes what has failed, so some changes are unexplained",
            "`agentuser undo` keeps those, and `agentuser undo --everyones` takes them back",
        )
