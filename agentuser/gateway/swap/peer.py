"""One side of a swapped connection: HTTP on a socket that never blocks, with or without TLS."""

import encodings.idna  # noqa: F401  (ssl imports it late, when Python's own files may be out of reach)
import functools
import os
import select
import socket
import ssl
import time
from contextlib import suppress

import h11

from agentuser.gateway.swap.authority import Authority
from agentuser.linux import descriptors

CHUNK = 1 << 16
MAX_HEAD = 1 << 16

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_LINGER = 5
_END = "-----END CERTIFICATE-----"


class Peer:
    def __init__(self, sock: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        sock.setblocking(False)
        self.sock = sock
        self.http = h11.Connection(role, MAX_HEAD)
        self.out = bytearray()
        self.at_end = False  # it has finished sending
        self.shut = False  # it is sent no more

    @property
    def full(self) -> bool:
        return len(self.out) >= CHUNK

    def read(self) -> bytes | None:
        """None when nothing has arrived."""
        try:
            data = self.sock.recv(CHUNK)
        except _WOULD_BLOCK:
            return None
        self.at_end = not data
        return data

    def event(self) -> h11.Event | None:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if (data := self.read()) is None:
                return None
            self.http.receive_data(data)
        return event if isinstance(event, h11.Event) else None

    def put(self, event: h11.Event) -> None:
        self.out += self.http.send(event) or b""

    def flush(self) -> int:
        """Send what the socket takes now; the number of bytes."""
        if self.shut:
            self.out.clear()
        try:
            size = self.sock.send(self.out) if self.out else 0
        except _WOULD_BLOCK:
            return 0
        del self.out[:size]
        return size

    def half_close(self) -> None:
        if not (self.shut or self.out):
            self.shut = True
            socket.socket.shutdown(self.sock, socket.SHUT_WR)  # SSLSocket's own would stop decrypting

    def part(self) -> None:
        """Send the rest, and read on for a while: closing on unread data would reset away our last reply."""
        deadline = time.monotonic() + _LINGER
        try:
            self.sock.settimeout(_LINGER)
            self.sock.sendall(self.out)
            self.sock.setblocking(False)
            if isinstance(self.sock, ssl.SSLSocket):
                try:
                    self.sock.unwrap()
                except (OSError, ValueError):
                    pass
            self.sock.shutdown(socket.SHUT_WR)
            while (left := deadline - time.monotonic()) > 0 and wait({self: select.POLLIN}, left):
                if not self.sock.recv(CHUNK):
                    break
        except OSError:
            pass


def wait(interests: dict[Peer, int], seconds: float | None) -> dict[int, int]:
    """The events of each descriptor that has any."""
    poll = select.poll()
    for peer, events in interests.items():
        poll.register(peer.sock, events | (select.POLLOUT if peer.out else 0))
    return dict(poll.poll(None if seconds is None else seconds * 1000))


@functools.lru_cache(maxsize=64)
def server_context(authority: Authority, *names: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    context.sni_callback = lambda sock, name, _: setattr(sock, "asked_for", name)
    with open(os.memfd_create("identity"), "wb", buffering=0) as memory:  # ssl loads keys only from files
        memory.write(authority.server_identity(*names))
        context.load_cert_chain(descriptors.link_to(memory.fileno()))
    return context


@functools.cache
def client_context(owners_roots: str) -> ssl.SSLContext:
    """Trusts the host's roots and the owner's, and none of the session's."""
    context = ssl.create_default_context()
    for certificate in owners_roots.split(_END)[:-1]:
        with suppress(ssl.SSLError, TypeError):  # one that is damaged must not cost the others
            context.load_verify_locations(cadata=certificate + _END)
    context.set_alpn_protocols(["http/1.1"])
    return context
