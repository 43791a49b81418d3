"""The ids that /etc/subuid and /etc/subgid let users act as, in namespaces of their own."""

from contextlib import suppress


def user_of(first: int, last: int) -> str:
    """Somebody who has an id in this range; empty if nobody has."""
    for path in ("/etc/subuid", "/etc/subgid"):
        with suppress(FileNotFoundError), open(path, errors="replace") as lines:
            for name, *numbers in (line.strip().split(":") for line in lines):
                if len(numbers) == 2 and all(map(str.isdecimal, numbers)):
                    start, count = map(int, numbers)
                    if start <= last and first < start + count:
                        return name
    return ""
