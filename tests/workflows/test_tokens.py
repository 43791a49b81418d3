"""Secrets and tokens with fixed values, as an owner and an agent meet them."""

import base64
import os
import pty
import shlex
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from agentuser import layout
from agentuser.monitor import ledger
from support import api_servers, internet, wait_for
from support.remote import (  # noqa: F401
    GIT,
    GIT_PASSWORD,
    GIT_USER,
    HOST,
    Shell,
    add_secret,
    curl,
    remote_fixture,
)

FILE = "$(cat $AGENTUSER_TOKENS/api)"
OK = "ok\n 200"

SEARCH = """
import os, stat, sys
needles = [bytes.fromhex(word)[::-1] for word in sys.argv[1:]]
def look(where, data):
    for index, needle in enumerate(needles):
        if needle in data:
            print(index, where)
def read(path, start=0, size=1 << 26):
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return
    try:
        look(path, os.pread(fd, size, start))
    except (OSError, OverflowError):
        pass
    os.close(fd)
for top, folders, names in os.walk("/"):
    # The first three are the host's own, read-only, and too large to read here.
    skipped = ("/usr", "/opt", "/sys", f"/proc/{os.getpid()}")
    folders[:] = [name for name in folders if os.path.join(top, name) not in skipped]
    for path in (os.path.join(top, name) for name in names if name not in ("pagemap", "kcore", "kmsg")):
        if os.path.isfile(path):
            read(path, size=1 << 22)
for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {str(os.getpid())}:
    try:
        regions = [line.split()[0].split("-") for line in open(f"/proc/{pid}/maps")]
    except OSError:
        continue
    for start, end in regions:
        read(f"/proc/{pid}/mem", int(start, 16), min(int(end, 16) - int(start, 16), 1 << 26))
"""


def on_disk(value, *folders):
    found = subprocess.run(["grep", "-rlsF", "-D", "skip", value, *folders], capture_output=True, text=True)
    return found.stdout.split()


@pytest.fixture(scope="module")
def git_server(remote):
    remote.git_server()


def test_git_clones_and_pushes_with_no_set_up(remote, git_server, alice):
    alice.au("secret", "add", "git", "--host", GIT, "--header", "basic", input=f"{GIT_USER}:{GIT_PASSWORD}")
    work = f"""set -e; git clone -q https://{GIT}/one.git; cd one; head -c 5M /dev/urandom >big
        git add big; git -c user.name=t -c user.email=t@example.org commit -qm Pushed; git push -q"""
    assert alice.run(work, "--net", GIT, check=False).returncode
    alice.run(work, "--token", "git")
    assert remote.sh("git -C git/one.git log -1 --format=%s") == "Pushed\n"
    assert "needs the token" not in alice.au("log", "--denied").stdout


def test_git_picks_the_token_that_is_narrowed_to_its_repository(remote, git_server, alice):
    for name in ("one", "two"):
        options = ("--host", GIT, "--header", "Basic", "--username", GIT_USER)
        alice.au("secret", "add", name, *options, input=GIT_PASSWORD)
        rules = (f"--allow=GET /{name}.git/info/refs", f"--allow=POST /{name}.git/git-upload-pack")
        alice.au("token", "issue", name, *rules)
    alice.run(f"git clone -q https://{GIT}/one.git && git clone -q https://{GIT}/two.git")
    assert alice.run("git -C two push origin HEAD:other", check=False).returncode
    assert "does not allow POST /two.git/git-receive-pack" in alice.au("log", "--denied").stdout


def test_nothing_that_a_session_can_read_holds_the_secret(remote, alice):
    secret, planted = add_secret(alice), "planted-" + os.urandom(8).hex()
    shell = Shell(alice, "--token", "api", "--env", f"PLANTED={planted}")
    assert shell(curl("/echo", "-o reply") + "; echo $PLANTED >/tmp/planted") == "200"
    assert remote.last() == f"Bearer {secret}"
    needles = [text.encode()[::-1].hex() for text in (planted, secret)]
    found = [line.split() for line in shell(shlex.join(["python3", "-c", SEARCH, *needles])).splitlines()]
    assert {index for index, _ in found} == {"0"}, found
    assert {"planted", "environ"} <= {Path(path).name for _, path in found}
    assert not [p for p in psutil.process_iter(["cmdline"]) if secret in " ".join(p.info["cmdline"] or ())]


