"""The owner's key signs an agent's commits, and nothing else."""

import pytest

from support import wait_for
from support.remote import Shell

COMMIT = "git commit -qm 'By the agent' --allow-empty"
SSH = """mkdir -p .ssh; ssh-keygen -qt ed25519 -N '' -f .ssh/id; echo "* $(cat .ssh/id.pub)" > signers
    git config --global gpg.format ssh; git config --global gpg.ssh.allowedSignersFile ~/signers"""
KEYS = {
    "ssh file": f"{SSH}; git config --global user.signingkey '~/.ssh/id'",
    "ssh-agent": f"""{SSH}; ssh-add -q .ssh/id; rm .ssh/id
        git config --global user.signingkey "key::$(cat .ssh/id.pub)" """,
    "gpg": """who="$(git config user.name) <$(git config user.email)>"
        gpg -q --batch --passphrase "" --quick-gen-key "$who" ed25519""",
}


@pytest.fixture
def env(alice, project):
    socket = alice.home / "agent.sock"
    alice.spawn("ssh-agent", "-Da", socket)
    wait_for(socket.exists)
    alice.au("grant", project, "rwx")
    yield {"SSH_AUTH_SOCK": socket}
    alice.call("gpgconf", "--kill", "all")


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.matrix
def test_a_commit_is_signed_and_logged_and_a_tag_is_not(alice, project, env, kind):
    alice.sh(f"set -e; {KEYS[kind]}; git config --global commit.gpgsign true", env=env)
    alice.run(COMMIT, cwd=project, env=env)
    assert alice.sh("git verify-commit HEAD", cwd=project, check=False).returncode
    shell = Shell(alice, "--sign", cwd=project, env=env)
    assert shell(f"{COMMIT}; echo $?") == "0"
    alice.sh("git verify-commit HEAD", cwd=project)
    assert not shell("git tag -sm Release v1; echo $?").endswith("\n0") and shell("git tag") == ""
    assert "only a commit" in shell("printf '\\0\\0\\0 login' | agentuser --status-fd=2 -bsau key")
    assert not shell(
        f"ssh-add -l; cat {alice.home}/.ssh/id; ls {alice.home}/.gnupg {env['SSH_AUTH_SOCK']}; echo $?"
    ).endswith("0")
    signed = [record for record in alice.json("log")["records"] if record["action"] == "sign"]
    assert [record["detail"]["subject"] for record in signed] == ["By the agent"]


def test_only_a_session_that_was_given_it_can_sign(alice, project, env):
    assert (
        "no signing key"
        in alice.sh("git config --global gpg.format ssh; agentuser run --sign true", check=False).stderr
    )
    alice.sh(KEYS["ssh file"])
    forced = "git -c gpg.program=agentuser commit -S -qm Forced --allow-empty"
    assert alice.run(forced, cwd=project, check=False).returncode
    alice.write(".config/agentuser/profiles/signer.toml", "sign = true\n")
    alice.run(forced, "--profile", "signer", cwd=project)
    alice.sh("git verify-commit HEAD", cwd=project)
    alice.sh("cp /usr/bin/ssh-keygen .; git config --global gpg.ssh.program $PWD/ssh-keygen", cwd=project)
    assert "an agent can change it" in alice.run("true", "--sign", cwd=project, check=False).stderr
