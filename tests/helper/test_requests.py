"""The check between a caller's JSON and root's handlers."""

import importlib
import inspect
import os
import types
from typing import get_args, get_origin

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.service import dispatch as requests
from support.strategies import JSON, NAMES

EACH = pytest.mark.parametrize("name", requests.REQUESTS)


def fields_of(name):
    module, function, _ = requests.REQUESTS[name]
    handler = getattr(importlib.import_module(f"agentuser.helper.{module}"), function)
    _, *fields = inspect.signature(handler).parameters.values()
    assert all(field.kind == field.KEYWORD_ONLY for field in fields)
    return {field.name: field for field in fields}


def values_of(kind):
    """Fails for a type that `conforms` does not know."""
    parts = [values_of(part) for part in get_args(kind)]
    if get_origin(kind) is types.UnionType:
        return st.one_of(parts)
    if parts:
        return {list: st.lists, dict: st.dictionaries}[get_origin(kind)](*parts, max_size=2)
    return {
        str: NAMES.filter(lambda text: "\0" not in text),
        int: st.integers(-(2**61), 2**61),
        bool: st.booleans(),
        type(None): st.none(),
    }[kind]


def good(fields):
    required = {name: values_of(f.annotation) for name, f in fields.items() if f.default is f.empty}
    optional = {name: values_of(f.annotation) for name, f in fields.items() if name not in required}
    return st.fixed_dictionaries(required, optional=optional)


def is_safe(value, kind):
    """Of that very type, and fit for a system call and for SQLite."""
    if get_origin(kind) is types.UnionType:
        return any(is_safe(value, part) for part in get_args(kind))
    if type(value) is not (get_origin(kind) or kind):
        return False
    if isinstance(value, dict):
        return all(is_safe(key, str) and is_safe(item, get_args(kind)[1]) for key, item in value.items())
    if isinstance(value, list):
        return all(is_safe(item, *get_args(kind)) for item in value)
    return b"\0" not in os.fsencode(value) if kind is str else kind is not int or abs(value) < 2**63


@EACH
@settings(max_examples=25)
@given(data=st.data())
def test_a_request_is_taken_only_with_its_own_fields_and_types(name, data):
    known = fields_of(name)
    fields = data.draw(good(known))
    assert requests.parse(name, fields).fields == fields

    for missing in (key for key, field in known.items() if field.default is field.empty):
        with pytest.raises(Error, match=f"lacks its field '{missing}'"):
            requests.parse(name, {key: value for key, value in fields.items() if key != missing})
    key = data.draw(st.sampled_from([*known, "ctx", "return", "found"]))
    value = data.draw(JSON | st.sampled_from(["a\0b", ["\0"], {"\0": ""}, "\ud800", 2**63, True, 1.0]))
    try:
        requests.parse(name, {**fields, key: value})
    except Error as error:
        assert (error.code, error.message) == (2, f"the request '{name}' has a bad field '{key}'")
    else:
        assert is_safe(value, known[key].annotation)


@given(JSON | st.sampled_from(["agents.create", "__import__", "RUN"]), JSON)
def test_nothing_outside_the_list_is_reached(name, fields):
    with pytest.raises(Error, match="does not know this request"):
        requests.parse(name, fields)
