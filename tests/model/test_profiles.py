import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentuser import layout
from agentuser.errors import Error
from agentuser.model import names, profiles

BUILT_IN = sorted(Path(layout.DATA_DIR, "profiles").glob("*.toml"))


def parse(text, name="p"):
    return profiles.parse(name, text.encode(), "p.toml")


@pytest.mark.parametrize("path", BUILT_IN, ids=lambda path: path.stem)
def test_a_built_in_profile_reads_the_same_as_windows_saves_it(path):
    found = profiles.parse("p", path.read_bytes(), "p.toml")
    assert found.description
    assert profiles.parse("p", path.read_text().replace("\n", "\r\n").encode("utf-16"), "p.toml") == found


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("# nothing", "sets nothing"),
        ('host = ["a.test"]', "unknown key 'host'"),
        ('command = "tool --flag"', "list of words"),
        ('hosts = ["a b"]', "hosts: "),
        ("hosts = [1]", "list of strings"),
        ("publish = [80]", "not a port"),
        ("publish = true", "not a port"),
        ('nested = "yes"', "true or false"),
        ('include = ["../x"]', "not a valid profile name"),
        ('programs = ["bin/x"]', "not a valid program name"),
        ('folders = ["tools"]', "not a full path"),
        ('folders = ["~/a/../.ssh"]', "not a full path"),
        *((f'folders = ["{wide}"]', "more than a toolchain") for wide in ("~", "~/", "~/.local", "~/*", "/")),
        ('[companions]\n"~/.a" = { HOME2 = "~/.config" }', "more than a toolchain"),
        ('copy = ["/etc/shadow"]', "inside a home"),
        ('[files]\n"../x" = ""', "inside a home"),
        ('[files]\na.json = ""', "must be a string"),
        ('[settings]\n"a.yml" = ["x"]', "neither a .json nor a .toml"),
        ('[env]\n"A B" = "1"', "not a variable name"),
        ('[keys.k]\nenv = "K"', "needs 'env' and 'hosts'"),
        ('[keys.k]\nenv = "K"\nhosts = "*"', "cannot be bound to all"),
        ('[keys.k]\nenv = "PATH"\nhosts = "a.test"', "needs PATH for itself"),
        ('[endpoints.e]\nkeys = "K"', "needs 'url'"),
        ('[endpoints.e]\nurl = "{U}"\nkey = "K"', "unknown key 'key'"),
        ('[providers]\n"a.json" = []', "is empty"),
        ('[[keys]]\nenv = "K"', "must be a table"),
    ],
)
def test_a_mistake_is_named_with_its_file(text, said):
    with pytest.raises(Error, match=re.escape(said)) as caught:
        parse(text)
    assert caught.value.message.startswith("p.toml") and caught.value.hint


def test_lists_add_up_and_later_values_win():
    agent = parse('command = "tool"\nhosts = ["a.test"]\nnested = true\n[env]\nA = 1\nB = true', "agent")
    more = parse('hosts = ["https://B.test/x", "a.test"]\n[env]\nA = "2"', "more")
    both = profiles.combine([agent, more])
    assert (both.name, both.command, both.hosts) == ("agent", ["tool"], ["a.test", "b.test"])
    assert both.env == {"A": "2", "B": "true"} and both.nested
    assert profiles.combine([both, parse('command = "other"', "last")]).name == "last"


def test_tools_come_without_hosts_keys_or_switches():
    text = 'hosts = "a.test"\nnested = true\nprograms = "g++"\n[keys.k]\nenv = "K"\nhosts = "a.test"'
    tools = profiles.tools_of(parse(text))
    assert tools.programs == ["g++"] and not (tools.hosts or tools.keys or tools.nested)


@pytest.mark.parametrize(
    ("path", "pattern", "folder"),
    [
        ("/home/a[1]/.nvm/v20/bin/node", "~/.nvm/*", "/home/a[1]/.nvm/v20"),
        ("/srv/tool/bin/x", "/srv/tool", "/srv/tool"),
        ("/home/a[1]/.nvm-old/bin/node", "~/.nvm", None),
        ("/home/a[1]x/.nvm/bin/node", "~/.nvm", None),
        ("/home/a[1]/.local/bin/x", "~/.l*", None),
        ("/home/a[1]/bin/x", "/home/*", None),
    ],
)
def test_only_a_listed_folder_matches_and_never_a_wide_one(path, pattern, folder):
    assert profiles.folder_of(path, [pattern], "/home/a[1]") == folder


@given(st.text(min_size=1), st.sampled_from(["claude", "p" * names.MAX_NAME]))
def test_any_folder_gets_a_valid_name_of_its_own(folder, profile):
    one, other = (profiles.project_agent(profile, f"{top}/{folder}") for top in ("/a", "/b"))
    assert names.check_name(one) != names.check_name(other)


def test_only_plain_values_are_picked_from_settings():
    table = {
        "model": {"name": "m", "key": "secret"},
        "env": {"KEY": "secret"},
        "on": True,
        "list": ["secret"],
    }
    wanted = ["model.name", "env", "on", "on.off", "list", "absent.key"]
    assert profiles.pick(table, wanted) == {"model": {"name": "m"}, "on": True}
