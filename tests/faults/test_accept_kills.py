"""SIGKILL at every step of `accept`: nothing is half written or lost, and a second try finishes."""

import itertools
import os
import re
import subprocess

import pytest

from agentuser.api import Error
from agentuser.store.places import Places
from support.copies import contents
from support.drafts import draft, git
from support.step_hook import CHANGE, PROGRAM, STATE

WORK = """sed -i '2i agent' numbers both; rm -r src; mkdir -p new/in; echo x > new/in/x; chmod +x README.md
    git add -A; git commit -qm work; git tag v1; echo 1 >> numbers; git stash -q; echo loose > loose"""
OWNER = {
    "merge": "echo owner >> both; git commit -qam owner; echo owner >> numbers",
    "fast-forward": "echo owner | tee -a both >> numbers",
}
STATE_OF_GIT = "fsck --no-dangling; git log --format=%s | sort; git status -s; git for-each-ref refs/*/agent"
# The other runs of git only read, and the objects in the scratch repository are nobody's.
WRITES = re.compile(r"git .*(update-ref|read-tree|index-pack|rev-parse|worktree)")
IN_SCRATCH = re.compile(r"\S+ (/var/tmp/.*|[0-9a-f]{2}|[0-9a-f]{38}|pack-.*|bundle-.*)")


def counts(step):
    if step.kind == PROGRAM:
        return WRITES.match(step.what)
    return step.kind in (CHANGE, STATE) and not IN_SCRATCH.fullmatch(step.what)


@pytest.mark.parametrize("case", OWNER)
@pytest.mark.matrix
def test_a_kill_at_any_step_of_accept_loses_nothing(alice, client, project, stepped, stride, case, tmp_path):
    alice.sh("seq 20 | tee both > numbers; git add -A; git commit -qm numbers", cwd=project)
    draft(alice, WORK)
    alice.sh(OWNER[case], cwd=project)
    places = {"project": project, "state": os.path.dirname(Places(alice.uid).state)}
    for name, place in places.items():
        subprocess.run(["cp", "-a", place, tmp_path / name], check=True)
    before = contents(project, [".git"])
    assert client.accept(cwd=project)["complete"]
    wanted, wanted_git = contents(project, [".git"]), git(alice, STATE_OF_GIT)
    for number in itertools.count(0 if case == "merge" else stride // 2, stride):
        for name, place in places.items():
            subprocess.run(
                [
                    "sh",
                    "-c",
                    'find "$2" -mindepth 1 -delete; cp -a "$1/." "$2"',
                    "sh",
                    tmp_path / name,
                    place,
                ],
                check=True,
            )
        with stepped(alice, "accept", cwd=project) as run:
            steps = (step for step in run if step.role == "service" and counts(step))
            step = next(itertools.islice(steps, number, None), None)
            is_killed = step and run.kill("everything")
        run.finish()
        found = contents(project, [".git"])
        for path, (_, data) in found.items():
            assert ".agentuser-" in path or data in [one[path][1] for one in (before, wanted) if path in one]
        if "work" in git(alice, "log --format=%s"):
            assert all(found.get(path) == wanted.get(path) for path in ("both", "new/in/x", "src")), step
        if found != wanted:
            with pytest.raises(Error, match="not accepted"):
                client.destroy("one", dry_run=True)
        assert client.accept(cwd=project)["complete"], step
        assert (contents(project, [".git"]), git(alice, STATE_OF_GIT)) == (wanted, wanted_git), step
        client.destroy("one", dry_run=True)
        if not is_killed:
            break
    assert number > 40
