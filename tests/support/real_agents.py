"""How each real agent is set up and started, the task that it gets, and the checks of its work."""

import os

import pytest

from support.programs import ELSEWHERE, GATEWAY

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
TESTS = "python3 -B -m unittest"


@pytest.fixture(name="key")
def key_fixture(alice, project):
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
