"""Hosts that are set up otherwise than the one that the tests run on."""

import json
import socket
import sys

import pytest

from agentuser import layout
from agentuser.model import filesystems
from agentuser.model.tool_settings import CA_BUNDLES
from support import CHECKOUT

# As uv's and conda's Pythons are.
LACKING = "import os; del os.memfd_create, os.pidfd_open; from agentuser.cli.main import main; exit(main())"
RS_VISUDO = '#!/bin/sh\n! grep "^Defaults!" "$3" && visudo "$@"\n'
RS_SUDO = f"#!/bin/sh\ngrep -H '^Defaults!' /run/sudoers-copy | sed 's|^[^:]*|{layout.SUDOERS}|' >&2\n"


@pytest.fixture
def host(fresh_host):
    fresh_host.install()
    return fresh_host


def check(user, name):
    return next(one for one in user.json("doctor", check=False)["checks"] if one["name"] == name)


def test_a_python_without_memfd_can_be_the_caller(root, alice):
    python = f"{layout.INSTALL}/bin/python"
    for user in (alice, root):
        assert user.call(python, "-c", LACKING, "run", "--rm", "echo", "hi", cwd=alice.home).stdout == "hi\n"


def test_setup_changes_nothing_again_where_a_venv_gets_a_gitignore(fresh_host):
    library = fresh_host.root.call("/usr/bin/python3", "-c", "import venv; print(venv.__path__[0])").stdout
    script = "import sys, venv; venv.main(); open(sys.argv[-1] + '/.gitignore', 'w').close()"
    fresh_host.root.write(f"{library.strip()}/__main__.py", script)
    command = (sys.executable, "-B", "-m", "agentuser", "setup", "--json")
    runs = [json.loads(fresh_host.root.call(*command, cwd=CHECKOUT).stdout)["changed"] for _ in range(2)]
    assert runs == [True, False]


def test_what_the_host_sets_for_all(host):
    carol = host.add_user("carol")
    host.root.sh("printf 'https_proxy=http://me:hunter2@proxy:3128\\nSITE=ours\\n' >> /etc/environment")
    said = carol.run("env; cat /etc/environment").stdout
    assert said.count("SITE=ours") == 2 and "hunter2" not in said

    # OpenSSL's folder still has each root.
    host.root.sh(f"rm -f {' '.join(CA_BUNDLES)}")
    assert int(carol.run("grep -c BEGIN $SSL_CERT_FILE").stdout) > 10
    host.root.sh("rm -r /etc/ssl/certs")
    assert carol.run("echo $SSL_CERT_FILE$NODE_EXTRA_CA_CERTS").stdout == "\n"

    host.root.sh("echo '-account [default=ignore] pam_sss.so' >> /etc/pam.d/common-account")
    host.root.sh(f"echo 'account requisite pam_deny.so' >> {layout.PAM_FILE}")
    assert "ad_gpo_map_permit" in carol.run("true", check=False).stderr
    assert "ad_gpo_map_permit" in check(carol, "pam")["fix"]


def test_a_units_hardening_is_named(host):
    carol = host.add_user("carol")
    confined = carol.call("setpriv", "--no-new-privs", layout.LAUNCHER, "list", check=False)
    assert confined.returncode and "NoNewPrivileges=" in confined.stderr
    for folders in ("/etc", "/etc /var"):
        script = f'for f in {folders}; do mount --rbind $f $f; mount -o remount,bind,ro $f; done; exec "$@"'
        command = carol.command(layout.LAUNCHER, "create", "x")[len(carol.enter) :]
        done = host.root.call("unshare", "-m", "sh", "-c", script, "sh", *command, check=False)
        assert done.returncode and "ProtectSystem=" in done.stderr
    carol.au("create", "x")


def test_with_sudo_rs_doctor_names_setup_and_setup_suits_both(host):
    carol = host.add_user("carol")
    host.root.write("/usr/sbin/visudo-rs", RS_VISUDO, 0o755)
    host.root.write("/usr/bin/sudo-rs", RS_SUDO, 0o755)
    host.root.write("/etc/sudoers.d/carol", f"{carol.name} ALL=(ALL) ALL\n", 0o440)
    host.root.sh(f"install -m 644 {layout.SUDOERS} /run/sudoers-copy")
    assert check(carol, "sudoers")["fix"] == "sudo agentuser setup"
    host.root.au("setup")
    assert "Defaults" not in host.path(layout.SUDOERS).read_text()
    assert carol.run("echo hi").stdout == "hi\n"
    host.root.au("setup", "--remove")
    assert "agentuser" not in host.root.sh("ls /etc/sudoers.d").stdout


def test_an_agent_for_someone_who_cannot_use_it_is_named(root, alice, outsider):
    assert "not in the group" in root.au("create", "x", "--owner", outsider.name).stderr
    assert root.au("create", "x", "--owner", alice.name).stderr == ""


def test_each_line_in_syslog_is_there_as_json_too(root, alice):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind("/dev/log")
        try:
            process, line = alice.start("create", "x"), ""
            daemon.settimeout(60)
            while not ("@cee:" in line and '"create"' in line):
                line = daemon.recv(9000).decode()
        finally:
            root.sh("rm /dev/log")
    found = json.loads(line.partition("@cee:")[2].rstrip("\0"))
    assert (found["owner"], found["owner_name"], found["result"]) == (alice.uid, alice.name, "ok")
    assert process.wait(60) == 0


@pytest.mark.parametrize(
    ("path", "ignores"), [("/a", False), ("/m/a", True), ("/m/layers/a", False), ("/mm", False), ("/w", True)]
)
def test_filesystems_that_ignore_acls_are_known(path, ignores):
    mounts = {"/": "ext4", "/m": "fuse.sshfs", "/m/layers": "fuse.fuse-overlayfs", "/w": "9p"}
    assert filesystems.ignores_acls(filesystems.kind_at(path, mounts)) == ignores


def test_a_draft_works_where_there_are_no_acls(root, alice):
    alice.sh("mkdir ram")
    root.sh(f"mount -t ramfs ram {alice.home}/ram; chown {alice.name}: {alice.home}/ram")
    try:
        assert "--draft" in alice.au("grant", "ram", "rw", check=False).stderr
        alice.run("echo 1 > new", "--draft", cwd="ram")
        alice.au("accept", cwd="ram")
        assert (alice.home / "ram/new").read_text() == "1\n"
    finally:
        root.sh(f"umount -l {alice.home}/ram")
