"""IP addresses and ranges, and which of them are not the public internet.

`ipaddress` is too slow to import on the launch path, and what it calls global changes between releases.
"""

from collections.abc import Sequence
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import NamedTuple


class Range(NamedTuple):
    """A CIDR block, or with the longest prefix one address."""

    bits: int  # 32 or 128
    first: int
    prefix: int

    @property
    def single(self) -> bool:
        return self.prefix == self.bits

    @property
    def text(self) -> str:
        family = AF_INET if self.bits == 32 else AF_INET6
        address = inet_ntop(family, self.first.to_bytes(self.bits // 8, "big"))
        return address if self.single else f"{address}/{self.prefix}"

    def contains(self, other: "Range") -> bool:
        same_start = not (self.first ^ other.first) >> (self.bits - self.prefix)
        return self.bits == other.bits and self.prefix <= other.prefix and same_start


def from_bytes(packed: bytes, prefix: int) -> Range:
    bits, value = len(packed) * 8, int.from_bytes(packed, "big")
    if bits == 128 and value >> 32 == 0xFFFF and prefix >= 96:  # IPv4, written as IPv6
        bits, value, prefix = 32, value & 0xFFFFFFFF, prefix - 96
    return Range(bits, value >> (bits - prefix) << (bits - prefix), prefix)


def parse(text: str) -> Range | None:
    """None for anything but an address or a CIDR block. Host bits are dropped."""
    address, slash, length = text.partition("/")
    try:
        packed = inet_pton(AF_INET6 if ":" in address else AF_INET, address)
    except (OSError, ValueError):
        return None
    if not slash:
        return from_bytes(packed, len(packed) * 8)
    if length.isascii() and length.isdigit() and len(length) <= 3 and int(length) <= len(packed) * 8:
        return from_bytes(packed, int(length))
    return None


def _ranges(text: str) -> list[Range]:
    return [block for word in text.split() if (block := parse(word))]


# Stand-ins must look public, since many programs refuse a name that leads anywhere else, as Gemini CLI's
# web_fetch does. They never leave a session, and these belong to a network that serves nothing to the public.
STAND_INS, _NAT64, _SIX_TO_FOUR, _GLOBAL_V6 = _ranges("29.254.0.0/15 64:ff9b::/96 2002::/16 2000::/3")

_KINDS = {
    "loopback": _ranges("127.0.0.0/8 ::1"),
    # Clouds keep their metadata services here. Azure has one more, at an address that looks public.
    "link-local": _ranges("169.254.0.0/16 168.63.129.16 fe80::/10"),
    "private": _ranges("10.0.0.0/8 172.16.0.0/12 192.168.0.0/16 100.64.0.0/10 fc00::/7 fec0::/10"),
    "reserved": [STAND_INS, *_ranges("0.0.0.0/8 192.0.0.0/24 198.18.0.0/15 224.0.0.0/3 2001::/32 ::")],
}


def unwrapped(address: Range) -> Range:
    """The IPv4 address that a NAT64 or 6to4 address leads to; any other address itself."""
    if address.single and _NAT64.contains(address):
        return Range(32, address.first & 0xFFFFFFFF, 32)
    if address.single and _SIX_TO_FOUR.contains(address):
        return Range(32, address.first >> 80 & 0xFFFFFFFF, 32)
    return address


def kind(block: Range, subnets: Sequence[Range] = ()) -> str:
    """What sort of addresses a block has: loopback, link-local, private, reserved, on-link or else public.

    On-link means inside one of the host's own `subnets`. That matters since an IPv6 home network has public
    addresses.
    """
    block = unwrapped(block)
    for name, blocks in _KINDS.items():
        if any(known.contains(block) for known in blocks):
            return name
    unassigned = block.bits == 128 and not (_GLOBAL_V6.contains(block) or block.contains(_GLOBAL_V6))
    on_link = any(subnet.contains(block) for subnet in subnets)
    return "reserved" if unassigned else "on-link" if on_link else "public"


def is_loopback(block: Range) -> bool:
    """Unlike `kind`, false for an address that a NAT64 or 6to4 router would turn into a loopback one."""
    return any(known.contains(block) for known in _KINDS["loopback"])
