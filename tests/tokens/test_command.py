import json
import time

import psutil
import pytest

from support import wait_for
from support.remote import HOST, Shell, curl, remote_fixture  # noqa: F401


def add(user, command, *options, **how):
    return user.au("secret", "add", "api", "--env", "KEY", "--command", command, *options, **how)


def test_it_runs_as_the_owner_from_the_root_folder_in_a_clean_environment(remote, alice):
    alice.write(
        "tools/mint", '#!/bin/sh\necho "$(id -u)-$(id -G | tr " " .)-$PWD-$HOME-${LEAK-clean}"\n', 0o700
    )
    add(alice, "mint", "--host", HOST, env={"PATH": f"{alice.home}/tools:/usr/bin", "LEAK": "1"})
    alice.run(curl("/x"), "--token", "api", env={"LEAK": "1"})
    groups = alice.sh("id -G").stdout.strip().replace(" ", ".")
    assert remote.last() == f"Bearer {alice.uid}-{groups}-/-{alice.home}-clean"


def test_a_credential_is_renewed_and_never_used_after_it_expires(remote, alice):
    alice.write("value", "first-value")
    add(alice, "cat ~/value", "--host", HOST, "--lifetime", "3s")
    shell = Shell(alice, "--token", "api")

    def used():
        return shell(curl("/x")).endswith(" 200") and remote.last()

    assert used() == "Bearer first-value"
    alice.sh("echo second-value >new; mv new value")
    wait_for(lambda: used() == "Bearer second-value")
    alice.sh("rm value")
    wait_for(lambda: "gave no valid credential" in shell(curl("/x")))
    alice.sh("echo third-value >new; mv new value")
    assert wait_for(used) == "Bearer third-value"
    said = shell.close()
    assert said.count("the issuer of 'api' failed: cat exited with 1") == 1 and "No such file" in said


def test_a_request_waits_for_a_credential_that_is_on_its_way(remote, alice):
    alice.sh("touch go")
    add(alice, "sh -c 'until test -e ~/go; do sleep 0.1; done; cat ~/go; echo value'", "--host", HOST)
    alice.au("token", "issue", "api")
    alice.sh("rm go")
    add(
        alice,
        "sh -c 'until test -e ~/go; do sleep 0.1; done; echo late-value'",
        "--host",
        HOST,
        "--timeout",
        "1m",
    )
    shell = Shell(alice)
    shell.send(curl("/x"))
    alice.au("token", "list")
    alice.sh("touch go")
    assert shell.output() == "ok\n 200" and remote.last() == "Bearer late-value"


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("sh -c 'echo not logged in >&2; exit 4'", "sh exited with 4\nhint: it said: not logged in"),
        ("sh -c 'v=hunter2; echo $v$v; echo $v$v >&2; false'", "it said: ***"),
        ("true", "printed nothing"),
        ("yes", "more than 32 KiB"),
        ("printf 'two\\nlines'", "line break"),
        ("head -c 9 /dev/zero", "binary"),
        ("""echo '{"Expiration": "2001-01-01T00:00:00Z"}'""", "already expired"),
    ],
)
@pytest.mark.matrix
def test_a_command_that_fails_gives_a_clear_error_and_no_token(alice, command, said):
    add(alice, command, "--host", HOST)
    result = alice.au("token", "issue", "api", check=False)
    assert result.returncode == 1 and said in result.stderr and "hunter2hunter2" not in result.stderr
    assert alice.json("token", "list")["tokens"] == alice.json("exposure")["outlets"] == []


def test_a_command_that_hangs_is_ended_with_its_children(alice):
    add(alice, "sh -c 'sleep 9876 & sleep 9876'", "--host", HOST, "--timeout", "2s")
    result = alice.run("echo ran", "--token", "api", check=False)
    assert (result.returncode, result.stdout) == (125, "") and "no answer within 2s" in result.stderr
    wait_for(
        lambda: not [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", "9876"]]
    )


def test_a_daemon_that_the_command_leaves_does_not_hold_it_up(alice):
    add(alice, "sh -c 'echo value; while test ! -e ~/done; do sleep 0.1; done &'", "--host", HOST)
    try:
        assert alice.json("token", "issue", "api")["changed"]
    finally:
        alice.sh("touch done")


@pytest.mark.parametrize(
    "command", ["~/proj/mint", "~/link", "sh ~/proj/mint", "sh -c '. $HOME/proj/mint'", "~/uses"]
)
@pytest.mark.matrix
def test_nothing_that_an_agent_can_write_is_run(alice, command):
    alice.write("proj/mint", "#!/bin/sh\necho value\n", 0o755)
    alice.write("uses", f"#!{alice.home}/proj/mint\n", 0o755)
    alice.sh("ln -s proj/mint link")
    add(alice, command, "--host", HOST)
    alice.au("grant", "proj", "rx")
    alice.au("token", "issue", "api")
    alice.au("create", "other")
    alice.au("grant", "proj", "rw", "-a", "other")
    refused = f"an agent can write {alice.home}/proj"
    assert refused in alice.au("token", "issue", "api", "--renew", check=False).stderr
    assert refused in add(alice, command + " again", "--host", HOST, check=False).stderr


def test_a_program_in_a_folder_that_anyone_can_write_is_refused(alice):
    alice.write("open/mint", "#!/bin/sh\necho value\n", 0o755)
    add(alice, "~/open/mint")
    alice.sh("chmod 777 open")
    assert "an agent can write" in add(alice, "~/open/mint again", check=False).stderr


@pytest.mark.parametrize("options", [[], ["--bare"]])
def test_a_revealed_credential_is_in_the_file_is_kept_fresh_and_is_recorded(alice, options):
    def publish(key):
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
        text = json.dumps({"Version": 1, "AccessKeyId": key, "Expiration": expiry}, indent=1)
        alice.write("new", text)
        alice.sh("mv new aws.json")
        return text

    first = publish("ONE")
    add(alice, "cat ~/aws.json", "--lifetime", "3s")
    assert "no hosts" in alice.au("token", "issue", "api", check=False).stderr
    alice.au("token", "issue", "api", "--reveal")
    shell = Shell(alice, *options)
    assert shell('echo "$KEY"') == first
    second = publish("TWO")
    wait_for(lambda: shell("cat $AGENTUSER_TOKENS/api") == second)
    assert "may still hold" in alice.au("token", "revoke", "api").stderr
    assert shell("ls $AGENTUSER_TOKENS") == ""
    (revealed,) = alice.json("exposure")["revealed"]
    assert revealed["secret"] == "api" and revealed["since"] and not revealed["granted"]


def test_a_revealed_tokens_hosts_are_plain_tunnels(remote, alice):
    add(alice, "echo real-value", "--host", HOST)
    alice.au("token", "issue", "api", "--reveal")
    assert "real-value" in alice.run(curl("/echo", "--cacert /etc/ssl/test-internet.pem")).stdout


def test_a_credential_made_for_revealing_is_not_forced_into_a_header(alice):
    add(alice, "printf 'two\\nlines'", "--host", HOST)
    alice.au("token", "issue", "api", "--reveal")
    assert "line break" in alice.run("true", "--token", "api", check=False).stderr
