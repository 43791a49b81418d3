"""What every handler in the service needs: its owner, the owner's state, the monitor and the caller."""

import json
from collections.abc import Mapping

from agentuser.errors import Error
from agentuser.model import names
from agentuser.model.policy import Mandate
from agentuser.model.records import Agent
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.news import Notice, Progress
from agentuser.protocol.operations import Record
from agentuser.protocol.wire import Channel
from agentuser.store import agents
from agentuser.store.database import Store
from agentuser.store.locks import Lock
from agentuser.store.places import Places

_MAX_DETAIL = 4000


class Context:
    def __init__(self, mandate: Mandate, monitor: Monitor, channel: Channel | None) -> None:
        self.mandate = mandate
        self.owner, self.by_root, self.policy, self.host_lists = mandate
        self.monitor = monitor
        self.channel = channel
        self.places = Places(self.owner.uid)
        self.store = Store(self.places.state)
        self.lock = Lock(self.places, "owner")

    def notice(self, text: str, hint: str = "") -> None:
        """News for the caller's stderr."""
        if self.channel:
            self.channel.tell(Notice(text, hint))

    def progress(self, done: int) -> None:
        if self.channel:
            self.channel.tell(Progress(done))

    def record(
        self,
        agent: str,
        action: str,
        detail: Mapping[str, object],
        result: str | None = "ok",
        finishes: int | None = None,
    ) -> int:
        """Add to the audit log. Without a result, a change has begun, and a later record finishes it."""
        text = json.dumps(detail, default=vars)
        if len(text) > _MAX_DETAIL:
            text = json.dumps({"truncated": text[:_MAX_DETAIL]})
        return self.monitor.ask(Record(agent[:100], action, text, result and result[:500], finishes)).value

    def find(self, name: str) -> Agent | None:
        return agents.named(self.store, names.check_name(name))

    def agent(self, name: str) -> Agent:
        """The owner's agent of that name, which must exist."""
        agent = self.find(name)
        if agent is None or agent.state != "live":
            raise Error(
                f"{self.owner.name} has no agent '{name}'",
                f"see `agentuser list`, or make it with `agentuser create {name}`",
            )
        return agent

    def existing(self, name: str, dry_run: bool = False) -> Agent | None:
        """None for the default agent before its first use, and in a dry run for any yet to be made."""
        if (dry_run or name == names.DEFAULT_AGENT) and self.find(name) is None:
            return None
        return self.agent(name)
