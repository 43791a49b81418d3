"""Which differences between what an agent has and what a policy file gives it only take access away."""

from typing import Any

from agentuser.model import names, units
from agentuser.model.fleet import DENY, PATH, AgentPlan, Settings


def takes_away(held: AgentPlan, wanted: AgentPlan, kind: str, key: Any) -> bool:
    """Whether making one entry match leaves the agent with less, even if no other entry is touched."""
    before, after = held.entries[kind].get(key), wanted.entries[kind].get(key)
    if kind == DENY:
        return before is None and after is not None
    if kind != PATH:
        return before is not None and (after is None or is_less(after, before))
    if after is not None:
        if before is None and key not in held.entries[DENY]:
            before = _around(held, key)
        return before is not None and is_less(after, before)
    # Without its own grant, a path falls under the one around it, which can be wider.
    stays, comes = _around(held, key), _around(wanted, key)
    if before is None or comes is None:
        return before is not None
    return stays is not None and _is_within(stays, before) and _is_within(comes, before)


def is_less(new: Settings, old: Settings) -> bool:
    """Whether the settings of an agent or an entry are narrower in one way, and wider in none."""
    return _is_within(new, old) and not _is_within(old, new)


def _around(plan: AgentPlan, path: str) -> Settings | None:
    """The grant that a path lies in. None if there is none, or if a deny comes between."""
    tops = (top for top in (*plan.entries[PATH], *plan.entries[DENY]) if top != path)
    return plan.entries[PATH].get(max((top for top in tops if names.inside(path, top)), key=len, default=""))


def _is_within(new: Settings, old: Settings) -> bool:
    return all(_gives_no_more(key, new.get(key), old.get(key)) for key in {*new, *old} - {"no_inherit"})


def _gives_no_more(key: str, new: Any, old: Any) -> bool:
    if key in ("rights", "unprotect", "profiles"):
        return set(new or ()) <= set(old or ())
    if key == "allow":  # without it, a token allows every request
        return not old or bool(new and set(new) <= set(old))
    if key == "ttl":
        return not old or bool(new and units.parse_duration(new) <= units.parse_duration(old))
    if key == "sensitive":
        return bool(new) >= bool(old)
    return bool(new) <= bool(old)
