"""Full disks, full ACLs, and a disk that comes back as another device."""

import contextlib
import os
import shutil
import subprocess

import pytest

from agentuser import layout
from agentuser.model import acl
from support import wait_for, world
from support.drafts import accept, draft
from support.remote import Shell
from support.step_hook import STATE


@pytest.fixture
def small_disk(alice, client):
    with world.disk("/mnt/small", alice.uid) as disk:
        yield disk
        for agent in client.agents():
            client.destroy(agent["name"])


@pytest.fixture
def state_disk(alice, client):
    """The ledger and alice's state, on a small disk for the test's length, so that no uid is forgotten."""
    client.gc()
    copy = f"cp -a --parents ledger.json owners/{alice.uid} /mnt/state && chmod 711 /mnt/state"
    with world.disk("/mnt/state") as disk:
        subprocess.run(["sh", "-c", copy], cwd=layout.STATE_DIR, check=True)
        subprocess.run(["mount", "--bind", disk.point, layout.STATE_DIR], check=True)
        try:
            yield disk
        finally:
            (disk.point / "filler").unlink(missing_ok=True)
            subprocess.run(["umount", "--lazy", layout.STATE_DIR], check=True)
            subprocess.run(["cp", "-a", f"{disk.point}/.", layout.STATE_DIR], check=True)


def assert_clear_refusal(result, *words):
    assert result.returncode in (1, 125), result
    assert "hint: " in result.stderr and "internal error" not in result.stderr, result.stderr
    assert any(word in result.stderr for word in words), result.stderr


COMMANDS = {
    "create": ("create", "other"),
    "grant": ("grant", "-a", "worker", "../second", "rwx"),
    "revoke": ("revoke", "-a", "worker", "."),
    "destroy": ("destroy", "worker"),
    "run": ("run", "-a", "worker", "--", "sh", "-c", f"{world.WORK}; echo done"),
}


@pytest.mark.parametrize("name", COMMANDS)
@pytest.mark.matrix("revoke")
def test_a_state_disk_that_fills_at_any_commit_loses_nothing(
    alice, client, state_disk, stepped, name, stride
):
    def attempt(full_from):
        trees = [world.make_project(alice), world.make_project(alice, "second")]
        client.create("worker")
        client.grant(trees[0], "rwx", agent="worker")
        before, commits = look(), 0
        with stepped(alice, *COMMANDS[name], cwd="proj") as command:
            for step in command:
                commits += step.kind == STATE and step.role == "service"
                if commits == full_from:
                    state_disk.fill()
                    break
        result = command.finish()
        assert not world.agents_processes()
        if commits == full_from:
            state_disk.free()
        client.gc()
        found = look()
        for agent in found[2]:
            client.destroy(agent)
        left = world.files(alice.home), world.traces(alice)
        for tree in trees:
            shutil.rmtree(tree)
        return result, commits, before, found, left

    def look():
        return world.files(alice.home), world.traces(alice), world.stored(client)

    result, total, before, after, undone = attempt(None)
    assert result.returncode == 0 and before != after, result.stderr
    refusals = 0
    for number in range(1, total + 1, stride):
        result, _, _, found, left = attempt(number)
        if result.returncode:
            refusals += 1
            assert_clear_refusal(result, "full", "No space")
        worked = result.returncode == 0 or "done" in result.stdout
        assert found == after if worked else found in (before, after), number
        assert left == undone or (name == "run" and not worked and "STRAY" not in str(left)), number
    assert refusals


def test_an_agent_that_fills_the_state_disk_can_be_stopped_and_destroyed(alice, client, state_disk):
    """Its home is on that disk."""
    project = world.make_project(alice)
    before = world.files(project)
    client.grant(project, "rwx")
    shell = Shell(alice, cwd="proj")
    assert "No space" in shell("cat /dev/zero >~/large")
    state_disk.fill()
    alice.au("stop", check=False)
    assert not world.agents_processes()
    shell.close()
    alice.au("destroy", "default")
    assert (world.files(project), world.traces(alice)) == (before, [])


def test_a_draft_keeps_holes_and_is_refused_if_it_would_not_fit(alice, project, state_disk):
    alice.sh("truncate -s 20G image; echo end >> image; head -c 20M /dev/zero > large", cwd=project)
    assert_clear_refusal(draft(alice, "true", check=False), "it needs at least 20")
    alice.sh("rm large", cwd=project)
    assert draft(alice, "tail -c 4 image; echo more >> image").stdout == "end\n"
    accept(alice)
    assert alice.sh("tail -c 9 image", cwd=project).stdout == "end\nmore\n"
    assert (project / "image").stat().st_blocks < 100


@pytest.mark.parametrize("way", ["gc", "destroy", "run"])
@pytest.mark.matrix
def test_a_draft_that_fills_the_state_disk_fails_to_be_accepted_and_can_be_freed(
    alice, project, state_disk, way
):
    draft(alice, "echo five > small; cat /dev/zero > large", check=False)
    done = alice.au("accept", "small", cwd=project, check=False)
    assert (done.returncode == 0) == (project / "small").exists() and "internal" not in done.stderr
    assert alice.au("accept", cwd=project, check=False).returncode == 1 or (project / "large").exists()
    if way == "run":
        draft(alice, "rm large")
        assert accept(alice)["complete"] and (project / "small").read_text() == "five\n"
        return
    alice.au("gc")
    assert shutil.disk_usage(state_disk.point).free < 5 << 20
    alice.au("undo", "-a", "one", cwd=project)
    alice.au(*(["gc"] if way == "gc" else ["destroy", "one", "--force"]))
    assert shutil.disk_usage(state_disk.point).free > 8 << 20


