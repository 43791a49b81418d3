"""Which files count as secrets, and what may be copied from the owner's home."""

import json
import stat
import tomllib
from pathlib import Path

import pytest

from agentuser import layout
from agentuser.errors import Error
from agentuser.model import lists, mcp, policy
from agentuser.model.tool_settings import SettingsCleaner
from agentuser.tree import classify

SHIPPED = Path(layout.DATA_DIR, "paths.toml").read_bytes()

_MCP = '{"mcpServers": {"db": {"command": "x", "env": {"MYSQL_PWD": "hunter2"}}}}'
_MAVEN = "<settings><servers><server><id>a</id><password>hunter2</password></server></servers></settings>"
_MISE = '[env]\nAZURE_KEY = "hunter2"\n'
_BUN = '[install.scopes]\ncorp = { token = "hunter2", url = "https://npm.corp/" }\n'
_PIP = "[global]\nindex-url = https://me:hunter2@pypi.corp/simple\n"
_CARGO = '[registries.corp]\ntoken = "Bearer hunter2"\n'
_AGENT = '{"env": {"ANTHROPIC_AUTH_TOKEN": "hunter2"}}'
_PROVIDER = '{"provider": {"corp": {"options": {"apiKey": "hunter2"}}}}'
_SOURCES = '<data-source name="db"><jdbc-url>jdbc:mysql://db/a?user=me&amp;password=hunter2</jdbc-url>'
# Each settings file on the list, with a credential in the form that its tool reads.
WITH_CREDENTIAL = {
    ".npmrc": "//npm.corp/:_authToken=hunter2\n",
    ".yarnrc": '"//npm.corp/:_authToken" "hunter2"\n',
    ".yarnrc.yml": 'npmRegistries:\n  //npm.corp:\n    npmAuthIdent: "me:hunter2"\n',
    **dict.fromkeys(("bunfig.toml", ".bunfig.toml"), _BUN),
    **dict.fromkeys(("pip.conf", "pip.ini"), _PIP),
    "uv.toml": '[[index]]\nurl = "https://me:hunter2@pypi.corp/simple"\n',
    ".condarc": "channels:\n  - https://conda.anaconda.org/t/ab-0123-hunter2/corp\n",
    **dict.fromkeys((".cargo/config.toml", ".cargo/config"), _CARGO),
    ".bundle/config": '---\nBUNDLE_GEMS__CORP__COM: "me:hunter2"\n',
    ".gemrc": ":sources:\n- https://me:hunter2@gems.corp/\n",
    "NuGet.Config": '<Corp><add key="Username" value="me" /><add key="ClearTextPassword" value="hunter2" />',
    "gradle.properties": "ossrhPassword=hunter2\n",
    "local.properties": "sdk.dir=/opt/android\nMAPS_API_KEY=hunter2\n",
    **dict.fromkeys((".m2/settings.xml", ".mvn/settings.xml"), _MAVEN),
    ".terraformrc": 'credentials "app.terraform.io" {\n  token = "hunter2"\n}\n',
    "sentry.properties": "defaults.org=corp\nauth.token=hunter2\n",
    ".curlrc": 'user = "me:hunter2"\n',
    ".wgetrc": "http_password = hunter2\n",
    ".gitconfig": "[http]\n\textraHeader = Authorization: Basic bWU6aHVudGVyMg==\n",
    ".lfsconfig": "[lfs]\n\turl = https://me:hunter2@lfs.corp/a\n",
    ".flaskenv": "SECRET_KEY=hunter2\n",
    **dict.fromkeys((".envrc", ".envrc.local"), "export AZURE_OPENAI_KEY=hunter2\n"),
    **dict.fromkeys(("mise.toml", "mise.local.toml", ".mise.toml", ".mise.local.toml"), _MISE),
    **dict.fromkeys((".mcp.json", ".cursor/mcp.json", ".gemini/settings.json", ".qwen/settings.json"), _MCP),
    **dict.fromkeys((".pi/settings.json", ".zed/settings.json", ".github/copilot/settings.json"), _MCP),
    **dict.fromkeys((".claude/settings.json", ".claude/settings.local.json"), _AGENT),
    ".github/copilot/settings.local.json": _AGENT,
    ".codex/config.toml": '[model_providers.corp]\nexperimental_bearer_token = "hunter2"\n',
    ".aider.conf.yml": "api-key:\n  - gemini=hunter2\n",
    **dict.fromkeys(("opencode.json", "opencode.jsonc", "crush.json", ".crush.json"), _PROVIDER),
    ".vscode/settings.json": '{"sqltools.connections": [{"server": "db", "password": "hunter2"}]}',
    ".vscode/launch.json": '{"configurations": [{"env": {"DB_PASS": "hunter2"}}]}',
    ".vscode/tasks.json": '{"tasks": [{"command": "deploy", "args": ["--token", "hunter2"]}]}',
    "a.code-workspace": '{"settings": {"rest-client.environmentVariables": {"a": {"token": "hunter2"}}}}',
    **dict.fromkeys((".idea/dataSources.xml", ".idea/dataSources.local.xml"), _SOURCES),
    ".continue/config.json": '{"models": [{"apiKey": "hunter2"}]}',
    ".continue/config.yaml": "models:\n  - name: a\n    apiKey: hunter2\n",
}
# Other forms that the tools document.
OTHER_FORMS = [
    (".m2/settings.xml", "<property>\n  <name>Private-Token</name>\n  <value>hunter2</value>\n</property>"),
    (".m2/settings.xml", "<password>\n    hunter2\n  </password>"),
    (".m2/settings.xml", "<password><![CDATA[hunter2&]]></password>"),
    ("nuget.config", '<fileCert packageSource="Corp" path="c.pfx" clearTextPassword="hunter2" />'),
    ("nuget.config", "<add key='ClearTextPassword' value='hunter2' />"),
    ("nuget.config", '<add key="ClearTextPassword" value="hunter2" />'.encode("utf-16-le").decode()),
    (".bundle/config", '---\nBUNDLE_GEM__FURY__IO: "hunter2"\n'),
    (".bundle/config", '---\nBUNDLE_HTTPS://RUBYGEMS__PKG__GITHUB__COM/CORP/: "me:hunter2"\n'),
    (".curlrc", "oauth2-bearer hunter2\n"),
    (".curlrc", "pass hunter2\n"),
    (".curlrc", 'cert = "client.crt:hunter2"\n'),
    (".curlrc", '-u "hunter2:"\n'),
    (".npmrc", "//npm.corp/:_password=aHVudGVyMg==\n"),
    ("bunfig.toml", '[install.scopes]\n"@corp" = { username = "me", password = "hunter2" }\n'),
    ("gradle.properties", "ossrhPassword hunter2\n"),
    (".aider.conf.yml", "api-key: [gemini=hunter2, openrouter=hunter3]\n"),
    ("mise.toml", '[env]\nAZURE_KEY = { value = "hunter2", redact = true }\n'),
    ("mise.toml", '[env]\nAZURE_KEY = { default = "hunter2" }\n'),
    (".envrc", 'export AZURE_KEY="${AZURE_KEY:-hunter2}"\n'),
    (".vscode/launch.json", '{"environment": [{"name": "DB_PASSWORD",\n  "value": "hunter2"}]}'),
]
OTHER_FORMS_WITHOUT = [
    (".m2/settings.xml", "<name>Job-Token</name><value>${env.CI_JOB_TOKEN}</value>"),
    (".bundle/config", '---\nBUNDLE_GEM__TEST: "rspec"\nBUNDLE_GEM__GITHUB_USERNAME: "someone"\n'),
    (".curlrc", "max-time 60\n-e https://corp.test/\ncert client.crt\n"),
    ("mise.toml", '[env]\nAZURE_KEY = { required = true }\nNODE_ENV = { default = "development" }\n'),
    (".envrc", 'export API_KEY="${API_KEY:-}"\nunset GITHUB_TOKEN\nsource_env .envrc.local\n'),
    (".vscode/launch.json", '{"environment": [{"name": "config", "value": "Debug"}]}'),
]
WITHOUT = {
    ".npmrc": "registry=https://npm.corp/\nsave-exact=true\n//npm.corp/:_authToken=${NPM_TOKEN}\n",
    ".bundle/config": '---\nBUNDLE_PATH: "vendor/bundle"\nBUNDLE_BUILD__PG: "--with-pg-config=/usr/bin/pg"\n',
    "nuget.config": '<packageSources><add key="nuget.org" value="https://api.nuget.org/v3/index.json" />',
    "gradle.properties": "org.gradle.jvmargs=-Xmx2048m\nandroid.useAndroidX=true\nkotlin.code.style=a\n",
    ".envrc": "use flake\ndotenv_if_exists\nexport PATH=$PWD/bin:$PATH\nexport RAILS_ENV=development\n",
    ".vscode/settings.json": '{"a.b": true, "editor.defaultFormatter": "esbenp.prettier-vscode"}',
    ".claude/settings.json": '{"permissions": {"allow": ["Bash(npm run test:*)"], "deny": ["Read(./.env)"]}}',
    ".cargo/config.toml": '[build]\nrustflags = ["-C", "target-cpu=native"]\n',
    "mise.toml": '[tools]\nnode = "22.11.0"\n[env]\nNODE_ENV = "development"\n',
}


