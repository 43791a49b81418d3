"""Profiles, and the agent that each project gets."""

import json
import os
import shutil
import socket
import tomllib

import pytest

from agentuser import layout
from support.programs import services_fixture  # noqa: F401
from support.remote import Shell

MINE = ".config/agentuser/profiles"
ASK = 'curl -sS -m 30 https://api.anthropic.com/api/hello -H "x-api-key: $ANTHROPIC_API_KEY"'


@pytest.fixture
def hosts_folder(root):
    yield f"{layout.CONFIG_DIR}/profiles"
    shutil.rmtree(f"{layout.CONFIG_DIR}/profiles", ignore_errors=True)


def test_the_built_in_profiles_are_listed_and_shown(alice):
    listed = {one["name"]: one["error"] for one in alice.json("profile", "list")["profiles"]}
    agents, others = (
        "claude codex gemini aider opencode copilot pi qwen",
        "python node rust go docker github open read-all",
    )
    assert listed == dict.fromkeys(f"{agents} {others}".split())
    claude = alice.json("profile", "show", "claude")
    assert claude["command"] == ["claude"] and "node" in claude["programs"]
    assert "api.anthropic.com" in claude["hosts"] and "pypi.org" not in claude["hosts"]
    assert "for ANTHROPIC_API_KEY, at api.anthropic.com" in alice.au("profile", "show", "claude").stdout


def test_the_owners_profile_hides_the_hosts_and_can_build_on_it(alice, bob, root, hosts_folder):
    root.write(
        f"{hosts_folder}/python.toml", 'include = "python"\nhosts = "mirror.test"\n[env]\nWHO = "host"'
    )
    alice.write(f"{MINE}/python.toml", 'include = "python"\n[env]\nWHO = "alice"')
    assert alice.run("echo $WHO", "--profile", "python").stdout == "alice\n"
    assert bob.run("echo $WHO", "--profile", "python").stdout == "host\n"
    assert root.run("echo $WHO", "--profile", "python", env={"SUDO_USER": alice.name}).stdout == "alice\n"
    assert alice.run("echo $WHO", "--profile", "python", "--env", "WHO=me").stdout == "me\n"
    assert {"pypi.org", "mirror.test"} <= set(alice.json("profile", "show", "python")["hosts"])


def test_a_file_in_a_project_is_never_loaded(alice, project):
    for path in ("x.toml", "profiles/x.toml", ".agentuser/profiles/x.toml", f"{MINE}/x.toml"):
        alice.write(project / path, '[env]\nWHO = "project"')
    options = {"cwd": project, "env": {"XDG_CONFIG_HOME": project / ".config", "HOME": project}}
    for name in ("x", "x.toml", "./x.toml"):
        assert alice.run("true", "--profile", name, check=False, **options).returncode == 2
    alice.write(f"{MINE}/x.toml", '[env]\nWHO = "owner"')
    assert alice.run("echo $WHO", "--profile", "x", **options).stdout == "owner\n"


def test_a_bad_profile_is_named_and_makes_nothing(alice):
    alice.write(f"{MINE}/a.toml", 'include = "b"')
    alice.write(f"{MINE}/b.toml", 'include = "a"')
    alice.write(f"{MINE}/typo.toml", 'host = "a.test"')
    for name, said in (
        ("a", "includes itself"),
        ("typo", "did you mean 'hosts'"),
        ("cluade", "mean 'claude'"),
    ):
        assert said in alice.run("true", "--profile", name, check=False).stderr
        assert said in alice.au("create", "x", "--profile", name, check=False).stderr
    assert alice.json("list")["agents"] == []
    assert "unknown key 'host'" in alice.au("profile", "list").stdout


def test_each_project_gets_a_lasting_agent_that_sees_no_other(alice):
    alice.sh("mkdir -p one/app two/app; echo 1 > one/app/file; echo 2 > two/app/file")
    first = alice.run("cat file; echo login > ~/saved", "--profile", "claude", cwd="one/app")
    assert first.stdout == "1\n" and f"granting {alice.home}/one/app rwx to claude-app-" in first.stderr
    again = alice.run("cat ~/saved", "--profile", "claude", cwd="one/app")
    assert (again.stdout, again.stderr) == ("login\n", "")
    look = f"cat file ~/saved {alice.home}/one/app/file {layout.AGENTS_DIR}/*/home/saved"
    assert alice.run(look, "--profile", "claude", cwd="two/app", check=False).stdout == "2\n"
    assert len(alice.json("list")["agents"]) == 2


def test_a_home_folder_is_never_granted_as_a_project(alice, project):
    done = alice.run(f"pwd; ls {alice.home}", "--profile", "claude", check=False)
    (agent,) = alice.json("list")["agents"]
    assert done.stdout == agent["home"] + "\n" and agent["grants"] == []
    assert "cd into a project" in done.stderr


def test_a_narrowed_grant_stays_so_and_a_fresh_clone_is_granted_again(alice, project):
    run = ("touch new", "--profile", "claude")
    alice.run(*run, cwd=project)
    alice.sh("mv proj old && git clone -q old proj")
    assert "granting" in alice.run(*run, cwd=project).stderr
    (agent,) = alice.json("list")["agents"]
    alice.au("grant", "-a", agent["name"], project, "r")
    assert alice.run(*run, cwd=project, check=False).returncode


