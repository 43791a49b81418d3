"""What an agent's chmod makes of an inode of its owner's."""

from agentuser.model import acl
from agentuser.model.acl import Acl
from agentuser.model.rights import RWX, R


def asked_by_chmod(baseline: Acl, shown: Acl, mode: int) -> Acl:
    """`chmod +x` starts from the mode that stat shows, whose group bits hold the agents' rights too."""
    asked = acl.from_mode(mode)
    current = shown._replace(user=asked.user, other=asked.other).with_group_bits(asked.group)
    return acl.carry_chmod(baseline, shown, current)


def allowed(baseline: Acl, asked: Acl, umask: int, is_folder: bool) -> Acl:
    """As replacing it would leave it: others gain only what the umask allows, and the owner can read it."""
    bits = acl.from_mode(asked.mode & (baseline.mode | ~umask))
    user = RWX if is_folder else asked.user | R
    return baseline._replace(user=user, other=bits.other).with_group_bits(bits.group)
