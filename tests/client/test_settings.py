"""The owner's tool settings come along, and no credential does."""

import json
import re
import tomllib

import pytest

from agentuser.model.tool_settings import SettingsCleaner
from support.programs import NVM, path_of
from support.users import PATH

LINES = {
    "registry=https://npm.example.org/\n//npm.example.org/:_authToken=hunter2\n": "registry=https://npm.example.org/\n",
    "\ufeff_auth = aHVudGVyMg==\r\nalways-auth=true\r\n": "always-auth=true\n",
    "//a.org/:username=me\n//a.org/:_password=x\n@a:registry=https://a.org\n": "@a:registry=https://a.org\n",
    "; _authToken=hunter2\nprefix=/home/me/.npm\ncache=/home/me/c\nhttps-proxy=http://p:3128\n": "",
    "[global]\nindex-url = https://me:h@unter2@a.org/s\n": "[global]\nindex-url = https://a.org/s\n",
    "urls =\n  https://me:x@a.org\n  https://b.org\n": "urls =\n  https://a.org\n  https://b.org\n",
    "npmScopes:\n  a:\n    npmAuthToken: >\n      hunter2\n  b: {}\n": "npmScopes:\n  a:\n  b: {}\n",
    'npmScopes: {a: {npmAuthToken: "hunter22"}}\n': "",
    '"//a.org/:_authToken" "x"\nregistry "https://a.org"\n': 'registry "https://a.org"\n',
    "channels:\n  - https://c.org/t/ab-hunter2/x\n": "channels:\n  - https://c.org/t/KEY-LEFT-OUT/x\n",
    "channels:\n  - conda-forge\n  - defaults\n": "channels:\n  - conda-forge\n  - defaults\n",
    "GOPROXY=https://me:x@a.org,direct\nGOMODCACHE=/home/me/m\n": "GOPROXY=https://a.org,direct\n",
    "---\n:sources:\n- https://me:x@a.org/\n": "---\n:sources:\n- https://a.org/\n",
    "find-links = /home/me/w\nno-cache-dir = true\n": "find-links = /home/me/w\nno-cache-dir = true\n",
}


@pytest.mark.parametrize("text", LINES)
def test_what_is_kept_of_a_file(text):
    assert SettingsCleaner("/home/me").lines("file", text) == LINES[text]


def test_toml_stays_valid_when_something_is_taken_out():
    text = """cache-dir = "/home/me/c"\nregistry.token = '''\nx'''\nnet = {retry = 2, password = "x"}
        [[index]]\nurl = "https://me:x@a.org/s" # hunter2\ndefault = true\n[target.x86]\nlinker = "cc"\n"""
    assert tomllib.loads(SettingsCleaner("/home/me").table("file", text.encode(), ".toml")) == {
        "net": {"retry": 2},
        "index": [{"url": "https://a.org/s", "default": True}],
        "target": {"x86": {"linker": "cc"}},
    }


MAVEN = """<?xml version="1.0" encoding="{}"?>
<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0" xmlns:xsi="urn:x" xsi:schemaLocation="a b">
  <localRepository>/home/me/m2</localRepository> <!-- hunter2 -->
  <servers><server><id>corp</id><username>me</username><password>hunter2</password></server></servers>
  <mirrors><mirror><url>https://me:hunter2@mvn.corp.test/</url><mirrorOf>*</mirrorOf></mirror></mirrors>
  <profiles><profile><id>é</id><properties><sonar.login>hunter2</sonar.login></properties></profile></profiles>
</settings>"""


@pytest.mark.parametrize("encoding", ["utf-8", "iso-8859-1", "utf-16"])
def test_maven_keeps_its_mirror_and_loses_its_logins(encoding):
    cleaner = SettingsCleaner("/home/me")
    assert re.sub(r"\s", "", cleaner.xml("file", MAVEN.format(encoding).encode(encoding))) == (
        "<settings><mirrors><mirror><url>https://mvn.corp.test/</url><mirrorOf>*</mirrorOf></mirror></mirrors>"
        "<profiles><profile><id>é</id></profile></profiles></settings>"
    )
    assert cleaner.unknown == {"file": ["servers", "properties"]}


