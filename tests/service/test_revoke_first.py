"""Taking access away waits for no lock, no walk and no state file."""

import contextlib
import subprocess

import pytest

from agentuser.store.locks import Lock, TreeLock
from agentuser.store.places import Places
from support import wait_for, world
from support.remote import HOST, Shell, add_secret, curl, remote_fixture  # noqa: F401
from support.shell import has_acl

USES = {
    "path": "cat $PROJ/README.md",
    "inner": "cat $PROJ/src/main.py",
    "write": ": >> $PROJ/README.md",
    "host": "curl -sSf -m 60 http://web.example.test/",
    "token": curl("/", "-f"),
}
TAKEN_BY = {
    "revoke": ("path", "revoke", "proj"),
    "deny": ("inner", "deny", "proj/src"),
    "narrower-grant": ("write", "grant", "proj", "r"),
    "net-revoke": ("host", "net", "revoke", "web.example.test"),
    "token-revoke": ("token", "token", "revoke", "api"),
    "secret-remove": ("token", "secret", "remove", "api"),
}


@pytest.fixture
def shell(remote, alice, project):
    add_secret(alice)
    alice.au("grant", project, "rwx")
    alice.au("net", "allow", "web.example.test")
    alice.au("token", "issue", "api")
    return Shell(alice, "--env", f"PROJ={project}")


def works(shell, use):
    return shell(f"({USES[use]}) >/dev/null 2>&1; echo $?") == "0"


@contextlib.contextmanager
def all_held(user):
    """As by a command that is in the middle of an endless walk, and of a write to the state file."""
    places = Places(user.uid)
    tree, agent, owner = TreeLock(places), Lock(places, "agent-default"), Lock(places, "owner")
    with world.state_of(user) as state, tree.of(str(user.home)), agent, owner:
        subprocess.run(["chown", "--reference", places.run, tree.path, agent.path, owner.path], check=True)
        state.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.matrix("revoke", "token-revoke")
@pytest.mark.parametrize("name", TAKEN_BY)
def test_a_session_loses_it_while_the_command_still_waits(alice, shell, name):
    use, *arguments = TAKEN_BY[name]
    assert works(shell, use)
    with all_held(alice):
        command = alice.start(*arguments)
        wait_for(lambda: not works(shell, use), 30)
        assert command.poll() is None
    assert command.wait(60) == 0, command.stderr.read()
    assert not works(shell, use) and works(shell, "host" if use != "host" else "token")


def test_what_was_cut_off_can_be_given_again(alice, shell):
    alice.au("net", "revoke", "web.example.test")
    alice.au("revoke", "proj")
    assert not works(shell, "host") and not works(shell, "path")
    alice.au("net", "allow", "web.example.test")
    alice.au("grant", "proj", "rw")
    assert works(shell, "host") and works(shell, "write")
    assert alice.au("grant", "proj", "r", "--unprotect", "/etc", check=False).returncode == 2
    wait_for(lambda: works(shell, "write"))


@pytest.mark.matrix
@pytest.mark.parametrize("command", [["stop"], ["destroy", "default"], ["reset"]], ids=lambda words: words[0])
def test_processes_end_while_the_command_still_waits(alice, shell, command):
    shell("trap '' TERM")
    with all_held(alice):
        ending = alice.start(*command)
        wait_for(lambda: {one.info["name"] for one in world.agents_processes()} <= {"agentuser-gw"})
    assert ending.wait(60) == 0, ending.stderr.read()


def test_other_agents_do_not_wait_for_a_walk(alice, project):
    second = world.make_project(alice, "second")
    alice.au("grant", project, "rwx")
    alice.au("create", "other")
    places = Places(alice.uid)
    with Lock(places, "agent-default"), TreeLock(places).of(str(project)):
        subprocess.run(["chown", "--reference", places.run, f"{places.run}/agent-default.lock"], check=True)
        alice.au("grant", "-a", "other", second, "rwx", timeout=60)
        alice.run("echo new > new", "-a", "other", cwd=second, timeout=60)
        alice.run("true", "--rm", cwd=second, timeout=60)
        alice.au("destroy", "other", timeout=60)
        assert alice.json("show", timeout=60)["pending"] == []
    assert not has_acl(second)


def test_a_grant_with_many_guards_is_taken_in_one_step(alice, project):
    alice.sh("for n in $(seq 300); do mkdir $n; touch $n/.env; done", cwd=project)
    alice.au("grant", project, "rwx")
    shell = Shell(alice, "--env", f"PROJ={project}")
    assert works(shell, "path")
    assert alice.json("revoke", project, "--keep-running")["partial"] and not works(shell, "path")
    alice.au("grant", project, "rwx")
    assert works(shell, "path") and shell("cat $PROJ/300/.env").startswith("# closed")


def test_a_bare_session_ends_if_the_walk_is_late(alice, project):
    alice.au("grant", project, "rwx", "--traverse")
    shell = Shell(alice, "--bare")
    with all_held(alice):
        command = alice.start("revoke", project)
        wait_for(lambda: not world.agents_processes())
    assert command.wait(60) == 0 and "could not be taken from it in time" in shell.close()


def test_a_typo_in_the_owners_lists_stops_no_revoke_and_opens_nothing(alice, project, shell):
    lists = alice.write(".config/agentuser/paths.toml", 'secret = ["vault"]\n')
    alice.write("proj/vault", "hidden")
    alice.au("create", "other")
    alice.au("grant", "-a", "other", project, "rwx")
    alice.write(lists, 'secret = ["vault"\n')
    for arguments in (("net", "revoke", "web.example.test"), ("token", "revoke", "api")):
        alice.au(*arguments)
    assert str(lists) in alice.au("revoke", project).stderr
    assert not any(works(shell, use) for use in USES)
    entries = alice.call("getfacl", "-R", project).stdout
    assert f"au-{alice.name}-default" not in entries
    assert f"user:au-{alice.name}-other:---" in alice.call("getfacl", project / "vault").stdout
    for arguments in (("grant", project, "r"), ("run", "true")):
        refused = alice.au(*arguments, check=False)
        assert refused.returncode and str(lists) in refused.stderr


def test_a_request_that_is_sent_ahead_is_the_one_that_the_command_reports(alice, project, shell):
    """Another would find nothing left to do."""
    for words in (
        ("deny", "proj/src"),
        *(way[1:] for way in TAKEN_BY.values() if "revoke" in way),
        ("stop",),
    ):
        assert alice.json("-a", "default", *words)["changed"], words
