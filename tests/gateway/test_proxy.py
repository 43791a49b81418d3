import socket

import pytest

from agentuser.gateway import proxied_http, proxy
from agentuser.gateway.proxy import Proxy, Settings

PROXY = Proxy("proxy.test", 3128, b"")


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("a.test", "a.test x.a.test", "xa.test"),
        (" .A.test , ,bad entry!", "a.test x.a.test", "b.test"),
        ("a.test:443,b.test:22", "a.test", "b.test"),
        ("10.0.0.0/8,2001:db8::1", "10.1.1.1 2001:db8::1", "11.1.1.1"),
        ("*", "a.test 10.1.1.1", ""),
    ],
)
def test_no_proxy_is_read_as_other_tools_read_it(no_proxy, direct, proxied):
    settings = Settings({"HTTPS_PROXY": "proxy.test:3128", "NO_PROXY": no_proxy})
    assert all(settings.choose(host, 443) is None for host in direct.split())
    assert all(settings.choose(host, 443) == PROXY for host in proxied.split())


def test_port_80_prefers_http_proxy_and_lower_case_wins():
    settings = Settings(
        {"https_proxy": "http://a:1/", "HTTPS_PROXY": "b:2", "HTTP_PROXY": "http://me:p%40ss@c"}
    )
    assert settings.choose("x.test", 22) == Proxy("a", 1, b"")
    assert settings.choose("x.test", 80) == Proxy("c", 80, b"Basic bWU6cEBzcw==")


@pytest.mark.parametrize("url", ["socks5://me:hunter2@a:1", "http://me:hunter2/@a", "http://", "http://[x"])
def test_an_unusable_proxy_is_not_bypassed_and_its_password_is_not_shown(url):
    with pytest.raises(ValueError) as refusal:
        Settings({"https_proxy": url}).choose("x.test", 443)
    assert "hunter2" not in str(refusal.value)


def test_a_tunnel_keeps_what_the_server_says_first():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"HTTP/1.0 200 OK\r\nVia: x\r\n\r\nSSH-2.0")
        assert proxy.open_tunnel(ours, PROXY, "2001:db8::1", 22) == 200
        assert ours.recv(99) == b"SSH-2.0"
        assert theirs.recv(999).startswith(b"CONNECT [2001:db8::1]:22 HTTP/1.1\r\n")


def forwarded(request):
    (agent, client), (upstream, far) = socket.socketpair(), socket.socketpair()
    with agent, client, upstream, far:
        agent.sendall(request)
        agent.close()
        proxied_http.forward_request(client, upstream, PROXY, "good.test", lambda _: None)
        return far.recv(9999)


def test_a_proxy_gets_one_request_and_only_for_the_granted_host():
    first = b"POST /x HTTP/1.1\r\nHost: evil.test\r\nContent-Length: 2\r\n\r\nhi"
    sent = forwarded(first + b"GET http://evil.test/ HTTP/1.1\r\nHost: evil.test\r\n\r\n")
    assert sent.startswith(b"POST http://good.test/x HTTP/1.1\r\nHost: good.test\r\n")
    assert sent.endswith(b"\r\n\r\nhi")
    assert b"evil" not in sent


@pytest.mark.parametrize(
    "start",
    [
        b"GET http://evil.test/ HTTP/1.1",
        b"GET @evil.test/ HTTP/1.1",
        b"CONNECT evil.test:443 HTTP/1.1",
        b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked",
        b"SSH-2.0-OpenSSH",
    ],
)
def test_a_request_that_could_lead_a_proxy_elsewhere_is_refused(start):
    with pytest.raises(ValueError, match="only HTTP"):
        forwarded(start + b"\r\nHost: good.test\r\n\r\n")
