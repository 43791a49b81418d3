"""The fuzzer's targets hold on their seeds, and on all that it has found."""

import pytest

from fuzz.targets import TARGETS

FOUND = {"git_config": [b"[.]\nkey = value\n"]}


@pytest.mark.parametrize("name", TARGETS)
def test_a_parser_keeps_its_promise(name):
    holds, seeds = TARGETS[name]
    for data in (*seeds, *FOUND.get(name, ())):
        for end in range(len(data) + 1):
            holds(data[:end])
