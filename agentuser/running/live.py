"""A running session, as the parts of its supervisor see it."""

import sqlite3
from collections.abc import Sequence
from typing import Protocol

from agentuser.context import Context
from agentuser.linux.loop import Callback, Loop, now
from agentuser.model.records import Agent, SessionRecord
from agentuser.protocol.news import Asked
from agentuser.protocol.session import Cut
from agentuser.running.files import SessionFiles
from agentuser.store import database

_QUIET = 5  # seconds after an alert, in which a refused host raises no other
_RETRY = 0.05  # seconds between tries to write a state file that is locked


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

    def on_outdated(self, refresh: Callback) -> None:
        """Call back whenever `update` is due though no grant has changed, as when a granted folder moves."""


class Barrier:
    """Holds callbacks back while something is under way, without blocking the loop."""

    def __init__(self) -> None:
        self.is_closed = False
        self._waiting: list[Callback] = []

    def then(self, callback: Callback) -> None:
        """Call back at once, or else when the barrier opens."""
        if self.is_closed:
            self._waiting.append(callback)
        else:
            callback()

    def open(self) -> None:
        self.is_closed, waiting, self._waiting = False, self._waiting, []
        for callback in waiting:
            callback()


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
        self.is_supervised = False  # the loop is enforcing deadlines, so nothing may block
        self.network_applied = Barrier()  # closed until the gateway has confirmed its latest rules
        self._quiet_until = 0.0
        self.ending: tuple[int, str, str] | None = None

    def alert(self, text: str, is_waiting: bool) -> None:
        """Tell the owner of a request. On a terminal, a line would garble the agent's screen."""
        if is_waiting and not self.has_terminal:
            self.ctx.notice(text, "answer in another terminal: agentuser approve")
        if self.ctx.channel and (is_waiting or now() > self._quiet_until):
            self._quiet_until = now() + _QUIET
            self.ctx.channel.tell(Asked(text))

    def try_write(self, write: Callback, retry: Callback) -> bool:
        """Write the state file. If another command has it locked, return False and call `retry` soon.

        Before and after the supervisor's loop, it waits for the lock.
        """
        if not self.is_supervised:
            write()
            return True
        try:
            with self.ctx.store.without_waiting():
                write()
        except sqlite3.Error as error:
            if not database.is_busy(error):
                raise
            self.loop.call_in(_RETRY, retry)
            return False
        return True

    def has_lost(self, kind: str, name: object) -> bool:
        return any(cut.kind == kind and str(name) in cut.names for cut in self.cuts)

    def end(self, code: int, reason: str = "", hint: str = "") -> None:
        """Have the supervisor end the session's processes. The first reason given counts."""
        self.ending = self.ending or (code, reason, hint)
