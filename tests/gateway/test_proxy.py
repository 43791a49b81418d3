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


def test_all_proxy_serves_where_no_other_is_named():
    settings = Settings({"ALL_PROXY": "http://all:1", "https_proxy": "http://secure:2"})
    assert [settings.choose("x.test", port).host for port in (80, 443)] == ["all", "secure"]


@pytest.mark.parametrize("bound", [b"\1" + bytes(6), b"\4" + bytes(18), b"\3\2me\0\0"])
def test_a_socks_proxy_gets_the_login_and_the_name_and_no_byte_is_lost(bound):
    through = Settings({"ALL_PROXY": "socks5h://me:p%40@proxy.test"}).choose("x.test", 443)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(b"\5\2" + b"\1\0" + b"\5\0\0" + bound + b"hello")
        assert proxy.open_tunnel(ours, through, "x.test", 443) == 200 and ours.recv(9) == b"hello"
        assert theirs.recv(99) == b"\5\2\0\2" + b"\1\2me\2p@" + b"\5\1\0\3\6x.test\1\xbb"
        theirs.sendall(b"\5\2\1\1")
        with pytest.raises(ValueError, match="refused the login"):
            proxy.open_tunnel(ours, through, "x.test", 443)
