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


def test_a_large_text_without_a_unique_line_is_one_edit():
    assert lines.edits([b"a", b"b"] * 50_000, [b"b", b"a"] * 50_000) == [(0, 100_000, 0, 100_000)]
