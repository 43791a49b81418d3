"""An HTTP proxy between the gateway and the outside."""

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
    authorization: bytes


class Settings:
    """The usual variables, read as curl reads them: lower case wins."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        def get(name: str) -> str:
            return (variables.get(name) or variables.get(name.upper()) or "").strip()

        self._secure = get("https_proxy")
        self._plain = get("http_proxy") or self._secure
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
        if not name or not name.isascii() or parts.scheme != "http":
            raise ValueError("the proxy is not an http://HOST:PORT address")
        login = b":".join(unquote_to_bytes(part or "") for part in (parts.username, parts.password))
        basic = b"Basic " + binascii.b2a_base64(login, newline=False)
        return Proxy(name, number, b"" if parts.username is None else basic)


def open_tunnel(sock: socket.socket, proxy: Proxy, host: str, port: int) -> int:
    """The proxy's status code. Nothing after its header is read: the server may be the first to speak."""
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


def _excepts(entry: str, host: str, port: int) -> bool:
    """A name in NO_PROXY stands for its subdomains too, with or without a leading dot."""
    try:
        rule = hosts.parse_pattern(entry)
    except Error:
        return False
    name = rule.host.removeprefix("*.")
    under = not addresses.parse(host) and f".{host}".endswith(f".{name}")
    return rule.port in (0, port) and (under or rule.matches(host))
