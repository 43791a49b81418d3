"""Who did what, when, and with what result: in a file for each owner, and in syslog where there is one."""

import errno
import json
import os
import syslog
import time

from agentuser import layout
from agentuser.errors import Error, printable
from agentuser.monitor import ledger
from agentuser.monitor.call import Call, require
from agentuser.protocol import operations as op
from agentuser.protocol.wire import Done

MAX_FILE = 32 << 20  # at this size it replaces the one before it
_MAX_TEXT = 32 << 10


def path_of(owner: int) -> str:
    return f"{layout.AUDIT_DIR}/{owner}.log"


def record(call: Call, asked: op.Record) -> op.Number:
    texts = asked.name, asked.action, asked.detail, asked.result or op.UNFINISHED
    require(sum(map(len, texts)) < _MAX_TEXT, "so long a record")
    line = op.AuditLine(asked.finishes or time.time_ns() // 1000, time.time(), call.caller.actor, *texts)
    if asked.result:
        to_syslog(call, **dict(zip(("agent", "action", "detail", "result"), texts, strict=True)))
    # What has only begun is on disk before the host is changed, so that a crash leaves a record too.
    append(call.owner.uid, [line], sync=not asked.result)
    return op.Number(line.id)


def append(owner: int, lines: list[op.AuditLine], sync: bool) -> None:
    path, data = path_of(owner), "".join(json.dumps(line._asdict()) + "\n" for line in lines).encode()
    try:
        with ledger.locked(f"audit-{owner}"):
            os.makedirs(layout.AUDIT_DIR, 0o700, exist_ok=True)
            if os.path.exists(path) and os.path.getsize(path) > MAX_FILE:
                os.rename(path, path + ".1")
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), "ab", 0) as file:
                if (written := file.write(data)) < len(data):
                    file.truncate(file.tell() - written)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                if sync:
                    os.fdatasync(file.fileno())
    except OSError as error:
        raise Error(f"cannot write the state file {path}: {error.strerror}", ledger.FULL_DISK) from None


def to_syslog(call: Call, **given: object) -> None:
    """A line for people, and the same as JSON, with the mark by which rsyslog and syslog-ng know that."""
    fields = {"actor": call.caller.actor, "owner": call.owner.uid, **given}
    syslog.openlog("agentuser", syslog.LOG_PID, syslog.LOG_AUTHPRIV)
    syslog.syslog(printable(" ".join(f"{name}={value}" for name, value in fields.items())))
    whose = {"owner_name": call.owner.name, "by_root": call.caller.caller_info.by_root}
    syslog.syslog("@cee:" + json.dumps({**fields, **whose}))


def open_log(call: Call, _: op.OpenAuditLog) -> Done:
    with ledger.locked(f"audit-{call.owner.uid}"):
        for path in filter(os.path.exists, (path_of(call.owner.uid), path_of(call.owner.uid) + ".1")):
            call.given.append(os.open(path, os.O_RDONLY))
    return Done()
