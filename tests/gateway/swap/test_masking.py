import base64
import json
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentuser.gateway.swap.masking import Mask, forms

SECRET = b"sk/abab+cd"
PIECES = [SECRET, SECRET[:4], SECRET[4:], b"s", b"\n", b"*", b"xyz"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map(b"".join), st.data())
def test_a_stream_is_masked_alike_however_it_is_cut_or_paused(text, data):
    mask, out, rest = Mask(forms(SECRET)), b"", text
    while rest:
        size = data.draw(st.integers(1, 25))
        out += mask.feed(rest[:size]) + (mask.pause() if data.draw(st.booleans()) else b"")
        rest = rest[size:]
    assert out + mask.flush() == text.replace(SECRET, b"*" * len(SECRET))


def test_a_whole_line_is_never_held_back():
    assert Mask(forms(SECRET)).feed(b"data: sk/ab\n\n") == b"data: sk/ab\n\n"


def test_a_right_guess_is_held_back_no_more_than_a_wrong_one():
    right, wrong = (Mask(forms(SECRET)).feed(b"-" * 100 + guess) for guess in (b"sk/a", b"zzzz"))
    assert right == wrong


@pytest.mark.parametrize("before", [b"", b"a:", b"ab:", b"abc:"])
def test_common_encodings_are_masked(before):
    mask, text = Mask(forms(SECRET)), (before + SECRET + b"!").decode()
    for encoded in (
        quote(text, ""),
        json.dumps(text).replace("/", "\\/"),
        base64.b64encode(text.encode()).decode(),
    ):
        assert mask.whole(encoded.encode()).count(b"*") >= len(SECRET)


def test_a_value_too_short_to_tell_from_chance_corrupts_nothing():
    assert Mask(forms(b"abc")).feed(b"abc YWJj") == b"abc YWJj"
