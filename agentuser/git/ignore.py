"""Whether git's ignore files name a folder, as gitignore(5) describes them.

git itself is not asked: the files may be in a snapshot or a draft, and each launch would wait for it. Where a
pattern is beyond this reader, the folder counts as not ignored.
"""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase

MAX_SIZE = 256 << 10  # of one file

_UNREAD = ("\\", "[^", "[:")  # fnmatch and git read these differently
_MAX_PATTERN = 256


def literal(path: str) -> str:
    """The pattern that matches this path alone."""
    return "".join("\\" + char if char in "\\*?[ " else char for char in path)


def names_folder(sources: Iterable[tuple[str, bytes]]) -> bool:
    """Each source is the folder's path from where an ignore file applies, and that file. The later one wins.

    It is not enough that a folder above is ignored.
    """
    is_ignored = False
    for path, content in sources:
        for line in os.fsdecode(content).split("\n"):
            pattern = line.removesuffix("\r").rstrip(" ")
            if not pattern or pattern.startswith("#"):
                continue
            is_exception, pattern = pattern.startswith("!"), pattern.removeprefix("!").removesuffix("/")
            if len(pattern) > _MAX_PATTERN or any(sign in pattern for sign in _UNREAD):
                is_ignored = is_ignored and not is_exception
            elif _matches(pattern, path.split("/")):
                is_ignored = not is_exception
    return is_ignored


def _matches(pattern: str, names: list[str]) -> bool:
    *above, last = pattern.split("/")
    if not _matches_name(last, names[-1]):
        return False
    if not above:
        return True
    reached = {0}  # how many of the names the parts so far may stand for
    for part in above[1:] if above[0] == "" else above:
        if part == "**":
            reached = set(range(min(reached, default=len(names)), len(names)))
        else:
            reached = {at + 1 for at in reached if at < len(names) and _matches_name(part, names[at])}
    return any(at < len(names) for at in reached) if last == "**" else len(names) - 1 in reached


def _matches_name(pattern: str, name: str) -> bool:
    """Most patterns fail at their first or last letter, which saves compiling them."""
    may_match = pattern[:1] in ("*", "?", "[", name[:1]) and pattern[-1:] in ("*", "?", "]", name[-1:])
    return may_match and fnmatchcase(name, pattern)