def test_other_languages_keep_their_registries_and_what_cannot_come_is_named_once(alice):
    alice.write(".m2/settings.xml", MAVEN.format("utf-8"))
    alice.write(
        ".nuget/NuGet/NuGet.Config",
        """<configuration><packageSources><clear/><add key="a" value="https://nuget.corp.test"/></packageSources>
        <apikeys><add key="https://nuget.corp.test" value="hunter2"/></apikeys></configuration>""",
    )
    repositories = [{"type": "composer", "url": "https://php.corp.test"}, {"packagist.org": False}]
    composer = {"repositories": repositories, "config": {"github-oauth": {"github.com": "hunter2"}}}
    alice.write(".config/composer/config.json", json.dumps(composer))
    alice.write(".gemrc", ":sources:\n- https://me:hunter2@gems.corp.test/\n")
    alice.write(".gradle/init.gradle", "// hunter2")
    alice.sh("echo 'registry x' | iconv -t utf-16 > .yarnrc")
    first = alice.run("cd; cat .m2/* .nuget/*/* .gemrc; grep -r hunter2 .; true")
    assert re.findall(r"(\w+)\.corp\.test", first.stdout) == ["mvn", "nuget", "gems"]
    assert "hunter2" not in first.stdout + first.stderr
    assert all(word in first.stderr for word in ("init.gradle", "servers", "apikeys", ".yarnrc: it is not"))
    second = alice.run("cat ~/.config/composer/config.json")
    assert json.loads(second.stdout) == {"repositories": repositories} and "gradle" not in second.stderr
    alice.write(".m2/settings.xml", "<settings><mirrors>")
    assert "settings.xml: it is not valid XML" in alice.run("true").stderr


def test_settings_come_along_and_a_credential_is_named_once(alice):
    alice.write(".npmrc", "registry=https://npm.example.org/\n//npm.example.org/:_authToken=hunter2\n", 0o600)
    alice.write(".config/pip/pip.conf", "[global]\nindex-url = https://me:hunter3@pypi.example.org/simple\n")
    alice.write(".ssh/known_hosts", "example.org ssh-ed25519 AAAA\n")
    alice.sh("mkdir -p .terminfo/m; cp /lib/terminfo/x/xterm .terminfo/m/mine")
    env = {"TERM": "mine", "UV_INDEX_URL": "https://me:hunter4@pypi.example.org/uv"}
    look = "cat ~/.npmrc ~/.config/pip/pip.conf ~/.ssh/known_hosts; echo $UV_INDEX_URL; tput colors"
    first = alice.run(f"{look}; env | grep hunter; grep -r hunter ~ /run/agentuser; true", env=env)
    assert first.stdout.splitlines() == [
        *("registry=https://npm.example.org/", "[global]", "index-url = https://pypi.example.org/simple"),
        *("example.org ssh-ed25519 AAAA", "https://pypi.example.org/uv", "8"),
    ]
    hints = re.findall(r"(agentuser secret add .*), then run with (.*)", first.stderr)
    assert len(hints) == 2 and "credential" not in alice.run("true", env=env).stderr
    for command, _ in hints:
        alice.sh(command, input="the-real-value")
    options = [word for _, option in hints for word in option.split()]
    lent = alice.run("cat ~/.npmrc ~/.netrc; cat $AGENTUSER_TOKENS/npm*", *options).stdout
    assert f"//npm.example.org/:_authToken={lent.split()[-1]}\n" in lent and "real" not in lent
    assert "machine pypi.example.org login token password " in lent
    assert (
        alice.run("cat ~/.npmrc; ls -A ~ | grep netrc; true").stdout == "registry=https://npm.example.org/\n"
    )


