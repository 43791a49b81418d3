"""The real coding agents, installed in the owner's home, against scripted models under the real hosts."""

import re
import urllib.parse

import pytest

from support import programs, vendors
from support.programs import ELSEWHERE, services_fixture  # noqa: F401
from support.real_agents import (
    AGENTS,
    FIXED,
    TESTS,
    check_work,
    key_fixture,  # noqa: F401
    script,
)

pytestmark = pytest.mark.full


@pytest.mark.parametrize("name", AGENTS)
def test_an_agent_edits_tests_and_commits_through_a_token(name, services, alice, project, key):
    variable, header, arguments = AGENTS[name]
    programs.install(alice, name)
    script(services)
    before = len(services.records())

    env = {**programs.path_of(alice), variable: key}
    done = alice.au("run", "--profile", name, "--", *arguments, cwd=project, env=env)

    assert vendors.DONE in done.stdout
    assert f"granting the toolchain {alice.home}/{programs.NVM} rx" in done.stderr
    assert f"refused {ELSEWHERE}" in done.stderr
    check_work(alice, project, key, services.records()[before:], header)


@pytest.mark.parametrize("name", ["claude", "codex"])
def test_an_agent_is_refused_asks_is_approved_and_goes_on(name, services, alice, project, key, wait_for):
    variable, _, arguments = AGENTS[name]
    programs.install(alice, name)
    fetch = f"curl -sS -m 20 https://{ELSEWHERE}/hello"
    steps = f"{fetch} || agentuser ask {ELSEWHERE} --reason 'for the docs' && {fetch} > fetched"
    (services.folder / "script.sh").write_text(steps)
    before, env = len(services.records()), {**programs.path_of(alice), variable: key}
    run = alice.start("run", "-n", "--profile", name, "--", *arguments, cwd=project, env=env)

    def asked():
        return [one for one in alice.json("approve", "--list")["requests"] if one["reason"] == "for the docs"]

    alice.au("approve", wait_for(asked, 300)[0]["id"], "--for-session")
    assert vendors.DONE in run.communicate()[0] and (project / "fetched").read_text() == "{}"
    assert any("agentuser ask HOST" in request["body"] for request in services.records()[before:])


def test_aider_edits_tests_and_commits_with_a_stored_secret(services, alice, project, key):
    programs.install(alice, "aider")
    alice.au("secret", "add", "mine", "--host", "api.openai.com", "--env", "OPENAI_API_KEY", input=key)
    (services.folder / "script.sh").write_text(f"calc.py\n```\n{FIXED}```\n")
    before = len(services.records())

    options = ["--model", "gpt-4o", "--edit-format", "whole", "--no-stream", "--yes-always", "--no-gitignore"]
    options += [
        "--auto-test",
        "--test-cmd",
        f"sh pry.sh > pried.txt 2>&1; {TESTS}",
        "-m",
        "Fix it",
        "calc.py",
    ]
    alice.au("run", "--profile", "aider", "--", *options, cwd=project, env=programs.path_of(alice))

    check_work(alice, project, key, services.records()[before:], "authorization")


def test_codex_runs_its_own_sandbox_only_under_nested(services, alice, project):
    programs.install(alice, "codex")
    options = {"cwd": project, "env": programs.path_of(alice)}
    command = ["--", "codex", "sandbox", "-c", "sandbox_mode=workspace-write", "--", "touch", "made"]
    assert alice.au("run", "--profile", "codex", *command, check=False, **options).returncode
    assert not (project / "made").exists()
    alice.au("run", "--profile", "codex", "--nested", *command, **options)
    assert (project / "made").exists()


def test_codex_logs_in_through_its_callback_and_stays_logged_in(services, alice, project):
    programs.install(alice, "codex")
    options = {"cwd": project, "env": programs.path_of(alice)}
    run = ["run", "--profile", "codex", "--", "codex", "login"]
    assert alice.au(*run, "status", check=False, **options).returncode

    login = alice.start(*run, **options)
    said = ""
    while not (found := re.search(r"https://auth\S+", said)):
        line = login.stderr.readline()
        said += line
        assert line, said
    url = found[0]
    asked = dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))
    alice.call("curl", "-sSL", f"{asked['redirect_uri']}?code=granted&state={asked['state']}", check=False)
    assert login.wait() == 0, login.stderr.read()

    assert "Logged in" in alice.au(*run, "status", **options).stderr
    assert not (alice.home / ".codex").exists()
    alice.sh("mkdir other")
    assert alice.au(*run, "status", check=False, **options | {"cwd": "other"}).returncode