def test_a_secret_is_for_its_service_alone_and_is_erased_when_removed(remote, alice, bob):
    secret = add_secret(alice)
    shell = Shell(alice, "--token", "api")
    for command in ("secret list", "token list", "show", "log", "exposure"):
        assert secret not in alice.au(*command.split()).stdout + str(alice.json(*command.split()))
    places = on_disk(secret, layout.STATE_DIR, layout.RUN_DIR, "/var/log")
    service = ledger.read().owners[str(alice.uid)].service
    assert {(os.stat(path).st_uid, os.stat(path).st_mode & 0o77) for path in places} == {(service, 0)}
    assert bob.json("secret", "list")["secrets"] == []
    assert "has no secret 'api'" in bob.au("token", "issue", "api", check=False).stderr

    assert alice.json("secret", "remove", "api")["revoked"] == ["default"]
    assert "was revoked" in shell(curl("/x"))
    assert not on_disk(secret, layout.STATE_DIR, layout.RUN_DIR)
    assert not alice.json("secret", "remove", "api")["changed"]


@pytest.mark.parametrize(
    "typed", [b"value-1234", b"value-1234\n", b"value-1234\r\n", b"\xef\xbb\xbfvalue-1234\r\n"]
)
@pytest.mark.matrix
def test_a_line_ending_is_not_part_of_the_value(remote, alice, typed):
    alice.au("secret", "add", "api", "--host", f"HTTPS://{HOST}./v1", "--header", "X-Api-Key", input=typed)
    alice.run(curl("/x", f'-H "x-api-key: {FILE}"', token=None), "--token", "api")
    assert remote.last("x-api-key") == "value-1234"


def test_the_prompt_hides_what_is_typed(remote, alice):
    ours, theirs = pty.openpty()
    command = ("setsid", "-wc", layout.LAUNCHER, "secret", "add", "api", "--host", HOST)
    process = alice.spawn(*command, stdin=theirs, stdout=theirs, stderr=theirs)
    shown = b""
    for awaited, answer in ((b"(hidden): ", b"typed-1234\n"), (b"stored", b"")):
        while awaited not in shown:
            shown += os.read(ours, 1000)
        os.write(ours, answer)
    assert process.wait() == 0 and b"typed" not in shown
    alice.run(curl("/x", token=FILE), "--token", "api")
    assert remote.last() == "Bearer typed-1234"


BAD_SECRETS = [
    (["--host", HOST], "", "is empty"),
    (["--host", HOST], "hunter2\r\nX-Evil: 1", "line break"),
    (["--host", HOST], "hunter2 ", "space"),
    (["--host", HOST], "hunter2\0", "control character"),
    (["--host", HOST], "hunter2" * 9000, "longer than"),
    (["--host", HOST, "hunter2"], "", "on stdin"),
    ([], "hunter2", "--host"),
    (["--host", "*"], "hunter2", "name each host"),
    (["--host", HOST, "--header", "x-key: hunter2"], "hunter2", "only a name"),
    (["--host", HOST, "--header", "Host"], "hunter2", "cannot carry"),
    (["--host", HOST, "--env", "KEY=hunter2"], "hunter2", "only the name"),
    (["--host", HOST, "--issuer", "ssh", "--principal", "me"], "hunter2", "ssh-keygen"),
]


def test_a_bad_secret_is_refused_without_being_shown(alice):
    for options, value, said in BAD_SECRETS:
        result = alice.au("secret", "add", "api", *options, input=value, check=False)
        assert result.returncode == 2 and said in result.stderr and "hunter2" not in result.stderr, said
    assert "hunter2" not in str(alice.json("log"))
    assert alice.json("secret", "list")["secrets"] == []


