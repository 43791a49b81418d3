"""From each form in which agentuser arrives to the main job, on a fresh host."""

import pytest

from agentuser import layout
from support import CACHE, snapshot
from support.host import make_project
from support.installs import copy_checkout, use_wheelhouse
from support.remote import Shell

pytestmark = pytest.mark.full


@pytest.fixture
def host(fresh_host):
    use_wheelhouse(fresh_host)
    return fresh_host


@pytest.fixture
def carol(host):
    """An admin, until `do_the_main_job` takes that away."""
    user = host.add_user("carol", member=False)
    host.root.write("/etc/sudoers.d/carol", f"{user.name} ALL=(ALL) NOPASSWD: ALL\n", 0o440)
    return user


def do_the_main_job(host, user):
    host.root.sh("rm -f /etc/sudoers.d/carol")
    project = host.path(make_project(user))
    before = snapshot(project)
    user.au("grant", "./proj", "rw")
    agent = user.json("show")
    assert f"user:{agent['user']}:rw" in user.sh("getfacl proj/README.md").stdout
    result = user.run("id -u; echo hi > new.txt; cat ../notes.txt", cwd="proj", check=False)
    assert (result.returncode, result.stdout) == (1, f"{agent['uid']}\n")
    user.au("destroy", "default")
    after = snapshot(project)
    assert after.pop("new.txt") == ("-rw-r--r--", user.uid, user.gid, None, None)
    assert after == before
    assert agent["user"] not in host.path("/etc/passwd").read_text()


def test_the_install_script_sets_up_an_admin_and_later_upgrades(host, carol):
    source = copy_checkout(host)
    before = snapshot(host.path(source))
    first = carol.call("sudo", "scripts/install", cwd=source, umask=0o077).stdout
    assert "can     write in the project" in first
    assert "cannot  read the file next to the project" in first
    assert f"belongs to {carol.name}" in first
    assert snapshot(host.path(source)) == before
    assert not list(host.path("/opt").glob(".agentuser*"))

    host.root.sh("""sed -i 's/^__version__ = .*/__version__ = "99.0"/' agentuser/__init__.py""", cwd=source)
    host.root.write(f"{layout.INSTALL}/fingerprint", "of other messages")
    shell = Shell(carol)
    assert "belongs to root" in host.root.call(f"{source}/scripts/install", "--end-sessions", umask=0).stdout
    assert "the session was ended" in shell.close()
    assert "99.0" in carol.au("--version").stdout
    host.root.call("rm", "-r", source)
    do_the_main_job(host, carol)


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [([], 1, "hint: sudo "), (["--usr"], 2, "unknown argument '--usr'")],
)
def test_the_install_script_says_how_to_call_it(host, carol, args, code, message):
    result = carol.call(f"{copy_checkout(host)}/scripts/install", *args, check=False)
    assert result.returncode == code and message in result.stderr


@pytest.mark.parametrize("form", ["wheel", "git", "editable"])
def test_a_users_own_install_sets_up_a_copy_that_needs_nothing_of_it(host, carol, form):
    carol.call("cp", "-r", copy_checkout(host), "source")
    if form == "wheel":  # by way of an sdist, as a release is built
        carol.call(CACHE / "venv/bin/python", "-m", "build", "--no-isolation", "source")
    elif form == "git":
        carol.sh("git init -q && git add -A && git commit -qm Release", cwd="source")
    target = {"wheel": "source/dist/*.whl", "git": "git+file://$HOME/source", "editable": "-e source"}[form]
    carol.sh(f"umask 077; python3 -m venv .local/venv && .local/venv/bin/pip install {target}")

    hint = carol.call(".local/venv/bin/agentuser", "setup", check=False).stderr.partition("hint: ")[2]
    assert hint == f"sudo {carol.home}/.local/venv/bin/agentuser setup\n"
    carol.sh(hint)
    assert carol.call(".local/venv/bin/agentuser", "run", "--", "echo", "hi").stdout == "hi\n"
    host.root.call("rm", "-r", carol.home / ".local", carol.home / "source")
    assert list(host.path(layout.INSTALL).glob("lib/*/*/ansible_collections/agentuser/core/galaxy.yml"))
    do_the_main_job(host, carol)


def test_packages_that_cannot_be_copied_are_fetched_once(host, carol):
    carol.sh(f"python3 -m venv venv && venv/bin/pip install {copy_checkout(host)}")
    site = carol.sh("echo venv/lib/*/site-packages").stdout.strip()
    carol.sh("echo conda | tee psutil-*/INSTALLER; echo 'raise SystemExit' > h11/_util.py", cwd=site)
    no_index = "sudo env PIP_FIND_LINKS=/nonexistent venv/bin/agentuser setup"

    offline = carol.sh(no_index, check=False)
    assert offline.returncode == 1 and "let pip reach a package index" in offline.stderr
    assert not host.path(layout.INSTALL).exists()
    carol.sh("sudo venv/bin/agentuser setup")
    assert "raise SystemExit" not in next(host.path(layout.INSTALL).glob("lib/*/*/h11/_util.py")).read_text()
    assert "set up already" in carol.sh(no_index).stdout
    do_the_main_job(host, carol)
