import time

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from support import wait_for, world
from support.remote import Shell, remote_fixture  # noqa: F401

KINDS = ["ed25519", "ecdsa", "rsa"]
SSH = "ssh -o BatchMode=yes -o StrictHostKeyChecking=accept-new -o LogLevel=ERROR"


@pytest.fixture(scope="module", autouse=True)
def sshd(remote):
    remote.ssh_server(KINDS)


def add(remote, user, kind="ed25519"):
    options = ("--issuer", "ssh", "--principal", user.name, "--host", "example.test")
    user.au("secret", "add", "deploy", *options, input=remote.read(f"ca-{kind}"))


def login(user, options=""):
    return f"{SSH} {options} {user.name}@example.test whoami"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.matrix
def test_ssh_logs_in_as_the_named_principal_only(remote, alice, bob, kind):
    add(remote, alice, kind)
    shell = Shell(alice, "--token", "deploy")
    assert shell(login(alice)) == alice.name
    assert "Permission denied" in shell(login(bob))
    assert shell("grep -rls -D skip PRIVATE /run /tmp ~") == ""


def test_a_certificate_allows_no_forwarding(remote, alice):
    add(remote, alice)
    shell = Shell(alice, "--token", "deploy")
    assert "prohibited" in shell(f"{SSH} -o LogLevel=INFO -v -W other.test:443 {alice.name}@example.test")


def test_a_token_reaches_a_running_session_and_ends_there(remote, alice):
    shell = Shell(alice, "--net", "example.test:22")
    assert "Permission denied" in shell(login(alice))
    add(remote, alice)
    alice.au("token", "issue", "deploy")
    assert shell(login(alice)) == alice.name
    alice.au("token", "revoke", "deploy")
    assert "Permission denied" in shell(login(alice))


def test_sshd_itself_refuses_the_certificate_after_the_tokens_lifetime(remote, root, alice):
    """Root takes the key out of the state file, which no agent can, to try it without the gateway."""

    def steal():
        with world.state_of(alice) as state:
            sql = "SELECT value, expires FROM credentials ORDER BY id DESC"
            value, expires = state.execute(sql).fetchone()
        seed, certificate = value.split(" ", 1)
        form = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH, serialization.NoEncryption()
        alice.write(
            "key", Ed25519PrivateKey.from_private_bytes(bytes.fromhex(seed)).private_bytes(*form), 0o600
        )
        alice.write("key-cert.pub", certificate)
        return expires

    add(remote, alice)
    alice.au("token", "issue", "deploy")
    assert 800 < steal() - time.time() <= 901
    assert alice.sh(login(alice, "-i key")).stdout.strip() == alice.name
    alice.au("token", "issue", "deploy", "--ttl", "4s")
    expires = steal()
    wait_for(lambda: time.time() > expires + 1)
    assert "Permission denied" in alice.sh(login(alice, "-i key"), check=False).stderr
    wait_for(lambda: "Certificate invalid: expired" in remote.read("22.out"))


def test_a_long_run_gets_new_certificates(remote, alice, host_policy):
    host_policy('max_token_ttl = "6s"')
    add(remote, alice)
    shell = Shell(alice, "--token", "deploy")
    first = wait_for(lambda: shell("ssh-add -L | grep cert"))
    wait_for(lambda: shell("ssh-add -L | grep cert") not in (first, ""))
    wait_for(lambda: shell(login(alice)) == alice.name)
