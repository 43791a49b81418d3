"""Links, addresses and routes of the calling thread's network namespace."""

import ctypes
import os
import socket

from agentuser.linux.libc import S32, U8, U16, U32

_LOOPBACK_IFINDEX = 1  # the index of `lo` in every namespace

_RTM_NEWLINK, _RTM_NEWADDR, RTM_GETADDR, _RTM_NEWROUTE = 16, 20, 22, 24
_NLMSG_ERROR, _NLMSG_DONE = 2, 3
_NLM_F_REQUEST, _NLM_F_ACK, NLM_F_DUMP, _NLM_F_CREATE = 0x001, 0x004, 0x300, 0x400
_IFF_UP, IFA_ADDRESS, IFA_LOCAL, _RTA_OIF = 1, 1, 2, 4
_RT_TABLE_MAIN, _RTPROT_STATIC, _RTN_UNICAST, _RTN_LOCAL, _RT_SCOPE_LINK = 254, 4, 1, 2, 253


class _NlMsgHdr(ctypes.Structure):
    """struct nlmsghdr"""

    _fields_ = (
        ("nlmsg_len", U32),
        ("nlmsg_type", U16),
        ("nlmsg_flags", U16),
        ("nlmsg_seq", U32),
        ("nlmsg_pid", U32),
    )


class _IfInfoMsg(ctypes.Structure):
    """struct ifinfomsg"""

    _fields_ = (
        ("ifi_family", U8),
        ("ifi_type", U16),
        ("ifi_index", S32),
        ("ifi_flags", U32),
        ("ifi_change", U32),
    )


class IfAddrMsg(ctypes.Structure):
    """struct ifaddrmsg"""

    _fields_ = (
        ("ifa_family", U8),
        ("ifa_prefixlen", U8),
        ("ifa_flags", U8),
        ("ifa_scope", U8),
        ("ifa_index", U32),
    )


class _RtMsg(ctypes.Structure):
    """struct rtmsg"""

    _fields_ = (
        ("rtm_family", U8),
        ("rtm_dst_len", U8),
        ("rtm_src_len", U8),
        ("rtm_tos", U8),
        ("rtm_table", U8),
        ("rtm_protocol", U8),
        ("rtm_scope", U8),
        ("rtm_type", U8),
        ("rtm_flags", U32),
    )


class RtAttr(ctypes.Structure):
    """struct rtattr, which its value follows."""

    _fields_ = (("rta_len", U16), ("rta_type", U16))


def raise_loopback(address: str) -> None:
    """Bring `lo` up, with one more IPv4 address."""
    link = _IfInfoMsg(ifi_index=_LOOPBACK_IFINDEX, ifi_flags=_IFF_UP, ifi_change=_IFF_UP)
    ask(_RTM_NEWLINK, _NLM_F_ACK, bytes(link))
    header = bytes(IfAddrMsg(ifa_family=socket.AF_INET, ifa_prefixlen=32, ifa_index=_LOOPBACK_IFINDEX))
    ask(_RTM_NEWADDR, _NLM_F_ACK | _NLM_F_CREATE, header + _attribute(IFA_LOCAL, socket.inet_aton(address)))


def route_all_to_loopback(family: int) -> None:
    # IPv6 turns any route through `lo` that is not a local one into a rejection.
    scope, kind = (_RT_SCOPE_LINK, _RTN_UNICAST) if family == socket.AF_INET else (0, _RTN_LOCAL)
    route = _RtMsg(
        rtm_family=family,
        rtm_table=_RT_TABLE_MAIN,
        rtm_protocol=_RTPROT_STATIC,
        rtm_scope=scope,
        rtm_type=kind,
    )
    through = _attribute(_RTA_OIF, bytes(U32(_LOOPBACK_IFINDEX)))
    ask(_RTM_NEWROUTE, _NLM_F_ACK | _NLM_F_CREATE, bytes(route) + through)


def _attribute(kind: int, value: bytes) -> bytes:
    return bytes(RtAttr(ctypes.sizeof(RtAttr) + len(value), kind)) + value


def aligned(size: int) -> int:
    """Each message and attribute starts at a multiple of four bytes."""
    return (size + 3) & ~3


def ask(kind: int, flags: int, body: bytes) -> list[bytes]:
    """Send one request to the kernel, and return the bodies of its replies."""
    replies: list[bytes] = []
    header_size = ctypes.sizeof(_NlMsgHdr)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        link.send(bytes(_NlMsgHdr(header_size + len(body), kind, _NLM_F_REQUEST | flags, nlmsg_seq=1)) + body)
        while True:
            data, offset = link.recv(1 << 16), 0
            while offset < len(data):
                header = _NlMsgHdr.from_buffer_copy(data, offset)
                reply = data[offset + header_size : offset + header.nlmsg_len]
                if header.nlmsg_type in (_NLMSG_ERROR, _NLMSG_DONE):
                    if code := -S32.from_buffer_copy(reply).value:
                        raise OSError(code, os.strerror(code), "netlink")
                    return replies
                replies.append(reply)
                offset += aligned(header.nlmsg_len)
