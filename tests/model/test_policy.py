"""Host policy, and the reading of TOML that all settings files share."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.model import policy, tomlfile
from agentuser.model.policy import Policy
from support.strategies import toml_files

PATHS = st.text("/a.~ \0", max_size=6)
LIKELY = st.sampled_from(["1h", "0s", "2G", 1, 0, True]) | st.lists(PATHS, max_size=2)
LIKELY |= st.lists(st.integers(0, 1 << 32), min_size=2, max_size=2)


@settings(max_examples=400)
@given(st.binary() | toml_files([*Policy._fields, "max_agent"], LIKELY))
def test_any_file_gives_a_sound_policy_or_a_refusal_that_names_it(raw):
    try:
        found = policy.parse(raw, "config.toml")
    except Error as error:
        assert error.message.startswith("config.toml") and error.hint
        return
    for value, default in zip(found, Policy(), strict=True):
        assert type(value) is type(default) and (type(value) is not int or value > 0 or value == default)
    for path in (*found.system_paths, *found.forbidden_paths):
        top, *parts = path.split("/")
        assert top in ("", "~") and not {"", ".", ".."} & set(parts)
    assert not found.uid_range or 1000 <= found.uid_range[0] < found.uid_range[1] < 1 << 31


@given(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]), st.sampled_from(["\n", "\r\n", "\r"]))
def test_every_editors_way_of_saving_gives_the_same_policy(encoding, ending):
    lines = "# für alle", "max_agents = 3", "max_token_ttl = '1h'", "forbidden_paths = ['~//a/', '/srv/./b']"
    expected = Policy(max_agents=3, max_token_ttl=3600, forbidden_paths=("~/a", "/srv/b"))
    assert policy.parse(ending.join(lines).encode(encoding), "config.toml") == expected


def test_device_paths_are_patterns_inside_dev():
    assert policy.parse(b"device_paths = ['/dev//ttyUSB*']", "file").device_paths == ("/dev/ttyUSB*",)
    for path in ("/dev", "/*/kvm", "/srv/node", "/dev/../etc", "/dev/{a,b}", "kvm"):
        with pytest.raises(Error, match="device_paths"):
            policy.parse(f"device_paths = ['{path}']".encode(), "file")


def test_a_size_that_cannot_be_meant_is_refused():
    assert policy.parse(b'memory = "2048M"', "config.toml").memory == 2 << 30
    with pytest.raises(Error, match="memory: '2048' is 2,048 bytes"):
        policy.parse(b'memory = "2048"', "config.toml")


@pytest.mark.parametrize(
    ("raw", "says"),
    [
        (b"#" * (tomlfile.MAX_SIZE + 1), "larger than 1 MiB"),
        (b"a = " + b"[" * 100_000, "nested too deeply"),
        (b"a = " + b"9" * 100_000, "not valid TOML"),
        (b"a." * 4000 + b"a = 1", "nested too deeply"),  # tomllib needs memory by the square of this
        (b"[" + b"'a' . " * 4000 + b"a]", "nested too deeply"),
    ],
    ids=["large", "deep", "long number", "dotted key", "dotted table"],
)
def test_outsized_files_are_refused_cheaply(raw, says):
    assert tomlfile.parse(b"a.b.c = [[1]]", "file") == {"a": {"b": {"c": [[1]]}}}
    tracemalloc.start()
    try:
        with pytest.raises(Error, match=says):
            tomlfile.parse(raw, "file")
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()
