import pytest

from support import wait_for
from support.remote import ISSUERS, Shell, curl, remote_fixture  # noqa: F401

USE = curl("/resource", base=f"https://{ISSUERS}")


@pytest.fixture(autouse=True)
def well_behaved(remote):
    remote.behave()


def add(remote, user, app="1234", account="acme", key="app.pem", **how):
    options = f"""--issuer github-app --app-id {app} --api-url https://{ISSUERS} --host {ISSUERS} --env KEY
        --repo {account}/web --repo {account}/docs --permission contents=write --permission issues=read"""
    return user.au("secret", "add", "gh", *options.split(), input=remote.read(key), **how)


def works(remote, token=None):
    return remote.ask("/resource", token=token or remote.records("installation")[-1]["token"]) == "ok"


def test_a_token_is_narrowed_to_repositories_and_permissions(remote, alice):
    add(remote, alice)
    assert alice.run(USE, "--token", "gh").stdout == "ok 200"
    asked = remote.records("installation")[-1]
    assert asked["repositories"] == ["docs", "web"]
    assert asked["permissions"] == {"contents": "write", "issues": "read"}


@pytest.mark.parametrize("ending", ["token revoke gh", "secret remove gh", "destroy default"])
@pytest.mark.matrix
def test_it_is_revoked_at_github_when_the_owner_ends_it(remote, alice, ending):
    add(remote, alice)
    alice.au("token", "issue", "gh")
    assert works(remote)
    alice.au(*ending.split())
    assert not works(remote)


def test_it_is_revoked_when_its_run_ends_and_another_agents_is_not(remote, alice):
    add(remote, alice)
    alice.au("create", "other")
    other, shell = Shell(alice, "-a", "other", "--token", "gh"), Shell(alice, "--token", "gh")
    assert works(remote)
    shell.close()
    assert not works(remote) and other(USE) == "ok 200"


def test_it_is_revoked_when_it_expires_in_a_running_session(remote, alice):
    add(remote, alice)
    Shell(alice)
    alice.au("token", "issue", "gh")
    assert works(remote)
    alice.au("token", "issue", "gh", "--ttl", "2s")
    wait_for(lambda: not works(remote))


def test_a_long_run_gets_new_ones(remote, alice):
    remote.behave(lifetime=6)
    add(remote, alice)
    shell = Shell(alice, "--token", "gh")
    first = remote.records("installation")[-1]["token"]
    remote.behave()
    wait_for(lambda: not works(remote, first))
    assert shell(USE) == "ok 200"


def test_a_revoke_holds_even_if_github_is_down(remote, alice):
    add(remote, alice)
    alice.au("token", "issue", "gh")
    shell = Shell(alice)
    remote.behave(reply="", status=503)
    said = alice.au("token", "revoke", "gh").stderr
    assert "was revoked" in shell(USE)
    assert "not revoked at its source" in said + shell.close()


def test_mistakes_are_named(remote, alice):
    assert "not an RSA private key" in add(remote, alice, key="app.pub", check=False).stderr
    for mistake, said in (({"app": "99"}, "--app-id"), ({"account": "nobody"}, "install the app")):
        add(remote, alice, **mistake)
        assert said in alice.au("token", "issue", "gh", check=False).stderr
    remote.behave(reply={"id": 42, "token": "ghs_x", "expires_at": "tomorrow"})
    assert "did not answer with a token" in alice.au("token", "issue", "gh", check=False).stderr
