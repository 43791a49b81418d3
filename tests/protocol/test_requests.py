"""The check between another process's JSON and a handler: for every request and every operation."""

import json
import os
import types
from collections.abc import Mapping, Sequence
from typing import Literal, Union, get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.protocol import wire
from agentuser.protocol.operations import Operation
from agentuser.protocol.requests import Purge, Request
from support.strategies import JSON, NAMES

KINDS = {kind: family for family in (Request, Operation) for kind in family.__subclasses__()}
UNIONS = (types.UnionType, Union)


def values_of(kind):
    """Fails for a type that this test does not know."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind == wire.AnyText:
        return NAMES
    if origin is Literal:
        return st.sampled_from(parts)
    if origin in UNIONS:
        assert parts[1:] == (type(None),) or parts == (int, str)
        return st.one_of([st.none() if part is type(None) else values_of(part) for part in parts])
    if origin in (list, Sequence, dict, Mapping):
        return (st.lists if len(parts) == 1 else st.dictionaries)(*map(values_of, parts), max_size=2)
    if origin is tuple:
        return st.tuples(*map(values_of, parts))
    if hasattr(kind, "_fields"):
        return st.builds(kind, *map(values_of, kind.__annotations__.values()))
    if issubclass(kind, wire.Message):
        return st.builds(kind, *map(values_of, kind.FIELDS.values()))
    text = NAMES.filter(lambda text: "\0" not in text)
    return {str: text, float: st.floats(0, 1e9), int: st.integers(-(2**61), 2**61), bool: st.booleans()}[kind]


def is_safe(value, kind):
    """Of that very type, and fit for a system call and for SQLite."""
    origin, parts = get_origin(kind), get_args(kind)
    if kind == wire.AnyText or origin is Literal:
        return type(value) is str and (origin is not Literal or value in parts)
    if origin in UNIONS:
        return any(is_safe(value, part) for part in parts)
    if type(value) is not {Sequence: list, Mapping: dict}.get(origin, origin or kind):
        return False
    if isinstance(value, dict):
        return all(is_safe(key, str) and is_safe(item, parts[1]) for key, item in value.items())
    if isinstance(value, list):
        return all(is_safe(item, *parts) for item in value)
    if isinstance(value, tuple):
        return all(map(is_safe, value, parts or kind.__annotations__.values()))
    return b"\0" not in os.fsencode(value) if kind is str else kind is not int or abs(value) < 2**63


def parse(fields, family):
    return wire.parse(json.dumps(fields).encode(), family)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=20)
@given(data=st.data())
def test_a_message_is_taken_only_with_its_own_fields_and_types(kind, data):
    message, family = data.draw(values_of(kind)), KINDS[kind]
    fields = json.loads(wire.encode(message)[4:])
    assert parse(fields, family) == message
    for missing in kind.FIELDS:
        rest = {key: value for key, value in fields.items() if key != missing}
        if hasattr(kind, missing):
            assert getattr(parse(rest, family), missing) == getattr(kind, missing)
        else:
            with pytest.raises(Error, match=f"lacks its field '{missing}'"):
                parse(rest, family)

    key = data.draw(st.sampled_from([*kind.FIELDS, "FIELDS", "TAG", "__class__"]))
    value = data.draw(JSON | st.sampled_from(["a\0b", ["\0"], {"\0": ""}, "\ud800", 2**63, True, 1.0]))
    try:
        taken = parse({**fields, key: value}, family)
    except Error as error:
        assert error.code == 2 and (f"bad field '{key}'" in error.message or key == "changes")
    else:
        assert is_safe(getattr(taken, key), kind.FIELDS[key])


@given(JSON | st.sampled_from(["agents.create", "__import__", "RUN", "Hello", "ReserveUid", "Message"]))
def test_nothing_outside_the_list_is_reached(name):
    assert parse({"type": "Purge"}, Request) == Purge()
    with pytest.raises(Error, match="of no kind that is expected"):
        parse({"type": name}, Request)
