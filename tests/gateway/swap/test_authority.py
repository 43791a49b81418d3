import subprocess
import time

import pytest

from agentuser.gateway.swap import authority


def verifies(folder, ca, host):
    (folder / "ca.pem").write_text(ca.certificate)
    command = ["openssl", "verify", "-x509_strict", "-purpose", "sslserver", "-CAfile", folder / "ca.pem"]
    return subprocess.run(command, input=ca.server_identity(host), capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("patterns", "good", "bad"),
    [
        (
            ["api.example.test"],
            ["api.example.test"],
            ["example.test", "other.test", "203.0.113.10", "2001:db8::1"],
        ),
        (["*.example.test"], ["a.b.example.test"], ["badexample.test"]),
        (["203.0.113.10"], ["203.0.113.10"], ["203.0.113.11", "2001:db8::1", "example.test"]),
        (["localhost"], ["localhost"], ["203.0.113.10", "example.test"]),
    ],
)
def test_a_stolen_key_could_vouch_only_for_the_secrets_hosts(tmp_path, patterns, good, bad):
    ca = authority.Authority(patterns)
    assert [host for host in good + bad if verifies(tmp_path, ca, host)] == good


def test_a_new_host_leaves_the_old_ca_in_place():
    cas = authority.Authorities()
    first = cas.cover(["one.test"])
    assert cas.cover(["one.test"]) == first
    assert cas.cover(["one.test", "two.test"]) == first + cas.for_host("two.test").certificate
    assert cas.for_host("one.test").certificate == first
    assert cas.for_host("three.test") is None


def test_a_successor_is_published_before_it_takes_over(monkeypatch):
    cas, start = authority.Authorities(), time.time()
    first = cas.cover(["one.test"])
    monkeypatch.setattr(time, "time", lambda: start + authority.LIFETIME - 3600)
    second = cas.cover(["one.test"]).removeprefix(first)
    assert second and cas.for_host("one.test").certificate == first
    monkeypatch.setattr(time, "time", lambda: start + authority.LIFETIME + 3600)
    assert cas.for_host("one.test").certificate == second == cas.cover(["one.test"])
