import json
import os
import socket
import subprocess

import pytest

from agentuser import __version__, layout
from agentuser.monitor import audit
from agentuser.protocol.wire import Channel
from agentuser.store.places import Places
from support.shell import Shell, can, has_acl, refusal

RAW = """
import json, socket, subprocess, sys
ours, theirs = socket.socketpair()
subprocess.Popen(["sudo", "-n", sys.argv[1]], stdin=theirs)
for body in sys.stdin.buffer.read().splitlines():
    ours.sendall(len(body).to_bytes(4, "big") + body)
print(ours.recv(65536)[4:].decode())
"""


def ask(user, hello=(), env=None, **request):
    """Talk to the service without the front end, as any member can."""
    lines = [{"type": "Hello", "version": __version__, "umask": 0o22, **dict(hello)}, request]
    sent = "\n".join(map(json.dumps, lines))
    return json.loads(user.call("python3", "-c", RAW, layout.MONITOR, input=sent, env=env).stdout)


def test_owners_neither_see_nor_touch_each_others_agents(alice, bob, project):
    alice.au("create", "mine")
    alice.au("grant", "proj", "rw", "-a", "mine")
    shell = Shell(alice, "-a", "mine")
    assert bob.json("list")["agents"] == bob.json("ps")["agents"] == bob.json("log")["records"] == []
    for command in (["show", "mine"], ["stop", "mine"], ["reset", "mine"], ["list", "--owner", alice.name]):
        refusal(bob.au(*command, check=False))
    assert bob.json("destroy", "mine")["changed"] is False
    assert bob.json("create", "mine")["uid"] != alice.json("show", "mine")["uid"]
    assert shell.can(f"cat {project}/README.md")


def test_a_caller_passes_on_only_the_access_that_it_has(alice, bob, root):
    root.sh(f"mkdir -m 777 /srv/{bob.name} && chown {bob.name} /srv/{bob.name}")
    bob.write("private/file", "bob's")
    alice.sh(f"ln -s {bob.home}/private link")
    for path, says in (
        (f"/srv/{bob.name}", "belongs to"),
        (bob.home / "private", "denied"),
        ("link", "denied"),
    ):
        assert says in refusal(alice.au("grant", path, "r", check=False))
    assert "belongs to root" in refusal(alice.au("grant", "/etc/shadow", "r", check=False))
    assert not has_acl(f"/srv/{bob.name}")
    assert bob.json("grant", "private", "r")["changed"]


def test_what_root_leaves_open_to_all_can_be_granted_read_only(alice, root):
    root.sh(f"mkdir /srv/{alice.name} && echo data > /srv/{alice.name}/file")
    refusal(alice.au("grant", f"/srv/{alice.name}", "rw", check=False))
    alice.au("grant", f"/srv/{alice.name}", "r")
    assert can(alice, f"cat /srv/{alice.name}/file", cwd=None) and not has_acl(f"/srv/{alice.name}")


def test_membership_runs_the_monitor_and_nothing_else(alice):
    python = f"{layout.INSTALL}/bin/python"
    for argv in (
        ["id"],
        [python, "-I", layout.MONITOR],
        [layout.MONITOR, "x"],
        ["SUDO_UID=0", layout.MONITOR],
    ):
        done = alice.call("sudo", "-n", *argv, check=False)
        assert done.returncode and done.stderr.startswith(("sudo:", "Sorry"))
    assert "not by hand" in alice.call("sudo", "-n", layout.MONITOR, check=False).stderr


@pytest.mark.matrix
@pytest.mark.parametrize(
    "message",
    [
        {"type": "ListAgents", "owner": "root"},
        {"type": "Purge"},
        {"type": "os.system"},
        {"type": "AddAccount", "agent": 0, "name": "x"},
        {"type": "Request"},
        {"type": "Create"},
        {"type": "Create", "agent": "../x"},
        {"type": "Create", "agent": "x", "ctx": 1},
        {"type": "Create", "agent": "x", "ttl": -5},
        {"type": "Create", "agent": ["x"]},
        {"type": "Grant", "agent": "default", "path": "etc", "rights": "r"},
        {"type": "Grant", "agent": "default", "path": "/a\0b", "rights": "r"},
        {"type": "ListAgents", "hello": {"umask": "0"}},
        {"type": "ListAgents", "hello": {"version": "0"}},
    ],
)
def test_the_service_checks_requests_itself(alice, message):
    assert not ask(alice, **message)["error"].startswith("internal")
    assert ask(alice, type="ListAgents")["value"] == {"agents": []}