def test_a_copy_follows_the_owners_file_until_the_agent_changes_it(alice):
    for text in ("fund=false\n", "fund=true\n"):
        alice.write(".npmrc", text)
        assert alice.run("cat ~/.npmrc").stdout == text
    alice.run("echo audit=false > ~/.npmrc")
    alice.write(".npmrc", "fund=false\n")
    assert alice.run("cat ~/.npmrc").stdout == "audit=false\n"


def test_the_npmrc_of_the_owners_node_counts_under_a_profile(alice):
    alice.write(f"{NVM}/bin/node", "#!/bin/sh", 0o755)
    alice.write(f"{NVM}/etc/npmrc", "registry=https://npm.example.org/\n")
    alice.write(".npmrc", "fund=false\n")
    done = alice.run("cat ~/.npmrc", "--profile", "node", env=path_of(alice))
    assert done.stdout == "registry=https://npm.example.org/\nfund=false\n"


def test_the_owners_authority_is_trusted_and_its_key_stays_behind(alice):
    alice.sh(
        """openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=corp -keyout key -out ca
        cat key ca > both.pem"""
    )
    check = "openssl verify; grep -c PRIVATE $SSL_CERT_FILE $NODE_EXTRA_CA_CERTS -h; true"
    certificate = (alice.home / "ca").read_text()
    assert "OK" not in alice.run(check, input=certificate).stdout
    env = {"NODE_EXTRA_CA_CERTS": f"{alice.home}/both.pem"}
    assert alice.run(check, input=certificate, env=env).stdout == "stdin: OK\n0\n0\n"
    alice.write(".npmrc", f"cafile={alice.home}/both.pem\n")
    assert alice.run(check, input=certificate).stdout == "stdin: OK\n0\n0\n"


def test_skills_come_along_and_stay_current(alice, project):
    alice.write(".claude/skills/a/SKILL.md", "one\n")
    alice.write(".claude/skills/a/.env", "A=1\n")
    alice.write("proj/b/run.sh", "#!/bin/sh\necho ran\n")
    alice.write("Documents/diary", "dear")
    alice.sh("ln -s ~/proj/b .claude/skills; ln -s ~/Documents ~/Documents/diary proj/b")
    look = "cd ~/.claude/skills; find . -type f | sort; cat a/*; b/run.sh; true"
    assert (
        alice.run(look, "--profile", "claude", cwd=project).stdout == "./a/SKILL.md\n./b/run.sh\none\nran\n"
    )
    alice.sh("echo two > .claude/skills/a/SKILL.md; rm .claude/skills/b")
    assert alice.run(look, "--profile", "claude", cwd=project).stdout == "./a/SKILL.md\ntwo\n"


def test_a_home_behind_a_symlink_works(root, alice, project):
    tool = f"{alice.home}/.local/share/pipx/venvs/tool/bin"
    alice.write(f"{tool}/tool", f"#!{tool}/python\necho tool ran", mode=0o755)
    alice.sh(f"cp /bin/sh {tool}/python; mkdir .local/bin; ln -s {tool}/tool .local/bin")
    moved = f"{alice.home}-disk"
    root.sh(f"mv {alice.home} {moved}; ln -s {moved} {alice.home}")
    try:
        env = {"PATH": f"{alice.home}/.local/bin:{PATH}"}
        done = alice.au("run", "--rm", "--profile", "python", "tool", cwd=project, env=env)
        assert done.stdout == "tool ran\n" and "does not have" not in done.stderr
        assert (
            alice.run(f"cat {project}/README.md; ls {alice.home}/", "--rm", cwd=project).stdout
            == "# proj\nproj\n"
        )
    finally:
        root.sh(f"rm {alice.home}; mv {moved} {alice.home}")


MANAGERS = {  # the folder on PATH, and where its `node` finds the real one
    "asdf": (".asdf/shims", "$ASDF_DATA_DIR/installs"),
    "mise": (".local/share/mise/shims", "$MISE_DATA_DIR/installs"),
    "volta": (".volta/bin", "$VOLTA_HOME/installs"),
    "conda": ("miniforge3/envs/web/bin", "${0%/*}/../installs"),
    "brew": (".linuxbrew/bin", "${0%/*}/../installs"),
    "moved": (".nvm/versions/node/v1/bin", "${0%/*}/../installs"),
}


