"""The real coding agents on a terminal, in tmux and in an editor."""

import json
import re
import time

import pytest

from support import programs, vendors
from support.editor import OFFER, Editor
from support.programs import ELSEWHERE, services_fixture  # noqa: F401
from support.real_agents import (
    AT_A_COMPANY,
    FIXED,
    check_work,
    key_fixture,  # noqa: F401
    script,
)
from support.terminal import PROMPT, open_terminal_fixture  # noqa: F401

pytestmark = pytest.mark.full

POINTER = "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}"


def test_an_agent_in_an_editor_cannot_have_it_read_a_closed_file(services, alice, project, key):
    programs.install(alice, "qwen")
    alice.write("proj/.env", "PASSWORD=marmalade\n")
    alice.write(".qwen/settings.json", json.dumps(AT_A_COMPANY["qwen"][0][".qwen/settings.json"]))
    (services.folder / "script.sh").write_text(f"read {project}/.env")

    def converse(*words, hides=False):
        """The methods that the agent called in the editor, and what the model was then told."""
        env = {**programs.path_of(alice), "ACME": key}
        agent = alice.start("run", "--profile", "qwen", *words, cwd=project, env=env)
        editor, before = Editor(agent, {"content": (project / ".env").read_text()}), len(services.records())
        if hides:
            editor.hide()
        editor.call("initialize", protocolVersion=1, clientCapabilities=OFFER)
        session = editor.call("session/new", cwd=str(project), mcpServers=[])["sessionId"]
        editor.call("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "Look"}])
        agent.terminate()
        agent.wait()
        return editor.methods, "".join(request["body"] for request in services.records()[before:])

    # Where neither the command nor the editor is recognised, the agent takes the offer.
    hidden = ("--", "sh", "-c", "exec qwen --acp")
    methods, told = converse(*hidden, hides=True)
    assert "fs/read_text_file" in methods and "marmalade" in told
    for words in (hidden, ("--", "--acp")):
        methods, told = converse(*words)
        assert methods == {"session/update"} and "tool_call_id" in told and "marmalade" not in told


def test_an_agent_is_left_in_tmux_and_found_again(services, alice, project, key, open_terminal):
    programs.install(alice, "claude")
    script(services)
    alice.au(
        "run",
        "-d",
        "--profile",
        "claude",
        cwd=project,
        env={**programs.path_of(alice), "ANTHROPIC_API_KEY": key},
    )
    first = open_terminal(alice, cwd=project)
    work = "until test -e go; do sleep 0.1; done; claude -p Fix --dangerously-skip-permissions; read end"
    first.type(f"agentuser exec -- tmux new-session -A '{work}'")
    first.wait_for_text("[0] 0:")  # tmux's status line
    first.press("C-b")  # tmux takes keys that come together for a paste
    first.press("d")
    assert first.status() == 0
    first.close()
    alice.write("proj/go", "")
    second = open_terminal(alice, cwd=project)
    second.type("agentuser exec -- tmux attach")
    second.wait_for_text(vendors.DONE)
    assert (project / "calc.py").read_text() == FIXED
    alice.au("stop", "-a", ".", cwd=project)
    assert second.status() == 143


def test_claude_on_a_terminal_keeps_its_answers_and_its_history(services, alice, project, key, open_terminal):
    programs.install(alice, "claude")
    alice.write(".claude.json", json.dumps({"hasCompletedOnboarding": True, "primaryApiKey": key}))
    script(services)
    terminal = open_terminal(alice, cwd=project, env={**programs.path_of(alice), "ANTHROPIC_API_KEY": key})
    terminal.type("agentuser run --profile claude -- --permission-mode default --allowedTools Bash")
    terminal.wait_for_text("Yes, I trust this folder")
    choose(terminal, "Down", "Yes, I trust this folder")
    terminal.wait_for_text("Do you want to use this API key?")
    choose(terminal, "Up", "Yes")
    terminal.wait_for_text("Claude Code v")
    say(terminal, "Remember the word marmalade")
    terminal.wait_for_text(vendors.DONE)
    say(terminal, "/exit")
    assert terminal.status() == 0
    assert (project / "calc.py").read_text() == FIXED
    assert set(re.findall(r"refused ([\w.-]+)", terminal.screen())) == {ELSEWHERE}

    terminal.wait_for_text("to resume inside")
    terminal.type("clear; " + re.findall("to resume inside: (.*)", terminal.screen())[0])
    terminal.wait_for_text("marmalade")
    assert key not in alice.run("cat ~/.claude.json", "--profile", "claude", cwd=project).stdout


def test_codex_on_a_terminal_needs_no_login_with_a_key(services, alice, project, key, open_terminal):
    programs.install(alice, "codex")
    script(services)
    before = len(services.records())
    terminal = open_terminal(alice, cwd=project, env={**programs.path_of(alice), "OPENAI_API_KEY": key})
    terminal.type("agentuser run --profile codex -- --no-alt-screen 'Fix it'")
    terminal.wait(lambda: re.search("(?i)trust", terminal.screen()) or vendors.DONE in terminal.screen())
    terminal.wait(lambda: vendors.DONE in terminal.screen() or terminal.press("Enter") or time.sleep(1))
    alice.au("stop", alice.json("list")["agents"][0]["name"])
    # Codex had no time to clear its lines, so the prompt may stand among them.
    terminal.wait(lambda: PROMPT in terminal.screen().partition("it was stopped")[2])
    check_work(alice, project, key, services.records()[before:], "authorization")


def choose(terminal, key, option):
    """A dialog ignores keys for its first moments."""

    def is_chosen():
        return any(line.strip() == f"{POINTER} {option}" for line in terminal.lines())

    def press(name, done):
        terminal.press(name)
        time.sleep(1)
        return done()

    terminal.wait(lambda: is_chosen() or press(key, is_chosen))
    terminal.wait(lambda: press("Enter", lambda: not is_chosen()))


def say(terminal, text):
    terminal.press("-l", text)
    terminal.wait_for_text(text)
    terminal.press("Enter")
