"""Root's view of the whole host. A service has one owner, so each is asked, and the results are merged."""

import os
import select
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import cast

from agentuser.client import spawn
from agentuser.client.connection import Connection, R, Requester
from agentuser.errors import Error
from agentuser.model import health
from agentuser.monitor import ledger, owners
from agentuser.protocol import requests, results

_AT_ONCE = 4  # services that work while we read the answer of one
_NEW_OWNERS_EVERY = 500  # milliseconds


def is_visible(client: Requester) -> bool:
    """Whether the caller sees every owner's agents: only root does, when it acts for nobody else."""
    return os.geteuid() == 0 and spawn.acting_for(client.owner) is None


def agents(client: Requester) -> list[results.AgentInfo]:
    return [agent for answer in _ask_all(client, requests.ListAgents()) for agent in answer["agents"]]


def ps(client: Requester, name: str | None) -> list[results.RunningAgent]:
    """The name is matched here, since a service refuses one that its owner does not have."""
    answers = _ask_all(client, requests.Ps())
    return [agent for answer in answers for agent in answer["agents"] if name in (None, agent["name"])]


def gc(client: Requester) -> results.GcResult:
    answers = _ask_all(client, requests.Gc(wait=False))
    done = [action for answer in answers for action in answer["done"]]
    pending = [item for answer in answers for item in answer["pending"]]
    return {"changed": bool(done), "done": done, "pending": pending, "notes": _notes(answers)}


def purge(client: Requester, keep_data: bool) -> results.PurgeResult:
    named = spawn.acting_for(client.owner)
    if os.geteuid() != 0 or (named and owners.uid_of(named) != 0):
        raise Error("only root can remove every agent", "run: sudo agentuser setup --remove")
    answers = _ask_all(client, requests.Purge(keep_data), without_agents=True)
    destroyed = [agent for answer in answers for agent in answer["destroyed"]]
    return {"changed": bool(destroyed), "destroyed": destroyed, "notes": _notes(answers)}


def leftovers(client: Requester, own: results.Finding) -> results.Finding:
    """The first finding that is not OK, from root's `own` on."""
    if own["status"] != health.OK:
        return own
    answers, failures = _ask_others(client, requests.Inspect(host=False), without_agents=False)
    found = [check for answer in answers for check in answer["checks"] if check["status"] != health.OK]
    failed = [health.finding(own["name"], health.FAIL, error.message, error.hint) for error in failures]
    return [*failed, *found, own][0]


def log(client: Requester, request: requests.Log) -> list[results.LogRecord]:
    return _by_time(_ask_all(client, request, without_agents=True))[-_limit(request) :]


def follow_log(client: Requester, request: requests.Log) -> Iterator[results.LogRecord]:
    """Keeps a connection to each owner's service, and makes one for each owner that appears."""
    followed: dict[int, Connection] = {}  # by descriptor
    known, waiting = {0}, select.poll()

    def follow(connection: Connection) -> results.LogResult:
        stack.callback(connection.close)
        followed[connection.channel.fileno()] = connection
        waiting.register(connection.channel, select.POLLIN)
        return connection.next_batch()

    def follow_new(wanted: requests.Log) -> list[results.LogResult]:
        new = [uid for uid in _others(without_agents=True) if uid not in known]
        known.update(new)
        with closing(_send_to(client, wanted, new)) as connections:
            return [follow(connection) for connection in connections]

    with ExitStack() as stack:
        first = _by_time([follow(client._send(request, client.owner)), *follow_new(request)])
        yield from _latest_of_each_kind(first, _limit(request))
        whole = requests.Log(request.agent, requests.MAX_RECORDS, request.denied, follow=True)
        while True:
            batches = [followed[fd].next_batch() for fd, _ in waiting.poll(_NEW_OWNERS_EVERY)]
            yield from _by_time(batches + follow_new(whole))


def _ask_all(client: Requester, request: requests.Request[R], without_agents: bool = False) -> list[R]:
    """By uid. One owner's failure does not keep the request from the rest; the first is raised at the end."""
    try:
        own = client._ask(request)  # first, since it moves an older release's state into the ledger
    except Error as error:
        try:
            _ask_others(client, request, without_agents)
        except Error:
            pass
        raise error from None
    answers, failures = _ask_others(client, request, without_agents)
    if failures:
        raise failures[0]
    return [own, *answers]


def _ask_others(
    client: Requester, request: requests.Request[R], without_agents: bool
) -> tuple[list[R], list[Error]]:
    answers, failures = [], []
    with closing(_send_to(client, request, _others(without_agents))) as connections:
        for connection in connections:
            try:
                answers.append(cast(R, connection.finish()))
            except Error as error:
                failures.append(error)
    return answers, failures


def _others(without_agents: bool) -> list[int]:
    return sorted(
        int(uid) for uid, one in ledger.read().owners.items() if int(uid) and (one.accounts or without_agents)
    )


def _send_to(
    client: Requester, request: requests.Request[R], uids: Iterable[int]
) -> Generator[Connection, None, None]:
    """A connection for each owner, with the request sent a few owners ahead. Its taker closes it."""
    started: deque[Connection] = deque()
    try:
        for uid in uids:
            started.append(client._send(request, str(uid)))
            if len(started) >= _AT_ONCE:
                yield started.popleft()
        while started:
            yield started.popleft()
    finally:
        for connection in started:
            connection.close(wait=False)


def _notes(answers: Sequence[results.Noted]) -> list[results.Note]:
    return [note for answer in answers for note in answer["notes"]]


def _limit(request: requests.Log) -> int:
    return min(max(request.limit, 1), requests.MAX_RECORDS)


def _by_time(batches: Iterable[results.LogResult]) -> list[results.LogRecord]:
    timed = [pair for batch in batches for pair in zip(batch["times"], batch["records"], strict=True)]
    return [record for _, record in sorted(timed, key=lambda pair: pair[0])]


def _latest_of_each_kind(records: list[results.LogRecord], limit: int) -> list[results.LogRecord]:
    """As one service starts a log that is followed: with that many changes, and that much traffic."""
    room, kept = {"change": limit, "traffic": limit}, []
    for record in reversed(records):
        room[record["kind"]] -= 1
        if room[record["kind"]] >= 0:
            kept.append(record)
    return kept[::-1]
