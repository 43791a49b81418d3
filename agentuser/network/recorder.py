"""What a session's gateway reports: into the network log, and into a few last lines for the owner."""

import sqlite3
from collections import Counter

from agentuser.errors import Error
from agentuser.model import hosts, names, traffic, units
from agentuser.model.hosts import Rule
from agentuser.model.traffic import TrafficEvent
from agentuser.protocol.gateway import TrafficReport
from agentuser.quoting import quote
from agentuser.running.live import LiveSession
from agentuser.store import asks, database
from agentuser.store import traffic as stored

_NAMED = 3
_REMEMBERED = 100
_TRIM_EVERY = 500
_BACKLOG = 10_000


class Recorder:
    def __init__(self, session: LiveSession) -> None:
        self.outlets: set[str] = set()  # all that the gateway was ever given, and so may report on
        self._session = session
        self._troubles: dict[tuple[str, int], TrafficEvent] = {}
        self._events: list[TrafficEvent] = []  # not stored yet
        self._sent: Counter[str] = Counter()
        self._refused: list[str] = []  # to become requests
        self._until_trim = 0
        self._warned = False

    def record(self, report: TrafficReport) -> None:
        if not (report.sent.keys() <= self.outlets and all(map(traffic.is_count, report.sent.values()))):
            raise Error("it sent malformed totals")
        events = [traffic.checked(TrafficEvent(*fields)) for fields in report.events]
        for event in events:
            self._remember(event)
        self._events += events[: _BACKLOG - len(self._events)]
        self._sent.update(report.sent)
        self._store_if_free()

    def _store_if_free(self) -> None:
        self._session.try_write(self._store, retry=self._store_if_free)

    def _store(self) -> None:
        ctx, agent, record = self._session.ctx, self._session.agent, self._session.record
        new = []
        try:
            with ctx.store:
                stored.append(ctx.store, agent, self._events)
                for outlet, size in self._sent.items():
                    stored.add_sent(ctx.store, agent.uid, outlet, min(size, 1 << 61))
                new = [host for host in self._refused if asks.add_refused(ctx.store, record.id, host)]
                self._until_trim -= len(self._events)
                if self._until_trim < 0:
                    self._until_trim = _TRIM_EVERY
                    stored.trim(ctx.store)
        except sqlite3.Error as error:
            if database.is_busy(error) and self._session.is_supervised:
                raise  # for `try_write`
            if not self._warned:
                self._warned, problem = True, ctx.explain(error)
                ctx.notice(f"connections are missing from the log: {problem.message}", problem.hint)
        self._events, self._sent, self._refused = [], Counter(), []
        for host in new:
            self._session.alert(f"{agent.name} was refused {host}", is_waiting=False)

    def summarise(self, rules: list[Rule]) -> None:
        """Name what was refused, and what failed: the agent's programs saw only a reset."""
        ctx, agent = self._session.ctx, self._session.agent
        if self._events or self._sent:
            self._store()
        option = names.agent_option(agent.name)
        events = [event for event in self._troubles.values() if not _granted_since(event, rules)]
        events.sort(key=lambda event: not event.denied)
        for line in dict.fromkeys(_line(event, option, agent.throwaway) for event in events[:_NAMED]):
            ctx.notice(line)
        if len(events) > _NAMED:
            least = "at least " if len(self._troubles) >= _REMEMBERED else ""
            denied = " --denied" if events[-1].denied else ""
            more = units.count(len(events) - _NAMED, "more host")
            ctx.notice(f"and {least}{more}; see: agentuser log{denied}{'' if agent.throwaway else option}")

    def _remember(self, event: TrafficEvent) -> None:
        if event.action == "request" or event.detail == traffic.INBOUND or event.host == traffic.OTHERS:
            return
        if event.denied and event.host in self._session.own_hosts:
            return
        key = (event.host, event.port)
        if event.result == traffic.OK and key in self._troubles and not self._troubles[key].denied:
            del self._troubles[key]  # a server that was slow to start
        elif (event.denied or event.result.startswith(traffic.FAILED)) and len(self._troubles) < _REMEMBERED:
            wanted = hosts.shortest(event.host, event.port) if event.port else event.host
            if key not in self._troubles and event.result == traffic.NOT_GRANTED and _is_one_host(wanted):
                self._refused.append(wanted)
            self._troubles[key] = event


def _granted_since(event: TrafficEvent, rules: list[Rule]) -> bool:
    covered = (rule.matches(event.host) and event.port in (0, *rule.ports) for rule in rules)
    return event.result == traffic.NOT_GRANTED and any(covered)


def _line(event: TrafficEvent, option: str, throwaway: bool) -> str:
    where = hosts.join(event.host, event.port)
    if not event.denied:
        return f"the connection to {where} {event.result}"
    local = event.result.startswith(traffic.NEEDS_LOCAL)
    wanted = hosts.shortest(event.host, event.port) if event.port else event.host
    if not (local or event.result == traffic.NOT_GRANTED) or not _is_one_host(wanted):
        return f"refused {where}: {event.result}"
    if local:
        fix = f"agentuser net allow{' -a NAME' if throwaway else option} {quote(wanted)} --local"
        return f"refused {where}, which is local; to allow it: {fix}"
    fix = f"run with --net {quote(wanted)}" if throwaway else f"agentuser net allow{option} {quote(wanted)}"
    return f"refused {where}; to allow it: {fix}"


def _is_one_host(text: str) -> bool:
    """The agent chose this text, and the owner may paste it: it must not read as a wildcard or an option."""
    try:
        return hosts.parse(text).text == text and bool(hosts.parse_target(text))
    except Error:
        return False
