"""The swap, from inside a session, against servers on the test internet."""

import base64
import json
import shlex
import sys

import pytest

from support import api_servers, internet, wait_for
from support.remote import API, HOST, Shell, add_secret, curl, remote_fixture  # noqa: F401

RAW = """
import os, socket, ssl, sys
sock = socket.create_connection(("api.example.test", 443))
sock = ssl.create_default_context().wrap_socket(sock, server_hostname=sys.argv[2])
sock.sendall(sys.argv[1].replace("|", "\\r\\n").replace("KEY", os.environ["KEY"]).encode())
print(sock.makefile().read())
"""
HEAD = f"Host: {HOST}|Authorization: Bearer KEY|Connection: close"


def python(script, *arguments):
    return shlex.join(["python3", "-c", script, *arguments])


def raw(request, name=HOST):
    return python(RAW, request, name)


@pytest.fixture(scope="module")
def user(installed, remote):
    """One account and one session serve the tests that change nothing."""
    user = installed.add_user("alice")
    yield user
    user.end_processes()
    user.au("destroy", "default")


@pytest.fixture(scope="module")
def secret(user):
    others = [f"--host={HOST}:{port}" for port in (api_servers.WEBSOCKET, api_servers.LAST, 9)]
    return add_secret(user, "api", *others, "--host=intranet.test", f"--host={internet.WEB}:443")


@pytest.fixture(scope="module")
def shell(user, secret):
    return Shell(user, "--token", "api")


def test_the_server_gets_the_secret_and_the_agent_only_a_stand_in(remote, shell, secret):
    assert shell(curl("/x")) == "ok\n 200"
    assert remote.last() == f"Bearer {secret}"
    assert shell('echo "$KEY"') == shell("cat $AGENTUSER_TOKENS/api") != secret


def test_only_the_credential_header_is_swapped(remote, shell, secret):
    token = shell('echo "$KEY"')
    assert shell(curl(f"/x?key={token}", '-H "X-Other: $KEY" -d "$KEY"')) == "ok\n 200"
    assert remote.records()[-1]["path"] == f"/x?key={token}"
    assert remote.last("x-other") == remote.records("bodies")[-1]["body"] == token


def test_the_clients_scheme_is_kept_as_gh_and_git_need(remote, shell, secret):
    shell(curl("/x", '-H "Authorization: token $KEY"', token=None))
    assert remote.last() == f"token {secret}"
    shell(curl("/x", '-u "me:$KEY"', token=None))
    assert base64.b64decode(remote.last().split()[1]).decode() == f"me:{secret}"


@pytest.mark.parametrize(
    "client",
    [
        python(
            "import os, urllib.request as u\n"
            f"u.urlopen(u.Request('{API}/x', headers={{'Authorization': 'Bearer ' + os.environ['KEY']}}))"
        ),
        python(
            "import os; from pip._vendor import requests\n"
            f"requests.get('{API}/x', headers={{'Authorization': 'Bearer ' + os.environ['KEY']}})"
        ),
        f"""node --no-warnings -e 'fetch("{API}/x", {{headers: {{authorization: "Bearer '$KEY'"}}}})'""",
        "env -i KEY=$KEY " + curl("/x", "-o /dev/null -w ''"),
        curl("/x", "-o /dev/null -w ''", base=f"https://{internet.WEB}"),
    ],
    ids=["urllib", "requests", "node", "the system's roots", "an address"],
)
def test_real_clients_trust_the_gateway_with_no_set_up(remote, shell, secret, client):
    before = len(remote.records())
    assert shell(client) == ""
    assert len(remote.records()) == before + 1 and remote.last() == f"Bearer {secret}"


def test_the_ca_is_trusted_inside_the_session_only(user, shell):
    certificate = shell("cat $NODE_EXTRA_CA_CERTS")
    assert "CERTIFICATE" in certificate and "PRIVATE" not in shell("cat $SSL_CERT_FILE")
    assert certificate in shell("cat /etc/ssl/certs/ca-certificates.crt")
    assert certificate not in user.sh("cat /etc/ssl/certs/ca-certificates.crt").stdout


