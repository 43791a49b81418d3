"""What the socket module leaves out, for the gateway's connections."""

import ctypes
import socket
import sys

from agentuser.linux import netlink
from agentuser.linux.libc import libc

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


def subnets() -> list[tuple[bytes, int]]:
    """Each interface's addresses, packed, with their prefix lengths."""
    found = []
    for reply in netlink.ask(netlink.RTM_GETADDR, netlink.NLM_F_DUMP, bytes(netlink.IfAddrMsg())):
        address = netlink.IfAddrMsg.from_buffer_copy(reply)
        offset = ctypes.sizeof(address)
        while offset < len(reply) and address.ifa_family in (socket.AF_INET, socket.AF_INET6):
            attribute = netlink.RtAttr.from_buffer_copy(reply, offset)
            if attribute.rta_type in (netlink.IFA_ADDRESS, netlink.IFA_LOCAL):
                packed = reply[offset + ctypes.sizeof(attribute) : offset + attribute.rta_len]
                found.append((packed, address.ifa_prefixlen))
            offset += netlink.aligned(attribute.rta_len)
    return found
