"""Links, addresses and routes of the calling thread's network namespace."""

import os
import socket
import struct

_LOOPBACK_IFINDEX = 1  # the index of `lo` in every namespace

_RTM_NEWLINK, _RTM_NEWADDR, RTM_GETADDR, _RTM_NEWROUTE = 16, 20, 22, 24
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_NLM_F_REQUEST, _NLM_F_ACK, NLM_F_DUMP, _NLM_F_CREATE = 0x001, 0x004, 0x300, 0x400
_IFF_UP, IFA_ADDRESS, IFA_LOCAL, _RTA_OIF = 1, 1, 2, 4
_RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST, _RTN_LOCAL, _RT_SCOPE_LINK = 254, 4, 1, 2, 253


def raise_loopback(address: str) -> None:
    """Bring `lo` up, with one more IPv4 address."""
    ask(_RTM_NEWLINK, _NLM_F_ACK, struct.pack("BxHiII", 0, 0, _LOOPBACK_IFINDEX, _IFF_UP, _IFF_UP))
    header = struct.pack("BBBBI", socket.AF_INET, 32, 0, 0, _LOOPBACK_IFINDEX)
    ask(_RTM_NEWADDR, _NLM_F_ACK | _NLM_F_CREATE, header + _attribute(IFA_LOCAL, socket.inet_aton(address)))


def route_all_to_loopback(family: int) -> None:
    # IPv6 turns any route through `lo` that is not a local one into a rejection.
    scope, kind = (_RT_SCOPE_LINK, _RTN_UNICAST) if family == socket.AF_INET else (0, _RTN_LOCAL)
    header = struct.pack("8BI", family, 0, 0, 0, _RT_TABLE_MAIN, _RTPROT_STATIC, scope, kind, 0)
    through = _attribute(_RTA_OIF, struct.pack("I", _LOOPBACK_IFINDEX))
    ask(_RTM_NEWROUTE, _NLM_F_ACK | _NLM_F_CREATE, header + through)


def _attribute(kind: int, value: bytes) -> bytes:
    return struct.pack("HH", 4 + len(value), kind) + value


def ask(kind: int, flags: int, body: bytes) -> list[bytes]:
    replies: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.send(struct.pack("IHHII", 16 + len(body), kind, _NLM_F_REQUEST | flags, 1, 0) + body)
        while True:
            data, offset = link.recv(1 << 16), 0
            while offset < len(data):
                size, reply_kind = struct.unpack_from("IH", data, offset)
                if reply_kind in (_NLMSG_ERROR, _NLMSG_DONE):
                    if code := -struct.unpack_from("i", data, offset + 16)[0]:
                        raise OSError(code, os.strerror(code), "netlink")
                    return replies
                replies.append(data[offset + 16 : offset + size])
                offset += size + 3 & ~3
