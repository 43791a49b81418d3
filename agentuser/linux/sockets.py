"""Listening on loopback, and asking who is at the other end of a Unix socket."""

import ctypes
import errno
import socket

from agentuser.linux.libc import S32, U32

SO_SNDBUFFORCE = 32


class _Ucred(ctypes.Structure):
    """struct ucred"""

    _fields_ = (("pid", S32), ("uid", U32), ("gid", U32))


def peer_uid(sock: socket.socket) -> int:
    """The effective uid with which the other end was made."""
    raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, ctypes.sizeof(_Ucred))
    return int(_Ucred.from_buffer_copy(raw).uid)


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
