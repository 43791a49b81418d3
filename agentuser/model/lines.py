"""Comparing texts line by line, in a time that their authors cannot blow up."""

import bisect
import difflib
from collections import Counter
from collections.abc import Iterator

Lines = list[bytes]
Edit = tuple[int, int, int, int]  # the lines from and to in the old text, and those that replace them

_CONTEXT = 3
_MAX_PAIRS = 250_000  # difflib's time grows at least as the product of its texts' lengths
_EFFORT = 20 * _MAX_PAIRS


def is_text(data: bytes) -> bool:
    return b"\0" not in data


def split(data: bytes) -> Lines:
    """A text's lines, each with its newline. No other character ends a line."""
    *whole, rest = data.split(b"\n")
    return [line + b"\n" for line in whole] + [rest] * bool(rest)


def edits(old: Lines, new: Lines) -> list[Edit]:
    """The ranges of lines that differ between two texts.

    Lines that occur once on each side divide the work. A stretch between them that is too large to compare
    counts as one edit.
    """
    found: list[Edit] = []
    start = other = 0
    effort = _EFFORT
    for end, other_end in [*_anchors(old, new), (len(old), len(new))]:
        after = end + 1, other_end + 1
        while start < end and other < other_end and old[start] == new[other]:
            start, other = start + 1, other + 1
        while start < end and other < other_end and old[end - 1] == new[other_end - 1]:
            end, other_end = end - 1, other_end - 1
        pairs = (end - start) * (other_end - other)
        if 1 < pairs <= min(_MAX_PAIRS, effort):
            effort -= pairs
            steps = difflib.SequenceMatcher(None, old[start:end], new[other:other_end]).get_opcodes()
            found += [
                (start + a, start + b, other + c, other + d) for tag, a, b, c, d in steps if tag != "equal"
            ]
        elif start < end or other < other_end:
            found.append((start, end, other, other_end))
        start, other = after
    return found


def hunks(old: Lines, new: Lines) -> Iterator[bytes]:
    """The lines of a unified diff, without its header."""
    groups: list[list[Edit]] = []
    for edit in edits(old, new):
        if groups and edit[0] - groups[-1][-1][1] <= 2 * _CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    for group in groups:
        lead, trail = min(_CONTEXT, group[0][0]), min(_CONTEXT, len(old) - group[-1][1])
        at, end = group[0][0] - lead, group[-1][1] + trail
        yield b"@@ -%s +%s @@\n" % (_span(at, end), _span(group[0][2] - lead, group[-1][3] + trail))
        for start, stop, other, other_stop in group:
            yield from _marked(b" ", old[at:start])
            yield from _marked(b"-", old[start:stop])
            yield from _marked(b"+", new[other:other_stop])
            at = stop
        yield from _marked(b" ", old[at:end])


def _anchors(old: Lines, new: Lines) -> list[tuple[int, int]]:
    """The longest run of lines that are unique on both sides, and in the same order."""
    in_old, in_new = Counter(old), Counter(new)
    places = {line: number for number, line in enumerate(new) if in_new[line] == 1 == in_old[line]}
    pairs = [(number, places[line]) for number, line in enumerate(old) if line in places]
    ends: list[int] = []  # for each length, the lowest place at which such a run ends
    lengths = []
    for _, place in pairs:
        lengths.append(length := bisect.bisect(ends, place))
        ends[length : length + 1] = [place]
    run, wanted = [], len(ends) - 1
    for pair, length in zip(reversed(pairs), reversed(lengths), strict=True):
        if length == wanted:
            run.append(pair)
            wanted -= 1
    return run[::-1]


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, lines: Lines) -> Iterator[bytes]:
    for line in lines:
        yield mark + line if line.endswith(b"\n") else mark + line + b"\n\\ No newline at end of file\n"
