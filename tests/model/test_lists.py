"""Path patterns: the quick paths must agree with plain glob matching."""

import json
import stat
from fnmatch import fnmatchcase
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from agentuser import layout
from agentuser.errors import Error
from agentuser.model import lists
from agentuser.tree import classify
from support.strategies import toml_files

NAMES = st.text("aAb.-]É\n", min_size=1, max_size=3)
PIECES = st.sampled_from([*"aAb.-É*?[]", "[ab]", "[!a]", "[]]", "[a-c]", "[*]"])
GLOBS = st.lists(PIECES, min_size=1, max_size=3).map("".join).filter(lambda glob: glob.strip("."))
PATTERNS = st.lists(st.lists(GLOBS, min_size=1, max_size=3), min_size=1, max_size=4)


@settings(max_examples=400)
@given(PATTERNS, st.lists(NAMES, min_size=3, max_size=5), st.data())
def test_a_pattern_matches_the_end_of_a_path_in_any_case(patterns, names, data):
    if data.draw(st.booleans()):  # random names seldom match
        names += [glob.replace("*", "xy").replace("?", "z").replace("[ab]", "B") for glob in patterns[0]]
    expected = any(
        all(
            fnmatchcase(name.lower(), glob.lower())
            for name, glob in zip(names[-len(globs) :], globs, strict=True)
        )
        for globs in patterns
    )
    key = data.draw(st.sampled_from(["secret_files", "secret_folders", "protected", "build"]))
    parsed = lists.parse([("paths.toml", f"{key} = {json.dumps(list(map('/'.join, patterns)))}".encode())])
    assert getattr(parsed, key).match("/" + "/".join(names)) == expected
    assert parsed.may_match(names[-1]) or not expected


@given(st.binary() | toml_files(lists.KEYS, st.lists(st.text("a*[]/.~ \0", max_size=6), max_size=2)))
def test_an_owners_file_is_refused_by_name_or_only_adds(raw):
    try:
        parsed = lists.parse([("base.toml", b"protected = ['.envrc']"), ("own.toml", raw)])
    except Error as error:
        assert error.message.startswith("own.toml") and error.hint
    else:
        assert parsed.protected.match("/proj/.envrc") and parsed.may_match(".envrc")


SHIPPED = lists.parse([("paths.toml", Path(layout.DATA_DIR, "paths.toml").read_bytes())])
PROTECTED = """lefthook-local.yaml .lefthook.toml .config/lefthook-local.jsonc .lefthook-local
    .mise.local.toml mise.ci.local.toml .config/mise mise/config.dev.toml mise/conf.d mise-tasks
    .pre-commit-config.yml .huskyrc.js .dir-locals-2.el .devcontainer/go/devcontainer.json"""
SECRET = "a.auto.tfvars .streamlit/secrets.toml service-account-ci.json Key.p8 app-firebase-adminsdk-x1.json"


def kind_of(name, mode=stat.S_IFREG):
    return classify.Classifier(SHIPPED, ()).classify_below("/p", f"/p/{name}", mode)


def holds_token(name, text):
    return kind_of(name).settings and classify.holds_credential(text.encode())


def test_each_name_of_a_family_is_guarded_and_everyday_names_are_ruled_out_at_once():
    protected = PROTECTED.split()
    secret = SECRET.split()
    assert [name for name in protected if not SHIPPED.protected.match(f"/p/{name}")] == []
    assert [name for name in secret if not kind_of(name).secret] == []
    assert all(SHIPPED.may_match(name.rpartition("/")[2]) for name in [*protected, *secret, ".npmrc"])
    assert not any(map(SHIPPED.may_match, ["a.json", "a.toml", "index.js", "main.py", "promise.js"]))
    assert not kind_of("example.tfvars").secret and not SHIPPED.protected.match("/p/lefthook.go")


def test_in_an_installed_package_only_the_names_that_a_walk_looks_at_are_special():
    names = {
        name.rpartition("/")[2] for name in (*PROTECTED.split(), *SECRET.split(), "package.json", ".Git")
    }
    special = {name for name in names if kind_of(f"node_modules/p/{name}") != kind_of("node_modules/p/a.js")}
    assert special == set(filter(lists.matters_without_lists, names)) == {".Git"}
    assert all(map(lists.matters_without_lists, [".envrc.disarmed", ".env.agent"]))


def test_a_settings_file_is_a_secret_only_while_it_holds_a_token():
    real = [
        "//registry.corp/:_authToken=3f9a1c77-aa01",
        "_auth = dXNlcjpodW50ZXIy",
        'npmAuthToken: "9c1b77aa01"',
        "export AWS_SECRET_ACCESS_KEY='wJalr/K7MDENG/bPxRfi'",
        "export GH=ghp_" + "a1B2" * 9,
        "index-url = https://me:hunter2@pypi.corp/simple",
        '{"headers": {"Authorization": "Bearer 77aa01b9c1"}}',
        '{"args": ["--api-key", "77aa01b9c1"]}',
        "<password>hunter2!</password>",
        "#" * (classify.MAX_SEARCHED + 1),
    ]
    harmless = [
        "//registry.corp/:_authToken=${NPM_TOKEN}\nalways-auth=true",
        'npmAuthToken: "${TOKEN:-}"',
        'export TOKEN=$(pass show x)\nexport API_KEY="$OTHER"\nexport TOKEN_FILE=/run/token',
        "export TOKEN=\nexport OTHER=something",
        "index-url = https://${USER}:${PASS}@pypi.corp/simple\nurl = ssh://git@host/x",
        '{"env": {"API_KEY": "<your key>", "TOKEN": "YOUR_TOKEN", "A_SECRET": "changeme"}}',
        '{"Authorization": "Bearer ${input:token}", "apiKey": "{env:KEY}", "x": ["token", "another"]}',
        "export DB=postgres://postgres:postgres@localhost/db GH_TOKEN=ghp_" + "x" * 36,
    ]
    assert [text for text in real if not holds_token(".npmrc", text)] == []
    assert [text for text in harmless if holds_token(".envrc", text)] == []
    assert not holds_token("notes.md", real[0])
