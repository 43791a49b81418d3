"""The `net` commands and `why HOST`."""

import pytest


def granted(user, *options):
    return [entry["host"] for entry in user.json("show", *options)["net"]]


def test_allow_and_revoke_are_idempotent_however_the_host_is_written(alice):
    assert alice.json("net", "allow", "https://me:hunter2@PyPI.org./simple")["changed"]
    assert not alice.json("net", "allow", "pypi.org")["changed"]
    assert granted(alice) == ["pypi.org"]
    assert "hunter2" not in alice.au("log", "--json").stdout
    assert [alice.json("net", "revoke", "PYPI.ORG")["changed"] for _ in range(2)] == [True, False]
    assert granted(alice) == []


def test_publish_and_unpublish_are_idempotent(alice):
    assert [alice.json("net", "publish", 3000)["changed"] for _ in range(2)] == [True, False]
    assert [entry["port"] for entry in alice.json("show")["published"]] == [3000]
    assert [alice.json("net", "unpublish", 3000)["changed"] for _ in range(2)] == [True, False]


def test_the_same_ttl_changes_nothing_and_another_replaces_it(alice):
    first = alice.json("net", "allow", "a.test", "--ttl", "1h")
    again = alice.json("net", "allow", "a.test", "--ttl", "60m")
    assert (again["changed"], again["expires"]) == (False, first["expires"])
    forever = alice.json("net", "allow", "a.test")
    assert (forever["changed"], forever["expires"]) == (True, None)


def test_host_policy_caps_the_lifetime(alice, host_policy):
    alice.au("net", "allow", "old.test")
    host_policy('max_net_ttl = "1h"')
    assert "at most 1h" in alice.au("net", "allow", "a.test", "--ttl", "2h", check=False).stderr
    assert all(alice.json("net", "allow", host)["expires"] for host in ("a.test", "old.test"))


def test_a_dry_run_changes_nothing(alice):
    assert alice.json("net", "allow", "a.test", "--dry-run")["changed"]
    assert alice.json("net", "publish", 3000, "--dry-run", "-a", "later")["changed"]
    assert alice.json("list")["agents"] == []
    alice.au("net", "allow", "a.test")
    assert alice.json("net", "revoke", "a.test", "--dry-run")["changed"]
    assert granted(alice) == ["a.test"]


@pytest.mark.parametrize(
    "words",
    [
        ("allow", "a b"),
        ("allow", "localhost"),
        ("allow", "*", "--local"),
        ("publish", 80),
        ("publish", 70000),
    ],
)
def test_bad_input_is_a_usage_error_and_makes_no_agent(alice, words):
    result = alice.au("net", *words, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "hint: " in result.stderr
    assert alice.json("list")["agents"] == []


def test_one_owner_cannot_change_anothers_grants(alice, bob):
    alice.au("create", "ci")
    alice.au("net", "allow", "a.test", "-a", "ci")
    for options in (["-a", "ci"], ["-a", "ci", "--owner", alice.name]):
        assert bob.au("net", "revoke", "a.test", *options, check=False).returncode != 0
    assert granted(alice, "-a", "ci") == ["a.test"]


def test_a_revoke_that_leaves_the_host_in_reach_says_so(alice):
    for host in ("a.test", "a.test:22"):
        alice.au("net", "allow", host)
    assert "still has a.test:22" in alice.au("net", "revoke", "a.test").stderr
    assert alice.au("net", "revoke", "a.test:22").stderr == ""


def test_why_names_the_grant_or_the_command_that_would_allow_a_host(alice, host_policy):
    host_policy('forbidden_hosts = ["bad.a.test"]')
    alice.au("net", "allow", "*.a.test", "--ttl", "1h")
    assert alice.json("why", "https://x.a.test/page")["grant"]["host"] == "*.a.test"
    assert "allowed: *.a.test is granted" in alice.au("why", "x.a.test").stdout
    assert "forbidden by host policy" in alice.au("why", "bad.a.test", check=False).stdout
    for target in ("x.a.test:22", "10.0.0.5:5432"):
        refused = alice.json("why", target, check=False)
        assert not refused["allowed"]
        alice.sh(refused["hint"])
        assert alice.json("why", target)["allowed"]
