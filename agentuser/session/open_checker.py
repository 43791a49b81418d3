"""The supervisor's link to agentuser-open, the process in `opens/` that the monitor starts for a session."""

import os
import select
import socket
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from agentuser.grants.plan import MountPlan
from agentuser.linux.fsuid import AsService
from agentuser.model import guards
from agentuser.protocol.loop_channel import LoopChannel
from agentuser.protocol.opens import CheckedGrant, CheckerStart, OpenRules, PassOnChanges, RecordIncomplete
from agentuser.protocol.operations import ReachOpenChecker
from agentuser.protocol.requests import Run
from agentuser.protocol.session import KILLED
from agentuser.running.live import LiveSession
from agentuser.store import exposure, notices_shown, opened_files
from agentuser.store.opened_files import Gap
from agentuser.tree import name_lists, survey

_UNTIL_SEEN = "a secret that you add during a session can be read until agentuser has noticed it"
UNAVAILABLE = (
    f"this kernel or container has no fanotify permission events, so {_UNTIL_SEEN}",
    "add secrets between sessions, or with mode 600; or use a kernel with CONFIG_FANOTIFY_ACCESS_PERMISSIONS",
)
_NESTED = (
    f"under --nested the agent can make mounts whose opens are not checked, so {_UNTIL_SEEN}",
    "add secrets between sessions, or with mode 600",
)
_MAX_UNREAD = 16 << 20  # bytes of events
_GRACE = 1.0  # the checker also ends when the session does, a moment before we hear of that


class OpenCheckerLink:
    """Made before the session's reads are added to the agent's exposure."""

    def __init__(self, session: LiveSession, request: Run) -> None:
        self._session, ctx, agent = session, session.ctx, session.agent.uid
        self.is_over: Callable[[], bool] = lambda: False  # whether the command has ended
        self._channel: LoopChannel | None = None
        self._rules: OpenRules | None = None
        self._began = survey.now()
        if not opened_files.exists(ctx.places, agent) and exposure.paths(ctx.store, agent):
            self._note_gap("earlier")
        record = self._open_record()
        fds = ctx.monitor.open(ReachOpenChecker())
        if not fds or session.record.nested:
            self._note_gap("unchecked")
            warning = _NESTED if fds else UNAVAILABLE
            has_own_warning = request.bare or request.containers
            if not (has_own_warning or request.read_all) and notices_shown.is_news(ctx.store, warning[0]):
                ctx.notice(*warning)
        if fds:
            self._channel, self._renames = LoopChannel(socket.socket(fileno=fds[0]), session.loop), fds[1]
            with AsService():
                self._log = os.open(ctx.places.renames, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
            lists = [(name, raw.decode(errors="surrogateescape")) for name, raw in name_lists.sources(ctx)]
            start = CheckerStart(agent, ctx.owner.uid, os.path.realpath(ctx.owner.home), self._began, lists)
            self._channel.send(start, [self._log, *record])
            session.loop.watch(self._channel.fileno(), self._hear)
        for fd in record:
            os.close(fd)

    def follow(self, plan: MountPlan, git_folders: Iterable[str]) -> None:
        """Call it before the plan's mounts are made. `git_folders` have a stand-in for their config."""

        def paths(kind: str) -> list[str]:
            return [guard.path for guard in plan.guards if guard.kind == kind]

        drafts = {path for path, mount in plan.mounts.items() if mount.draft}
        rules = OpenRules(
            [CheckedGrant(g.path, g.rights, bool(g.include_private), g.path in drafts) for g in plan.grants],
            paths(guards.SECRET),
            paths(guards.NAMED),
            list(git_folders),
            {guard.path: guard.identity for guard in plan.guards if guard.kind == guards.MADE},
        )
        if self._channel and rules != self._rules:
            self._channel.send(rules)
            self._rules = rules

    def pass_on_changes(self, log: Sequence[int]) -> bool:
        """Give it the descriptors of a `ChangeLog`. False if the session has no checker."""
        if self._channel:
            self._channel.send(PassOnChanges(), log)
        return self._channel is not None

    def close(self) -> None:
        """Once the session's processes are gone, and before handback."""
        if self._channel is None:
            return
        channel, self._channel = self._channel, None
        with suppress(OSError):
            if select.select([channel], [], [], 0)[0] and channel.arrived(RecordIncomplete):
                self._note_gap("full")
        channel.close()
        self._log_last_renames()
        os.close(self._renames)
        os.close(self._log)

    def _log_last_renames(self) -> None:
        """The checker was killed with the session, and may have left some unread."""
        if not select.select([self._renames], [], [], 0)[0]:
            return
        from agentuser.linux import fanotify_events  # there are seldom any
        from agentuser.tree.renames import RenameLog

        # From out here, the session's look like anyone's. But a process that still lives was not in it.
        events = fanotify_events.read(self._renames, _MAX_UNREAD)
        RenameLog(os.dup(self._log), self._began).add(
            event for event in events if not fanotify_events.is_alive(event.pid)
        )

    def _open_record(self) -> list[int]:
        try:
            return [opened_files.open_to_append(self._session.ctx.places, self._session.agent.uid)]
        except OSError:  # a full disk. With no record at all, the next session notes the gap
            return []

    def _note_gap(self, gap: Gap) -> None:
        try:
            opened_files.note_gap(self._session.ctx.places, self._session.agent.uid, gap)
        except OSError:
            opened_files.forget(self._session.ctx.places, self._session.agent.uid)  # or it would look whole

    def _hear(self) -> None:
        assert self._channel
        try:
            if self._channel.arrived(RecordIncomplete):
                self._note_gap("full")
        except OSError:
            self._session.loop.unwatch(self._channel.fileno())
            self._session.loop.call_in(_GRACE, self._end_session)

    def _end_session(self) -> None:
        if not self.is_over():
            self._session.end(KILLED, "the process that checks its opens has ended")
