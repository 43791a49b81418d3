"""git's config format, with git as the judge."""

import subprocess
import tempfile
from pathlib import Path

from hypothesis import example, given, settings
from hypothesis import strategies as st

from agentuser.git import config_format

HEADERS = ["[core]", "[CORE]", "[user]", '[remote "origin"]', '[branch "a/b"]', "[include]", '[filter "x"]']
HEADERS += ["[alias]", "[core.x]", '[remote "a\\"]"]', '[core "]"]', "[user", '[includeIf "gitdir:/"]']
KEYS = ["name", "url", "bare", "merge", "worktree", "fsmonitor", "hooksPath", "path", "clean", "uploadpack"]
NOISE = [*' \t\r\f\v\0\n#;"\\=[]\x85\u2028\ufeff', "\\\n", "\\\r\n", "\\n", '\\"', "ext::sh", "-o", "!"]
VALUES = st.lists(st.sampled_from(["a", "b/c", "true", "é", *NOISE]), max_size=4).map("".join)
SETTINGS = st.builds("\t{} = {}".format, st.sampled_from(KEYS), st.sampled_from(["a", "../b"]) | VALUES)
PIECES = st.sampled_from(HEADERS) | SETTINGS | SETTINGS | st.sampled_from(NOISE + KEYS)
LINES = st.lists(PIECES, min_size=1, max_size=2).map("".join)
FILES = st.builds(
    lambda first, rest: "\n".join([first, *rest]) + "\n",
    st.sampled_from(HEADERS),
    st.lists(LINES, max_size=5),
)

# Of the names that can be generated, those that make git run and read nothing.
SAFE = {"user.name", "remote.url", "core.bare", "branch.merge", "core.worktree"}


def as_git_reads(text):
    """(section.key, value) pairs, or None if git refuses the file."""
    command = ["git", "config", "--file", "-", "--no-includes", "--null", "--list"]
    result = subprocess.run(command, input=text.encode(), capture_output=True, cwd="/")
    pairs = [item.partition("\n")[::2] for item in result.stdout.decode().split("\0")[:-1]]
    return None if result.returncode else [(f"{k.split('.')[0]}.{k.split('.')[-1]}", v) for k, v in pairs]


@settings(max_examples=400)
@given(FILES)
@example("[user]\n\tname = a\\\n[core]\n\tfsmonitor = a\n")
@example("[user]\n#\r[core] fsmonitor = a\n[core] fsmonitor = a\n")
@example('[remote "origin"]\n\turl = ext::sh\n\turl = -o\n[core]\n\tworktree = ../b\n')
def test_what_is_kept_makes_git_run_nothing(text):
    def allowed(path):
        return ".." not in path

    rewritten = config_format.harmless(text, allowed)
    kept = text if rewritten is None else rewritten
    found = as_git_reads(kept)
    assert found is not None or rewritten is None
    for name, value in found or ():
        assert name in SAFE and "::" not in value and not value.startswith("-")
        assert name != "core.worktree" or allowed(value)
    assert config_format.harmless(kept, allowed) is None


def test_what_git_writes_for_ordinary_work_is_left_alone(tmp_path):
    script = """git init -q a; cd a; git config user.name "Zoë O'Neil"; git config user.email z+a@example.org
        git commit -qm First --allow-empty; git clone -q . ../b; cd ../b
        git remote add up git@example.org:team/repo.git; git checkout -q -b feature/x origin/HEAD"""
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    for name in "ab":
        text = (tmp_path / name / ".git/config").read_text()
        assert config_format.harmless(text, bool) is None
        assert as_git_reads(config_format.harmless(text + "[core]\nfsmonitor = x\n", bool)) == as_git_reads(
            text
        )


@given(st.text(' ab/.~#;"\\\t[]é', min_size=1, max_size=8))
def test_a_hooks_path_that_git_wrote_is_found(path):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "config", "--file", "config", "core.hooksPath", path], cwd=folder, check=True)
        assert config_format.values(Path(folder, "config").read_text(), "core", "hookspath") == [path]


@settings(max_examples=300)
@given(
    st.sampled_from(["[core]\n", "[Core] ", "[core] # [x]\n\t", "[user]\nname = \\\n[x]\n[core]\r\n"]), VALUES
)
def test_a_hooks_path_that_was_typed_is_found(start, value):
    text = f"{start}hooksPath = x{value.replace(chr(0), '')}\n"
    wanted = [value for name, value in as_git_reads(text) or () if name == "core.hookspath"]
    # Releases of git differ on which blanks inside a value become spaces.
    found = [value.split() for value in config_format.values(text, "core", "hookspath")]
    assert all(value.split() in found for value in wanted)


@settings(max_examples=300)
@given(FILES)
@example("[core]\n[.]\n\thooksPath = a\n")
def test_a_file_is_read_and_written_as_git_reads_it(text):
    def words(pairs):
        return sorted((name, value.split()) for name, value in pairs if name[0] != ".")

    if "\0" not in text and (wanted := as_git_reads(text)) is not None:
        assert words(as_git_reads(config_format.render(config_format.parse(text)))) == words(wanted)
        hooks = [value.split() for name, value in wanted if name == "core.hookspath" and value]
        assert [value.split() for value in config_format.values(text, "core", "hookspath")] == hooks


@settings(max_examples=300)
@given(
    FILES,
    st.sampled_from(["branch.a/b.merge", 'branch.x"y.remote', "user.name"]),
    st.lists(VALUES, max_size=2),
)
def test_an_edit_changes_one_setting_and_no_other(text, name, values):
    if (
        "\0" not in text + "".join(values)
        and as_git_reads(text) is not None
        and not text.endswith(("\\\n", "\\\r\n"))
    ):
        wanted = {key: given for key, given in (config_format.parse(text) | {name: values}).items() if given}
        edited = config_format.edit(text, {name: values})
        assert config_format.parse(edited) == wanted and as_git_reads(edited) is not None
