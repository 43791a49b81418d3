import json
import signal

import psutil
import pytest

from support import internet, wait_for, world
from support.api_servers import CLIENT_SECRET, LAST
from support.remote import HOST, ISSUERS, Shell, curl, remote_fixture  # noqa: F401

USE = curl("/resource", base=f"https://{ISSUERS}")


@pytest.fixture(autouse=True)
def well_behaved(remote):
    remote.behave()


def add(user, issuer, value, *options, client="app", url=f"https://{ISSUERS}/token"):
    options = ("--issuer", issuer, "--token-url", url, "--client-id", client, *options)
    return user.json("secret", "add", "api", "--host", ISSUERS, "--env", "KEY", *options, input=value)


def sign_in(remote):
    return json.loads(remote.ask("/sign-in", {}))["refresh_token"]


@pytest.mark.parametrize(("client", "options"), [("app", []), ("poster", ["--client-auth", "post"])])
def test_client_credentials_give_a_working_token(remote, alice, client, options):
    add(alice, "oauth-client", CLIENT_SECRET, "--scope", "read", "--scope", "write", *options, client=client)
    assert alice.run(USE, "--token", "api").stdout == "ok 200"
    assert remote.records("grants")[-1]["form"]["scope"] == "read write"
    add(alice, "oauth-client", "wrong-secret", *options, client=client)
    assert "invalid_client" in alice.run(USE, "--token", "api", check=False).stderr


def test_an_access_token_is_replaced_before_it_expires(remote, alice):
    remote.behave(lifetime=5)
    add(alice, "oauth-client", CLIENT_SECRET)
    shell, before = Shell(alice, "--token", "api"), len(remote.records("uses"))

    def tokens_used():
        assert shell(USE) == "ok 200"
        return {use["token"] for use in remote.records("uses")[before:]}

    wait_for(lambda: len(tokens_used()) >= 3)


def test_a_rotating_refresh_token_survives_agents_that_refresh_at_once(remote, alice):
    remote.behave(lifetime=4)
    value = json.dumps({"refresh_token": sign_in(remote), "client_secret": CLIENT_SECRET})
    add(alice, "oauth-refresh", value)
    before, shells = len(remote.records("grants")), []
    for name in ("one", "two", "three"):
        alice.au("create", name)
        shells.append(Shell(alice, "-a", name, "--token", "api"))
    started = len(remote.records("grants"))
    wait_for(lambda: len(remote.records("grants")) >= started + 2)
    assert not add(alice, "oauth-refresh", value)["changed"]  # as a playbook would, with the used-up token
    remote.behave()
    for shell in shells:
        wait_for(lambda shell=shell: shell(USE) == "ok 200")
    assert {grant["status"] for grant in remote.records("grants")[before:]} == {200}


@pytest.mark.parametrize("how", ["killed", "late"])
def test_a_refresh_token_that_arrives_after_its_command_is_gone_is_kept(remote, alice, how):
    first, gate, before = sign_in(remote), remote.gate(), len(remote.records("grants"))
    add(alice, "oauth-refresh", first, "--timeout", "4s" if how == "late" else "1m", client="public")
    remote.behave(gate=str(gate))
    issuing = alice.start("token", "issue", "api")
    wait_for(lambda: len(remote.records("grants")) > before)
    if how == "killed":
        front = psutil.Process(issuing.pid)
        for process in (*front.children(), front):  # the monitor too
            process.send_signal(signal.SIGKILL)
    else:
        assert "no answer within 4s" in issuing.communicate()[1]
    gate.touch()
    alice.au("token", "issue", "api", "--renew")
    assert alice.run(USE).stdout == "ok 200"
    assert remote.records("grants")[-1]["form"]["refresh_token"] != first


