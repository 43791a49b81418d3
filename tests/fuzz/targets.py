"""For each parser, what must hold of any bytes, and some real input to start from."""

import io
import os
import ssl
from contextlib import suppress

from agentuser.errors import Error
from agentuser.gateway import hello
from agentuser.git import config_format
from agentuser.git.index import Index
from agentuser.model import acl, traffic
from agentuser.protocol import gateway, operations, session, wire


def git_config(data):
    text = os.fsdecode(data)
    settings = config_format.parse(text)
    assert config_format.parse(config_format.render(settings)) == settings
    safe = config_format.harmless(text, lambda _: False)
    left = settings if safe is None else config_format.parse(safe)
    assert all(config_format.is_harmless(*item) for item in left.items())
    assert safe is None or config_format.harmless(safe, lambda _: False) is None


def git_index(data):
    """As an index by itself, and as both parts of a split one."""
    for names in (["index"], ["index", "sharedindex.0"]):
        with suppress(ValueError):
            index = Index(names, lambda _: data)
            assert all(index.may_mention(entry.path) for entry in index.entries())
            assert index.stages_the_same(index)


def _index(version, entry_end, extensions=b""):
    entry = bytes(24) + (0o100644).to_bytes(4, "big") + bytes(12) + b"\1" * 20 + b"\0\3" + entry_end
    return b"DIRC\0\0\0%c\0\0\0\1" % version + entry + extensions + bytes(20)


def tls_hello(data):
    try:
        raw, name = hello.read(io.BytesIO(data).read)
    except ValueError:
        return
    assert data.startswith(raw) and hello.read(io.BytesIO(raw).read) == (raw, name)


def _message(data, family):
    try:
        message = wire.parse(data, family)
    except Error:
        return None
    again = wire.encode(wire.parse(wire.encode(message)[4:], family))
    assert isinstance(message, family) and again == wire.encode(message)
    return message


def monitor_message(data):
    _message(data, operations.Operation)


def gateway_message(data):
    if isinstance(report := _message(data, gateway.FromGateway), gateway.TrafficReport):
        for fields in report.events:
            with suppress(Error):
                event = traffic.checked(traffic.TrafficEvent(*fields))
                assert (event.host + event.detail + event.result).isprintable()


def init_message(data):
    _message(data, session.ChmodRequest)
    _message(data, session.InitEvent)


def written_acl(data):
    try:
        value = acl.decode(data)
    except ValueError:
        return
    assert acl.decode(acl.encode(value)) == value and 0 <= acl.strip(value, {7}, 1).mode <= 0o777


def _real_hello():
    sent = ssl.MemoryBIO()
    client = ssl.create_default_context().wrap_bio(ssl.MemoryBIO(), sent, server_hostname="example.org")
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    return sent.read()


def _bodies(*messages):
    return [wire.encode(message)[4:] for message in messages]


TARGETS = {
    target.__name__: (target, seeds)
    for target, seeds in {
        git_config: [
            b'[core]\n\tfsmonitor = "run me" ; why\n[remote "a.b"]\n\turl = r\\\n.git\n',
            b"\xef\xbb\xbf[branch.main] merge=refs/heads/main\r\n[include]path=x\n#\n[core]worktree=..\nf",
        ],
        git_index: [
            _index(4, b"\0a/b\0"),
            _index(
                2, b"a/b" + bytes(7), b"link\0\0\0\x3c" + b"\2" * 20 + (b"\0\0\0\0\0\0\0\1" + bytes(12)) * 2
            ),
        ],
        tls_hello: [_real_hello()],
        monitor_message: _bodies(
            operations.ChangeInodes([operations.InodeChange(0o644, 7, "02")], [0, 0]),
            operations.SetRedirects([(1, 32, 80)], True),
            operations.ChangeMounts("bind", True, "name"),
            wire.Failure("error", "hint", 1),
        ),
        gateway_message: _bodies(
            gateway.TrafficReport([("connect", "example.org", 443, "", "ok", False, 1, 2, 3)], {"host a": 1}),
            gateway.GatewayAnswer("PEM"),
        ),
        init_message: _bodies(
            session.ChmodRequest(0o755, "02", (1, 2, 3, 4)), session.Exited(0), session.Ready(["a"])
        ),
        written_acl: [acl.encode(acl.Acl(6, 4, 4, 6, ((7, 6),), ((8, 4),)))],
    }.items()
}
