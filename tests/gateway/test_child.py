"""The supervisor's side, against stand-ins for a gateway that has gone wrong."""

import select
import sys

import pytest

from agentuser.errors import Error
from agentuser.network import gateway_link as child
from agentuser.model import traffic


@pytest.fixture
def gateway_that_sends(monkeypatch):
    started = []

    def start(data):
        code = f"import os, signal; os.write(0, {data!r}); signal.pause()"
        monkeypatch.setattr(child.layout, "python_command", lambda _: [sys.executable, "-c", code])
        reports = []
        started.append(child.Child(reports.append))
        assert select.select([started[-1]], [], [], 60)[0]
        return started[-1], reports

    yield start
    for gateway in started:
        gateway.kill()


def test_half_a_message_does_not_hold_the_supervisor(gateway_that_sends, monkeypatch):
    gateway, reports = gateway_that_sends(b'\0\0\0\x08{"a": 1}' + b"\0\0\0\x09{")
    gateway.read()
    assert reports == [{"a": 1}]
    monkeypatch.setattr(child, "PATIENCE", 0.1)
    gateway.send({})
    with pytest.raises(Error, match="did not answer"):
        gateway.wait()


@pytest.mark.parametrize("data", [b"\x7f\0\0\0", b"\0\0\0\x02[]", b"\0\0\0\x01\xff"])
def test_a_huge_or_malformed_message_is_an_error(gateway_that_sends, data):
    with pytest.raises(Error):
        gateway_that_sends(data)[0].read()


def test_a_record_is_checked_field_by_field():
    good = ["connect", "a\x1b[2J" + "x" * 999, 443, "", "ok", False, 1, 2, 1]
    host = traffic.checked(good).host
    assert host.isprintable()
    assert len(host) == traffic.MAX_TEXT
    for at, value in ((0, "grant"), (1, None), (2, 70000), (5, 1), (6, -1), (7, 1 << 70), (8, 1.5)):
        with pytest.raises(Error):
            traffic.checked([*good[:at], value, *good[at + 1 :]])
