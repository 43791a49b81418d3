"""What every handler in the service needs: its owner, the owner's state, the monitor and the caller."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterable, Mapping

from agentuser import errors
from agentuser.errors import Error
from agentuser.model import names
from agentuser.model.policy import CallerInfo
from agentuser.model.records import Agent
from agentuser.protocol.child import Child
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.news import Notice, Progress
from agentuser.protocol.operations import Connect, Record
from agentuser.protocol.session import Followed
from agentuser.protocol.wire import Channel
from agentuser.store import agents, database
from agentuser.store.database import Store
from agentuser.store.locks import Lock, TreeLock
from agentuser.store.places import Places

_MAX_DETAIL = 4000


class Context:
    def __init__(
        self,
        caller_info: CallerInfo,
        monitor: Monitor,
        channel: Channel | None,
        cwd: str = "",
        store: Store | None = None,
    ) -> None:
        self.caller_info = caller_info
        self.owner, self.by_root, self.policy, self.host_lists = caller_info
        self.monitor = monitor
        self.channel = channel
        self.cwd = cwd  # the caller's
        self.folders_agent = ""  # which hints call `.`
        self.places = Places(self.owner.uid)
        self.store = store or Store(self.places.state)
        self.lock = Lock(self.places, "owner")  # for short work on what all of the owner's agents share
        self.tree_lock = TreeLock(self.places)
        self.cut_off: list[Followed] = []  # the sessions that were reached before the handler began
        self.left_pending = False  # ACL entries that were to go are still there
        self._agent_locks: dict[str, Lock] = {}
        self._said: set[str] = set()

    def start_child(
        self, name: str, work: Callable[["Context", Channel], int | None], keep: Iterable[int] = ()
    ) -> Child:
        """A child with a context of its own: its own connections to the state file and the monitor.

        Its notices go to the child's channel, for the parent to pass on.
        """
        self.store.close()  # SQLite's locks break if a connection is carried across a fork
        (monitor,) = self.monitor.open(Connect())

        def start(channel: Channel) -> int | None:
            return work(Context(self.caller_info, Monitor(Channel.on(monitor)), channel), channel)

        try:
            return Child(name, start, [monitor, *keep])
        finally:
            os.close(monitor)

    def agent_lock(self, name: str) -> Lock:
        """Held by whoever changes the agent of that name, or makes it."""
        return self._agent_locks.setdefault(name, Lock(self.places, f"agent-{names.check_name(name)}"))

    def notice(self, text: str, hint: str = "") -> None:
        """News for the caller's stderr."""
        if self.channel:
            self.channel.tell(Notice(self.shortened(text), self.shortened(hint)))

    def shortened(self, hint: str) -> str:
        return hint.replace(f" -a {self.folders_agent}", " -a .") if self.folders_agent else hint

    def notice_once(self, text: str, hint: str = "") -> None:
        if text not in self._said:
            self._said.add(text)
            self.notice(text, hint)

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

    def record_if_able(
        self,
        agent: str,
        action: str,
        detail: Mapping[str, object],
        result: str | None = "ok",
        finishes: int | None = None,
    ) -> int | None:
        """For taking access away, which a full disk must not stop."""
        try:
            return self.record(agent, action, detail, result, finishes)
        except Error as error:
            self.notice_once(f"this is missing from the audit log: {error.message}")
            return None

    def explain(self, error: BaseException) -> Error:
        if isinstance(error, sqlite3.Error):
            return database.explain(error, self.store.path)
        return errors.explain(error)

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
