from hypothesis import given
from hypothesis import strategies as st

from agentuser.model import lines

TEXTS = st.lists(st.sampled_from([b"%d\n" % number for number in range(12)]), max_size=30)


@given(TEXTS, TEXTS)
def test_the_edits_turn_one_text_into_the_other(old, new):
    result = list(old)
    for start, end, other, other_end in reversed(lines.edits(old, new)):
        result[start:end] = new[other:other_end]
    assert result == new


@given(TEXTS, TEXTS)
def test_a_change_by_one_side_or_the_same_by_both_is_taken(old, new):
    old, new = b"".join(old), b"".join(new)
    assert lines.merge(old, old, new) == lines.merge(old, new, old) == lines.merge(old, new, new) == new


def test_changes_to_the_same_or_neighbouring_lines_conflict():
    assert lines.merge(b"a\nb\nc\n", b"A\nb\nc\n", b"a\nb\nC\n") == b"A\nb\nC\n"
    assert lines.merge(b"a\nb\nc\n", b"A\nb\nc\n", b"a\nB\nc\n") is None
    assert lines.merge(b"a\n", b"a\nb\n", b"a\nc\n") is None


def test_a_large_text_without_a_unique_line_is_one_edit():
    assert lines.edits([b"a", b"b"] * 50_000, [b"b", b"a"] * 50_000) == [(0, 100_000, 0, 100_000)]
