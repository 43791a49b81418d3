"""The Debian package, on a host with no package index."""

import gzip
import shutil

import pytest

from agentuser import layout
from support import host as hosts
from support.fleet import Controller
from support.installs import build_package, install_release
from support.remote import Shell

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return build_package(tmp_path_factory.mktemp("package"))


def install(host, package, **options):
    shutil.copy(package, host.path("/tmp/agentuser.deb"))
    return host.root.call("dpkg", "--install", "/tmp/agentuser.deb", **options)


def test_it_upgrades_the_release_with_its_state_and_hands_all_back_on_removal(fresh_host, package, snapshot):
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

    page = gzip.decompress(
        fresh_host.root.call(
            "sh",
            "-c",
            "dpkg-deb --fsys-tarfile /tmp/agentuser.deb | tar xO ./usr/share/man/man1/agentuser.1.gz",
            text=False,
        ).stdout
    )
    assert b"agentuser net allow" in page and b"\\-\\-draft" in page
    complete = "COMP_WORDS=(agentuser gr); COMP_CWORD=1; _agentuser_completion agentuser; echo $COMPREPLY"
    assert (
        alice.call("bash", "-c", f". /usr/share/bash-completion/completions/agentuser; {complete}").stdout
        == "grant\n"
    )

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
    fresh_host.root.call("dpkg", "--purge", "agentuser")
    assert fresh_host.path(layout.LEDGER).exists() and "au-" not in fresh_host.path("/etc/passwd").read_text()
    assert not any(fresh_host.path(path).exists() for path in (layout.OWNERS_DIR, layout.AGENTS_DIR))
    install(fresh_host, package, env={"SUDO_USER": alice.name})
    assert alice.json("list")["agents"] == [] and alice.run("echo works").stdout == "works\n"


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
    assert "Remove the Debian package" in play("-e", "agentuser_state=absent")
    assert fresh_host.root.call("dpkg", "--status", "agentuser", check=False).returncode
