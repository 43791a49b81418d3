"""The owner and the agent go on with their files between any two steps of a running session's."""

import grp
import os
import re
import stat
import subprocess
from pathlib import Path

import pytest

from support import wait_for
from support.shell import Shell
from support.watcher import process_of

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
