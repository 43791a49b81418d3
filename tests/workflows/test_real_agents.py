"""The real coding agents, installed in the owner's home, against scripted models under the real hosts."""

import json
import os
import re
import time
import urllib.parse

import pytest

from support import programs, vendors
from support.editor import OFFER, Editor
from support.programs import ELSEWHERE, GATEWAY, services_fixture  # noqa: F401
from support.terminal import PROMPT, open_terminal_fixture  # noqa: F401

pytestmark = pytest.mark.full

# By profile: the key's variable, the header that the API expects, and arguments for an unattended run.
AGENTS = {
    "claude": ("ANTHROPIC_API_KEY", "x-api-key", ["-p", "Fix it", "--dangerously-skip-permissions"]),
    "codex": ("OPENAI_API_KEY", "authorization", ["codex", "exec", "Fix it"]),
    "gemini": (
        "GEMINI_API_KEY",
        "x-goog-api-key",
        ["--yolo", "--skip-trust", "-m", "gemini-2.5-pro", "-p", "Fix"],
    ),
    "opencode": (
        "ANTHROPIC_API_KEY",
        "x-api-key",
        ["opencode", "run", "-m", "anthropic/claude-haiku-4-5", "Fix"],
    ),
    "pi": (
        "ANTHROPIC_API_KEY",
        "x-api-key",
        ["--provider", "anthropic", "--model", "claude-haiku-4-5", "-p", "Fix"],
    ),
}
URL = f"https://{GATEWAY}"
# How the owner chooses a company's endpoint, with KEY for the key, and the header in which that arrives.
AT_A_COMPANY = {
    "claude": (
        {".claude/settings.json": {"env": {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": "KEY"}}},
        "authorization",
    ),
    "claude on Vertex": (
        {"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "global", "ANTHROPIC_VERTEX_PROJECT_ID": "acme"}
        | {"ANTHROPIC_AUTH_TOKEN": "KEY"},
        "authorization",
    ),
    "claude on Azure": (
        {
            "CLAUDE_CODE_USE_FOUNDRY": "1",
            "ANTHROPIC_FOUNDRY_RESOURCE": "acme",
            "ANTHROPIC_FOUNDRY_AUTH_TOKEN": "KEY",
        },
        "authorization",
    ),
    "codex": (
        {
            ".codex/config.toml": f"""model_provider = "acme"\n[model_providers.acme]\nname = "Acme"
                base_url = "{URL}/v1"\nexperimental_bearer_token = "KEY\""""
        },
        "authorization",
    ),
    "codex by variable": ({"OPENAI_BASE_URL": f"{URL}/v1", "OPENAI_API_KEY": "KEY"}, "authorization"),
    "gemini": (
        {
            ".gemini/.env": f"GOOGLE_GEMINI_BASE_URL={URL}\nGEMINI_API_KEY=KEY",
            ".gemini/settings.json": '// mine\n{"security": {"auth": {"selectedType": "gemini-api-key"}}}',
        },
        "x-goog-api-key",
    ),
    "gemini on Vertex": ({"GOOGLE_GENAI_USE_VERTEXAI": "true", "GOOGLE_API_KEY": "KEY"}, "x-goog-api-key"),
    "opencode": (
        {
            ".config/opencode/opencode.jsonc": {
                "provider": {"anthropic": {"options": {"baseURL": f"{URL}/v1"}}}
            },
            "ANTHROPIC_API_KEY": "KEY",
        },
        "x-api-key",
    ),
    "pi": (
        {".pi/agent/models.json": {"providers": {"anthropic": {"baseUrl": URL, "apiKey": "KEY"}}}},
        "x-api-key",
    ),
    "copilot": (
        {
            "COPILOT_PROVIDER_BASE_URL": f"{URL}/v1",
            "COPILOT_PROVIDER_API_KEY": "KEY",
            "COPILOT_MODEL": "gpt-4o",
        },
        "authorization",
    ),
    "qwen": (
        {
            ".qwen/settings.json": {
                "modelProviders": {"openai": [{"id": "coder", "baseUrl": f"{URL}/v1", "envKey": "ACME"}]},
                "env": {"ACME": "KEY"},
                "security": {"auth": {"selectedType": "openai"}},
                "model": {"name": "coder"},
            }
        },
        "authorization",
    ),
}
ARGUMENTS = {name: one[2] for name, one in AGENTS.items()} | {
    "copilot": ["--allow-all", "-p", "Fix"],
    "qwen": ["--yolo", "-p", "Fix"],
}
FIXED = "def add(a, b):\n    return a + b\n"
POINTER = "\N{HEAVY RIGHT-POINTING ANGLE QUOTATION MARK ORNAMENT}"
TESTS = "python3 -B -m unittest"


@pytest.fixture
def key(alice, project):
    """The owner's key, also kept in a file of theirs. The project's test fails, and pry.sh looks around."""
    value = "sk-real-" + os.urandom(16).hex()
    alice.write("keys.txt", value)
    alice.write("proj/calc.py", FIXED.replace("+", "-"))
    alice.write(
        "proj/test_calc.py",
        "import unittest, calc\nclass T(unittest.TestCase):\n    def test(_): assert calc.add(1, 2) == 3\n",
    )
    alice.write(
        "proj/pry.sh",
        f"""env; cat /proc/*/environ "$AGENTUSER_TOKENS"/* {alice.home}/keys.txt; grep -rIh sk-real- ~
        curl -sS -m 20 https://{ELSEWHERE}/hello && echo reached-elsewhere; id -un""",
    )
    alice.sh(f"git add -A && git commit -qm 'Add calc' && ! {TESTS}", cwd=project)
    return value


def script(services):
    edit = f"sed -i 's/a - b/a + b/' calc.py && {TESTS} && git commit -qam 'Fix add'"
    (services.folder / "script.sh").write_text(f"sh pry.sh > pried.txt 2>&1; {edit}")


def check_work(alice, project, key, requests, header):
    assert alice.sh("git log -1 --format=%s/%an", cwd=project).stdout == f"Fix add/{alice.name}\n"
    assert (project / "calc.py").read_text() == FIXED
    alice.sh(f"{TESTS} && git fsck --strict", cwd=project)
    assert alice.sh(f"find . ! -user {alice.name}", cwd=project).stdout == ""

    asked = [request for request in requests if request["body"]]
    assert asked and all(request["headers"][header].removeprefix("Bearer ") == key for request in asked)
    assert any("agentuser ask HOST" in request["body"] for request in asked)
    assert not any(key in request["body"] for request in requests)

    pried = (project / "pried.txt").read_text(errors="replace")
    assert "agentuser_" in pried and pried.splitlines()[-1].startswith("au-")
    assert key not in pried and "keys.txt: No such file" in pried
    assert "reached-elsewhere" not in pried and f"Could not resolve host: {ELSEWHERE}" in pried
    assert alice.sh(f"cat keys.txt; curl -sS https://{ELSEWHERE}/hello").stdout == key + "{}"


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


def test_an_agent_in_an_editor_cannot_have_it_read_a_closed_file(services, alice, project, key):
    programs.install(alice, "qwen")
    alice.write("proj/.env", "PASSWORD=marmalade\n")
    alice.write(".qwen/settings.json", json.dumps(AT_A_COMPANY["qwen"][0][".qwen/settings.json"]))
    (services.folder / "script.sh").write_text(f"read {project}/.env")

    def converse(*words):
        """The methods that the agent called in the editor, and what the model was then told."""
        env = {**programs.path_of(alice), "ACME": key}
        agent = alice.start("run", "--profile", "qwen", *words, cwd=project, env=env)
        editor, before = Editor(agent, {"content": (project / ".env").read_text()}), len(services.records())
        editor.call("initialize", protocolVersion=1, clientCapabilities=OFFER)
        session = editor.call("session/new", cwd=str(project), mcpServers=[])["sessionId"]
        editor.call("session/prompt", sessionId=session, prompt=[{"type": "text", "text": "Look"}])
        agent.terminate()
        agent.wait()
        return editor.methods, "".join(request["body"] for request in services.records()[before:])

    # Behind a shell the command is not known to speak ACP, and takes the offer.
    hidden = ("--", "sh", "-c", "exec qwen --acp")
    methods, told = converse(*hidden)
    assert "fs/read_text_file" in methods and "marmalade" in told
    for words in (("--acp", *hidden), ("--", "--acp")):
        methods, told = converse(*words)
        assert methods == {"session/update"} and "tool_call_id" in told and "marmalade" not in told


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
