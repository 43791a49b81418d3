"""A service that has been taken over acts only on its owner's agents and log, by well-formed messages."""

import contextlib
import json
import os
import select
import subprocess
from pathlib import Path

import pytest

from agentuser import layout
from agentuser.errors import Error
from agentuser.monitor import audit
from agentuser.protocol import operations as op
from agentuser.protocol import wire
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.wire import Channel
from support.hostile import (  # noqa: F401
    Hostile,
    mine_fixture,
    monitor_fixture,
    parties_fixture,
    refused_fixture,
    session_files,
    start,
    theirs_fixture,
)

OPERATIONS = op.Operation.__subclasses__()


def strangers(mine, theirs):
    """Root, a system account, the owners, their services, a gateway, another's agent, and nobody yet."""
    known = (mine.user.uid, theirs.user.uid, mine.service, theirs.service, mine.agent + 1, theirs.agent)
    return 0, 1, -1, *known, theirs.agent + 1000, mine.agent + (1 << 32)


def test_no_operation_takes_a_uid_that_is_not_one_of_the_owners_agents(monitor, refused, mine, theirs):
    monitor.ask(op.PrepareSession())
    with_uid = {
        op.AddAccount: (["name"], []),
        op.RemoveAccount: ([], []),
        op.EmptyHome: ([], []),
        op.EndProcesses: ([], []),
        op.ViewProcesses: ([], []),
        op.GiveFile: ([], [monitor.fd(mine.folder / "owners")]),
        op.StartSession: ([False] * 3, session_files(monitor, mine)),
    }
    assert set(with_uid) == {kind for kind in OPERATIONS if "agent" in kind.FIELDS}
    for kind, (rest, fds) in with_uid.items():
        for uid in strangers(mine, theirs):
            refused(kind(uid, *rest), *fds)


def test_the_same_operations_work_on_the_owners_own_agent(monitor, refused, mine):
    uid = monitor.ask(op.ReserveUid()).value
    for name in ("../x", "a:b", "x\n", "", "x" * 65):
        refused(op.AddAccount(uid, name))
    home = Path(layout.home_of(monitor.ask(op.AddAccount(uid, "second")).value))
    refused(op.AddAccount(uid, "again"))
    (home / "file").touch()
    process = subprocess.Popen(["sleep", "600"], user=uid)
    view = monitor.keep(monitor.open(op.ViewProcesses(uid))[0])
    assert sorted(os.listdir(f"/proc/self/fd/{view}")) == [str(process.pid), "stat"]
    assert monitor.ask(op.EndProcesses(uid)).value == 1 and process.wait() == -9
    assert monitor.ask(op.EmptyHome(uid)).value == 1 and not os.listdir(home)
    given = mine.user.write("given", "")
    monitor.ask(op.GiveFile(uid), monitor.fd(given))
    assert given.stat().st_uid == uid
    monitor.ask(op.RemoveAccount(uid))
    assert not home.parent.exists()
    refused(op.AddAccount(uid, "reused"))


def test_host_policy_on_what_root_does_binds_the_service(host_policy, parties, mine):
    host_policy("max_agents = 1\nallow_bare = false\nallow_nested = false")
    with contextlib.closing(Hostile(mine.user)) as monitor:
        with pytest.raises(Error, match="at most 1 agents"):
            monitor.ask(op.AddAccount(monitor.ask(op.ReserveUid()).value, "second"))
        monitor.ask(op.PrepareSession())
        files = session_files(monitor, mine)
        for index, says in enumerate(("--bare", "--nested", "only root's own agents")):
            with pytest.raises(Error, match=says):
                monitor.ask(op.StartSession(mine.agent, *(index == flag for flag in range(3))), *files)
        for fd in monitor.open(op.StartSession(mine.agent, False, False, False), *files):
            monitor.keep(fd)
        assert monitor.ask(op.AwaitSession()).value == 1


def test_the_audit_log_is_the_owners_own_and_cannot_be_forged_for_another(monitor, refused, mine, theirs):
    refused(op.Record("worker", "grant", "x" * 40_000, "ok"))
    others = Path(audit.path_of(theirs.user.uid)).read_bytes()
    monitor.ask(op.Record("worker", 'x"}\n{"actor": "forged', "{}", "ok"))
    (fd,) = monitor.open(op.OpenAuditLog())
    with open(fd) as lines:
        assert os.path.samestat(os.fstat(fd), os.stat(audit.path_of(mine.user.uid)))
        assert {json.loads(line)["actor"] for line in lines} == {"root"}
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.write(fd, b"x")
    assert Path(audit.path_of(theirs.user.uid)).read_bytes() == others


@pytest.mark.parametrize("kind", OPERATIONS)
def test_each_operation_is_refused_when_it_is_malformed(monitor, refused, mine, kind):
    name, spare = kind.__name__, monitor.fd(mine.folder / "agents")
    refused(
        json.dumps({"type": name, **dict.fromkeys(kind.FIELDS, 1.5), "more": 1}).encode(), says="bad field"
    )
    for field in kind.FIELDS:
        refused(
            json.dumps({"type": name, **dict.fromkeys(kind.FIELDS, 1.5), field: {}}).encode(),
            says="bad field",
        )
    values = {
        "agent": mine.agent,
        "changes": [],
        "chosen": [],
        "loopback": [],
        "step": "unpin",
        "check": "pam",
        "finishes": 1,
    }
    plain = {int: 0, bool: False}
    whole = kind(*(values.get(field, plain.get(of, "x")) for field, of in kind.FIELDS.items()))
    refused(whole, *[spare] * 3)


def test_what_is_no_operation_is_refused(monitor, refused):
    for body in (b"", b"[]", b"\xff", b"[" * 100_000, b'{"type": "Create", "agent": "x"}', b'{"type": 1}'):
        refused(body or b" ", says="not a JSON object|of no kind")
    refused(b'{"type": "Operation"}', says="of no kind")


@pytest.mark.parametrize("how", ["bytes", "descriptors"])
def test_an_oversize_message_ends_the_channel_and_the_session(monitor, mine, how):
    first, _ = start(monitor, mine)
    if how == "bytes":
        monitor.channel.sock.sendall((1 << 30).to_bytes(4))
    else:
        monitor.channel.send(
            op.ChangeInodes([op.InodeChange(0o777)], [0] * 65), [monitor.fd(mine.folder / "agents")] * 65
        )
    with pytest.raises(Error, match=r"over the limit|more than 64"):
        monitor.channel.receive(wire.Message)
    assert monitor.channel.receive(wire.Message) is None
    assert select.select([first], [], [], 60)[0] and (mine.folder / "agents").stat().st_mode & 0o777 != 0o777


def test_channels_are_limited(monitor, refused):
    more = [Monitor(Channel.on(monitor.open(op.Connect())[0])) for _ in range(7)]
    refused(op.Connect())
    for other in more:
        assert other.ask(op.CountUids()).room
        other.channel.close()
