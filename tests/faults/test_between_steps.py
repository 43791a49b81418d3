"""The owner and the agent go on with their files between any two steps of a running session's."""

import grp
import os
import re
import stat
import subprocess
from pathlib import Path

import pytest

from support import wait_for
from support.shell import Shell, can, mode
from support.step_hook import MESSAGE, STATE
from support.watcher import await_watcher, process_of

_AWAIT_GO = "while ! test -e go; do sleep 0.02; done"


def pinned(command):
    """The paths in the project that have a pin so far."""
    tables = (Path(f"/proc/{process.pid}/mountinfo").read_text() for process in command.find("first process"))
    return re.findall(r" /run/\.hidden/\w+/(\S+) ", "".join(tables))


@pytest.mark.parametrize(
    ("first", "later", "move"),
    [(".env.tmp", ".env", "mv .env.tmp .env"), ("temporary", "a/.env", "rm -r a; mv temporary a")],
)
def test_a_pin_that_the_owner_renames_does_not_end_the_session(alice, project, stepped, first, later, move):
    alice.sh("mkdir a temporary; echo K=secret | tee .env .env.tmp a/.env temporary/.env", cwd=project)
    alice.au("grant", project, "rwx")
    work = f"{_AWAIT_GO}; grep -s secret {later}; rm -f {later}; echo done"
    with stepped(alice, "run", "--", "sh", "-c", work, cwd=project) as command:
        next(step for step in command if step.role == "service" and first in pinned(command))
        assert later not in pinned(command)
        alice.sh(move, cwd=project)
    wait_for(lambda: command.process.poll() is not None or later in pinned(command))
    alice.write(project / "go", "")
    done = command.finish()
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr
    assert (project / later).exists()


@pytest.fixture
def branches(alice, project):
    """pkg/.envrc says one, and on the branch `other` two."""
    alice.sh(
        "mkdir pkg; echo one > pkg/.envrc; git add -A; git commit -qm One; git checkout -qb other"
        "; echo two > pkg/.envrc; git commit -qam Two; git checkout -q -",
        cwd=project,
    )
    alice.au("grant", project, "rwx")
    return project / "pkg/.envrc"


def test_neither_git_nor_rm_meets_the_copy_of_a_protected_file(alice, project, stepped, branches):
    looks = 0
    with stepped(alice, "run", "--", "sh", cwd=project, stdin=subprocess.PIPE) as command:
        print("git checkout -q other", file=command.process.stdin, flush=True)
        for _ in command:
            if copies := list(project.rglob(".*.disarmed")):
                assert os.listdir(branches.parent) == [".envrc"]
                print("git status --short; echo end", file=command.process.stdin, flush=True)
                assert command.process.stdout.readline() == "end\n"
                looks += copies[0].exists()
            elif looks:
                break
    assert command.finish().returncode == 0 and branches.read_text() == "two\n"


@pytest.mark.parametrize("top_mode", [0o755, 0o555])
def test_the_copy_gets_its_folders_group_and_counts_as_the_agents(alice, project, branches, top_mode):
    team = grp.getgrnam("users").gr_gid  # alice is not in it, so only the folder can give it
    os.chown(branches.parent, -1, team)
    branches.parent.chmod(branches.parent.stat().st_mode | stat.S_ISGID)
    alice.call("chmod", f"{top_mode:o}", project)
    shell = Shell(alice, cwd=project)
    assert shell.can("touch pkg/begun")
    alice.au("checkpoints", "--session", str(alice.json("checkpoints")["checkpoints"][-1]["session"]))
    recorder = process_of(shell, "agentuser-steps")
    recorder.suspend()  # so that the agent's own version is never stored
    assert shell.can("rm pkg/.envrc; echo two > pkg/.envrc")
    wait_for(lambda: (branches.stat().st_uid, branches.stat().st_gid) == (alice.uid, team))
    wait_for(lambda: shell.can("! test -w pkg/.envrc"))
    recorder.resume()
    assert shell.end()[0] == 0
    alice.au("undo", cwd=project)
    assert branches.read_text() == "one\n"


def test_undo_tells_the_copy_from_what_the_owner_saves_at_that_moment(alice, project, stepped, branches):
    alice.sh("echo mine > ../saved", cwd=project)
    with stepped(alice, "run", "--", "sh", cwd=project, stdin=subprocess.PIPE) as command:
        print("echo more >> README.md; git checkout -q other", file=command.process.stdin, flush=True)
        next(step for step in command if list(project.rglob(".*.disarmed")))
        alice.sh("mv ../saved README.md", cwd=project)
    wait_for(lambda: not list(project.rglob(".*.disarmed")))
    assert command.finish().returncode == 0
    alice.au("undo", cwd=project, check=False)
    assert (branches.read_text(), (project / "README.md").read_text()) == ("one\n", "mine\n")


def holds(step, name):
    """Whether the process that waits has a descriptor of a file with that name."""
    return any(os.path.realpath(link).endswith(f"/{name}") for link in Path(f"/proc/{step.pid}/fd").iterdir())


@pytest.mark.parametrize("new", [0o600, 0o700, 0o755, 0o444])
def test_a_chmod_of_the_owners_during_a_walk_is_not_undone(alice, project, stepped, new):
    """This file's ACL is written only after its first one has been stored."""
    alice.sh("echo text > shared; setfacl -m u:daemon:rw,m::r shared", cwd=project)
    alice.au("create", "default")
    with stepped(alice, "grant", project, "rw") as command:
        next(step for step in command if step.kind == STATE and holds(step, "shared"))
        assert mode(project / "shared") == 0o644
        alice.call("chmod", f"{new:o}", project / "shared")
    assert command.finish().returncode == 0 and mode(project / "shared") == new
    assert can(alice, "cat shared") == bool(new & 0o044)
    alice.au("revoke", project)
    assert mode(project / "shared") == new


@pytest.mark.parametrize(
    ("make", "new"), [("mkdir made", 0o700), ("touch made", 0o755), ("install -m 600 /dev/null made", 0o755)]
)
def test_a_chmod_of_the_agents_during_a_walk_is_not_undone(alice, project, stepped, make, new):
    alice.au("grant", project, "rwx")
    with stepped(alice, "run", "--", "sh", cwd=project, stdin=subprocess.PIPE) as command:
        print(make, file=command.process.stdin, flush=True)
        next(
            step for step in command if (step.role, step.kind) == ("watcher", MESSAGE) and holds(step, "made")
        )
        print(f"chmod {new:o} made; echo done", file=command.process.stdin, flush=True)
        assert command.process.stdout.readline() == "done\n"
    await_watcher(alice, project)
    assert command.finish().returncode == 0 and mode(project / "made") & 0o707 == new & 0o707