def kind_of(name, mode=stat.S_IFREG, own=""):
    parsed = lists.parse([("paths.toml", SHIPPED), ("own.toml", own.encode())], strictly=True)
    return classify.Classifier(parsed, ()).classify_below("/p", f"/p/{name}", mode)


def is_closed(name, text="", own=""):
    kind = kind_of(name, own=own)
    return kind.secret or kind.in_secret or (kind.settings and classify.holds_credential(text.encode()))


def test_each_listed_settings_file_is_closed_by_a_credential_in_its_tools_form():
    assert [name for name, text in WITH_CREDENTIAL.items() if not is_closed(name, text)] == []
    assert [name for name in WITH_CREDENTIAL if is_closed(name, "# nothing\n")] == []
    assert [name for name, text in WITHOUT.items() if is_closed(name, text)] == []
    patterns = lists.parse([("paths.toml", SHIPPED)]).secret_with_token.parts
    tried = [f"/p/{name}" for name in WITH_CREDENTIAL]
    assert [one for one in patterns if not any(map(lists.Patterns(["/".join(one)]).match, tried))] == []


def test_a_credential_is_found_in_the_other_forms_that_its_tool_reads():
    assert [one for one in OTHER_FORMS if not is_closed(*one)] == []
    assert [one for one in OTHER_FORMS_WITHOUT if is_closed(*one)] == []


