import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.model import units

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


@given(st.integers(1, units.LONGEST))
def test_a_duration_that_is_shown_can_be_typed_back(seconds):
    assert units.parse_duration(units.show_duration(seconds)) == seconds


@given(st.dictionaries(st.sampled_from("smhdw"), st.integers(1, 400), min_size=1), st.sampled_from(["", " "]))
def test_the_parts_of_a_duration_add_up(parts, gap):
    text = gap.join(f"{count}{gap}{unit}" for unit, count in parts.items())
    seconds = sum(count * SECONDS[unit] for unit, count in parts.items())
    assert units.parse_duration(text) == units.parse_duration(text.upper()) == seconds


@given(st.integers(1, 99_999), st.integers(1, 4), st.sampled_from(["", "B", "iB", "b"]))
def test_sizes_are_powers_of_1024(count, power, suffix):
    assert units.parse_size(f"{count}{' KMGT'[power]}{suffix}") == count * 1024**power


@given(st.integers(1, 1 << 59))
def test_a_size_that_is_shown_can_be_typed_back(size):
    assert units.parse_size(units.show_size(size)) == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize(
    ("parse", "most"), [(units.parse_duration, units.LONGEST), (units.parse_size, 1 << 60)]
)
@given(
    text=st.text()
    | st.text("0019.-+e_ \nsmhdKGiB\u0663")
    | st.sampled_from(["9" * 10**6 + "m", "1s" * 10**6])
)
def test_any_text_gives_a_number_in_range_or_a_short_refusal(parse, most, text):
    try:
        assert 0 < parse(text) <= most
    except Error as error:
        assert error.code == 2 and error.hint and len(error.message) < 200
