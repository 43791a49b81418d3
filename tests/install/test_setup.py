"""`agentuser setup` on fresh hosts. tests/workflows/test_install.py covers the ways to install."""

import json
import os
import sys

import pytest

from agentuser import layout
from support import CHECKOUT, snapshot
from support.installs import copy_checkout

PYTHON = f"{layout.INSTALL}/bin/python"
MAIN = "from agentuser.cli.main import main; raise SystemExit(main())"


def setup(host, *args, source=CHECKOUT, **options):
    """Run `setup` as root from a checkout, on a host that may have no agentuser yet."""
    return host.root.call(sys.executable, "-B", "-c", MAIN, "setup", *args, cwd=source, **options)


def changes(host, *args, **options):
    report = json.loads(setup(host, "--json", *args, **options).stdout)
    assert report["changed"] == bool(report["changes"])
    return report["changes"]


def system_files(host):
    return host.root.sh(
        "find /opt /usr/local/bin /etc/sudoers.d /etc/pam.d /etc/cron.d /etc/systemd /run/agentuser*"
        " -maxdepth 3 2>/dev/null | sort; cat /etc/group /etc/passwd"
    ).stdout


@pytest.fixture
def host(installed, fresh_host):
    fresh_host.install()
    return fresh_host


def test_setup_changes_a_host_once_and_a_dry_run_foretells_it(fresh_host):
    carol = fresh_host.add_user("carol", member=False)
    before = system_files(fresh_host)
    foretold = changes(fresh_host, "--user", carol.name, "--dry-run")
    assert system_files(fresh_host) == before
    assert changes(fresh_host, "--user", carol.name) == foretold != []
    assert layout.GROUP in carol.sh("id -Gn").stdout.split()
    assert changes(fresh_host, "--user", carol.name) == []
    assert fresh_host.root.json("setup", "--user", carol.name)["changed"] is False


@pytest.mark.parametrize("umask", [0o077, 0o000], ids=oct)
@pytest.mark.matrix
def test_all_can_read_and_only_root_can_change_what_is_installed(fresh_host, umask):
    setup(fresh_host, umask=umask)
    entries = snapshot(fresh_host.path(layout.INSTALL))
    kinds = {(mode, uid) for mode, uid, *_ in entries.values() if mode[0] != "l"}
    assert kinds == {("drwxr-xr-x", 0), ("-rw-r--r--", 0), ("-rwxr-xr-x", 0)}
    assert not [name for name in entries if name.endswith(".pth")]
    assert any("agentuser/monitor/__pycache__/main." in name for name in entries)
    files = (layout.SUDOERS, layout.PAM_FILE, layout.LAUNCHER, "/etc/cron.d/agentuser")
    assert fresh_host.root.call("stat", "-c%a", *files).stdout.split() == ["440", "644", "755", "644"]
    assert fresh_host.add_user("carol").run("echo hi").stdout == "hi\n"


def test_a_member_may_run_the_helper_and_nothing_else(alice, outsider):
    def may(user, *command):
        return user.call("sudo", "-n", "-l", *command, check=False).returncode == 0

    assert may(alice, layout.MONITOR)
    assert not may(outsider, layout.MONITOR)
    assert not may(alice, layout.MONITOR, "argument")
    assert not may(alice, "-u", outsider.name, layout.MONITOR)
    assert not may(alice, PYTHON)
    assert not may(alice, layout.LAUNCHER)
    forged = alice.call("sudo", "-n", "SUDO_UID=0", layout.MONITOR, check=False)
    assert "not allowed to set the following environment variables" in forged.stderr


def test_the_installed_program_imports_nothing_of_the_callers(alice):
    alice.write("agentuser/__init__.py", "raise SystemExit('mine')")
    assert "mine" in alice.call(PYTHON, "-c", "import agentuser", check=False).stderr
    assert "mine" not in alice.au("list", env={"PYTHONPATH": alice.home}).stderr


def test_a_strict_sudo_policy_neither_blocks_nor_records_a_session(host):
    carol = host.add_user("carol")
    policy = f"Defaults requiretty, use_pty, log_input, log_output\n{carol.name} ALL=(ALL) ALL\n"
    host.root.write("/etc/sudoers.d/zz-strict", policy, 0o440)
    assert carol.call("sudo", "-n", "true", check=False).returncode != 0
    assert carol.run("cat", input="hello").stdout == "hello"
    assert not list(host.path("/var/log").glob("sudo-io/*"))


