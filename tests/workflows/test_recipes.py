"""Each recipe of the manual works as it is written."""

import json
import re

import pytest

from support import manual, programs
from support.containers import IMAGE_FILES, docker_fixture  # noqa: F401
from support.editor import OFFER, Editor
from support.programs import GATEWAY, services_fixture  # noqa: F401

PAGE = "docs/recipes.md"
COMPANY, EDITOR = "Use a company's gateway", "Use an agent from your editor"
DRAFTS, HARNESS = "Run several agents at once", "Try many commands from a harness"
CONTAINERS = "Let an agent use containers"


def test_each_recipe_has_a_test():
    assert re.findall(r"(?m)^## (.*)", manual.section(PAGE)) == [COMPANY, EDITOR, DRAFTS, HARNESS, CONTAINERS]


@pytest.mark.full
def test_a_companys_gateway(services, alice, project):
    programs.install(alice, "claude")
    text, before = manual.section(PAGE, COMPANY).replace("llm.corp.example", GATEWAY), len(services.records())
    manual.follow(alice, text, cwd=project, env=programs.path_of(alice))
    asked = [one["headers"] for one in services.records()[before:] if "Say hello" in one["body"]]
    key = re.search(r"ANTHROPIC_AUTH_TOKEN=(\S+)", text)[1]
    assert {(one["host"], one["authorization"]) for one in asked} == {(GATEWAY, f"Bearer {key}")}


@pytest.mark.full
def test_an_editor(services, alice, project):
    programs.install(alice, "gemini")
    (services.folder / "script.sh").write_text("id -un > who")
    (server,) = json.loads(manual.blocks(manual.section(PAGE, EDITOR), "json"))["agent_servers"].values()
    env = {**programs.path_of(alice), "GEMINI_API_KEY": "the-real-key"}
    agent = alice.spawn(server["command"], *server["args"], cwd=project, env=env)
    editor = Editor(agent, {"outcome": {"outcome": "selected", "optionId": "proceed_once"}})
    editor.call("initialize", protocolVersion=1, clientCapabilities=OFFER)
    session = editor.call("session/new", cwd=str(project), mcpServers=[])["sessionId"]
    editor.call("session/set_model", sessionId=session, modelId="gemini-2.5-pro")
    editor.call("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "Look"}])
    assert (project / "who").read_text().startswith("au-")
    assert editor.methods == {"session/update", "session/request_permission"}
    assert services.last("x-goog-api-key") == "the-real-key"


def test_parallel_drafts(alice, project):
    manual.follow(alice, manual.section(PAGE, DRAFTS), cwd=project)
    assert (project / "README.md").read_text().endswith("Usage\n") and (project / "src/new.py").exists()


def test_a_harness(alice, project):
    text = manual.section(PAGE, HARNESS)
    alice.write("harness.py", manual.blocks(text, "python"))
    manual.follow(alice, text, cwd=project)


@pytest.mark.full
def test_containers(docker, alice, project):
    """No public registry can be reached, so the new agent is given an image of that name."""
    creating, grant, rest = manual.section(PAGE, CONTAINERS).partition("$ agentuser grant")
    manual.follow(alice, creating + "```", cwd=project)
    alice.run(f"tar -C {IMAGE_FILES} -c bin | docker import - alpine", "-a", "builder")
    manual.follow(alice, "```console\n" + grant + rest, cwd=project)
