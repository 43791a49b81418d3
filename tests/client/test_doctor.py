"""Each fault is found, and the fix that doctor prints mends it."""

import json
import os
import shlex
import sys

import pytest

from agentuser import layout
from support import CHECKOUT


def checks(user, *command, **options):
    done = user.call(*(command or [layout.LAUNCHER]), "doctor", "--json", check=False, **options)
    result = json.loads(done.stdout)
    assert done.returncode == (not result["ok"])
    assert all(check["fix"] for check in result["checks"] if check["status"] in ("warn", "fail"))
    return {check["name"]: check for check in result["checks"]}


def failed(found):
    return {name for name, check in found.items() if check["status"] == "fail"}


def test_a_sound_host_passes_with_a_real_run_that_leaves_nothing(alice):
    before = os.listdir("/tmp")
    found = checks(alice)
    assert not failed(found) and list(found)[-1] == "run"
    assert [found[name]["status"] for name in ("run", "network", "pam", "sudoers", "drafts")] == ["ok"] * 5
    assert [record["action"] for record in alice.json("log")["records"]].count("run") == 2
    assert alice.json("list")["agents"] == [] and os.listdir("/tmp") == before


def test_an_outsider_is_told_how_to_join(outsider):
    found = checks(outsider)
    assert failed(found) == {"helper"} and found["run"]["status"] == "skip"
    assert f"setup --user {outsider.name}" in found["helper"]["fix"]


def test_it_works_on_a_host_that_is_not_set_up(fresh_host):
    fresh_host.root.sh(f"mkdir /srv/code && cp -r {CHECKOUT}/agentuser /srv/code && chmod -R a+rX /srv/code")
    command = (sys.executable, "-B", "-m", "agentuser")
    found = checks(fresh_host.add_user("carol", member=False), *command, cwd="/srv/code")
    assert failed(found) == {"install", "helper"} and "setup" in found["install"]["fix"]
    found = checks(fresh_host.root, *command, cwd="/srv/code")
    assert not failed(found) and found["install"]["status"] == "warn" and found["run"]["status"] == "ok"


def test_the_printed_fixes_mend_a_damaged_host(fresh_host):
    fresh_host.install()
    root = fresh_host.root
    root.run("true")
    root.sh(
        f"""chmod o+w {layout.MONITOR}; echo nonsense >> {layout.SUDOERS}; chmod 644 {layout.LEDGER}
        useradd --no-log-init --home-dir {layout.AGENTS_DIR}/au-lost/home au-lost"""
    )
    found = checks(root)
    assert failed(found) >= {"install", "sudoers"} and found["leftovers"]["status"] == "warn"
    names = ("install", "sudoers", "state", "leftovers")
    for name in names:
        root.sh(found[name]["fix"] or "true")
    found = checks(root)
    assert [found[name]["status"] for name in names] == ["ok"] * 4


def test_a_python_that_sessions_cannot_see_is_named(fresh_host):
    fresh_host.install()
    root, python = fresh_host.root, f"{layout.INSTALL}/bin/python"
    assert checks(root)["python"]["status"] == "ok"
    root.sh(f"mkdir -m 755 /srv/python && cp {python} /srv/python && ln -sf /srv/python/python {python}")
    found = checks(root)["python"]
    assert found["status"] == "warn" and "/srv/python" in found["detail"]
    assert root.run("agentuser ask --help", check=False).returncode
    setting = shlex.quote(found["fix"].partition(", set ")[2])
    root.sh(f"mkdir -p {os.path.dirname(layout.CONFIG)} && echo {setting} > {layout.CONFIG}")
    assert checks(root)["python"]["status"] == "ok"
    root.run("agentuser ask --help")


def test_an_expired_owner_fails_pam_and_the_run(alice, root):
    root.call("chage", "-E", "1", alice.name)
    found = checks(root, "env", f"SUDO_USER={alice.name}", layout.LAUNCHER)
    assert {"pam", "run"} <= failed(found) and "chage" in found["pam"]["fix"]


def test_a_uid_range_that_a_user_can_map_fails(alice, root, host_policy):
    host_policy("uid_range = [70000, 79999]")
    assert checks(alice)["uids"]["status"] == "ok"
    root.sh(f"cp /etc/subuid /etc/subuid.kept; echo {alice.name}:79000:2000 >> /etc/subuid")
    try:
        assert failed(checks(alice)) == {"uids"}
    finally:
        root.sh("mv /etc/subuid.kept /etc/subuid")


def test_a_broken_policy_file_is_named(alice, host_policy):
    host_policy("max_prcs = 1")
    assert "max_prcs" in checks(alice)["helper"]["detail"]


def test_a_grant_on_a_deleted_folder_is_a_leftover(alice, project):
    alice.au("grant", project, "r")
    alice.sh("rm -rf proj")
    alice.sh(checks(alice)["leftovers"]["fix"])
    assert checks(alice)["leftovers"]["status"] == "ok"


@pytest.mark.parametrize(("kind", "status"), [("ramfs", "warn"), ("tmpfs", "ok")])
def test_a_filesystem_without_acls_is_named(alice, root, kind, status):
    root.sh(f"mkdir -p /mnt/disk && mount -t {kind} none /mnt/disk")
    try:
        assert checks(alice, cwd="/mnt/disk")["acls"]["status"] == status
    finally:
        root.sh("umount /mnt/disk")
