"""Who is asking, and what every handler needs."""

from typing import TYPE_CHECKING

from agentuser.errors import Error
from agentuser.model import names
from agentuser.model.policy import Policy
from agentuser.model.records import Agent, Owner
from agentuser.monitor import owners
from agentuser.protocol.wire import Channel, Message
from agentuser.store import audit, queries
from agentuser.store.database import Store
from agentuser.store.locks import Lock

if TYPE_CHECKING:
    from agentuser.monitor.pam_holder import Keeper


class Context:
    def __init__(
        self, owner: Owner, actor: str, admin: bool, store: Store, policy: Policy, channel: Channel | None
    ) -> None:
        self.owner = owner
        self.actor = actor  # who typed the command, for the audit log
        self.admin = admin  # real root, acting for no one else: sees every owner's agents
        self.store = store
        self.policy = policy
        self.channel = channel
        self.lock = Lock(f"owner-{owner.uid}")
        self.keeper: Keeper | None = None  # for `run`, started before the handler is even imported

    def notice(self, text: str, hint: str = "") -> None:
        """News for the caller's stderr."""
        if self.channel:
            self.channel.tell({"notice": text, "hint": hint})

    def progress(self, done: int) -> None:
        if self.channel:
            self.channel.tell({"progress": done})

    def record(self, agent: str, action: str, detail: Message, result: str = "ok") -> None:
        audit.record(self.store, self.actor, self.owner.uid, agent, action, detail, result)

    def find(self, name: str) -> Agent | None:
        return queries.agent_named(self.store, self.owner.uid, names.check_name(name))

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

    def visible(self) -> list["Context"]:
        """A context for each owner whose agents the caller may see."""
        if not self.admin:
            return [self]
        return [self.for_owner(uid) for uid in queries.owners(self.store)]

    def for_owner(self, uid: int) -> "Context":
        if uid == self.owner.uid:
            return self
        return Context(owners.by_uid(uid), self.actor, False, self.store, self.policy, self.channel)