def test_settings_that_sudo_does_not_know_are_left_out(fresh_host):
    # Stands in for sudo-rs, which refuses a file with a setting that it does not have.
    fresh_host.root.sh("cp /usr/sbin/visudo /usr/sbin/visudo.real")
    picky = '#!/bin/sh\ngrep -E "requiretty|log_|pam_|authenticate" "$3" && exit 1\nexec visudo.real "$@"\n'
    fresh_host.root.write("/usr/sbin/visudo", picky)
    setup(fresh_host)
    lines = fresh_host.path(layout.SUDOERS).read_text().splitlines()
    assert [line.split()[1] for line in lines if line.startswith("Defaults")] == ["!use_pty"]
    assert fresh_host.add_user("carol").run("echo hi").stdout == "hi\n"


def test_setup_repairs_what_was_damaged(host):
    for damage in (
        "rm lib/*/*/h11/_util.py",
        "chmod o+w lib",
        "touch lib/x.pth",
        f"echo >> {layout.MONITOR}",
    ):
        host.root.sh(damage, cwd=layout.INSTALL)
        assert changes(host) == [f"install {layout.INSTALL}"], damage
    host.root.call("chmod", "644", layout.SUDOERS)
    assert changes(host) == [f"write {layout.SUDOERS}"]
    assert changes(host) == []


def test_an_upgrade_that_changes_no_message_keeps_running_sessions(host):
    carol = host.add_user("carol")
    script = "echo ready; read line; echo $line > ~/kept"
    session = carol.start("run", "--", "sh", "-c", script)
    assert session.stdout.readline() == "ready\n"
    source = copy_checkout(host)
    host.root.sh("""sed -i 's/^__version__ = .*/__version__ = "99.0"/' agentuser/__init__.py""", cwd=source)
    message = "from agentuser.protocol.wire import Message\nclass New(Message, tag='New'): pass\n"
    host.root.write(f"{source}/agentuser/protocol/new.py", message)
    assert f"{carol.name}'s agent default" in setup(host, source=source, check=False).stderr
    host.path(f"{source}/agentuser/protocol/new.py").unlink()
    assert changes(host, "--end-sessions", source=source) == [f"install {layout.INSTALL}"]
    session.communicate("over the upgrade\n")
    assert session.returncode == 0
    assert "99.0" in carol.au("--version").stdout
    assert carol.run("cat ~/kept").stdout == "over the upgrade\n"

    def releases():
        return len(list(host.path(layout.INSTALL).glob("lib/**/agentuser-*")))

    assert changes(host, source=source) == [] and releases() == 2
    assert changes(host) == [f"install {layout.INSTALL}"] and releases() == 1


def test_an_admins_own_pam_file_is_kept(host):
    pam = host.path(layout.PAM_FILE)
    original = pam.read_text()
    pam.write_text(original + "account required pam_time.so\n")
    assert changes(host) == [f"write {layout.PAM_FILE}"]
    pam.write_text(original.partition("\n")[2] + "account required pam_time.so\n")
    assert changes(host) == []


def test_the_hosts_access_rules_bar_agents_until_the_documented_line_is_added(host):
    carol = host.add_user("carol")
    rules = f"+:{carol.name}:ALL\n-:ALL EXCEPT root:ALL\n"
    host.root.write("/etc/security/access.conf", rules)
    assert carol.run("true", check=False).returncode == 125
    host.root.write("/etc/security/access.conf", "+:ALL:agentuser\n" + rules)
    carol.run("true")


@pytest.mark.parametrize(
    ("fault", "args", "message"),
    [
        ("true", ["--user", "nobody-here"], "there is no user 'nobody-here'"),
        ("chmod g+w /opt", [], "/opt must be open to all and writable only by root"),
        ("rm /usr/sbin/visudo", [], "sudo is not installed"),
        ("sed -i /includedir/d /etc/sudoers", [], "@includedir /etc/sudoers.d"),
        ("chown 1 /usr/bin/python3.* /usr/local/bin/python3* || true", [], "no Python 3.11 or later"),
        ("mount -o remount,bind,ro /opt", [], "Read-only file system"),
    ],
)
@pytest.mark.matrix
def test_a_host_that_is_unfit_is_left_unchanged(fresh_host, fault, args, message):
    fresh_host.root.sh(fault)
    before = system_files(fresh_host)
    result = setup(fresh_host, *args, check=False)
    assert result.returncode == 1
    assert message in result.stderr and "hint: " in result.stderr
    assert system_files(fresh_host) == before


def test_an_agent_cannot_be_made_a_member(alice, root):
    alice.au("create", "worker")
    result = root.au("setup", "--user", alice.json("show", "-a", "worker")["user"], check=False)
    assert result.returncode == 1 and "is an agent" in result.stderr
    root.au("setup", "--user", alice.name, "--dry-run")