def test_the_same_again_changes_nothing_and_neither_does_a_dry_run(alice):
    add = ("secret", "add", "api", "--host", HOST)
    assert alice.json(*add, "--dry-run", input="one")["changed"]
    assert [alice.json(*add, input=value)["changed"] for value in ("one", "one\n", "two")] == [
        True,
        False,
        True,
    ]
    issue = ("token", "issue", "api", "--allow", "GET /a", "--ttl", "1h")
    assert alice.json(*issue, "--dry-run")["changed"] and alice.json("list")["agents"] == []
    first = alice.json(*issue)
    assert first["changed"] and alice.json(*issue) == first | {"changed": False}
    assert alice.json(*issue, "--renew")["changed"] and alice.json(*issue, "--allow", "GET /b")["changed"]
    assert alice.json("token", "issue", "api", "--renew")["token"]["ttl"] == 3600  # and its rules, as below
    assert alice.json("token", "revoke", "api", "--dry-run")["changed"]
    assert alice.json("secret", "remove", "api", "--dry-run")["changed"]
    assert [token["allow"] for token in alice.json("token", "list")["tokens"]] == [["GET /a", "GET /b"]]
    assert [alice.json("token", "revoke", "api")["changed"] for _ in range(2)] == [True, False]


def test_changes_reach_a_running_session(remote, alice):
    shell = Shell(alice)
    assert "Could not resolve" in shell(curl("/x"))
    add_secret(alice)
    alice.au("token", "issue", "api")
    token = shell(f"echo {FILE}")
    assert shell(curl("/x", token=token)) == OK

    rotated = add_secret(alice)
    alice.au("token", "issue", "api", "--allow", "GET /only/*")
    assert shell(curl("/only/x", token=token)) == OK and remote.last() == f"Bearer {rotated}"
    for command in (
        curl("/x"),
        curl("/only/x", "-X POST"),
        curl("/only/a%2Fb"),
        curl("/only/x", "-H 'X-HTTP-Method-Override: PUT'"),
    ):
        assert shell(f"KEY={token}; {command}").endswith(" 403")

    alice.au("token", "revoke", "api")
    assert shell("ls $AGENTUSER_TOKENS") == ""
    assert "was revoked" in shell(curl("/only/x", token=token))
    alice.au("token", "issue", "api")
    assert shell(curl("/x", token=token)).endswith(" 401") and shell(curl("/x", token=FILE)) == OK


def test_a_token_expires_by_itself_and_one_for_a_run_does_not(remote, alice, host_policy):
    add_secret(alice)
    assert alice.json("token", "issue", "api", "--dry-run")["token"]["ttl"] == 900
    alice.au("create", "other")
    lasting = Shell(alice)
    alice.au("token", "issue", "api")
    assert lasting(f"KEY={FILE}; " + curl("/x")) == OK
    host_policy('max_token_ttl = "2s"')
    assert "at most 2s" in alice.au("token", "issue", "api", "--ttl", "1m", check=False).stderr
    for_run = Shell(alice, "-a", "other", "--token", "api")
    assert alice.json("token", "issue", "api", "--renew")["token"]["ttl"] == 2

    wait_for(lambda: lasting("ls $AGENTUSER_TOKENS") == "")
    assert "has expired" in lasting(curl("/x"))
    assert for_run(curl("/x")) == OK
    for_run.close()
    assert alice.json("token", "list")["tokens"] == []


@pytest.mark.parametrize("also_granted", [False, True])
def test_a_revoke_ends_a_stream(remote, alice, also_granted):
    add_secret(alice)
    alice.au("token", "issue", "api")
    shell, gate = Shell(alice, *["--net", HOST] * also_granted), remote.gate()
    shell(curl(f"/events?gate={gate}", "-N") + " >events & true")
    wait_for(lambda: shell("cat events") == "data: one")
    alice.au("token", "revoke", "api")
    gate.touch()
    assert "two" not in shell("wait; cat events")


def test_a_token_is_worth_nothing_to_anyone_else(remote, alice, bob):
    add_secret(alice)
    alice.au("create", "other")
    shell = Shell(alice, "--token", "api")
    token = shell("echo $KEY")
    assert shell(curl("/x")) == OK
    assert alice.run(curl("/x", token=token), "-a", "other", "--token", "api").stdout.endswith(" 401")
    assert alice.run(curl("/x", token=token), "--token", "api").stdout.endswith(" 401")
    (path,) = on_disk(token, layout.RUN_DIR)
    for user in (alice, bob):
        assert user.call("cat", path, check=False).returncode
    assert "denied" in shell("echo x >$AGENTUSER_TOKENS/api").replace("Read-only", "denied")


