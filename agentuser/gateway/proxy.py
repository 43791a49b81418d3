"""A proxy between the gateway and the outside: HTTP, or SOCKS5 where ALL_PROXY names one."""

import binascii
import socket
from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote_to_bytes, urlsplit

from agentuser.errors import Error
from agentuser.model import addresses, hosts

_MAX_REPLY = 1 << 15


class Proxy(NamedTuple):
    host: str
    port: int
    authorization: bytes  # as its protocol sends it
    is_socks: bool = False


class Settings:
    """The usual variables, read as curl reads them: lower case wins."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        def get(name: str) -> str:
            return (variables.get(name) or variables.get(name.upper()) or "").strip()

        self._any = get("all_proxy")
        self._secure = get("https_proxy") or self._any
        self._plain = get("http_proxy") or self._any or self._secure
        self._exceptions = get("no_proxy").replace(",", " ").split()

    def choose(self, host: str, port: int) -> Proxy | None:
        """Raises ValueError for a proxy that cannot be used: going round it is not ours to decide."""
        url = self._plain if port == 80 else self._secure
        if not url or any(_excepts(entry, host, port) for entry in self._exceptions):
            return None
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            name, number = parts.hostname, parts.port or 80
        except ValueError:  # its text may hold the password
            name = None
        schemes = ("http", "socks5", "socks5h") if url == self._any else ("http",)
        if not name or not name.isascii() or parts.scheme not in schemes:
            raise ValueError("the proxy is not an http://HOST:PORT address")
        login = [unquote_to_bytes(part or "") for part in (parts.username, parts.password)]
        if parts.scheme != "http":
            counted = b"".join(map(_counted, login))
            return Proxy(name, parts.port or 1080, b"" if parts.username is None else counted, True)
        basic = b"Basic " + binascii.b2a_base64(b":".join(login), newline=False)
        return Proxy(name, number, b"" if parts.username is None else basic)


def open_tunnel(sock: socket.socket, proxy: Proxy, host: str, port: int) -> int:
    """The proxy's status code. Nothing after its header is read: the server may be the first to speak."""
    if proxy.is_socks:
        return _open_socks(sock, proxy, host, port)
    target = hosts.join(host, port).encode()
    login = b"Proxy-Authorization: " + proxy.authorization + b"\r\n" if proxy.authorization else b""
    sock.sendall(b"CONNECT %s HTTP/1.1\r\nHost: %s\r\n%s\r\n" % (target, target, login))
    reply = bytearray()
    while not reply.endswith((b"\r\n\r\n", b"\n\n")) and len(reply) < _MAX_REPLY and (byte := sock.recv(1)):
        reply += byte
    words = reply.split(maxsplit=2)
    whole = reply.startswith(b"HTTP/1.") and reply.endswith(b"\n") and len(words) > 1
    if not (whole and len(words[1]) == 3 and words[1].isdigit()):
        raise ValueError("the proxy's answer is not HTTP")
    return int(words[1])


def _open_socks(sock: socket.socket, proxy: Proxy, host: str, port: int) -> int:
    """RFC 1928, with the login of RFC 1929."""

    def ask(request: bytes, size: int) -> bytes:
        sock.sendall(request)
        reply = b""
        while len(reply) < size:
            if not (more := sock.recv(size - len(reply))):
                raise ValueError("the proxy's answer is not SOCKS5")
            reply += more
        return reply

    method = ask(b"\5\2\0\2" if proxy.authorization else b"\5\1\0", 2)
    if method != b"\5\0" and (method != b"\5\2" or ask(b"\1" + proxy.authorization, 2)[1]):
        raise ValueError("the SOCKS5 proxy refused the login")
    if address := addresses.parse(host):
        target = (b"\1" if address.bits == 32 else b"\4") + address.first.to_bytes(address.bits // 8, "big")
    else:
        target = b"\3" + _counted(host.encode())
    _, failure, _, kind, first = ask(b"\5\1\0" + target + port.to_bytes(2, "big"), 5)
    if failure:
        raise ValueError(f"the SOCKS5 proxy answered with error {failure}")
    ask(b"", {1: 3, 4: 15}.get(kind, first) + 2)  # the rest of its own address
    return 200


def _counted(text: bytes) -> bytes:
    return bytes([len(text[:255])]) + text[:255]


def _excepts(entry: str, host: str, port: int) -> bool:
    """A name in NO_PROXY stands for its subdomains too, with or without a leading dot."""
    try:
        rule = hosts.parse_pattern(entry)
    except Error:
        return False
    name = rule.host.removeprefix("*.")
    under = not addresses.parse(host) and f".{host}".endswith(f".{name}")
    return rule.port in (0, port) and (under or rule.matches(host))
