from dnslib import RCODE, DNSLabel, DNSQuestion, DNSRecord
from hypothesis import example, given
from hypothesis import strategies as st

from agentuser.gateway import dns
from agentuser.gateway.reporter import Reporter
from agentuser.model.traffic import TrafficEvent


def make():
    reporter = Reporter()
    return dns.Resolver(lambda name: "" if name.endswith("good.test") else "not granted", reporter), reporter


def ask(resolver, name, kind="A"):
    return DNSRecord.parse(resolver.answer(DNSRecord.question(name, kind).pack()))


def test_a_granted_name_keeps_one_stand_in_address_in_any_case():
    resolver, _ = make()
    address = str(ask(resolver, "GooD.test").a.rdata)
    assert dns.is_stand_in(address)
    assert resolver.name_of(address) == "good.test"
    assert str(ask(resolver, "good.test").a.rdata) == address != str(ask(resolver, "x.good.test").a.rdata)
    for kind in ("AAAA", "TXT"):
        reply = ask(resolver, "good.test", kind)
        assert (reply.header.rcode, reply.rr) == (RCODE.NOERROR, [])


def test_a_refused_name_does_not_exist_and_is_logged_once():
    resolver, reporter = make()
    assert {ask(resolver, "evil.test", kind).header.rcode for kind in ("A", "AAAA")} == {RCODE.NXDOMAIN}
    (report,) = reporter.drain()
    (event,) = map(TrafficEvent._make, report.events)
    assert (event.action, event.host, event.denied, event.times) == ("lookup", "evil.test", True, 1)


def test_a_dot_inside_a_label_does_not_make_a_granted_name():
    resolver, _ = make()
    for labels, code in (([b"x.good", b"test"], RCODE.NXDOMAIN), ([b"x", b"good", b"test"], RCODE.NOERROR)):
        query = DNSRecord(q=DNSQuestion(DNSLabel(labels))).pack()
        assert DNSRecord.parse(resolver.answer(query)).header.rcode == code


def test_a_flood_of_names_forgets_the_unused_ones(monkeypatch):
    monkeypatch.setattr(dns, "MAX_NAMES", 10)
    monkeypatch.setattr(dns, "_COUNT", 16)
    resolver, _ = make()
    used = str(ask(resolver, "good.test").a.rdata)
    given_out = set()
    for number in range(100):
        given_out.add(str(ask(resolver, f"n{number}.good.test").a.rdata))
        assert resolver.name_of(used) == "good.test"
    assert used not in given_out
    assert sum(resolver.name_of(address) is not None for address in given_out) == 9


HEADER = b"\x12\x34\x01\x00\x00\x01" + bytes(6)


@given(st.binary(max_size=40) | st.binary(max_size=300).map(HEADER.__add__))
@example(HEADER + b"\xc0\x0c\x00\x01\x00\x01")
@example(HEADER + b"\x01a\xc0\x0c\x00\x01\x00\x01")
@example(HEADER + (b"\x3f" + b"a" * 63) * 20 + b"\0\x00\x01\x00\x01")
def test_nonsense_gets_no_address(query):
    reply = make()[0].answer(query)
    assert reply is None or not DNSRecord.parse(reply).rr
