"""The real coding agents follow the endpoint and the restrictions that their owner has set."""

import json
import re

import pytest

from support import programs, vendors
from support.programs import ELSEWHERE, GATEWAY, services_fixture  # noqa: F401
from support.real_agents import (
    ARGUMENTS,
    AT_A_COMPANY,
    FIXED,
    URL,
    check_work,
    key_fixture,  # noqa: F401
    script,
)

pytestmark = pytest.mark.full


@pytest.mark.parametrize("case", AT_A_COMPANY)
def test_an_agent_works_through_the_endpoint_that_its_owner_chose(case, services, alice, project, key):
    name, (chosen, header), env = case.split()[0], AT_A_COMPANY[case], programs.path_of(alice)
    programs.install(alice, name)
    for place, value in chosen.items():
        text = re.sub(r"\bKEY\b", key, value if isinstance(value, str) else json.dumps(value))
        if place.startswith("."):
            alice.write(place, text)
        else:
            env[place] = text
    script(services)
    before = len(services.records())

    done = alice.au("run", "--profile", name, "--", *ARGUMENTS[name], cwd=project, env=env)

    assert vendors.DONE in done.stdout
    assert re.findall(r"refused ([\w.-]+)", done.stderr) == [ELSEWHERE]
    requests = services.records()[before:]
    check_work(alice, project, key, requests, header)
    host = {"Vertex": "aiplatform.googleapis.com", "Azure": "acme.services.ai.azure.com"}.get(
        case.split()[-1], GATEWAY
    )
    assert {request["headers"]["host"] for request in requests} == {host}


@pytest.mark.parametrize(
    ("name", "env", "host"),
    [
        (
            "claude",
            {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"},
            "bedrock-runtime.eu-west-1.amazonaws.com",
        ),
        ("copilot", {}, "api.github.com"),
    ],
)
def test_the_key_arrives_where_no_model_is_scripted(name, env, host, services, alice, project, key):
    programs.install(alice, name)
    env = (
        env
        | programs.path_of(alice)
        | dict.fromkeys(("AWS_BEARER_TOKEN_BEDROCK", "COPILOT_GITHUB_TOKEN"), key)
    )
    before = len(services.records())
    done = alice.au(
        "run", "--timeout", "40s", "--profile", name, "--", "-p", "Fix", cwd=project, env=env, check=False
    )
    seen = {
        (one["headers"]["host"], one["headers"].get("authorization", " ").split(" ")[-1])
        for one in services.records()[before:]
    }
    assert seen == {(host, key)}, done.stdout + done.stderr


def test_claude_keeps_to_a_rule_that_its_owner_adds_later(services, alice, project, key):
    programs.install(alice, "claude")
    (services.folder / "script.sh").write_text("git reset --hard")
    options = {"cwd": project, "env": {**programs.path_of(alice), "ANTHROPIC_API_KEY": key}}
    for denied in ([], ["Bash(git reset:*)"]):
        alice.write(".claude/settings.json", json.dumps({"model": "opus", "permissions": {"deny": denied}}))
        alice.write("proj/calc.py", FIXED)
        alice.au("run", "--profile", "claude", "--", *ARGUMENTS["claude"], **options)
        assert ((project / "calc.py").read_text() == FIXED) == bool(denied)


def test_aider_works_through_the_endpoint_in_its_settings(services, alice, project, key):
    programs.install(alice, "aider")
    alice.write(
        ".aider.conf.yml",
        f"model: gpt-4o\nopenai-api-base: {URL}/v1\nopenai-api-key: {key}\nauto-commits: false\n",
    )
    (services.folder / "script.sh").write_text(f"calc.py\n```\n{FIXED}```\n")
    before = len(services.records())
    options = [
        "--edit-format",
        "whole",
        "--no-stream",
        "--yes-always",
        "--no-gitignore",
        "-m",
        "Fix",
        "calc.py",
    ]
    alice.au("run", "--profile", "aider", "--", *options, cwd=project, env=programs.path_of(alice))
    assert (project / "calc.py").read_text() == FIXED and alice.sh("git diff", cwd=project).stdout
    seen = {(one["headers"]["host"], one["headers"]["authorization"]) for one in services.records()[before:]}
    assert seen == {(GATEWAY, f"Bearer {key}")}