@pytest.mark.parametrize("manager", MANAGERS)
@pytest.mark.matrix
def test_a_managers_shim_finds_its_program(alice, manager):
    shims, installs = MANAGERS[manager]
    alice.sh("mkdir -p disk/nvm; ln -s disk/nvm .nvm")
    alice.write(f"{shims}/node", f'#!/bin/sh\nexec "{installs}/node"', mode=0o755)
    alice.write(f"{shims.rpartition('/')[0]}/installs/node", "#!/bin/sh\necho mine", mode=0o755)
    env = {"PATH": f"{alice.home}/{shims}:{PATH}"}
    assert alice.au("run", "--profile", "node", "node", env=env).stdout == "mine\n"


def test_mcp_servers_come_along_without_keys_and_their_needs_are_named_once(alice, project):
    servers = {
        "docs": {
            "type": "http",
            "url": "https://mcp.example.org/mcp",
            "headers": {"Authorization": "hunter2"},
        },
        "db": {"command": "npx", "args": ["db"], "env": {"DB_URL": "pg://me:hunter3@db", "LEVEL": "debug"}},
        "flag": {"command": "x", "args": ["--api-key", "hunter4"]},
        "query": {"url": "https://mcp.example.org/?k=hunter5"},
    }
    here = {str(project): {"mcpServers": {"local": {"command": "y"}}}}
    alice.write(".claude.json", json.dumps({"mcpServers": servers, "projects": here}))
    first = alice.run("cat ~/.claude.json", "--profile", "claude", cwd=project)
    assert json.loads(first.stdout)["mcpServers"] == {
        "docs": servers["docs"] | {"headers": {"Authorization": "Bearer ${MCP_DOCS_TOKEN:-}"}},
        "db": servers["db"] | {"env": {"DB_URL": "${DB_URL:-}", "LEVEL": "debug"}},
        "local": {"command": "y"},
    }
    for text in ("host mcp.example.org", "host registry.npmjs.org", "DB_URL", "flag is left out"):
        assert text in first.stderr
    command, option = re.search(
        r"(agentuser secret add \S+ --host mcp.*), then run with (.*)", first.stderr
    ).groups()
    alice.sh(command, input="the-real-value")
    again = alice.run("echo $MCP_DOCS_TOKEN", "--profile", "claude", *option.split(), cwd=project)
    assert again.stdout.startswith("agentuser_") and again.stderr == "" and "hunter" not in first.stderr


def test_the_model_is_told_what_it_has_after_the_owners_instructions(alice, project):
    alice.write(".codex/AGENTS.md", "Be brief.")
    said = alice.run("cat ~/.codex/AGENTS.md", "--profile", "codex", "--net", "a.test", cwd=project).stdout
    assert said.startswith("Be brief.\n\n# You are in a sandbox") and "agentuser ask HOST" in said
    assert f"{project} (rwx)" in said and "a.test" in said
    assert "a.test" not in alice.run("cat ~/.codex/AGENTS.md", "--profile", "codex", cwd=project).stdout


def test_a_programs_own_traffic_is_left_out_of_the_summary(alice, project):
    script = "getent hosts raw.githubusercontent.com a.test; true"
    said = alice.run(script, "--profile", "codex", cwd=project).stderr
    assert "refused a.test" in said and "githubusercontent" not in said
    assert "refused raw.githubusercontent.com" in alice.run(script, "--rm", cwd=project).stderr


@pytest.mark.parametrize("granted", [[], ["--grant", "~/.local/share/pnpm:rx"]])
def test_the_session_has_a_store_of_its_own_where_the_owners_is(alice, granted):
    store = alice.write(".local/share/pnpm/store/owners", "").parent
    alice.run('touch "$pnpm_config_store_dir/agents"', *granted)
    assert alice.run(f"ls {store}", *granted).stdout == "agents\n"
    assert [path.name for path in store.iterdir()] == ["owners"]
