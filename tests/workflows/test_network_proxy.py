"""A corporate proxy as the gateway's upstream."""

import shutil
import sys

import pytest

from support import CHECKOUT, wait_for
from support.internet import CA, PAGE, PRIVATE, PROXIED_NAME, Internet
from support.probe import Probe
from support.toys import BANNER, ECHO

TINYPROXY = f"http://user:s3cret@{PRIVATE}:8888"
SQUID = f"http://{PRIVATE}:3128"
CURL = f"curl -fsS --cacert {CA}"
BOTH = f"{CURL} https://{PROXIED_NAME} http://{PROXIED_NAME} http://{PROXIED_NAME}"


@pytest.fixture(scope="module")
def net():
    with Internet() as net:
        for start in (net.nginx, net.toys, net.tinyproxy, net.squid):
            start()
        yield net


@pytest.mark.parametrize("proxy", [TINYPROXY, SQUID], ids=["tinyproxy", "squid"])
def test_the_callers_proxy_carries_a_session_that_knows_nothing_of_it(net, alice, proxy):
    assert alice.run(BOTH, "--net", PROXIED_NAME, check=False).stdout == ""
    script = f"{BOTH}; grep -sl {PRIVATE} /proc/*/environ; true"
    assert alice.run(script, "--net", PROXIED_NAME, env={"HTTPS_PROXY": proxy}).stdout == PAGE * 3
    assert "s3cret" not in alice.au("log", "--json").stdout


def test_an_upload_passes_a_proxy_that_does_not_tunnel_to_port_80(net, alice):
    url = f"http://{PROXIED_NAME}/upload/data"
    script = (
        f"cd /tmp; head -c 3000000 /dev/urandom > data; {CURL} -T - {url} < data && {CURL} {url} | cmp - data"
    )
    alice.run(script, "--net", PROXIED_NAME, env={"https_proxy": SQUID})
    assert (net.www / "upload/data").stat().st_size == 3_000_000


def test_any_protocol_passes_a_proxy_that_tunnels_it(net, alice):
    probe = Probe(alice, "--net", "*", env={"HTTPS_PROXY": TINYPROXY})
    assert probe.reaches(PROXIED_NAME, ECHO)
    assert probe(f"dial({PROXIED_NAME!r}, {BANNER}).recv(99)") == b"220 ready\n"


def test_a_proxy_is_no_way_round_the_grants(net, alice):
    probe = Probe(alice, "--net", "*", env={"HTTPS_PROXY": TINYPROXY})
    assert probe.reaches("example.test", ECHO)
    assert not probe.reaches("intranet.test", ECHO)
    assert probe(f"read_all(dial({PRIVATE!r}, 8888))") == "ConnectionResetError"


def test_no_proxy_goes_direct(net, alice):
    script = f"{CURL} https://direct.example.test https://other.test"
    variables = {"HTTPS_PROXY": SQUID, "NO_PROXY": "localhost,.example.test"}
    assert alice.run(script, "--net", "*", env=variables).stdout == PAGE * 2
    wait_for(lambda: "other.test:443" in net.read("squid/access.log"))
    assert "direct.example.test" not in net.read("squid/access.log")


def test_host_policys_proxy_wins_over_the_callers_settings(net, alice, host_policy):
    host_policy(f'proxy = "{TINYPROXY}"')
    variables = {"HTTPS_PROXY": f"http://{PRIVATE}:1", "NO_PROXY": "*"}
    assert alice.run(BOTH, "--net", PROXIED_NAME, env=variables).stdout == PAGE * 3


@pytest.mark.parametrize(
    ("proxy", "reason"),
    [
        (f"http://{PRIVATE}:8888", "the proxy answered 407"),
        (f"http://{PRIVATE}:1", f"the proxy {PRIVATE}:1: connection refused"),
        (f"socks5://{PRIVATE}:8888", "the proxy is not an http://HOST:PORT address"),
    ],
)
@pytest.mark.matrix
def test_a_proxy_that_fails_is_named_and_never_bypassed(net, alice, proxy, reason):
    result = alice.run(f"{CURL} https://example.test", "--net", "*", env={"HTTPS_PROXY": proxy}, check=False)
    assert result.stdout == ""
    assert f"the connection to example.test:443 failed: {reason}" in result.stderr


def test_the_gateway_works_from_code_in_a_closed_folder(net, root, tmp_path):
    """Plain HTTP through Squid needs a module that is otherwise imported after root is given up."""
    shutil.copytree(CHECKOUT / "agentuser", tmp_path / "agentuser")
    tmp_path.chmod(0o700)
    program = [sys.executable, "-c", "from agentuser.cli.main import main; raise SystemExit(main())"]
    words = ["run", "--net", PROXIED_NAME, "--", "sh", "-c", BOTH]
    assert root.call(*program, *words, cwd=tmp_path, env={"HTTPS_PROXY": SQUID}).stdout == PAGE * 3
