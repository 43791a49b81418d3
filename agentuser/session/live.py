"""A running session, as the parts of its supervisor see it."""

from typing import Protocol

from agentuser.context import Context
from agentuser.linux.loop import Loop
from agentuser.model.records import Agent, SessionRecord
from agentuser.session.files import SessionFiles


class Part(Protocol):
    """Runs in the supervisor's loop, so it must not block, and never takes the owner's lock."""

    def refresh(self) -> None:
        """Bring the session in line with the state file. Raising ends the session."""

    def close(self) -> None:
        """The agent's processes are gone; the session's rows are still in the state file."""


class LiveSession:
    def __init__(self, ctx: Context, agent: Agent, record: SessionRecord) -> None:
        self.ctx = ctx
        self.agent = agent
        self.record = record
        self.loop = Loop()
        self.files = SessionFiles(f"{ctx.places.session(record.id)}/files", record.bare)
        self.environment: dict[str, str] = {}  # parts add to it before the command starts
        self.parts: list[Part] = []
        self.ending: tuple[int, str, str] | None = None

    def end(self, code: int, reason: str = "", hint: str = "") -> None:
        """Have the supervisor end the session's processes. The first reason given counts."""
        self.ending = self.ending or (code, reason, hint)
