import math
import tomllib

from hypothesis import example, given, settings
from hypothesis import strategies as st

from agentuser.model import tomlfile

SCALARS = st.one_of(
    st.text(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.dates(),
    st.times(),
    st.datetimes(),
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


@settings(max_examples=50)
@given(st.dictionaries(st.text(), VALUES, max_size=4))
@example({"\x7f": "\x7f", "most": math.inf, "least": [-math.inf], "empty": {}, "text": "a\r\nb"})
def test_what_is_written_reads_back_the_same(table):
    assert tomllib.loads(tomlfile.render(table)) == table


def test_nan_reads_back_as_nan():
    assert math.isnan(tomllib.loads(tomlfile.render({"a": math.nan}))["a"])
