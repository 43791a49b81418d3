"""Generated input for property tests."""

import json
import os

from hypothesis import strategies as st

NAMES = st.text(max_size=10) | st.binary(max_size=10).map(os.fsdecode)


def _nested(leaves, keys):
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
        max_leaves=6,
    )


JSON = _nested(st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | NAMES, NAMES)


def toml_files(keys, values):
    """Valid TOML that sets some of the keys, to likely values or to any."""
    leaves = values | st.booleans() | st.integers() | st.floats(0, 9) | st.text(max_size=10)
    tables = st.dictionaries(st.sampled_from(keys), values | _nested(leaves, st.just("key")), max_size=3)
    return tables.map(toml_file)


def toml_file(table):
    """Keys are written as they are, so one that needs quotes must bring them."""
    return "".join(f"{key} = {_toml(value)}\n" for key, value in table.items()).encode()


def _toml(value):
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{key} = {_toml(item)}' for key, item in value.items())}}}"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
