from agentuser.gateway import reporter
from agentuser.gateway.reporter import Reporter
from agentuser.model.traffic import TrafficEvent


def drained(source):
    return [TrafficEvent(*event) for report in source.drain(last=True) for event in report.events]


def test_a_flood_is_bounded_and_still_adds_up(monkeypatch):
    monkeypatch.setattr(reporter, "PER_SECOND", 0)
    source = Reporter()
    for number in range(20_000):
        source.log("connect", f"h{number}.test", 443, sent=3)
    events = drained(source)
    assert len(events) <= reporter.BURST + 21
    assert (sum(event.times for event in events), sum(event.sent for event in events)) == (20_000, 60_000)


def test_a_flood_of_denials_does_not_hide_a_connection():
    source = Reporter()
    for number in range(20_000):
        source.log("lookup", f"h{number}.test", 0, "not granted", denied=True)
    source.log("connect", "real.test", 443)
    assert [event.host for event in drained(source) if not event.denied] == ["real.test"]


def test_each_connection_has_its_own_record_and_a_repeated_denial_shares_one():
    source = Reporter()
    for _ in range(3):
        source.log("connect", "a.test", 443)
        source.log("connect", "b.test", 443, "not granted", denied=True)
    assert sorted((event.host, event.times) for event in drained(source)) == [("a.test", 1)] * 3 + [
        ("b.test", 3)
    ]
