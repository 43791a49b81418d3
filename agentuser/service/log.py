"""`log`: the owner's part of root's audit log, merged with the network log."""

import json
import os
import select
import time
from collections.abc import Callable, Iterator

from agentuser.context import Context
from agentuser.model import names, units
from agentuser.protocol import requests
from agentuser.protocol.news import Partial
from agentuser.protocol.operations import UNFINISHED, AuditLine, OpenAuditLog
from agentuser.protocol.results import LogRecord, LogResult
from agentuser.store import traffic
from agentuser.store.traffic import TrafficRow

_FOLLOW_EVERY = 0.3
_WORTH_WAITING = 60  # seconds, for the result of a change that has begun
_BLOCK = 1 << 16


def log(ctx: Context, request: requests.Log) -> LogResult:
    """With `follow`, batches of records are sent until the caller hangs up."""
    agent, limit = (
        request.agent and names.check_name(request.agent),
        min(max(request.limit, 1), requests.MAX_RECORDS),
    )

    def wanted(line: AuditLine) -> bool:
        return agent in (None, line.agent) and (not request.denied or line.result.startswith("failed:"))

    audit, after, waiting = _AuditLog(ctx), 0, dict[int, AuditLine]()
    while True:
        waiting |= audit.news(wanted, limit)
        changes = []
        for line in list(waiting.values()):
            if request.follow and line.result == UNFINISHED and time.time() - line.time < _WORTH_WAITING:
                break
            changes.append(waiting.pop(line.id))
        rows = traffic.read(ctx.store, agent, after, limit, request.denied)
        after = rows[-1].id if rows else after
        both: list[AuditLine | TrafficRow] = [*changes, *rows]
        merged = sorted(both, key=lambda item: item.time)[None if request.follow else -limit :]
        result: LogResult = {
            "records": [_shown(item, ctx.owner.name) for item in merged],
            "times": [item.time for item in merged],
        }
        if not (request.follow and ctx.channel):
            return result
        ctx.channel.tell(Partial(result))
        limit = requests.MAX_RECORDS
        if select.select([ctx.channel], [], [], _FOLLOW_EVERY)[0]:
            return {"records": [], "times": []}


class _AuditLog:
    def __init__(self, ctx: Context) -> None:
        self._monitor = ctx.monitor
        self._read: dict[int, int] = {}  # each file's inode, and how far it has been read

    def news(self, wanted: Callable[[AuditLine], bool], limit: int) -> dict[int, AuditLine]:
        """The latest records that were not given yet, oldest first. One has the time at which it began."""
        found: dict[int, AuditLine] = {}
        before, self._read = self._read, {}
        for fd in self._monitor.open(OpenAuditLog()):
            status = os.fstat(fd)
            self._read[status.st_ino] = status.st_size
            for line in _backwards(fd, before.get(status.st_ino, 0), status.st_size):
                if line.id in found:
                    found[line.id] = found[line.id]._replace(time=line.time)
                elif len(found) >= limit:
                    break
                elif wanted(line):
                    found[line.id] = line
            os.close(fd)
        return dict(reversed(found.items()))


def _backwards(fd: int, start: int, end: int) -> Iterator[AuditLine]:
    rest = b""
    while end > start:
        size = min(_BLOCK, end - start)
        end -= size
        lines = (os.pread(fd, size, end) + rest).split(b"\n")
        rest = lines.pop(0) if end > start else b""
        for line in reversed(lines):
            try:
                yield AuditLine(**json.loads(line))
            except (ValueError, TypeError):  # empty, or torn by a power cut
                pass


def _shown(item: AuditLine | TrafficRow, owner: str) -> LogRecord:
    moment = units.timestamp(item.time)
    if isinstance(item, AuditLine):
        return {
            "id": item.id,
            "time": moment,
            "actor": item.actor,
            "owner": owner,
            "agent": item.agent,
            "action": item.action,
            "detail": json.loads(item.detail),
            "result": item.result,
            "kind": "change",
        }
    return {
        "id": item.id,
        "time": moment,
        "owner": owner,
        "agent": item.agent,
        "action": item.action,
        "host": item.host,
        "port": item.port,
        "detail": item.detail,
        "result": item.result,
        "denied": bool(item.denied),
        "sent": item.sent,
        "received": item.received,
        "count": item.times,
        "kind": "traffic",
    }
