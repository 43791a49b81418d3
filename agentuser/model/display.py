"""Sizes, times and counts, as people read them."""

import time

from agentuser.model.units import PREFIXES, SECONDS


def show_size(size: float) -> str:
    unit = "B"
    for prefix in PREFIXES:
        if size < 1024:
            break
        size, unit = size / 1024, prefix + "iB"
    return f"{size:.1f}".removesuffix(".0") + " " + unit


def show_duration(seconds: float) -> str:
    left, text = max(round(seconds), 0), ""
    for unit in "dhms":
        count, left = divmod(left, SECONDS[unit])
        text += f"{count}{unit}" if count else ""
    return text or "0s"


def timestamp(moment: float | None) -> str | None:
    """The form that times have in JSON: RFC 3339, in UTC."""
    return None if moment is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