def test_a_member_cannot_name_another_owner_even_if_sudo_keeps_its_variables(alice, bob, root):
    bob.au("create", "his")
    rule = root.write("/etc/sudoers.d/keep", 'Defaults env_keep += "AGENTUSER_OWNER"\n', 0o440)
    try:
        assert ask(alice, env={"AGENTUSER_OWNER": bob.name}, type="ListAgents")["value"] == {"agents": []}
    finally:
        rule.unlink()
    assert root.json("list", "--owner", bob.name)["agents"]


def test_a_socket_of_another_users_is_not_taken_for_that_user(alice):
    ours, theirs = socket.socketpair()  # the kernel says that root made it
    with ours, theirs:
        monitor = subprocess.Popen(alice.command("sudo", "-n", layout.MONITOR), stdin=theirs)
        assert "does not come from the user" in json.loads(Channel(ours).receive_body())["error"]
    monitor.wait(60)


def test_sudo_acts_for_the_same_owner_and_root_for_any(alice, bob, root, project):
    as_sudo = {"SUDO_USER": alice.name, "SUDO_UID": str(alice.uid)}
    root.au("grant", project, "r", env=as_sudo)
    assert alice.json("show")["grants"][0]["path"] == str(project)
    assert root.json("create", "ci", "--owner", bob.name)["owner"] == bob.name
    assert {alice.name, bob.name} <= {agent["owner"] for agent in root.json("list")["agents"]}
    assert [agent["owner"] for agent in root.json("list", env=as_sudo)["agents"]] == [alice.name]
    refusal(root.au("grant", project, "r", "-a", "ci", "--owner", bob.name, check=False))


def test_a_non_member_and_a_stale_login_are_told_what_to_do(outsider, root):
    assert f"sudo agentuser setup --user {outsider.name}" in refusal(outsider.au("list", check=False))
    root.call("usermod", "-aG", layout.GROUP, outsider.name)
    old_login = ["setpriv", f"--reuid={outsider.uid}", f"--regid={outsider.gid}", f"--groups={outsider.gid}"]
    assert "newgrp agentuser" in refusal(root.call(*old_login, layout.LAUNCHER, "list", check=False, cwd="/"))
    assert outsider.json("list")["agents"] == []


def test_low_limits_of_the_callers_cannot_cut_root_short(alice):
    alice.sh("ulimit -S -f 0 && ulimit -S -n 20 && agentuser create limited")
    assert alice.json("show", "limited")["user"] in alice.call("getent", "passwd").stdout


def test_the_state_and_the_homes_are_closed_to_members(alice):
    home = alice.json("create", "a")["home"]
    alice.run("chmod 777 ~; echo hi > ~/file", "-a", "a")
    assert os.path.exists(f"{home}/file")
    for path in (layout.LEDGER, Places(alice.uid).state, audit.path_of(alice.uid), f"{home}/file"):
        assert "Permission denied" in alice.call("cat", path, check=False).stderr


def test_host_policy_binds_members(alice, project, host_policy):
    alice.sh("mkdir -p closed/inner open")
    host_policy(
        'max_agents = 1\nmax_grant_ttl = "1h"\nmax_agent_ttl = "1d"\nforbidden_paths = ["~/closed"]\n'
    )
    assert "at most 1d" in refusal(alice.au("create", "a", "--ttl", "2d", check=False))
    assert alice.json("create", "a")["expires"]
    assert "at most 1 agents" in refusal(alice.au("create", "b", check=False))
    assert "at most 1 agents" in alice.run("true", "--rm", cwd="proj", check=False).stderr
    for path in ("closed", "closed/inner", "."):
        assert "host policy forbids" in refusal(alice.au("grant", path, "r", "-a", "a", check=False))
    assert "at most 1h" in refusal(alice.au("grant", "open", "r", "-a", "a", "--ttl", "2h", check=False))
    assert alice.json("grant", "open", "r", "-a", "a")["expires"]


def test_a_path_that_policy_forbids_later_is_no_longer_mounted(alice, project, host_policy):
    alice.au("grant", "proj", "r")
    assert can(alice, "cat README.md")
    host_policy('forbidden_paths = ["~/proj"]')
    done = alice.run(f"cat {project}/README.md", check=False)
    assert done.returncode == 1 and "host policy" in done.stderr


def test_a_bad_policy_stops_everything_and_names_the_key(alice, host_policy):
    host_policy("max_agent = 3")
    assert "did you mean 'max_agents'" in refusal(alice.au("create", "a", check=False))
    host_policy('forbidden_hosts = ["10.*"]')
    assert "forbidden_hosts: '10.*'" in refusal(alice.au("list", check=False))
    host_policy(b"\xef\xbb\xbfmax_agents = 3\r\n")
    assert alice.json("create", "a")["changed"]