def test_the_command_that_a_user_is_told_to_type_works(host):
    carol = host.add_user("carol", member=False)
    refusal = carol.au("setup", check=False)
    assert refusal.returncode == 1
    command = refusal.stderr.partition("hint: ")[2].strip()
    assert command == f"sudo {layout.LAUNCHER} setup"
    host.root.write("/etc/sudoers.d/carol", f"{carol.name} ALL=(ALL) NOPASSWD: ALL\n", 0o440)
    assert "log in again" in carol.sh(command).stderr
    assert layout.GROUP in carol.sh("id -Gn").stdout.split()


def test_cron_collects_expired_agents_after_boot(host, wait_for):
    carol = host.add_user("carol")
    carol.au("create", "brief", "--ttl", "3s")
    user = carol.json("show", "-a", "brief")["user"]

    def reboot_and_look():
        host.root.sh("rm -f /run/crond.*; timeout 2 cron -f; true")
        return f"{user}:" not in host.path("/etc/passwd").read_text()

    wait_for(reboot_and_look)


def test_a_timer_takes_the_place_of_cron_under_systemd(host):
    # systemd cannot boot here, so systemctl only edits the unit links, as it does in an image.
    host.root.sh("mkdir -p /run/systemd/system; cp /usr/bin/systemctl /usr/bin/systemctl.real")
    offline = '#!/bin/sh\necho "$*" >> /run/calls\n[ $1 = daemon-reload ] || systemctl.real --root=/ $1 $3\n'
    host.root.write("/usr/bin/systemctl", offline)
    assert "remove /etc/cron.d/agentuser" in changes(host)
    assert changes(host) == []
    assert "agentuser" not in host.root.sh("systemd-analyze verify --man=no agentuser-gc.timer").stderr
    host.root.au("setup", "--remove")
    assert host.path("/run/calls").read_text().splitlines() == [
        "enable --now agentuser-gc.timer",
        "disable --now agentuser-gc.timer",
        "daemon-reload",
    ]
    assert not list(host.path("/etc/systemd").rglob("agentuser*"))


def test_remove_undoes_everything_but_never_frees_a_uid(fresh_host):
    carol = fresh_host.add_user("carol", member=False)
    carol.write("proj/file", "text")
    before = system_files(fresh_host), snapshot(fresh_host.path(carol.home))
    setup(fresh_host, "--user", carol.name)
    carol.au("grant", "proj", "rw")
    first_uid = carol.json("show")["uid"]
    session = carol.start("run", "--", "sh", "-c", "echo ready; exec sleep 600")
    assert session.stdout.readline() == "ready\n"

    foretold = fresh_host.root.json("setup", "--remove", "--dry-run")["changes"]
    assert session.poll() is None
    # Under sudo, too, it is every owner's agents that go.
    report = fresh_host.root.json("setup", "--remove", env={"SUDO_UID": "1", "SUDO_USER": "daemon"})
    assert report["changes"] == foretold
    assert layout.STATE_DIR in report["notes"][0]["message"]
    assert session.wait() != 0
    assert (system_files(fresh_host), snapshot(fresh_host.path(carol.home))) == before
    assert set(os.listdir(fresh_host.path(layout.STATE_DIR))) == {"ledger.json", "audit", "owners"}
    assert changes(fresh_host, "--remove") == []

    setup(fresh_host, "--user", carol.name)
    assert int(carol.run("id -u").stdout) > first_uid


def test_no_removal_enters_what_is_mounted_in_a_home(host):
    """A bind mount of the same filesystem, which `rm --one-file-system` would empty."""
    root = host.root
    home = root.json("create", "one")["home"]
    root.sh(f"mkdir -p /home/data {home}/a/b; touch /home/data/kept; mount --bind /home/data {home}/a/b")
    for command in (["reset", "one"], ["destroy", "one"]):
        assert "something is mounted there" in root.au(*command, check=False).stderr
    root.sh(f"mkdir {layout.AGENTS_DIR}/stray; mount --move {home}/a/b {layout.AGENTS_DIR}/stray")
    root.au("destroy", "one")
    assert not host.path(home).exists()
    assert "something is mounted there" in root.au("setup", "--remove", check=False).stderr
    root.sh(f"test -e /home/data/kept; umount {layout.AGENTS_DIR}/stray")
    setup(host, "--remove")
    assert host.path("/home/data/kept").exists() and not host.path(layout.AGENTS_DIR).exists()
