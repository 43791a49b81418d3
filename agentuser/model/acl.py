"""POSIX ACLs as values: their bytes, what they allow, and adding and removing entries."""

import struct
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from agentuser.model.rights import RWX, R

ACCESS = "system.posix_acl_access"
DEFAULT = "system.posix_acl_default"

_USER_OBJ, _USER, _GROUP_OBJ, _GROUP, _MASK, _OTHER = 1, 2, 4, 8, 16, 32
_HEADER = struct.pack("<I", 2)
_NO_ID = 0xFFFFFFFF

Entries = tuple[tuple[int, int], ...]  # (id, rights)


class Acl(NamedTuple):
    user: int
    group: int
    other: int
    mask: int | None = None  # None for a plain mode
    users: Entries = ()
    groups: Entries = ()

    @property
    def group_bits(self) -> int:
        """What stat shows, and chmod sets, in the group's place."""
        return self.group if self.mask is None else self.mask

    @property
    def mode(self) -> int:
        return self.user << 6 | self.group_bits << 3 | self.other

    def with_group_bits(self, bits: int) -> "Acl":
        return self._replace(group=bits) if self.mask is None else self._replace(mask=bits)

    def allows(self, uid: int) -> int:
        """The rights of a user who neither owns the inode nor is in any of its groups."""
        if self.mask:  # under an empty mask the kernel skips the ACL altogether
            for named, rights in self.users:
                if named == uid:
                    return rights & self.mask
        return self.other


def from_mode(mode: int) -> Acl:
    return Acl(mode >> 6 & 7, mode >> 3 & 7, mode & 7)


def decode(raw: bytes) -> Acl:
    """Raises ValueError for anything that the kernel would not have stored."""
    if raw[:4] != _HEADER or len(raw) % 8 != 4:
        raise ValueError("not a POSIX ACL")
    single: dict[int, int] = {}
    named: dict[int, list[tuple[int, int]]] = {_USER: [], _GROUP: []}
    for tag, rights, qualifier in struct.iter_unpack("<HHI", raw[4:]):
        if rights > RWX or tag in single or tag not in (_USER_OBJ, _USER, _GROUP_OBJ, _GROUP, _MASK, _OTHER):
            raise ValueError("not a POSIX ACL")
        if tag in named:
            named[tag].append((qualifier, rights))
        else:
            single[tag] = rights
    if not {_USER_OBJ, _GROUP_OBJ, _OTHER} <= single.keys() or (any(named.values()) and _MASK not in single):
        raise ValueError("not a POSIX ACL")
    users, groups = tuple(named[_USER]), tuple(named[_GROUP])
    return Acl(single[_USER_OBJ], single[_GROUP_OBJ], single[_OTHER], single.get(_MASK), users, groups)


def encode(acl: Acl) -> bytes:
    """The bytes of the ACL's attribute.

    Writing those of a plain mode as an access ACL sets the mode and removes the attribute in one step.
    """
    entries = [(_USER_OBJ, acl.user, _NO_ID), *((_USER, rights, uid) for uid, rights in acl.users)]
    entries += [(_GROUP_OBJ, acl.group, _NO_ID), *((_GROUP, rights, gid) for gid, rights in acl.groups)]
    if acl.mask is not None:
        entries.append((_MASK, acl.mask, _NO_ID))
    entries.append((_OTHER, acl.other, _NO_ID))
    return _HEADER + b"".join(struct.pack("<HHI", *entry) for entry in entries)


def add(baseline: Acl, entries: Mapping[int, int]) -> Acl:
    """Add named users. Whatever the mask gains is taken from the other entries, so nobody else gains."""
    if not entries:
        return baseline
    # An entry with no rights needs a mask that is not empty, or the kernel would not read it.
    mask = baseline.group_bits | _union(entries.values()) or (R if baseline.other else 0)
    keep = RWX & ~(mask & ~baseline.group_bits)
    users = {uid: rights & keep for uid, rights in baseline.users} | dict(entries)
    groups = tuple((gid, rights & keep) for gid, rights in baseline.groups)
    return Acl(
        baseline.user, baseline.group & keep, baseline.other, mask, tuple(sorted(users.items())), groups
    )


def strip(current: Acl, agents: Collection[int], owner: int) -> Acl:
    """Guess the ACL from before any grant: remove the agents' entries, and the owner's that came with them.

    A chmod since `add` shows in the mask. Bits that it cleared are cleared for the group, and bits that no
    entry accounts for were set by it.
    """
    if current.mask is None or not any(uid in agents for uid, _ in current.users):
        return current
    users = tuple(entry for entry in current.users if entry[0] not in agents and entry[0] != owner)
    theirs = current.group | _union(rights for _, rights in users + current.groups)
    written = theirs | _union(rights for _, rights in current.users) or (R if current.other else 0)
    bits = current.mask & (theirs | ~written)
    if current.mask != written:
        bits |= current.mask & current.other  # 600, granted, then chmod 644 must not end as 604
    if users or current.groups:
        return current._replace(users=users, mask=bits)
    return Acl(current.user, bits, current.other)


def same_entries(one: Acl, other: Acl) -> bool:
    """Whether two ACLs differ by no more than a chmod."""
    return (one.group, one.users, one.groups) == (other.group, other.users, other.groups)


def carry_chmod(baseline: Acl, written: Acl, current: Acl) -> Acl:
    """Apply to the baseline (the ACL without agents) the chmod that turned `written` into `current`."""
    bits = current.group_bits & (baseline.group_bits | ~written.group_bits)
    if (current.group_bits, current.other) != (written.group_bits, written.other):
        bits |= current.group_bits & current.other
    return baseline._replace(user=current.user, other=current.other).with_group_bits(bits)


def inherit(default: Acl | None, umask: int, mode: int) -> Acl:
    """What the kernel gives an inode that is created with `mode` in a folder with that default ACL."""
    if default is None:
        return from_mode(mode & ~(umask & 0o077))
    asked = from_mode(mode)
    inherited = default._replace(user=default.user & asked.user, other=default.other & asked.other)
    return inherited.with_group_bits(default.group_bits & asked.group)


def _union(many: Iterable[int]) -> int:
    total = 0
    for rights in many:
        total |= rights
    return total
