"""The service's side, against stand-ins for a gateway that has gone wrong."""

import json
import socket
from types import SimpleNamespace

import pytest

from agentuser.errors import Error
from agentuser.linux.loop import Loop
from agentuser.model import traffic
from agentuser.network import gateway_link
from agentuser.protocol import wire
from agentuser.protocol.gateway import Finish, TrafficReport

GOOD = ["connect", "a\x1b[2J\0" + "x" * 999, 443, "", "ok", False, 1, 2, 1]


@pytest.fixture
def gateway_that_sends():
    ours, theirs = socket.socketpair()

    def start(data):
        theirs.sendall(data)
        reports = []
        monitor = SimpleNamespace(open=lambda _: [ours.detach()])
        return gateway_link.GatewayLink(monitor, Loop(), reports.append), reports

    with theirs:
        yield start


def test_half_a_message_does_not_hold_the_supervisor(gateway_that_sends, monkeypatch):
    gateway, reports = gateway_that_sends(wire.encode(TrafficReport([], {"a": 1})) + b"\0\0\0\x09{")
    gateway.read()
    assert reports == [TrafficReport([], {"a": 1})]
    monkeypatch.setattr(gateway_link, "PATIENCE", 0.1)
    gateway.send(Finish())
    with pytest.raises(Error, match="did not answer"):
        gateway.wait()


@pytest.mark.parametrize("data", [b"\x7f\0\0\0", b"\0\0\0\x02[]", b"\0\0\0\x01\xff", wire.encode(Finish())])
def test_a_huge_or_malformed_message_is_an_error(gateway_that_sends, data):
    with pytest.raises(Error):
        gateway_that_sends(data)[0].read()


def test_a_record_is_checked_field_by_field():
    def checked(fields):
        report = wire.parse(
            json.dumps({"type": TrafficReport.TAG, "events": [fields], "sent": {}}).encode(), TrafficReport
        )
        return traffic.checked(traffic.TrafficEvent(*report.events[0]))

    host = checked(GOOD).host
    assert host.isprintable()
    assert len(host) == traffic.MAX_TEXT
    for at, value in ((0, "grant"), (1, None), (2, 70000), (5, 1), (6, -1), (7, 1 << 70), (8, 1.5)):
        with pytest.raises(Error):
            checked([*GOOD[:at], value, *GOOD[at + 1 :]])
