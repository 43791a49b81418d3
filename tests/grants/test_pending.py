"""A revoke that cannot reach its tree stays pending, is shown, and is finished later."""

import subprocess

import pytest

from agentuser import layout
from support import world
from support.shell import has_acl


@pytest.fixture
def disk(alice):
    with world.disk("/mnt/usb", alice.uid) as made:
        world.make_project(alice, made.point / "proj")
        alice.au("grant", made.point / "proj", "rwx")
        yield made


def expire(user, table):
    with world.state_of(user) as state:
        state.execute(f"UPDATE {table} SET expires = 1")


def pending(user):
    return [item["path"] for item in user.json("gc")["pending"]]


@pytest.mark.parametrize("ending", ["grant expires", "agent expires", "revoke", "destroy"])
@pytest.mark.matrix
def test_it_waits_for_a_disk_that_is_not_mounted(alice, disk, ending):
    project = disk.point / "proj"
    disk.unmount()
    if ending.endswith("expires"):
        expire(alice, ending.split()[0] + "s")
    else:
        assert "pending" in alice.au(ending, project if ending == "revoke" else "default").stderr
    assert pending(alice) == [str(project)]
    assert "not mounted" in alice.au("gc").stdout
    assert f"{project} is pending" in alice.au("doctor", check=False).stdout
    if ending in ("grant expires", "revoke"):
        assert f"{project} is pending" in alice.au("show").stdout and alice.json("show")["grants"] == []
        assert "pending" in alice.au("log", "-a", "default").stdout
    disk.mount()
    assert has_acl(project)
    assert pending(alice) == []
    assert not has_acl(project) and "STRAY" not in str(world.files(project))


def test_a_command_with_a_private_tmp_forgets_nothing(alice):
    project = world.make_project(alice, "/tmp/alices-project")
    alice.au("grant", project, "rwx")
    expire(alice, "grants")
    hidden = f"mount -t tmpfs none /tmp && {layout.LAUNCHER} gc"
    said = subprocess.run(
        ["unshare", "--mount", "sh", "-c", hidden], capture_output=True, text=True, check=True
    )
    assert "pending" in said.stdout and has_acl(project)
    assert pending(alice) == [] and not has_acl(project)
    alice.sh(f"rm -rf {project}")


def test_it_waits_for_a_disk_that_is_read_only(alice, disk):
    project = disk.point / "proj"
    subprocess.run(["mount", "-o", "remount,ro", disk.point], check=True)
    alice.au("revoke", project)
    assert pending(alice) == [str(project)] and "read-only" in alice.au("show").stdout
    subprocess.run(["mount", "-o", "remount,rw", disk.point], check=True)
    assert pending(alice) == [] and not has_acl(project)


def test_one_that_is_gone_for_good_can_be_dropped(alice, disk, project):
    alice.au("grant", project, "rwx")
    alice.sh("mv proj away")
    disk.unmount()
    expire(alice, "grants")
    assert len(pending(alice)) == 2
    assert alice.json("revoke", project)["changed"]  # its disk is there, so the owner's word is enough
    assert not alice.json("revoke", disk.point / "proj")["changed"]
    alice.au("destroy", "default")
    assert pending(alice) == [str(disk.point / "proj")]
    assert alice.json("revoke", "--forget", disk.point / "proj")["changed"]
    assert pending(alice) == []
    disk.mount()