def test_a_file_that_exists_to_hold_credentials_is_closed_whatever_it_contains():
    names = ".docker/config.json rclone.conf auth.json .netrc .pgpass .gem/credentials .secrets/any .secrets"
    assert [name for name in names.split() if not is_closed(name)] == []
    assert not any(map(is_closed, ["config.json", "locales/en/auth.json", "auth.js", "secrets.py"]))


def test_a_backup_of_a_secret_is_a_secret():
    copies = ".env~ #.env# .env.swp id_rsa.bak .id_rsa.swp key.pem.1 a.key.orig .netrc.old~ auth.json.~2~"
    assert [name for name in [*copies.split(), "server.pem (1)"] if not is_closed(name)] == []
    assert is_closed(".npmrc.bak", WITH_CREDENTIAL[".npmrc"]) and not is_closed(".npmrc.bak", "fund=false")
    assert not any(map(is_closed, ["main.py~", "notes.bak", "libc.so.6", ".env.example", ".env.agent"]))


@pytest.mark.parametrize(
    ("pattern", "closed", "left_open"),
    [
        ("vault", "vault src/vault vault/a", "vault.py"),
        ("vault/", "vault/a src/vault/b/c", "vault"),
        ("*.{a,b}", "x.a src/y.b", "x.c"),
        ("**/vault/**", "src/vault/a vault/b/c", "src/a"),
        ("./config/*.yml", "config/a.yml", "a.yml"),
    ],
)
def test_an_owners_pattern_does_what_it_says(pattern, closed, left_open):
    own = f"secret = ['{pattern}']"
    assert all(is_closed(name, own=own) and not is_closed(name) for name in closed.split())
    assert not is_closed(left_open, own=own)


@pytest.mark.parametrize("pattern", ["a/**/b", "!a", "$HOME/a", "a{b", "../a"])
def test_a_pattern_that_would_protect_nothing_is_refused_by_name(pattern):
    with pytest.raises(Error) as refused:
        kind_of("a", own=f"secret = ['{pattern}']")
    assert pattern in refused.value.message


@pytest.mark.parametrize("path", ["/srv/**/a", "/srv/{a,b}", "/home/$LOGNAME/x"])
def test_a_forbidden_path_that_would_protect_nothing_is_refused_by_name(path):
    assert policy.parse(b"forbidden_paths = ['/home/$USER/*']", "config.toml").forbidden_paths
    with pytest.raises(Error) as refused:
        policy.parse(f"forbidden_paths = ['{path}']".encode(), "config.toml")
    assert path in refused.value.message


def test_what_agents_and_package_managers_run_is_protected():
    names = """tui.json .github/copilot/settings.json .github/mcp.json .github/extensions/a/extension.mjs
        .pnpmfile.cjs .pnpmfile.mjs .yarnrc.yml .yarn/releases/yarn.cjs .pi/extensions/a.ts .qwen/hooks/a"""
    assert [name for name in names.split() if not kind_of(name).protected] == []
    assert not kind_of(".github/workflows/ci.yml").protected


def test_only_what_is_known_to_be_harmless_is_copied_from_the_home():
    variables = {"MYSQL_PWD": "hunter2", "ANYTHING": "hunter3", "LOG_LEVEL": "debug"}
    servers = {
        "db": {"command": "db-server", "env": variables},
        "argument": {"command": "mysql-server", "args": ["-phunter4"]},
        "url": {"url": "https://mcp.corp/s/a1b2c3hunter5d4e5f6/mcp"},
    }
    kept, wants = mcp.without_keys(servers, "${VAR}")
    assert "hunter" not in json.dumps(kept) and kept["db"]["env"]["LOG_LEVEL"] == "debug" and len(wants) == 4

    cleaner = SettingsCleaner("/home/me")
    cargo = cleaner.table(
        "cargo", b'[env]\nAZURE_KEY = "hunter2"\nOTHER = "hunter3"\n[build]\njobs = 4\n', ".toml"
    )
    assert "hunter" not in cargo and tomllib.loads(cargo)["build"] == {"jobs": 4}
    npm = cleaner.lines(
        "npm", "registry=https://npm.fury.io/a1B2c3hunter4D5e6/me/\nmy-own=hunter5\nfund=false\n"
    )
    assert npm == "registry=https://npm.fury.io/KEY-LEFT-OUT/me/\nfund=false\n"
    assert "my-own" in cleaner.unknown["npm"]
