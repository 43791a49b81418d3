"""SIGKILL for each kind of child process, at each of its steps. test_kills.py has the long-lived ones."""

import itertools
import os
import re
import subprocess
from typing import NamedTuple

import pytest

from support import CHECKOUT, steps, wait_for, world
from support.host import make_project
from support.shell import has_acl

MAX_STEPS = 24  # the walk's worker and the copier have thousands, all alike
TRACKED_SECRET = "echo KEY=1 >.env; git add -A; git commit -qm Secret"
MANY_FILES = "for d in $(seq 30); do mkdir $d; (cd $d; seq 100 | xargs touch); done"


class Case(NamedTuple):
    """A session that needs the child. Its script exits 0 only if the child's work was done in full."""

    script: str
    options: tuple = ()
    setup: str = "true"  # by the owner, in the project
    cores: int = 1  # that the child needs to be started at all


MINTED = Case('test -n "$KEY"', ("--token", "cli"))
CASES = {
    "event": Case("echo 'run me' >.envrc; while test -O .envrc; do sleep 0.05; done"),
    "chmod": Case("chmod +x README.md; test -x README.md; chmod -x README.md"),
    "steps": Case("mkdir -p new; date >new/file"),
    "ask": Case("agentuser ask example.test", ("--net", "example.test")),
    "git": Case("mktemp new.XXXXXX; git add 'new.*'; git diff --quiet", setup=TRACKED_SECRET),
    "proc": Case("true", ("--bare", "--memory", "1G")),  # shows the processes that hidepid hides
    "renew": MINTED,
    "issue": MINTED,
    "worker": Case("test $(find [0-9]* -type f -writable | wc -l) = 3000", setup=MANY_FILES, cores=2),
    "copy": Case("test $(find [0-9]* -type f | wc -l) = 3000", ("--draft",), MANY_FILES, cores=2),
}
SWEPT_ELSEWHERE = {"monitor", "service", "watcher", "pam_holder", "gateway", "first process"}
SWEPT_ELSEWHERE |= {"open"}  # it changes nothing, so it has no steps; tests/opens kills it
SWEPT_ELSEWHERE |= {"exec", "dock"}  # the agent's own processes, which change nothing outside its session


def test_every_kind_of_process_is_in_a_sweep():
    sources = "".join(path.read_text() for path in (CHECKOUT / "agentuser").rglob("*.py"))
    names = set(re.findall(r'"(agentuser-[a-z]+)"', sources))
    assert set(map(steps.role_named, names)) == CASES.keys() | SWEPT_ELSEWHERE


@pytest.mark.parametrize("victim", CASES)
@pytest.mark.matrix("event", "chmod")
def test_the_death_of_a_child_leaves_nothing_behind_and_the_next_run_works(
    alice, client, stepped, stride, victim, request
):
    case = CASES[victim]
    if len(os.sched_getaffinity(0)) < case.cores:
        pytest.skip("this child is not started on one core")
    if victim == "proc":
        subprocess.run(["mount", "-o", "remount,hidepid=2", "/proc"], check=True)
        request.addfinalizer(
            lambda: subprocess.run(["mount", "-o", "remount,hidepid=0", "/proc"], check=True)
        )
    project = make_project(alice)
    alice.sh(case.setup, cwd=project)
    before = world.files(project)
    # The session lasts until its stdin is closed, so that a child that starts late has a life to lose.
    script = f"set -e; {case.script}; echo done; read _ || true"
    run = "run", "--grant", ".:rwx", *case.options, "--", "sh", "-c", script

    for number in range(0, MAX_STEPS, stride):
        if case is MINTED:  # with a new command each time, so that no credential is at hand
            mint = "--command", f"echo value-{number}"
            alice.au("secret", "add", "cli", "--env", "KEY", "--host", "api.example.test", *mint)
        with stepped(alice, *run, cwd=project, stdin=subprocess.PIPE) as command:
            step = next(itertools.islice(command.steps_of(victim), number, None), None)
            is_killed = bool(step) and command.kill(victim)
        assert is_killed or number, command.finish().stderr
        result = command.finish()
        where = f"killed before {step}: {result.stderr}"
        assert "Traceback" not in result.stderr and "internal error" not in result.stderr, where
        assert result.returncode or "done" in result.stdout, where
        wait_for(lambda: not world.agents_processes())

        assert "done" in alice.au(*run, cwd=project).stdout, where
        client.destroy("default", force=True)
        assert world.traces(alice) == [], where
        after = world.files(project)
        assert ".envrc" not in after and not any(has_acl(project / path) for path in after), where
        assert {entry[1:3] for entry in after.values()} == {(alice.name, alice.name)}, where
        assert all(after[path] == before[path] for path in before if path != ".git/index"), where
        if not is_killed:
            break
