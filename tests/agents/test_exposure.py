import pytest

from support import wait_for
from support.remote import HOST, Shell, add_secret, curl, remote_fixture  # noqa: F401

OUTLETS = [["net", "allow", HOST], ["net", "publish", "18081"], ["token", "issue", "api"]]
FOR_ONE_RUN = [["--net", HOST], ["--token", "api"], ["--bare"]]


@pytest.fixture
def owner(alice):
    alice.sh("mkdir -p hr proj/src; echo pay >hr/pay")
    add_secret(alice)
    return alice


def refused(user, *command):
    result = user.au(*command, check=False)
    return result.returncode != 0 and "--accept-exposure" in result.stderr


def reads(user):
    return {read["path"].rpartition("/")[2]: read for read in user.json("exposure")["reads"]}


def test_a_read_stays_on_record_after_its_revoke_until_reset(owner):
    owner.au("grant", "hr", "r")
    assert reads(owner)["hr"]["since"] is None
    assert "may still know" not in owner.au("revoke", "hr").stderr and not reads(owner)

    owner.au("grant", "hr", "r")
    owner.run("true", "--grant", "proj:rw")
    result = owner.au("revoke", "hr")
    assert "may still know" in result.stderr + result.stdout
    found = reads(owner)
    assert [(read["granted"], read["writable"]) for read in found.values()] == [(False, False), (False, True)]
    assert f"{owner.home}/hr" in owner.au("exposure").stdout

    owner.au("reset")
    assert not reads(owner)


def test_a_grant_made_while_a_session_runs_is_recorded(owner):
    Shell(owner)
    owner.au("grant", "hr", "r", "--sensitive")
    owner.au("revoke", "hr")
    assert reads(owner)["hr"]["since"] and owner.json("exposure")["sensitive"]


def test_a_grant_that_works_outside_sessions_counts_at_once_and_after_a_reset(owner):
    owner.au("grant", "hr", "r", "--sensitive", "--traverse")
    owner.au("reset")
    assert refused(owner, "net", "allow", HOST)


@pytest.mark.parametrize("outlet", OUTLETS, ids=" ".join)
@pytest.mark.matrix
def test_an_agent_with_an_outlet_gets_no_sensitive_grant_unasked(owner, outlet):
    owner.au(*outlet)
    assert refused(owner, "grant", "hr", "r", "--sensitive") and not reads(owner)
    owner.au("grant", "hr", "r", "--sensitive", "--accept-exposure")
    owner.run("true")
    assert not owner.json(*outlet)["changed"]  # it is not a new one


@pytest.mark.parametrize("outlet", OUTLETS, ids=" ".join)
@pytest.mark.matrix
def test_no_new_outlet_after_a_sensitive_read_until_reset(owner, outlet):
    owner.au("grant", "hr", "r", "--sensitive")
    owner.run(f"cp {owner.home}/hr/pay ~")
    owner.au("revoke", "hr")
    assert refused(owner, *outlet) and not owner.json("exposure")["outlets"]
    assert owner.json(*outlet, "--accept-exposure", "--dry-run")["changed"]
    owner.au("reset")
    owner.au(*outlet)
    assert owner.run("ls ~").stdout == ""


@pytest.mark.parametrize("options", FOR_ONE_RUN, ids=" ".join)
def test_a_run_cannot_bring_its_own_outlet_to_a_sensitive_grant(owner, options):
    owner.au("grant", "hr", "r", "--sensitive")
    assert refused(owner, "run", *options, "true")
    owner.au("run", *options, "--accept-exposure", "true")
    assert [outlet["granted"] for outlet in owner.json("exposure")["outlets"]] == [False]


def test_widening_a_token_is_a_new_outlet_and_narrowing_or_renewing_is_not(owner):
    issue = ("token", "issue", "api", "--allow", "GET /a")
    owner.au(*issue, "--allow", "GET /b")
    owner.au("grant", "hr", "r", "--sensitive", "--accept-exposure")
    owner.run("true")
    owner.au(*issue)
    owner.au(*issue, "--renew")
    assert refused(owner, *issue, "--allow", "POST /c") and refused(owner, "token", "issue", "api")
    assert refused(owner, "run", "--token", "api", "true")


def test_each_outlet_shows_the_bytes_sent(remote, owner):
    owner.au("net", "allow", "other.test")
    owner.au("net", "publish", "18081")
    owner.au("token", "issue", "api")
    for size, base in ((300_000, f"https://{HOST}"), (100_000, "https://other.test")):
        owner.run(f"head -c {size} /dev/zero | " + curl("/digest", "-T -", base=base))
    owner.au("token", "revoke", "api")

    def outlets():
        found = owner.json("exposure")["outlets"]
        return {(one["kind"], one["name"]): (one["sent"] // 100_000, one["granted"]) for one in found}

    expected = {("host", "other.test"): (1, True), ("port", "18081"): (0, True), ("token", "api"): (3, False)}
    wait_for(lambda: outlets() == expected)
    owner.au("reset")
    assert outlets() == {("host", "other.test"): (0, True), ("port", "18081"): (0, True)}


def test_paths_that_another_agent_can_write_or_read_back_are_named(owner):
    owner.au("grant", "proj", "rw")
    owner.au("grant", "hr", "r")
    for name, path, rights in (("reader", "proj/src", "r"), ("writer", "hr", "rw"), ("apart", "hr", "r")):
        owner.au("create", name)
        owner.au("grant", path, rights, "-a", name)
    assert owner.json("exposure")["shared"] == [
        {"path": f"{owner.home}/hr", "agent": "writer", "writers": ["writer"]},
        {"path": f"{owner.home}/proj/src", "agent": "reader", "writers": ["default"]},
    ]
