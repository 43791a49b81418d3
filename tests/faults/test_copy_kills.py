"""SIGKILL at every step of `undo`: each file is old or new, and a second try finishes."""

import itertools

import psutil

from support.copies import contents
from support.shell import Shell
from support.step_hook import CHANGE, STATE

WORK = """sed -i '2i agent' numbers; rm -r src; mkdir -p new/in; echo x > new/in/x; chmod +x README.md
    git add -A; git commit -qm work"""


def test_a_kill_at_any_step_leaves_each_file_old_or_new(alice, client, project, stepped, stride):
    alice.sh("seq 20 > numbers; git add -A; git commit -qm numbers", cwd=project)
    for number in itertools.count(1, 5 if stride == 1 else 2 * stride):
        alice.sh(f"cp -a proj {number}")
        tree = alice.home / str(number)
        wanted = contents(tree)
        alice.run(WORK, "--rm", cwd=tree)
        before = contents(tree)
        with stepped(alice, "undo", cwd=tree) as run:
            steps = (step for step in run if step.role == "service" and step.kind in (CHANGE, STATE))
            is_killed = next(itertools.islice(steps, number, None), None) and run.kill("everything")
        run.finish()
        for path, (_, data) in contents(tree).items():
            assert ".agentuser-" in path or data in [one[path][1] for one in (before, wanted) if path in one]
        done = client.undo(cwd=tree)
        assert contents(tree) == wanted and not done.get("skipped"), number
        log = alice.sh(
            "git fsck --no-dangling; git log -1 --format=%s; git diff --cached --name-only", cwd=tree
        )
        assert log.stdout == "numbers\n"
        if not is_killed:
            break
    assert number > 10


def test_what_a_session_did_outlasts_the_loss_of_all_its_processes(alice, client, project):

    first = contents(project)
    for options in (["--rm"], ["--rm", "--draft"]):
        shell = Shell(alice, *options, cwd=project)
        shell.do("rm -r src")
        processes = psutil.Process(shell.process.pid).children(recursive=True)
        for act in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                act(process) if process.is_running() else None
        shell.end()
        psutil.wait_procs(processes, 30)
        if "--draft" in options:
            assert client.accept(cwd=project)["count"] == 2
        else:
            assert client.undo(cwd=project)["count"] == 2 and contents(project) == first
