"""Generated profiles: sound ones, sound ones with one fault, and files that nobody meant to write."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.model import profiles
from support.strategies import toml_file, toml_files

NAME = st.text("abc", min_size=1, max_size=4)
PARTS = st.lists(st.sampled_from([".tool", "a b", "é", "...", "..a", "a~"]), min_size=1, max_size=3)
TEXT = st.text("a \"'\\\n#=é", max_size=6)
VARIABLE = NAME.map(lambda name: f"MY_{name.upper()}")
PORT = st.sampled_from([1024, 65535]) | st.integers(1024, 65535)
HOME_FIELDS = {"copy": None, "files": "text", "settings": ["key"], "login_ports": 3000}  # with a sound value


# These strategies give pairs: what the file says, and what that means.
def same(values):
    return values.map(lambda value: (value, value))


def lists(pairs):
    """One item may stand alone."""
    several = st.lists(pairs, min_size=1, max_size=3).map(
        lambda found: tuple(map(list, zip(*found, strict=True)))
    )
    return several | pairs.map(lambda pair: (pair[0], [pair[1]]))


def tables(keys, values):
    entries = st.lists(st.tuples(keys, values), min_size=1, max_size=3, unique_by=lambda entry: entry[0][1])
    return entries.map(lambda found: ({f'"{k[0]}"': v[0] for k, v in found}, {k[1]: v[1] for k, v in found}))


def paths(written_starts, start="", end=""):
    return st.builds(
        lambda first, slash, parts: (first + slash.join(parts) + end, start + "/".join(parts) + end),
        st.sampled_from(written_starts),
        st.sampled_from(["/", "//", "/./"]),
        PARTS,
    )


HOME_STARTS = ["", "~/", "./", " ~/./"]
HOME_FILE = paths(HOME_STARTS)
FOLDER = paths(["~/.tool/", "~//.tool/"], "~/.tool/") | paths(["/srv/tool/", "//srv/./tool/"], "/srv/tool/")
FIELDS = {
    "description": same(TEXT),
    "include": lists(same(NAME)),
    "tools_from": lists(same(NAME)),
    "command": lists(same(NAME)),
    "hosts": lists(NAME.map(lambda name: (f"{name.upper()}.test:8443", f"{name}.test:8443"))),
    "publish": lists(same(PORT)),
    "login_ports": tables(HOME_FILE, same(PORT)),
    "programs": lists(same(NAME | st.just("g++"))),
    "folders": lists(FOLDER),
    "companions": tables(FOLDER, tables(same(VARIABLE), FOLDER)),
    "env": tables(same(VARIABLE), same(TEXT) | st.sampled_from([(1, "1"), (True, "true")])),
    "files": tables(HOME_FILE, same(TEXT)),
    "copy": lists(HOME_FILE),
    "settings": tables(paths(HOME_STARTS, end=".json") | paths(HOME_STARTS, end=".toml"), lists(same(NAME))),
    "nested": same(st.booleans()),
    "read_all": same(st.booleans()),
}
SOUND = st.lists(st.sampled_from(list(FIELDS)), min_size=1, max_size=5, unique=True).flatmap(
    lambda keys: st.fixed_dictionaries({key: FIELDS[key] for key in keys})
)
ESCAPES = st.builds(
    lambda form, before, after: form.format("/".join(before), "/".join(after)),
    st.sampled_from(["/{}/{}", " /{}/{}", "../{}/{}", "~/../{}/{}", "{}/../{}", "{}//..//{}", "{}\0{}"]),
    PARTS,
    PARTS,
)


def parse(fields, **more):
    return profiles.parse("p", toml_file({key: pair[0] for key, pair in fields.items()} | more), "p.toml")


@settings(max_examples=200)
@given(SOUND)
def test_a_sound_file_gives_all_that_it_says_and_nothing_else(fields):
    found = parse(fields)
    stated = {key: value for key, value in found._asdict().items() if value or key in fields}
    assert stated == {"name": "p", "source": "p.toml", **{key: pair[1] for key, pair in fields.items()}}


@pytest.mark.parametrize("key", HOME_FIELDS)
@settings(max_examples=50)
@given(SOUND, ESCAPES)
def test_a_path_that_leaves_the_home_is_refused_by_its_key(key, fields, escape):
    def naming(path):
        quoted = '"{}.json"'.format(path.replace("\0", r"\u0000"))
        return {key: ["fine", f"{path}.json"] if key == "copy" else {quoted: HOME_FIELDS[key]}}

    assert "inside.json" in getattr(parse(fields, **naming("inside")), key)
    with pytest.raises(Error) as refused:
        parse(fields, **naming(escape))
    assert refused.value.message.startswith("p.toml") and key in refused.value.message and refused.value.hint


@given(SOUND, SOUND)
def test_combined_profiles_lose_nothing_and_the_later_one_wins(first, second):
    earlier, later = parse(first), parse(second)
    whole = profiles.combine([earlier, later])
    assert whole.command == (later.command or earlier.command)
    for key in FIELDS.keys() - {"command", "description"}:
        old, new, both = (getattr(profile, key) for profile in (earlier, later, whole))
        if isinstance(both, list):
            assert list(dict.fromkeys(both)) == list(dict.fromkeys([*old, *new])), key
        else:
            assert both == ({**old, **new} if isinstance(both, dict) else old or new), key
    assert profiles.combine([earlier, later, later]) == whole


WORDS = st.sampled_from(["a.test", "K", "a.json", "~/.a", "/srv/a", 3000]) | st.text("a~./*\0 ", max_size=5)
KEYS = st.sampled_from(["env", "hosts", "header", "K", '"a.json"', '"~/.a"', '"../a"', '"/a"', '""'])
VALUES = st.recursive(
    WORDS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=2), max_leaves=4
)


@settings(max_examples=300)
@given(toml_files([*FIELDS, "keys", "name"], VALUES))
def test_any_file_gives_a_profile_that_stays_in_the_home_or_a_refusal_that_names_it(raw):
    try:
        found = profiles.parse("p", raw, "p.toml")
    except Error as error:
        assert error.message.startswith("p.toml") and error.hint
        return
    for path in (*found.files, *found.copy, *found.settings, *found.login_ports):
        assert not path.startswith("/") and ".." not in path.split("/") and "\0" not in path
    assert profiles.combine([found, found]) == profiles.combine([found])