def test_a_new_refresh_token_waits_for_a_state_file_that_cannot_take_it(remote, alice):
    first = sign_in(remote)
    add(alice, "oauth-refresh", first, "--timeout", "3s", client="public")
    with world.state_of(alice) as state:
        state.execute("CREATE TRIGGER full BEFORE UPDATE ON secrets BEGIN SELECT RAISE(FAIL, 'full'); END")
        try:
            assert alice.au("token", "issue", "api", check=False).returncode == 1
        finally:
            state.execute("DROP TRIGGER full")
        wait_for(lambda: state.execute("SELECT rotated FROM secrets").fetchone()[0])
    assert alice.run(USE, "--token", "api").stdout == "ok 200"


def test_a_new_refresh_token_is_kept_even_if_the_rest_is_nonsense(remote, alice):
    add(alice, "oauth-refresh", "used-up", client="public")
    assert "sign in again" in alice.au("token", "issue", "api", check=False).stderr
    remote.behave(reply={"refresh_token": sign_in(remote)})
    assert alice.au("token", "issue", "api", check=False).returncode == 1
    remote.behave()
    assert alice.run(USE, "--token", "api").stdout == "ok 200"


@pytest.mark.parametrize(
    ("behaviour", "said"),
    [
        ({"reply": "<html>"}, "did not answer with an access token"),
        ({"reply": {"access_token": ["x"]}}, "did not answer with an access token"),
        ({"reply": {"access_token": "a\r\nX: y"}}, "did not answer with an access token"),
        ({"reply": {"access_token": "abcd", "expires_in": "soon"}}, "did not answer with an access token"),
        ({"reply": {"access_token": "abcd", "expires_in": 0}}, "already expired"),
        ({"reply": {"error": f"bad {CLIENT_SECRET}"}, "status": 400}, "answered 400 (bad ***)"),
        ({"reply": {"error": "a", "error_description": f"no {CLIENT_SECRET}"}, "status": 400}, "(a: no ***)"),
        ({"reply": "", "status": 503}, "answered 503"),
        ({"reply": "", "status": 307, "headers": {"Location": "https://other.test/"}}, "answered 307"),
    ],
)
@pytest.mark.matrix
def test_nonsense_gives_a_clear_error_and_no_token(remote, alice, behaviour, said):
    add(alice, "oauth-client", CLIENT_SECRET)
    remote.behave(**behaviour)
    result = alice.au("token", "issue", "api", check=False)
    assert result.returncode == 1 and "the issuer of 'api' failed" in result.stderr and said in result.stderr
    assert alice.json("token", "list")["tokens"] == []


@pytest.mark.parametrize(("port", "said"), [(9, "Connection refused"), (LAST, "self-signed")])
def test_a_server_that_is_down_or_untrusted_is_named(remote, alice, port, said):
    add(alice, "oauth-client", CLIENT_SECRET, url=f"https://{HOST}:{port}/token")
    assert f"cannot reach {HOST}:{port}: {said}" in alice.au("token", "issue", "api", check=False).stderr


def test_an_access_token_is_not_kept_once_no_token_needs_it(remote, alice):
    def stored():
        with world.state_of(alice) as state:
            return state.execute("SELECT count(*) FROM credentials").fetchone()[0]

    add(alice, "oauth-client", CLIENT_SECRET)
    alice.au("token", "issue", "api")
    assert stored() == 1
    alice.au("token", "revoke", "api")
    assert stored() == 0


def test_the_issuer_and_the_swap_go_through_host_policys_proxy(remote, alice, host_policy):
    remote.tinyproxy()
    far = ISSUERS.replace(HOST, internet.PROXIED_NAME)
    add(alice, "oauth-client", CLIENT_SECRET, "--host", far, url=f"https://{far}/token")
    assert "cannot reach" in alice.au("token", "issue", "api", check=False).stderr
    host_policy(f'proxy = "http://user:s3cret@{internet.PRIVATE}:8888"')
    assert alice.run(USE.replace(ISSUERS, far), "--token", "api").stdout == "ok 200"
