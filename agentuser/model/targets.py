"""The ACL that an inode should have.

It follows from the inode's baseline, which is the ACL that it would have without any agent, and from the
rights that agents hold there.
"""

from collections.abc import Collection

from agentuser.model import acl
from agentuser.model.acl import Acl, Entries
from agentuser.model.rights import RWX, R, W, X


def entries(baseline: Acl, wants: Entries, is_folder: bool, movable: bool = False) -> dict[int, int]:
    """The agents' ACL entries for an inode. `wants` has each agent's rights there; 0 shuts that agent out.

    `movable` is for a file that the agents cannot write, but can rename.
    """
    result = {}
    for uid, rights in wants:
        right = (rights | X if is_folder and rights else rights) & baseline.user
        # The entry also marks each file that the agent could rename; see protect/protection.py.
        if right != baseline.other or ((is_folder or movable) and right) or rights & W:
            result[uid] = right
    return result


def access(baseline: Acl, wants: Entries, is_folder: bool, movable: bool = False) -> Acl:
    return acl.add(baseline, entries(baseline, wants, is_folder, movable))


def default(baseline: Acl | None, wants: Entries, owner: int, umask: int) -> Acl | None:
    """The default ACL for a folder. The kernel ignores the umask under one, so it has the umask built in."""
    named = {uid: rights | X for uid, rights in wants if rights & R}
    if not named:
        return baseline
    if any(rights & W for rights in named.values()):
        named[owner] = RWX  # for what the agent makes
    return acl.add(baseline or acl.inherit(None, umask, 0o777), named)


def strip_default(current: Acl | None, agents: Collection[int], owner: int) -> Acl | None:
    """A folder's default ACL without the agents. One that names only them and their owner goes whole."""
    if current is None:
        return None
    stripped = acl.strip(current, agents, owner)
    return stripped if stripped is current or stripped.mask is not None else None


def fits(current: Acl, target: Acl, wants: Entries, agents: Collection[int]) -> bool:
    """Whether writing `target` would change nothing that matters, as with most inherited ACLs."""
    needed = {uid for uid, _ in target.users if uid in agents}
    present = {uid for uid, _ in current.users if uid in agents}
    tolerated = needed | {uid for uid, rights in wants if rights}
    return needed <= present <= tolerated and all(current.allows(u) == target.allows(u) for u, _ in wants)


def holders(current: Acl, agents: Collection[int], right: int) -> frozenset[int]:
    """The agents whose own entry gives them `right` now."""
    return frozenset(
        uid for uid, rights in current.users if uid in agents and rights & current.group_bits & right
    )


def is_withheld(current: Acl, uid: int, owner: int, service: int) -> bool:
    """Whether a file of that uid is an agent's version of a protected one; see `protect/set_aside.py`."""
    return uid == owner and any(named == service for named, _ in current.users)


def withheld_mode(current: Acl, owner: int) -> int:
    """The mode that an agent's version of a protected file is to get back, before the umask.

    That mode is kept in the ACL's entry for the file's own owner, which the kernel ignores. In that entry, w
    means that the group and others had rights too.
    """
    noted = dict(current.users).get(owner, 0)
    return (R | W | noted & X) * (0o111 if noted & W else 0o100)


def usual(baseline: Acl, folder_default: Acl | None, umask: int) -> bool:
    """Whether a file made afresh in its folder would get the same permissions."""
    return baseline == acl.inherit(folder_default, umask, baseline.user * 0o111)


def is_widened(mode: int, baseline: Acl) -> bool:
    """Whether stat would show this mode for `baseline` under a writable grant, which widens the mask."""
    found = acl.from_mode(mode)
    masks = {baseline.group_bits | baseline.user & rights for rights in (R | W, RWX)} - {baseline.group_bits}
    return (found.user, found.other) == (baseline.user, baseline.other) and found.group in masks


def handed_back(
    made: Acl, replaced: Acl | None, folder_default: Acl | None, umask: int, is_folder: bool
) -> Acl:
    """The baseline for an inode that an agent made. Only its mode counts: named entries are dropped."""
    user = RWX if is_folder else made.user | R
    if replaced is None:
        return acl.inherit(folder_default, umask, user << 6 | made.mode & 0o077)._replace(user=user)

    def follow_x(bits: int) -> int:
        if user & X == replaced.user & X:
            return bits
        return bits | X if user & X and bits & R else bits & ~X

    result = replaced._replace(user=user, other=follow_x(replaced.other))
    return result.with_group_bits(follow_x(replaced.group_bits))


# What an agent's chmod makes of an inode of its owner's.


def asked_by_chmod(baseline: Acl, shown: Acl, mode: int) -> Acl:
    """The baseline that an agent's chmod meant.

    `chmod +x` starts from the mode that stat shows, whose group bits hold the agents' rights too.
    """
    asked = acl.from_mode(mode)
    current = shown._replace(user=asked.user, other=asked.other).with_group_bits(asked.group)
    return acl.carry_chmod(baseline, shown, current)


def allowed_by_chmod(baseline: Acl, asked: Acl, umask: int, is_folder: bool) -> Acl:
    """The baseline that an agent's chmod may give a file of the owner's.

    It is what the agent could get by replacing the file: others gain only what the umask allows, and the
    owner can still read it.
    """
    bits = acl.from_mode(asked.mode & (baseline.mode | ~umask))
    user = RWX if is_folder else asked.user | R
    return baseline._replace(user=user, other=bits.other).with_group_bits(bits.group)