def test_a_token_is_swapped_only_at_its_own_hosts(remote, alice):
    secret = add_secret(alice, host="*.example.test")
    alice.au("secret", "add", "other", "--host", "other.test", input="other-value")
    shell = Shell(alice, "--token", "api", "--token", "other", "--net", f"{internet.WEB}:443")
    assert shell(curl("/x", base="https://b.example.test")) == OK and remote.last() == f"Bearer {secret}"
    assert shell(curl("/x", base="https://other.test")).endswith(" 401")
    assert shell(curl("/x", base=f"https://{internet.WEB}")) == OK
    assert remote.last() == "Bearer " + shell("echo $KEY")


def test_with_a_host_grant_requests_without_the_token_pass_as_they_are(remote, alice):
    add_secret(alice)
    shell = Shell(alice, "--token", "api", "--net", HOST)
    assert shell(curl("/x", token="its-own")) == OK and remote.last() == "Bearer its-own"
    assert shell(curl("/x", base=f"http://{HOST}", token=None)) == OK
    plain = f'--next -sS -H "Authorization: Bearer $KEY" http://{HOST}/x'
    assert "plain HTTP" in shell(f"curl -sS http://{HOST}/first {plain}")
    assert remote.records()[-1]["path"] == "/first"


def test_plain_http_is_swapped_on_this_machine(remote, root, alice):
    root.spawn(sys.executable, "-I", api_servers.__file__, "127.0.0.1", 18080, cwd=remote.folder)
    wait_for(lambda: internet.listens("127.0.0.1", 18080))
    secret = add_secret(alice, "api", "--header", "basic", "--username", "mé", host="127.0.0.1:18080")
    for base in ("http://localhost:18080", "http://127.0.0.1:18080", "http://0.0.0.0:18080"):
        assert alice.run(curl("/x", base=base), "--token", "api").stdout == OK
        assert base64.b64decode(remote.last().removeprefix("Basic ")).decode() == f"mé:{secret}"


def test_a_local_host_needs_the_flag(remote, alice):
    add_secret(alice, "api", "--local", host="intranet.test")
    assert alice.run(curl("/x", base="https://intranet.test"), "--token", "api").stdout == OK


def test_new_hosts_for_a_secret_revoke_its_tokens(alice):
    add_secret(alice)
    alice.au("token", "issue", "api")
    result = alice.au("secret", "add", "api", "--host", "other.test", input="value")
    assert "tokens were revoked" in result.stderr and alice.json("token", "list")["tokens"] == []


def test_host_policy_forbids_hosts_for_secrets_too(alice, host_policy):
    add_secret(alice)
    host_policy(f'forbidden_hosts = ["{HOST}"]')
    for command in (
        ["secret", "add", "new", "--host", HOST],
        ["token", "issue", "api"],
        ["run", "--token", "api", "true"],
    ):
        assert "host policy forbids" in alice.au(*command, input="value", check=False).stderr


def test_a_fixed_value_is_never_revealed_and_a_bare_session_cannot_swap(alice):
    add_secret(alice)
    assert "never revealed" in alice.au("token", "issue", "api", "--reveal", check=False).stderr
    result = alice.run("true", "--bare", "--token", "api", check=False)
    assert result.returncode == 125 and "no gateway" in result.stderr


def test_a_key_from_the_environment_is_swapped_and_never_stored(remote, alice):
    profile = f'[keys.api]\nhosts = ["{HOST}"]\nenv = ["KEY"]\n'
    alice.write(".config/agentuser/profiles/keyed.toml", profile)
    key = "from-env-" + os.urandom(8).hex()
    alice.au("create", "one")
    shell = Shell(alice, "-a", "one", "--profile", "keyed", env={"KEY": key})
    assert shell(curl("/x")) == OK and remote.last() == f"Bearer {key}"
    assert key not in shell("env") and not on_disk(key, layout.STATE_DIR, layout.RUN_DIR)
    assert alice.json("secret", "list")["secrets"] == []
    token = shell("echo $KEY")
    shell.close()

    stored = add_secret(alice, "mine")
    assert alice.run(curl("/x", token=token), "-a", "one", "--profile", "keyed").stdout == OK
    assert remote.last() == f"Bearer {stored}"

    alice.au("token", "issue", "mine", "-a", "one", "--allow", "GET /only")
    assert alice.run(curl("/x"), "-a", "one", "--profile", "keyed", env={"KEY": key}).stdout.endswith(" 403")
