"""Plain HTTP through a proxy that tunnels only to port 443, as Squid does by default."""

import socket
from collections.abc import Callable

import h11

from agentuser.gateway.proxy import Proxy
from agentuser.model import hosts

_REPLACED = (b"host", b"connection", b"keep-alive", b"upgrade", b"proxy-authorization", b"proxy-connection")


def forward_request(
    client: socket.socket, upstream: socket.socket, proxy: Proxy, host: str, count: Callable[[int], None]
) -> None:
    """Pass on one request, addressed to `host`. The proxy never sees a byte as the agent framed it."""
    reader, writer = h11.Connection(h11.SERVER), h11.Connection(h11.CLIENT)
    authority = hosts.join(host, 80).removesuffix(":80").encode()
    try:
        while writer.our_state in (h11.IDLE, h11.SEND_BODY):
            event = reader.next_event()
            if event is h11.NEED_DATA:
                reader.receive_data(client.recv(1 << 16))
                continue
            if isinstance(event, h11.Request):
                event = _readdressed(event, authority, proxy)
            elif isinstance(event, h11.EndOfMessage):
                event = h11.EndOfMessage()
            elif not isinstance(event, h11.Data):
                raise ConnectionAbortedError
            data = writer.send(event) or b""
            upstream.sendall(data)
            count(len(data))
    except h11.ProtocolError:
        raise ValueError("the proxy carries only HTTP to port 80") from None


def _readdressed(request: h11.Request, authority: bytes, proxy: Proxy) -> h11.Request:
    names = {name for name, _ in request.headers}
    ambiguous = {b"content-length", b"transfer-encoding"} <= names
    if ambiguous or request.method == b"CONNECT" or not request.target.startswith(b"/"):
        raise h11.RemoteProtocolError("not a plain request")
    headers = [(name, value) for name, value in request.headers.raw_items() if name.lower() not in _REPLACED]
    headers += [(b"Proxy-Authorization", proxy.authorization)] if proxy.authorization else []
    headers = [(b"Host", authority), *headers, (b"Connection", b"close")]
    return h11.Request(method=request.method, target=b"http://" + authority + request.target, headers=headers)
