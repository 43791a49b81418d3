"""Durations, sizes, times and counts, as people type and read them."""

import re
import time

from agentuser.errors import usage

Duration = str | float

LONGEST = 3650 * 86400

SECONDS = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
PREFIXES = "KMGT"


def parse_duration(given: Duration) -> int:
    """In whole seconds, rounded up."""
    return -int(-parse_seconds(given) // 1)


def parse_seconds(text: Duration) -> float:
    """From a number, or from forms such as 90s, 15m, 1h30m and 7d."""
    if not isinstance(text, str):
        if type(text) is bool or not isinstance(text, int | float) or not 0 < text <= LONGEST:
            raise usage(f"{text!r:.60} is not a duration", "give more than 0 seconds, and at most ten years")
        return text
    compact = "".join(text.lower().split())
    if len(compact) > 40 or not re.fullmatch(r"([0-9]+[wdhms])+", compact):
        raise usage(f"'{text[:60]}' is not a duration", "write it like 90s, 15m, 1h30m or 7d")
    seconds = sum(int(count) * SECONDS[unit] for count, unit in re.findall(r"([0-9]+)(.)", compact))
    if not 0 < seconds <= LONGEST:
        raise usage(f"the duration '{text}' is out of range", "use between 1s and 3650d")
    return seconds


def parse_size(text: str) -> int:
    """Bytes, from forms such as 512M, 1.5GB and 2GiB. All prefixes are powers of 1024."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) ?(?:([KMGT])I?)?B?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** (PREFIXES.find(match[2] or "-") + 1)) if match else 0
    if not 0 < size < 1 << 60:
        raise usage(f"'{text[:60]}' is not a size", "write it like 512M or 4G")
    return size


def parse_memory(text: str) -> int:
    """A size in which a session could run. A bare 2048 is bytes, and was surely meant as 2048M."""
    if (size := parse_size(text)) < 1 << 20:
        raise usage(
            f"'{text[:60]}' is {size:,} bytes, in which nothing can run", "add a unit, as in 2048M or 2G"
        )
    return size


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
