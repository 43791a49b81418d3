"""A company's set-up in real sessions: its gateway, its CA, its hooks and its monorepo."""

import http.server
import json
import re
import ssl
import threading

import pytest

from support import internet, vendors
from support.programs import GATEWAY, services_fixture  # noqa: F401
from support.remote import Shell
from support.terminal import open_terminal_fixture  # noqa: F401
from support.users import PATH

KEY = "sk-real-0123456789"
HELLO = 'curl -sS -m 30 "$ANTHROPIC_BASE_URL/hello" -H "Authorization: Bearer $ANTHROPIC_AUTH_TOKEN"'


def hint(done, start="agentuser "):
    return re.findall(f"hint: ({start}.*)", done.stderr)[0]


def test_the_chosen_endpoint_gets_the_keys_and_the_vendor_is_closed(services, alice, project):
    script = f'{HELLO} -H "$ANTHROPIC_CUSTOM_HEADERS"; env | grep real-; getent hosts api.anthropic.com; true'
    for url in (f"https://{GATEWAY}", f"http://{internet.PRIVATE}:{vendors.PLAIN_PORT}"):
        env = {
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_AUTH_TOKEN": KEY,
            "ANTHROPIC_CUSTOM_HEADERS": "X-Key: real-2",
        }
        done = alice.run(script, "--profile", "claude", cwd=project, env=env)
        assert done.stdout == "{}" and "refused" not in done.stderr
        assert (services.last(), services.last("x-key")) == (f"Bearer {KEY}", "real-2")
    env["ANTHROPIC_BASE_URL"] = f"https://{GATEWAY}"
    downgraded = f"ANTHROPIC_BASE_URL=http://{GATEWAY}; {HELLO}"
    assert "plain HTTP" in alice.run(downgraded, "--profile", "claude", cwd=project, env=env).stdout
    assert alice.run("getent hosts api.anthropic.com", "--profile", "claude", cwd=project).stdout


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_an_endpoint_under_localhost_gets_the_key_by_its_own_name_alone(alice, project, scheme):
    """A local reverse proxy picks the server by that name, and another one may be the agent's."""
    seen = []

    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append((self.headers["Host"].partition(":")[0], self.headers["Authorization"]))
            self.send_response(204)
            self.end_headers()

    alice.sh(
        "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=site"
        " -addext subjectAltName=DNS:llm.localhost,DNS:app.localhost -keyout site.key -out site.pem"
    )
    with http.server.HTTPServer(("127.0.0.1", 0), Site) as server:
        if scheme == "https":
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(alice.home / "site.pem", alice.home / "site.key")
            server.socket = context.wrap_socket(server.socket, server_side=True)
        url = f"{scheme}://llm.localhost:{server.server_port}"
        env = {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_AUTH_TOKEN": KEY}
        env["NODE_EXTRA_CA_CERTS"] = f"{alice.home}/site.pem"
        script = f"{HELLO}; ANTHROPIC_BASE_URL={url.replace('llm', 'app')}; {HELLO} -k"
        threading.Thread(target=server.serve_forever).start()
        try:
            done = alice.run(script, "--profile", "claude", cwd=project, env=env)
        finally:
            server.shutdown()
    assert seen == [("llm.localhost", f"Bearer {KEY}")] and "the Host header" in done.stdout


def test_a_cloud_is_refused_until_the_hint_is_followed(services, alice, project):
    env = {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-1", "ANTHROPIC_API_KEY": "the-vendors"}
    script = """curl -sS -m 30 https://bedrock-runtime.$AWS_REGION.amazonaws.com/hello \\
        -H "Authorization: Bearer $AWS_BEARER_TOKEN_BEDROCK"
        echo $CLAUDE_CODE_USE_BEDROCK$ANTHROPIC_API_KEY"""
    refused = alice.run(script, "--profile", "claude", cwd=project, env=env, check=False)
    assert refused.returncode == 125 and alice.json("list")["agents"] == []
    alice.sh(hint(refused), input=KEY)
    assert alice.run(script, "--profile", "claude", cwd=project, env=env).stdout == "{}1\n"
    assert services.last() == f"Bearer {KEY}"


def test_the_gateway_trusts_what_the_owner_trusts(services, root, alice, project):
    env = {"ANTHROPIC_BASE_URL": f"https://{GATEWAY}", "ANTHROPIC_AUTH_TOKEN": KEY}
    mine = env | {"NODE_EXTRA_CA_CERTS": internet.CA}
    fetch = "node -e \"fetch('https://pypi.org/hello').then(reply => console.log(reply.status))\""
    assert alice.run(fetch, "--profile", "python", env=mine).stdout == "200\n"
    assert "UNABLE_TO_VERIFY" in alice.run(fetch, "--profile", "python", check=False).stderr
    trusted = "/usr/local/share/ca-certificates/test-vendors.crt"
    root.sh(f"rm {trusted}; update-ca-certificates --fresh")
    try:
        assert "rejected" in alice.run(HELLO, "--profile", "claude", cwd=project, env=env).stdout
        assert alice.run(HELLO, "--profile", "claude", cwd=project, env=mine).stdout == "{}"
    finally:
        root.sh(f"cp {internet.CA} {trusted}; update-ca-certificates")


def test_tools_keep_their_registries_and_restrictions_and_a_broken_file_is_named(alice):
    pnpm = "registries:\n  '@corp': https://npm.corp.test/\nminimumReleaseAge: 1440\n"
    alice.write(".config/pnpm/config.yaml", pnpm)
    alice.write(".config/uv/uv.toml", "[[index\n")
    alice.write(".npmrc", "fund=false\n", 0o000)
    alice.write("ignored", "*.mine\n")
    for path in ("ignored", "missing"):
        alice.call("git", "config", "--global", "--add", "core.excludesFile", f":(optional)~/{path}")
    script = """cd; cat .config/pnpm/config.yaml; echo $npm_config_ignore_scripts
        git init -q; git check-ignore a.mine"""
    done = alice.run(script, env={"npm_config_ignore_scripts": "true"})
    assert done.stdout == pnpm + "true\na.mine\n"
    assert "uv.toml: it is not valid TOML" in done.stderr and ".npmrc: permission denied" in done.stderr


def test_restrictions_are_back_at_each_launch(alice, project):
    alice.write(".claude/settings.json", '{"permissions": {"deny": ["WebFetch"]}}')
    alice.write(".codex/config.toml", 'approval_policy = "untrusted"')
    run = ("--profile", "codex", "--profile", "claude")
    alice.run(
        """cd; echo '{"own": 1}' > .claude/settings.json; echo broken > .codex/config.toml""",
        *run,
        cwd=project,
    )
    claude, codex = alice.run(
        "cd; cat .claude/settings.json; echo ---; cat .codex/config.toml", *run, cwd=project
    ).stdout.split("---")
    assert json.loads(claude) == {"own": 1, "permissions": {"deny": ["WebFetch"]}}
    assert 'approval_policy = "untrusted"' in codex and "sandbox_mode" in codex
    alice.run("echo {} > ~/.claude/settings.json; chmod 500 ~/.claude", *run, cwd=project)
    refused = alice.run("echo ran", *run, cwd=project, check=False)
    assert (refused.returncode, refused.stdout) == (125, "") and "restrictions" in refused.stderr


def test_a_hook_and_a_server_in_the_home_are_named_with_their_grants(alice, project):
    alice.write("hooks/pre-commit", '#!/bin/sh\nscan && "$HOME/checks/lint"\n', 0o755)
    for program in ("bin/scan", "checks/lint"):
        alice.write(program, f"#!/bin/sh\necho {program} ran >&2\n", 0o755)
    alice.write("servers/docs/main.py", "print('served')")
    server = {"command": "python3", "args": [f"{alice.home}/servers/docs/main.py"]}
    alice.write(".claude.json", json.dumps({"mcpServers": {"docs": server}}))
    alice.sh("git config --global core.hooksPath '~/hooks'")
    options = {"cwd": project, "env": {"PATH": f"{alice.home}/bin:{PATH}"}}
    first = alice.run("true", "--profile", "claude", **options)
    assert "your git hooks" in first.stderr and "the MCP server docs" in first.stderr
    for command in re.findall("hint: (agentuser grant .*)", first.stderr):
        alice.sh(command, cwd=project)
    done = alice.run(
        f"git commit -qm x --allow-empty; python3 {server['args'][0]}", "--profile", "claude", **options
    )
    assert done.stdout == "served\n" and done.stderr.startswith("bin/scan ran\nchecks/lint ran\n")


def test_a_subfolder_gets_its_repository(alice, project, open_terminal):
    alice.write("proj/tool", "#!/bin/sh\n", 0o755)
    alice.sh("mkdir whole part script", cwd=project)
    work = "../tool && touch new && git add new && git commit -qm Add && echo worked; touch ../beyond"
    for folder, key in (("whole", "w"), ("part", "r")):
        terminal = open_terminal(alice, cwd=project / folder)
        terminal.type(f"agentuser run --profile claude -- sh -c '{work}-{key}; echo >> ../.git/config'")
        terminal.wait_for_text("[w/r/N]")
        terminal.type(key)
        terminal.wait_for_line("worked")
        terminal.wait_for_prompt()
        assert (project / f"beyond-{key}").exists() == (key == "w")
    first = alice.run(work, "--profile", "claude", cwd=project / "script", check=False)
    assert first.stdout == ""
    alice.sh(hint(first, "agentuser grant"), cwd=project / "script")
    assert alice.run(work, "--profile", "claude", cwd=project / "script").stdout == "worked\n"
    assert alice.sh("git log --format=%s -3", cwd=project).stdout == "Add\n" * 3


def test_hints_are_about_the_folders_agent(alice, project, wait_for):
    alice.write("proj/.env", "A=1\n")
    shell = Shell(alice, "--profile", "claude", cwd=project)
    why = alice.json("why", ".env", cwd=project)
    assert why["agent"].startswith("claude-") and why["fixes"]["read"].endswith(".env r --include-private")
    assert (
        alice.json("why", project)["agent"]
        == alice.json("why", "a.test", cwd=project)["agent"]
        == why["agent"]
    )
    assert alice.json("why", "-a", "default", ".env", cwd=project)["agent"] == "default"

    shell.send("agentuser ask .env r; echo $?")
    (request,) = wait_for(lambda: alice.json("approve", "--list")["requests"])
    assert request["fix"] in alice.au("approve", request["id"], check=False).stderr
    assert shell.output().endswith("said no\n1")
    alice.sh(request["fix"])
    assert shell("cat .env") == "A=1"
    shell.close()


def test_the_command_that_resumes_inside_is_printed(alice, project):
    alice.write(
        ".local/bin/claude",
        '#!/bin/sh\necho "$*"; printf "\\033[2mclaude --resume 1234-abcd\\033[0m\\n"',
        0o755,
    )
    options = {"cwd": project, "env": {"PATH": f"{alice.home}/.local/bin:{PATH}"}}
    done = alice.au("run", "--profile", "claude", "--net", "a.test", "--", "-c", **options)
    command = "agentuser run --profile claude --net a.test -- claude --resume 1234-abcd"
    assert hint(done, "to resume") == f"to resume inside: {command}"
    assert alice.sh(command, **options).stdout.startswith("--resume 1234-abcd\n")
