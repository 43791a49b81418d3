"""A running session, as the parts of its supervisor see it."""

import time
from collections.abc import Sequence
from typing import Protocol

from agentuser.context import Context
from agentuser.linux.loop import Callback, Loop
from agentuser.model.records import Agent, SessionRecord
from agentuser.protocol.news import Asked
from agentuser.protocol.session import Cut
from agentuser.running.files import SessionFiles

KILLED, TIMED_OUT = 137, 124  # exit codes of a session that was ended

_QUIET = 5  # seconds after an alert, in which a refused host raises no other


class Part(Protocol):
    """Runs in the supervisor's loop, so it must not block, and takes no lock."""

    def refresh(self) -> None:
        """Bring the session in line with the state file. Raising ends the session."""

    def close(self) -> None:
        """The agent's processes are gone; the session's rows are still in the state file."""


class LiveView(Protocol):
    def update(self, keep_running: bool) -> list[str]:
        """Takes away at once, and returns the paths that may still be in use. The rest comes in slices."""

    def when_done(self, callback: Callback) -> None:
        """Call back once no slice is left."""


class LiveSession:
    def __init__(self, ctx: Context, agent: Agent, record: SessionRecord) -> None:
        self.ctx = ctx
        self.agent = agent
        self.record = record
        self.loop = Loop()
        self.files = SessionFiles(f"{ctx.places.session(record.id)}/files", record.bare)
        self.environment: dict[str, str] = {}  # parts add to it before the command starts
        self.own_hosts: Sequence[str] = ()  # those that the program tries unasked, and works without
        self.parts: list[Part] = []
        self.cuts: list[Cut] = []  # what it has lost, though the state file may not say so
        self.has_terminal = False
        self._alerted = 0.0
        self.ending: tuple[int, str, str] | None = None

    def alert(self, text: str, is_waiting: bool) -> None:
        """Tell the owner of a request. On a terminal, a line would garble the agent's screen."""
        if is_waiting and not self.has_terminal:
            self.ctx.notice(text, "answer in another terminal: agentuser approve")
        if self.ctx.channel and (is_waiting or time.time() > self._alerted + _QUIET):
            self._alerted = time.time()
            self.ctx.channel.tell(Asked(text))

    def has_lost(self, kind: str, name: object) -> bool:
        return any(cut.kind == kind and str(name) in cut.names for cut in self.cuts)

    def end(self, code: int, reason: str = "", hint: str = "") -> None:
        """Have the supervisor end the session's processes. The first reason given counts."""
        self.ending = self.ending or (code, reason, hint)
