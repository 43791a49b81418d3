import pytest

from support.shell import Shell, has_acl


def test_grants_denies_and_revokes_reach_a_running_session(alice, project, snapshot):
    alice.write("proj/.env", "KEY=1")
    before = snapshot(project)
    shell = Shell(alice)
    read, write = f"cat {project}/src/main.py", f"echo >> {project}/src/main.py"
    for command, expected in (
        ("grant proj/src r", (True, False)),
        ("grant proj rw", (True, False)),
        ("revoke proj/src", (True, True)),
        ("deny proj/src", (False, False)),
        ("grant proj/src/main.py rw", (True, True)),
        ("revoke proj/src", (True, True)),
        ("revoke proj/src/main.py", (True, True)),
        ("grant proj r", (True, False)),
        ("grant proj rw", (True, True)),
        ("grant proj/src r", (True, False)),
        ("revoke proj", (True, False)),
        ("revoke proj/src", (False, False)),
    ):
        alice.au(*command.split())
        assert (shell.can(read), shell.can(write)) == expected, command
        assert not shell.can(f"grep KEY {project}/.env") and not shell.can(
            f"mv {project}/.git {project}/away"
        )
    assert shell.end()[0] == 0 and snapshot(project) == before


def test_a_wider_grant_keeps_the_mount_that_the_agent_is_in(alice, project):
    alice.au("grant", "proj/src", "rw")
    shell = Shell(alice, cwd="proj/src")
    alice.au("grant", "proj", "r")
    assert shell.can("touch new && cat ../README.md")
    assert alice.json("revoke", "proj")["ended"] == []
    assert shell.can("touch again && ! cat ../README.md")
    assert alice.json("revoke", "proj/src")["ended"] != []


@pytest.mark.parametrize("use", ["cd {}", "exec 5< {}/README.md"])
def test_a_session_that_holds_a_revoked_path_is_ended(alice, project, use):
    alice.au("grant", "proj", "rw")
    idle, busy = Shell(alice), Shell(alice)
    busy.do(f"touch {project}/new; {use.format(project)}")
    assert len(alice.json("revoke", "proj")["ended"]) == 1
    code, said = busy.end()
    assert code == 137 and f"still using {project}" in said
    assert idle.can(f"! ls {project}/README.md") and (project / "new").stat().st_uid == alice.uid


def test_keep_running_says_that_the_revoke_is_partial(alice, project):
    alice.au("grant", "proj", "rw")
    shell = Shell(alice, cwd="proj")
    assert shell.can("cat README.md")
    assert "partial" in alice.au("revoke", "proj", "--keep-running").stderr
    assert shell.can(f"cat README.md && ! touch new && ! cat {project}/README.md")


def test_a_session_that_may_nest_is_ended_by_any_revoke(alice, project):
    alice.au("grant", "proj", "rw")
    shell = Shell(alice, "--nested")
    alice.au("grant", "notes.txt", "r")
    assert shell.can(f"cat {alice.home}/notes.txt")
    assert alice.json("revoke", "proj")["ended"] and "nest" in shell.end()[1]


def test_a_grant_expires_in_a_running_session(alice, project, wait_for):
    shell = Shell(alice)
    alice.au("grant", "proj", "rw", "--ttl", "1h")
    assert shell.can(f"touch {project}/new")
    alice.au("grant", "proj", "rw", "--ttl", "1s")
    wait_for(lambda: not has_acl(project / "new") and not has_acl(project))
    assert not shell.can(f"cat {project}/README.md") and (project / "new").stat().st_uid == alice.uid


def test_the_next_command_settles_an_expired_grant(alice, project, wait_for, snapshot):
    before = snapshot(project)
    alice.au("grant", "proj", "rw", "--ttl", "1s")
    wait_for(lambda: alice.json("show")["grants"] == [] and snapshot(project) == before)
    assert alice.json("log")["records"][-1]["detail"]["reason"] == "it expired"


def test_an_agent_cannot_steer_a_new_mount_with_a_symlink(alice, root):
    top = f"/tmp/{alice.name}.top"
    alice.sh(f"mkdir -p {top}/proj && touch {top}/proj/file")
    steered, plain = Shell(alice), Shell(alice)
    steered.do(f"ln -s /etc {top}")
    assert "was ended" in alice.au("grant", f"{top}/proj", "rw").stderr
    assert plain.can(f"cat {top}/proj/file") and "cannot mount" in steered.end()[1]
    root.sh("test ! -e /etc/proj")
