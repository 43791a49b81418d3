"""The Debian package, on a host with no package index."""

import contextlib
import gzip
import shutil
import subprocess

import pytest

from agentuser import layout
from support import host as hosts
from support.drafts import draft
from support.fleet import Controller
from support.installs import build_package, install_release
from support.remote import Shell
from support.terminal import Terminal

pytestmark = pytest.mark.full

SHELLS = (
    ". /usr/share/bash-completion/bash_completion; echo ready",
    "echo 'autoload -U compinit; compinit; echo ready' >.zshrc; zsh",
    "mkdir -p .local/share/fish/generated_completions"  # or else fish reads every man page
    "; fish -C 'set fish_autosuggestion_enabled 0; echo ready'",
)


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("package"))


def install(host, package, **options):
    shutil.copy(package, host.path("/tmp/agentuser.deb"))
    return host.root.call("dpkg", "--install", "/tmp/agentuser.deb", **options)


def test_it_upgrades_the_release_with_its_state_and_hands_all_back_on_removal(
    fresh_host, package, snapshot, tmp_path
):
    install_release(fresh_host, "0.1.0")
    alice = fresh_host.add_user("alice")
    project = hosts.make_project(alice)
    before = snapshot(fresh_host.path(project / "src"))
    alice.au("grant", project, "rwx")
    alice.au("secret", "add", "api", "--host", "api.example.test", input="value")
    shell = Shell(alice, cwd=project)
    refused = install(fresh_host, package, check=False)
    assert refused.returncode and f"of {alice.name}'s agent default" in refused.stderr
    assert not fresh_host.path("/usr/lib/agentuser").exists() and shell("echo alive") == "alive"
    install(fresh_host, package, env={"AGENTUSER_END_SESSIONS": 1})
    assert "the session was ended" in shell.close()
    shell = Shell(alice, cwd=project)
    install(fresh_host, package)  # the same version again is in no session's way
    assert shell("echo alive") == "alive"
    shell.close()
    assert alice.json("secret", "list")["secrets"][0]["name"] == "api"
    alice.run("echo new > new; chmod +x README.md", cwd=project)
    assert not fresh_host.root.json("setup")["changed"]
    check_completion(alice, tmp_path)

    shell = Shell(alice, cwd=project)
    shell("echo kept > ~/note; echo late > late")
    fresh_host.root.call("dpkg", "--remove", "agentuser")
    assert (
        "the session was ended" in shell.close()
        and fresh_host.path(project / "late").stat().st_uid == alice.uid
    )
    assert snapshot(fresh_host.path(project / "src")) == before
    assert fresh_host.path(project / "new").stat().st_uid == alice.uid
    assert not any(
        fresh_host.path(path).exists() for path in (layout.INSTALL, layout.SUDOERS, "/usr/lib/agentuser")
    )

    install(fresh_host, package)
    assert alice.run("cat ~/note; echo more >> src/main.py", cwd=project).stdout == "kept\n"
    assert alice.json("secret", "list")["secrets"] and alice.json("checkpoints")["checkpoints"]
    mounted = f"{layout.AGENTS_DIR}/mounted"
    fresh_host.root.sh(f"mkdir {mounted}; mount --bind {project} {mounted}")
    assert mounted in fresh_host.root.call("dpkg", "--purge", "agentuser", check=False).stderr
    fresh_host.root.sh(f"test -e {project}/README.md && umount {mounted} && dpkg --purge agentuser")
    assert fresh_host.path(layout.LEDGER).exists() and "au-" not in fresh_host.path("/etc/passwd").read_text()
    assert not any(fresh_host.path(path).exists() for path in (layout.OWNERS_DIR, layout.AGENTS_DIR))
    install(fresh_host, package, env={"SUDO_USER": alice.name})
    assert alice.json("list")["agents"] == [] and alice.run("echo works").stdout == "works\n"


def test_lintian_finds_nothing_and_the_man_page_has_every_command(package, tmp_path):
    done = subprocess.run(["lintian", "--allow-root", package], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stdout + done.stderr
    subprocess.run(["dpkg-deb", "--extract", package, tmp_path], check=True)
    page = gzip.decompress((tmp_path / "usr/share/man/man1/agentuser.1.gz").read_bytes())
    assert b"agentuser net allow" in page and b"\\-\\-draft" in page
    assert b".SH SYNOPSIS\n.B agentuser\n\\&run " in page


def check_completion(user, folder):
    """Each shell finds the package's file by itself, and the first Tab works."""
    for number, shell in enumerate(SHELLS):
        (own := folder / str(number)).mkdir()
        with contextlib.closing(Terminal(user, own)) as terminal:
            terminal.type(shell)
            terminal.wait_for_line("ready")
            for typed, completed in (("gr", "grant"), ("destroy --k", "destroy --keep-drafts")):
                terminal.press(f"agentuser {typed}", "Tab")
                terminal.wait_for_text(f"agentuser {completed}")
                terminal.press("C-u")


def test_a_new_system_python_has_the_environment_built_again(fresh_host, package):
    """Another package takes over /usr/bin/python3, as at an upgrade of the distribution."""
    install(fresh_host, package)
    alice = fresh_host.add_user("alice")
    fresh_host.root.sh(
        """set -e; mkdir -p /tmp/python/DEBIAN /tmp/python/usr/bin; cd /tmp/python
        old=$(realpath /usr/bin/python3); mv $old usr/bin/python3.99; ln -s python3.99 usr/bin/python3
        printf '%s: %s\\n' Package next Version 1 Architecture all Maintainer x Description x >DEBIAN/control
        dpkg-deb -Znone --build . ../python.deb"""
    )
    assert alice.au("list", check=False).returncode
    fresh_host.root.call("dpkg", "--force-overwrite", "--install", "/tmp/python.deb")
    assert alice.run("echo works").stdout == "works\n"


def test_the_role_installs_it_once_and_removes_it(fresh_host, package, tmp_path):
    control = Controller(tmp_path, "current")
    control.attach("one", fresh_host)
    playbook = "- {name: Agents, hosts: all, become: true, roles: [agentuser.core.agentuser]}"

    def play(*more):
        return control.play(playbook, "-e", f"agentuser_package={package}", *more).changed["one"]

    assert play("--check") and "Install the package" in play() and play() == []
    alice = fresh_host.add_user("alice")
    assert alice.run("echo works").stdout == "works\n"

    # As if the host had an earlier package, with other messages.
    fresh_host.root.sh(f"echo >>/var/cache/agentuser.deb; echo earlier >{layout.INSTALL}/fingerprint")
    shell = Shell(alice)
    refused = control.play(playbook, "-e", f"agentuser_package={package}", check=False)
    assert refused.recap["one"]["failed"] == 1 and f"{alice.name}'s agent default" in refused.output
    assert "Install the package" in play("-e", "agentuser_end_sessions=true")
    assert "the session was ended" in shell.close()
    draft(alice, "echo work > unaccepted", "default", cwd=hosts.make_project(alice))
    find_work = f"find {layout.STATE_DIR} -name unaccepted"
    removal = control.play(playbook, "-e", "agentuser_state=absent")
    assert "Remove the Debian package" in removal.changed["one"] and "kept the draft" in removal.output
    assert fresh_host.root.sh(find_work).stdout and not fresh_host.path(layout.INSTALL).exists()
    assert play("-e", "agentuser_state=absent", "-e", "agentuser_force=true") == ["Remove the Debian package"]
    assert not fresh_host.root.sh(find_work).stdout
    assert fresh_host.root.call("dpkg", "--status", "agentuser", check=False).returncode
