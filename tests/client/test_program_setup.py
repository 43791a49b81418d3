"""The endpoint, keys and restrictions that the owner has given an agent's program. No session is needed."""

import json
import os

import pytest

from agentuser.client import profiles
from agentuser.client.caller import FrontEndUser
from agentuser.client.program_setup import ProgramSetup
from agentuser.errors import Error
from agentuser.model import settings_files
from agentuser.session import home

KEY, URL = "hunter2-hunter2", "https://llm.corp.test/v1"
OPENCODE, CLAUDE = ".config/opencode/opencode.json", ".claude/settings.json"


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    """Takes a profile's name, and the owner's variables and files, whose names have a dot."""

    def read(name, given):
        monkeypatch.setattr(
            os, "environ", {k: v.replace("~", str(tmp_path)) for k, v in given.items() if "." not in k}
        )
        for place, value in given.items():
            if "." in place:
                (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / place).write_text(value if isinstance(value, str) else json.dumps(value))
        caller = FrontEndUser(None)
        caller.home = str(tmp_path)
        return ProgramSetup(caller, profiles.load(caller, name.split()), "/proj", [name], {})

    return read


CHOSEN = [
    ("claude", {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY}),
    ("claude", {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_CUSTOM_HEADERS": f"X-Team: a\nX-Corp-Key: {KEY}"}),
    ("claude", {CLAUDE: {"env": {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_AUTH_TOKEN": KEY}}}),
    (
        "claude",
        {
            "CLAUDE_CONFIG_DIR": "~/w",
            "w/settings.json": {"env": {"ANTHROPIC_BASE_URL": URL}},
            "ANTHROPIC_API_KEY": KEY,
        },
    ),
    (
        "claude",
        {"CLAUDE_CODE_USE_BEDROCK": "1", "ANTHROPIC_BEDROCK_BASE_URL": URL, "AWS_BEARER_TOKEN_BEDROCK": KEY},
    ),
    ("codex", {".codex/config.toml": f'openai_base_url = "{URL}"', "CODEX_API_KEY": KEY}),
    (
        "codex",
        {
            ".codex/config.toml": f'model_provider = "a"\n[model_providers.a]\nbase_url = "{URL}"\n'
            'env_key = "A"\n[model_providers.b]\nbase_url = "https://b.test"',
            "A": KEY,
        },
    ),
    ("gemini", {".gemini/.env": f'export GOOGLE_GEMINI_BASE_URL="{URL}"\nGEMINI_API_KEY={KEY} # mine'}),
    ("aider", {".aider.conf.yml": f"openai-api-base: {URL}\napi-key:\n  - openai={KEY}"}),
    ("aider", {"OPENAI_API_BASE": URL, "OPENAI_API_KEY": KEY}),
    (
        "opencode",
        {
            OPENCODE + "c": '{"provider": {"openai": {"options": {"baseURL": "{env:U}",},},}, /* x */}',
            "U": URL,
            "OPENAI_API_KEY": KEY,
        },
    ),
    (
        "opencode",
        {
            OPENCODE: {"provider": {"openai": {"options": {"baseURL": URL, "apiKey": "{file:~/a.txt}"}}}},
            "a.txt": KEY,
        },
    ),
    (
        "pi",
        {".pi/agent/models.json": {"providers": {"anthropic": {"baseUrl": URL, "headers": {"x-auth": KEY}}}}},
    ),
    ("pi", {"ANTHROPIC_BASE_URL": URL, "ANTHROPIC_API_KEY": KEY}),
    ("copilot", {"COPILOT_PROVIDER_BASE_URL": URL, "COPILOT_PROVIDER_API_KEY": KEY}),
    ("qwen", {".qwen/.env": f"OPENAI_BASE_URL={URL}\nOPENAI_API_KEY={KEY}"}),
]


@pytest.mark.parametrize(("name", "given"), CHOSEN)
def test_the_key_goes_to_the_chosen_endpoint_alone(set_up, name, given):
    setup = set_up(name, given)
    assert setup.routing.origins == ["https://llm.corp.test:443"]
    assert [key.hosts for key in setup.profile.keys if KEY in map(setup.key, key.env)] == [["llm.corp.test"]]
    inside = json.dumps([setup.env, setup.enforced, setup.home_files])
    assert URL in inside and KEY not in inside
    open_hosts = {*setup.profile.hosts, *(host for key in setup.profile.keys for host in key.hosts)}
    assert setup.routing.closed and setup.routing.closed.isdisjoint(open_hosts)


@pytest.mark.parametrize("name", sorted({name for name, _ in CHOSEN}))
def test_with_nothing_chosen_a_profile_stays_as_it_is(set_up, name):
    setup, plain = set_up(name, {"CLAUDE_CODE_USE_BEDROCK": "0"}), profiles.load(FrontEndUser(None), [name])
    assert (setup.profile.hosts, setup.profile.keys) == (plain.hosts, plain.keys)
    assert not (setup.routing.origins or setup.routing.required or setup.enforced or setup.wants)


@pytest.mark.parametrize(
    ("name", "given", "said"),
    [
        ("claude", {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1"}, "bedrock-runtime.eu-west-1."),
        (
            "claude",
            {CLAUDE: {"env": {"CLAUDE_CODE_USE_VERTEX": 1, "CLOUD_ML_REGION": "europe-west1"}}},
            "gcloud auth",
        ),
        (
            "claude",
            {"CLAUDE_CODE_USE_FOUNDRY": "true", "ANTHROPIC_FOUNDRY_RESOURCE": "a"},
            "a.services.ai.azure.com",
        ),
        (
            "claude",
            {CLAUDE: {"apiKeyHelper": "vault read llm"}, "ANTHROPIC_BASE_URL": URL},
            "--command 'vault read llm'",
        ),
        ("gemini", {"GOOGLE_GENAI_USE_VERTEXAI": "true", "GEMINI_API_KEY": KEY}, "--env GOOGLE_API_KEY"),
        ("opencode", {OPENCODE: {"model": "amazon-bedrock/claude"}}, "--env AWS_BEARER_TOKEN_BEDROCK"),
    ],
)
def test_a_login_that_stays_outside_needs_a_secret(set_up, name, given, said):
    (required,) = set_up(name, given).routing.required
    assert required.hint.startswith("agentuser secret add") and said in required.hint


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"ANTHROPIC_BASE_URL": "llm.corp.test"}, "must start with https://"),
        ({"ANTHROPIC_BASE_URL": "https://*"}, "more than one host"),
        ({"ANTHROPIC_BASE_URL": f"https://me:{KEY}@llm.corp.test"}, "holds a credential"),
        ({"CLAUDE_CODE_USE_FOUNDRY": "1"}, "address is not known"),
        ({CLAUDE: '{"permissions": {"deny": ["Bash"'}, "not valid JSON at line 1"),
    ],
)
def test_a_choice_that_cannot_be_followed_stops_the_run(set_up, given, said):
    with pytest.raises(Error, match=said) as caught:
        set_up("claude", given)
    assert KEY not in caught.value.message and caught.value.hint


def test_a_provider_takes_nothing_from_another_profile(set_up):
    config = f'model_provider = "a"\n[model_providers.a]\nbase_url = "{URL}"\nrequires_openai_auth = true'
    found = set_up("github codex", {".codex/config.toml": config}).profile
    assert "github.com" in found.hosts and "api.openai.com" not in found.hosts
    assert {key.name: key.hosts[0] for key in found.keys} == {
        "github": "github.com",
        "openai": "llm.corp.test",
    }


def test_pi_cannot_fall_back_from_a_default_provider_that_has_no_key(set_up):
    models = {".pi/agent/models.json": {"providers": {"corp": {"baseUrl": URL}}}}
    assert set_up("pi", models).profile.keys
    assert not set_up("pi", models | {".pi/agent/settings.json": {"defaultProvider": "corp"}}).profile.keys


@pytest.mark.parametrize(
    ("default", "keys", "reached"),
    [
        ("groq", ["GROQ_API_KEY", "ANTHROPIC_API_KEY"], set()),
        ("openai-codex", ["ANTHROPIC_API_KEY"], set()),
        ("google", ["ANTHROPIC_API_KEY"], {"gemini"}),  # its key may be a stored secret
        ("google", ["GEMINI_API_KEY"], {"anthropic", "anthropic-bearer", "openai", "openrouter", "gemini"}),
    ],
)
def test_pi_cannot_fall_back_from_a_built_in_provider(set_up, default, keys, reached):
    given = {".pi/agent/settings.json": {"defaultProvider": default}} | dict.fromkeys(keys, KEY)
    found = (setup := set_up("pi", given)).profile
    assert any(default in want.what for want in setup.wants) != ("anthropic" in reached)
    assert {key.name for key in found.keys} == reached
    assert ("api.anthropic.com" in found.hosts) == ("anthropic" in reached)


def test_another_file_that_cannot_be_read_is_named(set_up, tmp_path):
    (want,) = set_up("claude", {CLAUDE: '{"model": '}).wants
    assert f"{tmp_path}/{CLAUDE}" in want.what


@pytest.mark.parametrize(
    ("name", "file", "rules"),
    [
        ("claude", CLAUDE, {"permissions": {"deny": ["Bash(git reset:*)"], "ask": ["WebFetch"]}}),
        ("codex", ".codex/config.toml", {"approval_policy": "untrusted", "features": {"apps": False}}),
        (
            "gemini",
            ".gemini/settings.json",
            {"tools": {"exclude": ["web_fetch"]}, "security": {"disableYoloMode": True}},
        ),
        ("opencode", OPENCODE, {"permission": {"bash": {"*": "deny", "git *": "allow"}}}),
        ("copilot", ".copilot/settings.json", {"deniedUrls": ["a.test"]}),
        ("pi", ".pi/agent/settings.json", {"defaultTools": ["read"]}),
        ("qwen", ".qwen/settings.json", {"permissions": {"deny": ["Bash(rm *)"]}}),
    ],
)
def test_restrictions_follow_the_owners_file_and_leave_the_agents_own_settings(
    set_up, tmp_path, name, file, rules
):
    enforced = set_up(name, {file: settings_files.render(file, rules | {"other": KEY})}).enforced
    copy = tmp_path / "agent" / file
    copy.parent.mkdir(parents=True)
    for wanted, expected in (({file: json.dumps(enforced[file])}, rules), ({}, {})):
        if wanted:
            copy.write_text(settings_files.render(file, {"own": 1}))
        assert home.enforce(f"{tmp_path}/agent", wanted, {}) == []
        assert json.dumps(settings_files.parse(file, copy.read_bytes()).get("permission")) == json.dumps(
            expected.get("permission")
        )
        assert settings_files.parse(file, copy.read_bytes()) == {"own": 1, **expected}


def test_a_rule_about_the_home_means_the_owners_too(set_up, tmp_path):
    enforced = set_up("claude", {CLAUDE: {"permissions": {"deny": ["Read(~/app/keys/**)"]}}}).enforced
    assert enforced[CLAUDE]["permissions"]["deny"] == [
        "Read(~/app/keys/**)",
        f"Read(/{tmp_path}/app/keys/**)",
    ]