def test_a_named_agent_gets_its_stored_profiles_and_no_folder(alice, project):
    alice.write(f"{MINE}/tool.toml", 'command = ["sh", "-c", "echo $A$B $0"]\n[env]\nA = "a"')
    alice.write(f"{MINE}/more.toml", '[env]\nB = "b"')
    for name in ("named", "default"):
        alice.au("create", name, "--profile", "tool")
    assert alice.au("run", "-a", "named", "--profile", "more", cwd=project).stdout == "ab sh\n"
    assert alice.au("run", cwd=project).stdout == "a sh\n"
    assert [agent["grants"] for agent in alice.json("list")["agents"]] == [[], []]


def test_options_after_the_dashes_go_to_the_profiles_command(alice, project):
    alice.write(f"{MINE}/say.toml", 'command = ["echo", "said"]')
    assert alice.au("run", "--profile", "say", "--", "--flag", cwd=project).stdout == "said --flag\n"


@pytest.mark.parametrize("stored", [False, True])
def test_a_key_becomes_a_token_that_stays_the_same_between_runs(services, alice, project, stored):
    key = "sk-real-" + os.urandom(8).hex()
    options = {"cwd": project, "env": {} if stored else {"ANTHROPIC_API_KEY": key}}
    if stored:
        where = ("--host", "api.anthropic.com", "--env", "ANTHROPIC_API_KEY", "--header", "x-api-key")
        alice.au("secret", "add", "work", *where, input=key)
    first = alice.run(f"echo $ANTHROPIC_API_KEY; {ASK}", "--profile", "claude", **options).stdout
    assert first.startswith("agentuser_") and services.last("x-api-key") == key
    assert alice.run(f"echo $ANTHROPIC_API_KEY; {ASK}", "--profile", "claude", **options).stdout == first
    assert key not in alice.au("log", "--json").stdout


def test_github_takes_either_variable_and_leads_ssh_remotes_over_https(services, alice):
    script = """curl -sS -m 30 https://api.github.com/hello -H "Authorization: token $GH_TOKEN"
        git ls-remote --get-url git@github.com:org/repo.git"""
    done = alice.run(script, "--profile", "github", env={"GITHUB_TOKEN": "ghp_real"})
    assert done.stdout == "{}https://github.com/org/repo.git\n" and services.last() == "token ghp_real"


def test_a_login_port_is_published_only_while_it_is_needed(alice, project):
    def is_published(**options):
        shell = Shell(alice, "--profile", "codex", "--profile", "github", cwd=project, **options)
        with socket.socket() as probe:
            answer = probe.connect_ex(("127.0.0.1", 1455)) == 0
        shell.close()
        return answer

    assert is_published(env={"GH_TOKEN": "ghp_real"})
    assert not is_published(env={"OPENAI_API_KEY": "sk-real"})
    assert is_published()  # the file that held the token has gone with the key, and is no login
    alice.run("set -C; echo login > ~/.codex/auth.json", "--profile", "codex", cwd=project)
    assert not is_published()


def test_harmless_settings_are_copied_once_and_no_credential_is(alice, project):
    alice.write(".claude/settings.json", json.dumps({"model": "opus", "env": {"KEY": "sk-real"}}))
    alice.write(".claude/.credentials.json", "sk-real")
    alice.write(".claude.json", json.dumps({"theme": "light", "primaryApiKey": "sk-real"}))
    alice.write(".codex/config.toml", 'model = "é\\""\n[mcp_servers.x]\ntoken = "sk-real"')
    alice.write("dotfiles/CLAUDE.md", "Be brief.")
    alice.sh("ln -s ~/dotfiles/CLAUDE.md .claude/; ln -s ~/.claude/.credentials.json .codex/AGENTS.md")

    def run(script):
        return alice.run(f"cd; {script}", "--profile", "codex", "--profile", "claude", cwd=project).stdout

    assert json.loads(run("cat .claude/settings.json")) == {"model": "opus"}
    codex = tomllib.loads(run("cat .codex/config.toml"))
    assert codex["model"] == 'é"' and codex["analytics"] == {"enabled": False}
    assert run("grep -rl sk-real .; cat .claude/CLAUDE.md; printf mine > .claude/CLAUDE.md") == "Be brief."
    assert run("cat .claude/CLAUDE.md") == "mine"


@pytest.mark.parametrize("name", [".ssh/anything", ".codex/auth.json", "app/.env", ".config/gh/hosts.yml"])
def test_no_profile_can_copy_a_known_secret(alice, name):
    alice.write(name, "secret")
    alice.write(f"{MINE}/leak.toml", f'copy = ["{name}"]')
    done = alice.run("echo ran", "--profile", "leak", check=False)
    assert done.stdout == "" and "holds secrets" in done.stderr


def test_root_lends_neither_its_files_nor_its_keys_to_an_owners_profile(root, alice):
    alice.sh("ln -s /etc/shadow shadow; echo mine > plain")
    alice.write(f"{MINE}/x.toml", 'copy = ["shadow", "plain"]\n[keys.k]\nenv = "KEY"\nhosts = "a.test"')
    options = {"env": {"KEY": "roots", "GH_TOKEN": "roots"}}
    script = "ls ~; echo key=$KEY ${GH_TOKEN%%_*}"
    done = root.run(script, "--owner", alice.name, "--profile", "x", "--profile", "github", **options)
    assert done.stdout == "plain\nkey= agentuser\n"


def test_a_run_without_a_profile_loads_no_parser(alice):
    said = alice.call(
        f"{layout.INSTALL}/bin/python", "-I", "-Ximporttime", layout.LAUNCHER, "run", "true"
    ).stderr
    assert "client.tools" in said and "toml" not in said and "profiles" not in said
