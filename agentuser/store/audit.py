"""Who did what, when, and with what result: in the state file, and in syslog where there is one."""

import json
import syslog
import time

from agentuser.errors import printable
from agentuser.protocol.wire import Message
from agentuser.store.database import Store

UNFINISHED = "unfinished"
KEPT_PER_OWNER = 100_000

_MAX_DETAIL = 4000


def begin(store: Store, actor: str, owner: int, agent: str, action: str, detail: Message) -> int:
    """Written before the host is changed, so that a crash leaves a record too."""
    text = json.dumps(detail)
    if len(text) > _MAX_DETAIL:
        text = json.dumps({"truncated": text[:_MAX_DETAIL]})
    return store.insert(
        "audit",
        time=time.time(),
        actor=actor,
        owner=owner,
        agent=agent[:100],
        action=action,
        detail=text,
        result=UNFINISHED,
    )


def finish(store: Store, record: int, result: str) -> None:
    store.change("UPDATE audit SET result = ? WHERE id = ?", result[:500], record)
    for row in store.rows(
        "SELECT actor, owner, agent, action, detail, result FROM audit WHERE id = ?", record
    ):
        syslog.openlog("agentuser", syslog.LOG_PID, syslog.LOG_AUTHPRIV)
        syslog.syslog(printable("actor={} owner={} agent={} action={} detail={} result={}".format(*row)))


def record(
    store: Store, actor: str, owner: int, agent: str, action: str, detail: Message, result: str
) -> None:
    with store:
        finish(store, begin(store, actor, owner, agent, action, detail), result)


def trim(store: Store, owner: int) -> None:
    oldest = "SELECT id FROM audit WHERE owner = ? ORDER BY id DESC LIMIT 1 OFFSET ?"
    store.change(f"DELETE FROM audit WHERE owner = ? AND id <= ({oldest})", owner, owner, KEPT_PER_OWNER)