@pytest.mark.parametrize(
    ("command", "status", "reason"),
    [
        (curl("/x", token=None), 401, "$AGENTUSER_TOKENS/api"),
        (curl("/x", token="a-key-of-the-agents-own"), 401, "$AGENTUSER_TOKENS/api"),
        (curl("/x", token="${KEY}0"), 401, "not valid"),
        (curl("/x", '-H "Authorization: Bearer other"'), 403, "more than one"),
        (curl("/x", "-H 'Host: other.test'"), 403, "Host header"),
        (curl("/x", f"-H 'Host: {HOST}:8443'"), 403, "Host header"),
        (curl("/a/../x", "--path-as-is"), 403, "ambiguous"),
        (curl("/a/%2e%2e%2fx"), 403, "ambiguous"),
        (curl("/x", "-X TRACE"), 403, "TRACE"),
        (curl("/x", "--request-target https://other.test/x"), 403, "must be a path"),
        (curl("/x", base=f"http://{HOST}"), 403, "plain HTTP"),
        (curl("/x", base="https://intranet.test"), 403, "--local"),
        (curl("/x", base=f"{API}:{api_servers.LAST}"), 502, "certificate was rejected"),
        (curl("/x", base=f"{API}:9"), 502, "connection refused"),
    ],
)
def test_a_refused_request_gets_one_line_and_a_record_and_goes_nowhere(
    remote, user, shell, command, status, reason
):
    assert shell(curl("/allowed")) == "ok\n 200"
    line, code = shell(command).split("\n")
    assert int(code) == status and reason in line
    assert remote.records()[-1]["path"] == "/allowed"
    wait_for(lambda: line.removeprefix("agentuser: ") in user.au("log").stdout)


@pytest.mark.parametrize(
    "request_text",
    [
        f"POST /x HTTP/1.1|{HEAD}|Content-Length: 5|Transfer-Encoding: chunked||0||",
        f"POST /x HTTP/1.1|{HEAD}|Content-Length: 1|Content-Length: 2||ab",
        f"POST /x HTTP/1.1|{HEAD}|Transfer-Encoding: gzip, chunked||0||",
        f"POST /x HTTP/1.0|{HEAD}|Transfer-Encoding: chunked||0||",
        f"POST /x HTTP/1.1|{HEAD}|Content-Length : 1||a",
        f"POST /x HTTP/1.1|{HEAD}|Transfer-Encoding: chunked||zz||",
        f"GET /x HTTP/1.1|{HEAD}|Host: other.test||",
        f"GET /x HTTP/1.1|{HEAD}|X: {'a' * 100_000}",
        f"CONNECT other.test:443 HTTP/1.1|{HEAD}||",
    ],
    ids=lambda text: text.replace(HEAD, "")[:70],
)
def test_ambiguous_framing_is_refused(remote, shell, request_text):
    assert shell(raw(f"POST /allowed HTTP/1.1|{HEAD}|Transfer-Encoding: chunked||0||")).startswith(
        "HTTP/1.1 200"
    )
    assert shell(raw(request_text)).startswith("HTTP/1.1 403")
    assert remote.records()[-1]["path"] == "/allowed"


def test_the_tls_server_name_must_be_the_granted_host(remote, shell):
    command = curl(
        "/x", f"-k -H 'Host: {HOST}' --connect-to other.test:443:{HOST}:443", base="https://other.test"
    )
    assert "TLS server name" in shell(command)
    assert shell(command.replace("other.test", HOST)) == "ok\n 200"


def test_every_request_on_a_kept_connection_is_checked(remote, shell):
    first = f"GET /first HTTP/1.1|Host: {HOST}|Authorization: Bearer KEY||"
    reply = shell(raw(f"{first}{first}GET /second HTTP/1.1|Host: {HOST}||"))
    assert [line.split()[1] for line in reply.splitlines() if line.startswith("HTTP/")] == [
        "200",
        "200",
        "401",
    ]
    one, two = remote.records()[-2:]
    assert one["path"] == two["path"] == "/first" and one["peer"] == two["peer"]


def test_a_server_that_closes_an_idle_connection_is_dialled_again(shell):
    assert shell(curl("/bye", f"{API}/bye")) == "bye\n 200bye\n 200"


