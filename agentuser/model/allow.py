"""Rules such as `GET /repos/me/*`, which narrow a token."""

import re
from collections.abc import Sequence

from agentuser.errors import usage

MAX_RULES = 100
MAX_PATH = 8192

_EXAMPLE = "for example: --allow 'GET /repos/me/*'"
_ESCAPE = re.compile("%([0-9A-Fa-f]{2})")
_UNRESERVED = re.compile("[A-Za-z0-9._~-]")
_PATH = re.compile(r"/(?:[!$&'()*+,;=:@/\[\]{}|^\"<>`A-Za-z0-9._~-]|%[0-9A-Fa-f]{2})*")
# Also as servers read it that decode twice, split at a backslash, or drop ';' and what follows.
_SLASH = r"(?:/|%(?:25)*(?:2F|5C))"
_DOT_SEGMENT = re.compile(
    rf"{_SLASH}(?:\.|%(?:25)+2E){{1,2}}(?:$|{_SLASH}|;|%(?:25)*(?:3B|3F|23|20|0.))", re.I
)
# Servers disagree on whether these separate two segments or end the path. The last are overlong UTF-8.
_UNSURE = re.compile(r"//|;|%(?:25)*(?:2F|5C|3B|3F|23|0.|C0|C1)", re.I)


def parse(texts: Sequence[str]) -> list[str]:
    """The rules in the one form in which they are stored and compared."""
    if len(texts) > MAX_RULES:
        raise usage(f"a token takes at most {MAX_RULES} rules", "use '*' to match many paths with one rule")
    return sorted({rule for text in texts for rule in _parse(text)})


def _parse(text: str) -> list[str]:
    words = text.split()
    if len(words) != 2 or not re.fullmatch(r"\*|[A-Za-z-]{1,30}(,[A-Za-z-]{1,30}){0,15}", words[0]):
        raise usage(f"'{text[:80]}' is not 'METHOD /path'", _EXAMPLE)
    if "?" in words[1]:
        raise usage(
            f"'{text[:80]}' has a query, but a rule matches only the path", "leave out the part from '?' on"
        )
    path = "/*" if words[1] == "*" else words[1]
    path = re.sub(r"[^\x00-\x7f]+", lambda run: "%" + run[0].encode(errors="replace").hex("%"), path)
    if (pattern := normal(path)) is None:
        raise usage(f"'{words[1][:80]}' is not a plain path that starts with /", _EXAMPLE)
    return [f"{method} {pattern}" for method in words[0].upper().split(",")]


def normal(path: str) -> str | None:
    """The path with needless escapes undone, or None if servers could take it for another path."""
    if len(path) > MAX_PATH or not _PATH.fullmatch(path):
        return None
    path = _ESCAPE.sub(_unescape, path)
    return None if _DOT_SEGMENT.search(path) else path


def _unescape(match: re.Match[str]) -> str:
    char = chr(int(match[1], 16))
    return char if _UNRESERVED.match(char) else match[0].upper()


def refusal(rules: Sequence[str], method: str, path: str) -> str:
    """Why a token with these rules cannot make the request, or nothing if it can.

    A token without rules may use any path that is not ambiguous.
    """
    clear = normal(path)
    if clear is None:
        return "the path is ambiguous: it has a dot segment, a backslash or a broken escape"
    if not rules:
        return ""
    patterns = [pattern for verb, pattern in map(str.split, rules) if verb in ("*", method)]
    matching = [pattern for pattern in patterns if _matches(pattern, clear)]
    if not matching:
        return f"the token does not allow {method} {path[:200]}"
    # An encoded slash passes only where a rule spells it out, as GitLab's and npm's paths need.
    if not any(_UNSURE.findall(pattern) == _UNSURE.findall(clear) for pattern in matching):
        return "the path is ambiguous: it has an encoded or doubled separator, or a ';'"
    return ""


def _matches(pattern: str, path: str) -> bool:
    """`*` stands for any text, slashes too. Takes linear time, whatever the path."""
    first, *rest = pattern.split("*")
    if not rest:
        return path == first
    position, end = len(first), len(path) - len(rest[-1])
    if position > end or not path.startswith(first) or not path.endswith(rest[-1]):
        return False
    for piece in rest[:-1]:
        position = path.find(piece, position, end)
        if position < 0:
            return False
        position += len(piece)
    return True


def folders(rules: Sequence[str]) -> list[str]:
    """The folders that the rules' paths are sure to start with; for git, the repositories."""
    starts = {rule.split()[1].partition("*")[0].rpartition("/")[0].removesuffix("/info") for rule in rules}
    return sorted(starts - {""})
