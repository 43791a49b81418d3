import os
import tomllib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentuser.errors import Error
from agentuser.model import fleet

CLEAN = """\
[agents.ci]
ttl = "1h30m"
paths = { "proj" = "rw", "docs" = { rights = "r", unprotect = [".envrc"] } }
net = ["pypi.org"]
publish = [3000]
tokens = [{ secret = "git", allow = ["GET /a/*"] }]
"""


def parse(text):
    raw = text if isinstance(text, bytes) else text.encode()
    return fleet.parse(raw, "f.toml", lambda path, _: os.path.normpath(os.path.join("/base", path)))


def test_a_file_becomes_a_plan():
    (plan,) = parse(CLEAN).agents
    assert (plan.name, plan.owner, plan.settings) == ("ci", None, {"ttl": "1h30m"})
    assert plan.entries == {
        "paths": {"/base/proj": {"rights": "rw"}, "/base/docs": {"rights": "r", "unprotect": [".envrc"]}},
        "deny": {},
        "net": {"pypi.org": {}},
        "publish": {3000: {}},
        "tokens": {"git": {"allow": ["GET /a/*"]}},
    }


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"rw"', '"WR"').replace('"r"', '"r--"'),
        CLEAN.replace('"proj"', '"./proj/"').replace('[".envrc"]', '"./.envrc"'),
        CLEAN.replace('["pypi.org"]', '"https://PyPI.org./simple/"'),
        CLEAN.replace('["pypi.org"]', '["pypi.org", { host = "pypi.org", local = false }]'),
        CLEAN.replace("[3000]", '"3000"').replace("1h30m", "90M").replace("GET", "get"),
    ],
)
def test_a_file_as_people_save_it_means_the_same(saved):
    assert saved != CLEAN
    assert parse(saved) == parse(CLEAN)


@pytest.mark.parametrize(
    ("text", "message", "hint"),
    [
        ("", "f.toml is empty", "[agents]"),
        ("[agent.ci]", "unknown key 'agent'", "'agents'"),
        ("[agents]\nnet = []", "agents.net must be a table", "[agents.NAME]"),
        ('[agents."a b"]', "not a valid agent name", "letters"),
        ("[agents.ci]\npath = {}", "agents.ci: unknown key 'path'", "'paths'"),
        ('[agents.ci]\npaths = ["proj"]', "agents.ci.paths: must be a table", '"proj" = "rw"'),
        ('[agents.ci.paths]\nproj = "write"', "'proj': unknown rights 'write'", "rwx"),
        ('[agents.ci.paths]\nnotes.txt = "r"', "'notes' has no rights", '"notes.txt"'),
        ('[agents.ci.paths]\na = { rights = "r", sensitiv = true }', "unknown key 'sensitiv'", "'sensitive'"),
        ('[agents.ci.paths]\na = { right = "r" }', "unknown key 'right'", "'rights'"),
        ('[agents.ci.paths]\na = { ttl = "1h" }', "'rights' is missing", "rights ="),
        ('[agents.ci.paths]\na = { rights = "r", traverse = "no" }', "must be true or false", "correct"),
        ('[agents.ci.paths]\na = "r"\n"a/" = "rw"', "/base/a is there twice", "keep one"),
        ('[agents.ci]\npaths.a = "r"\ndeny = ["a"]', "in both paths and deny", "keep one"),
        ('[agents.ci]\nttl = ""', "is not a duration", "15m"),
        ('[agents.ci]\nnet = ["10.0.0.1"]', "agents.ci.net: 10.0.0.1 needs a port", "10.0.0.1:443"),
        ("[agents.ci]\npublish = [true]", "list of ports", "[3000]"),
        ('[agents.ci]\ntokens = [{ secret = "a", allow = ["/x"] }]', "is not 'METHOD /path'", "GET"),
        ('[secrets.a]\nvalue = "hunter2"', "holds no secret's value", "secret add a"),
        ('[secrets.a]\nhosts = "a.org"\nsettings.comand = "x"', "comand", "'command'"),
    ],
)
def test_a_mistake_is_named_with_its_place_and_its_fix(text, message, hint):
    with pytest.raises(Error) as caught:
        parse(text)
    assert caught.value.message.count("f.toml") == 1
    assert message in caught.value.message and hint in caught.value.hint


def test_a_sensitive_path_next_to_an_outlet_must_be_accepted():
    text = '[agents.ci]\npaths.data = { rights = "r", sensitive = true }\n'
    parse(text)
    with pytest.raises(Error, match="could send the sensitive /base/data out"):
        parse(text + 'net = ["pypi.org"]')
    assert parse(text + 'net = ["pypi.org"]\naccept_exposure = true').agents[0].accept_exposure


WORDS = """paths deny net publish tokens ttl profiles owner rights host secret allow unprotect
hosts issuer settings command header env username"""
KEYS = st.sampled_from(WORDS.split())
VALUES = st.recursive(
    st.sampled_from(["r", "1h", "a.org", "ssh", "GET /"])
    | st.text(max_size=5)
    | st.integers()
    | st.booleans(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)


@given(st.sampled_from(["agents", "secrets"]), st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_file_gives_a_plan_or_an_error_that_names_it(section, table):
    try:
        found = parse(f"{section}.ci = {fleet.toml_value(table)}")
    except Error as error:
        assert error.message.startswith(f"f.toml: {section}.ci")
    else:
        assert [plan.name for plan in getattr(found, section)] == ["ci"]


@given(st.text())
def test_any_name_is_written_as_printable_toml_and_read_back(name):
    text = fleet.toml_value({name: [name]})
    assert text.isprintable()
    assert tomllib.loads(f"a = {text}") == {"a": {name: [name]}}
