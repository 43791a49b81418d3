"""How long an agent, grant, net grant or token lasts under host policy."""

from agentuser.errors import Error
from agentuser.model import units
from agentuser.model.policy import Policy


def allowed(policy: Policy, kind: str, ttl: int | None) -> int | None:
    """The lifetime that was asked for or, if none was, the longest that host policy allows."""
    longest: int = getattr(policy, f"max_{kind}_ttl")
    if ttl is not None and not 0 < ttl <= (longest or units.LONGEST):
        limit = units.show_duration(longest or units.LONGEST)
        raise Error(f"host policy allows a lifetime of at most {limit} here", f"use --ttl {limit} or less")
    return ttl or longest or None
