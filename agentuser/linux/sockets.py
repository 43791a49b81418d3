"""Listening on loopback."""

import errno
import socket

SO_SNDBUFFORCE = 32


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
