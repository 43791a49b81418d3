"""What the socket module leaves out."""

import errno
import socket
import sys

from agentuser.linux.libc import libc

SO_SNDBUFFORCE = 32
_SO_ORIGINAL_DST = 80  # and IP6T_SO_ORIGINAL_DST


def original_destination(sock: socket.socket) -> tuple[str, int]:
    """Where an accepted connection was going before it was redirected."""
    if sock.family == socket.AF_INET:
        raw = sock.getsockopt(socket.IPPROTO_IP, _SO_ORIGINAL_DST, 16)
        packed = raw[4:8]
    else:
        raw = sock.getsockopt(socket.IPPROTO_IPV6, _SO_ORIGINAL_DST, 28)
        packed = raw[8:24]
    return socket.inet_ntop(sock.family, packed), int.from_bytes(raw[2:4], "big")


def reset(sock: socket.socket) -> None:
    """End a TCP connection now: drop what is queued, send RST, and wake each thread that waits on it."""
    unspecified = bytes(16)
    if libc.connect(sock.fileno(), unspecified, len(unspecified)) < 0:
        # Linux 6.3 to 6.5 refuse that while a thread waits.
        try:
            reset_on_close(sock, True)
            sock.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass


def reset_on_close(sock: socket.socket, wanted: bool) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, wanted.to_bytes(4, sys.byteorder) + bytes(4))


def listen_on_loopback(port: int) -> list[socket.socket]:
    """Non-blocking TCP listeners on 127.0.0.1 and, where there is IPv6, on ::1."""
    listeners: list[socket.socket] = []
    for family, address in ((socket.AF_INET, b"127.0.0.1"), (socket.AF_INET6, b"::1")):
        try:
            listeners.append(socket.create_server((address, port), family=family, backlog=1024))
        except OSError as error:
            if not (listeners and error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)):
                for listener in listeners:
                    listener.close()
                raise
    for listener in listeners:
        listener.setblocking(False)
    return listeners