@pytest.mark.parametrize("path", ["/echo", "/split", "/gzip"])
@pytest.mark.parametrize("how", ['-H "Authorization: Bearer $KEY"', '-u "me:$KEY"'], ids=["bearer", "basic"])
def test_an_echo_of_the_secret_is_masked(remote, shell, secret, path, how):
    reply = shell(curl(path, "-i --compressed", how, token=None) + " | tr -d '\\0'")
    scheme, real = remote.last().split()
    assert reply.endswith(" 200") and f"{scheme} {'*' * len(real.rstrip('='))}" in reply
    assert real[:12] not in reply and real[-12:] not in reply


@pytest.mark.parametrize("path", ["/brotli", "/garbage"])
def test_a_reply_that_cannot_be_checked_is_withheld(user, shell, secret, path):
    reply = shell(curl(path))
    assert reply.endswith(" 502") and secret not in reply and secret[::-1] not in reply
    wait_for(lambda: f"GET {path}" in user.au("log").stdout)
    assert secret not in user.au("log").stdout


def test_a_reply_without_a_body_passes_whatever_its_coding(shell):
    assert shell(curl("/unchanged")).endswith("304") and shell(curl("/brotli", "-I")).endswith(" 200")


@pytest.mark.parametrize("first", ["data:+one%0A%0A", "no+line+end"])
def test_a_stream_passes_unbuffered(remote, shell, first):
    gate = remote.gate()
    shell(curl(f"/events?gate={gate}&first={first}", "-N") + " >/tmp/events & true")
    wait_for(lambda: shell("cat /tmp/events") in ("data: one", "no line end"))
    gate.touch()
    assert shell("wait; cat /tmp/events; rm /tmp/events").endswith("data: two\n\n 200")


def test_the_server_learns_that_a_streams_reader_has_gone(remote, shell):
    gate = remote.gate()
    shell(curl(f"/abandoned?gate={gate}", "-N") + " >/tmp/gone & true")
    wait_for(lambda: shell("cat /tmp/gone") == "one")
    assert not gate.exists()
    shell("kill $!; wait")
    wait_for(gate.exists)


@pytest.mark.parametrize("upload", ["-T /tmp/big", "-T - </tmp/big"], ids=["with a length", "chunked"])
def test_large_bodies_pass_whole_in_both_directions(shell, upload):
    digest = shell("head -c 40M /dev/urandom >/tmp/big; sha256sum </tmp/big").split()[0]
    assert shell(curl("/digest", upload)) == f"{digest} 200"
    assert shell(curl("/mirror", upload, "-w ''") + " | sha256sum").split()[0] == digest


def test_a_reply_that_comes_before_the_upload_ends_is_delivered(shell):
    assert shell("head -c 20M /dev/zero | " + curl("/early", "-H Expect: -T -")) == "too large\n 413"


def test_a_reply_that_is_cut_short_does_not_look_whole(shell):
    assert shell(curl("/old") + "; echo :$?") == "until the end\n 200:0"
    assert not shell(curl("/short") + "; echo :$?").endswith(":0")


def test_head_and_http_1_0_work(shell):
    assert "Content-Length: 3" in shell(curl("/x", "-I"))
    assert shell(curl("/x", "--http1.0 --no-alpn")) == "ok\n 200"


def test_websockets_pass_and_other_upgrades_do_not(remote, user, shell, secret):
    user.sh(f"mkdir lib; cp -r {sys.modules['websockets'].__path__[0]} lib")
    user.au("grant", "lib", "r")
    script = f"""
import asyncio, os, sys
sys.path.append("{user.home}/lib")
# The sync client uses one TLS socket from two threads, which can hang when a session ticket comes.
from websockets.asyncio.client import connect
async def main():
    url = "wss://{HOST}:{api_servers.WEBSOCKET}/ws"
    headers = {{"Authorization": "Bearer " + os.environ["KEY"]}}
    async with connect(url, additional_headers=headers, max_size=None, open_timeout=120) as ws:
        print(await ws.recv())
        for message in ("r", os.urandom(3 << 20)):
            await ws.send(message)
            print(await ws.recv() == message)
asyncio.run(main())
"""
    assert shell(python(script)).splitlines() == ["Bearer " + "*" * len(secret), "True", "True"]
    assert remote.last() == f"Bearer {secret}"
    seen = json.loads(shell(curl("/echo", "-w '' -H 'Upgrade: h2c' -H 'Connection: Upgrade'")))
    assert "upgrade" not in seen