def test_a_grant_on_a_full_disk_is_refused_and_undone(alice, client, small_disk):
    project = world.make_project(alice, small_disk.point / "proj")
    before = world.files(project)
    client.create("default")
    for blocks in range(20):  # each distinct ACL that does not fit in its inode takes one
        small_disk.fill(leave=blocks)
        result = alice.au("grant", project, "rwx", check=False)
        if result.returncode == 0:
            break
        assert_clear_refusal(result, "no room")
        assert world.files(project) == before and client.show()["grants"] == []
        small_disk.free()
    assert blocks and alice.run("cat README.md", cwd=project).stdout == "# README.md\n"


@pytest.mark.parametrize("command", ["revoke", "destroy"])
@pytest.mark.matrix
def test_access_is_taken_away_on_a_full_disk(alice, client, small_disk, command):
    """With other agents' entries there, the ACLs that are left need blocks of their own."""
    project = world.make_project(alice, small_disk.point / "proj")
    before = world.files(project)
    for name in ("a", "b", "c", "d", "e", "f", "worker"):
        client.create(name)
        client.grant(project, "rwx", agent=name)
    user = client.show("worker")["user"]
    assert user in str(world.files(project))
    small_disk.fill()
    alice.au(*(("revoke", "-a", "worker", project) if command == "revoke" else ("destroy", "worker")))
    assert user not in str(found := world.files(project)) and "STRAY" not in str(found)

    small_disk.free()
    client.sync(agent="a")
    alice.run("echo more >>README.md && printf '# README.md\\n' >README.md", "-a", "a", cwd=project)
    for name in "abcdef":
        client.destroy(name)
    assert world.files(project) == before


@pytest.mark.parametrize("ending", ["exit", "destroy"])
@pytest.mark.matrix
def test_files_are_handed_back_on_a_disk_that_the_agent_filled(alice, client, small_disk, ending):
    project = world.make_project(alice, small_disk.point / "proj")
    client.grant(project, "rwx")
    shell = Shell(alice, cwd=project)
    assert "No space" in shell(f"({world.WORK}); cat /dev/zero >large")
    small_disk.fill()
    if ending == "destroy":
        alice.au("destroy", "default")
    assert "internal error" not in shell.close()
    found = world.files(project)
    assert {entry[1] for entry in found.values()} == {alice.name} and ".envrc" not in found
    assert alice.sh("cat made/file team", cwd=project).stdout == "new\nedited\n"
    assert "s" not in found["made/file"][0]

    small_disk.free()
    client.destroy("default")
    assert "STRAY" not in str(world.files(project))


def test_at_the_limit_of_acl_entries_a_grant_is_refused_and_undone(alice, client, small_disk):
    project = world.make_project(alice, small_disk.point / "proj")
    crowded, fitted = project / "src", 0
    with contextlib.suppress(OSError):
        while True:
            crowd = acl.Acl(7, 5, 5, 5, tuple((30000 + index, 5) for index in range(fitted + 1)))
            for attribute in (acl.ACCESS, acl.DEFAULT):
                os.setxattr(crowded, attribute, acl.encode(crowd))
            fitted += 1
    assert 200 < fitted < 300
    crowd = acl.encode(crowd._replace(users=crowd.users[: fitted - 3]))
    for attribute in (acl.ACCESS, acl.DEFAULT):
        os.setxattr(crowded, attribute, crowd)
    pristine = world.files(project)

    for count in range(10):
        client.create(f"a{count}")
        before = world.files(project)
        if (result := alice.au("grant", "-a", f"a{count}", project, "rwx", check=False)).returncode:
            break
    assert count > 0
    assert_clear_refusal(result, f"no room for an ACL entry on {crowded}")
    assert world.files(project) == before and client.show(f"a{count}")["grants"] == []
    client.destroy("a0")
    alice.au("grant", "-a", f"a{count}", project, "rwx")
    for agent in client.agents():
        client.destroy(agent["name"])
    assert world.files(project) == pristine


def test_grants_outlast_a_reboot_that_renumbers_devices(alice, client, small_disk, stepped):
    project = world.make_project(alice, small_disk.point / "proj")
    device, before = project.stat().st_dev, world.files(project)
    client.grant(project, "rwx")
    with stepped(alice, "run", "--", "sh", "-c", "echo new >made; exec sleep 600", cwd=project) as command:
        next(step for step in command if step.role == "watcher")
        wait_for(lambda: (project / "made").exists() and (project / "made").stat().st_size)
        command.kill("everything")
    command.finish()
    shutil.rmtree(layout.RUN_DIR)
    small_disk.unmount()
    with world.disk("/mnt/takes-its-number"):
        client.gc()  # at boot, before the project's disk is there
        small_disk.mount()
    assert project.stat().st_dev != device

    assert alice.run("cat made", cwd=project).stdout == "new\n"
    assert (project / "made").stat().st_uid == alice.uid
    client.destroy("default")
    (project / "made").unlink()
    assert (world.files(project), world.traces(alice)) == (before, [])
