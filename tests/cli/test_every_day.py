"""The folder's agent, and the small things that a day's work needs."""

import pytest

from support.remote import Shell
from support.shell import refusal

HOST = "web.example.test"


@pytest.fixture
def own(alice, project):
    """The name of the agent that a profile has made for the project."""
    for name in ("one", "two"):
        alice.write(f".config/agentuser/profiles/{name}.toml", 'command = ["sh"]\n')
    return alice.run("echo $AGENTUSER_SESSION", "--profile", "one", cwd=project).stdout.strip()


def test_a_change_to_the_default_agent_says_that_the_folders_did_not_get_it(alice, project, own):
    done = alice.au("net", "allow", HOST, "--ttl", "1h", "--local", cwd=project / "src")
    assert f"{own}, did not get this" in done.stderr and done.stdout.startswith("default can now")
    hint = done.stderr.rpartition(": ")[2]
    assert hint == f"agentuser net allow -a . {HOST} --ttl 60m --local\n"
    assert alice.sh(hint, cwd=project / "src").stdout.startswith(f"{own} can now")
    assert alice.json("show", own)["net"][0]["host"] == HOST
    assert "is as it was" in alice.au("net", "revoke", HOST, cwd=project).stderr
    assert alice.au("net", "allow", HOST).stderr == ""


def test_a_dot_names_the_folders_agent_and_hints_use_it(alice, project, own):
    assert (
        "agentuser net allow -a . other.example.test"
        in alice.run("getent hosts other.example.test; true", "-a", ".", cwd=project).stderr
    )
    assert " -a . " in alice.json("why", HOST, "-a", ".", cwd=project)["hint"]
    assert "no agent of its own" in refusal(alice.au("show", ".", check=False))
    shell = Shell(alice, "--profile", "two", cwd=project)
    assert alice.json("show", "-a", ".", cwd=project)["name"].startswith("two-")
    shell.close()
    assert "several agents" in refusal(alice.au("destroy", ".", cwd=project, check=False))


def test_what_a_profile_gives_is_counted(alice):
    alice.au("create", "x", "--profile", "python")
    for command in (("show",), ("net", "list"), ("exposure",)):
        assert "pypi.org" in alice.au(*command, "-a", "x").stdout
    assert alice.json("why", "pypi.org", "-a", "x")["allowed"]
    assert not alice.json("why", HOST, "-a", "x")["allowed"]
    assert "pypi.org" not in alice.au("show", "x", "--toml").stdout + alice.au("net", "list").stdout


def test_a_failed_first_run_leaves_no_agent_and_a_later_one_does(alice, project, snapshot):
    before = snapshot(project)
    alice.write(".config/agentuser/profiles/gone.toml", 'command = ["no-such-program"]\n')
    assert alice.au("run", "--profile", "gone", cwd=project, check=False).returncode == 127
    assert alice.au("run", "--publish", "80", "true", check=False).returncode == 2
    assert alice.json("list")["agents"] == [] and snapshot(project) == before
    alice.au("run", "false", check=False)
    alice.au("run", "no-such-program", check=False)
    assert len(alice.json("list")["agents"]) == 1


def test_run_n_leaves_stdin_alone(alice):
    assert (
        alice.sh('seq 2 | while read n; do agentuser run -n -- sh -c "cat; echo $n"; done').stdout == "1\n2\n"
    )


def test_destroy_all_takes_only_the_owners(alice, bob):
    for user, name in ((alice, "a"), (alice, "b"), (bob, "c")):
        user.au("create", name)
    assert len(alice.json("destroy", "--all", "--dry-run")["destroyed"]) == 2
    assert alice.au("destroy", "--all").stdout.split() == ["destroyed", "a", "destroyed", "b"]
    assert [len(user.json("list")["agents"]) for user in (alice, bob)] == [0, 1]


def test_help_starts_with_the_daily_commands_and_leaves_none_out(alice):
    from agentuser.cli import app

    words = [
        line.split()[0]
        for line in alice.au("--help").stdout.partition("Every day:")[2].splitlines()
        if line[:2] == "  "
    ]
    assert words[0] == "run" and set(words) >= set(app.build().commands)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("show -a w", "worker"),
        ("run -a w", "worker"),
        ("destroy w", "worker"),
        ("run --profile py", "python"),
        ("grant . rw", "rw rwx"),
    ],
)
def test_the_shell_completes_names(alice, typed, offered):
    alice.au("create", "worker")
    env = {
        "_AGENTUSER_COMPLETE": "complete_bash",
        "COMP_WORDS": f"agentuser {typed}",
        "COMP_CWORD": len(typed.split()),
    }
    assert alice.au(env=env).stdout.split() == offered.split()
