"""A secret that the owner adds during a session is closed from its first moment."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from agentuser.linux import credentials, fanotify
from support import wait_for
from support.remote import Shell
from support.watcher import await_watcher, process_of

# Tries every file that it can find, as a dev server's watcher does, and prints what it has read.
POLLER = """
import os
seen = set()
print("polling", flush=True)
while not os.path.exists("stop"):
    for folder, folders, names in os.walk("."):
        folders[:] = [name for name in folders if name not in ("objects", "hooks")]
        for name in names:
            try:
                with open(f"{folder}/{name}", "rb") as file:
                    seen.update(word for word in file.read().split() if b"MARK" in word)
            except OSError:
                pass
print(b" ".join(sorted(seen)).decode())
"""

# As editors save: under a name that says nothing, slowly, and then by rename.
SAVES = """
import os, time
for number, temporary in enumerate([".env.tmp", "4913", "sedx8Fq2a", ".goutputstream-1A2B", "tmp3k_1"] * 2):
    with open(temporary, "w") as file:
        file.write(f"K=MARK-saved{number}")
        file.flush()
        time.sleep(0.05 * (number % 3))
    os.rename(temporary, ".env")
    time.sleep(0.02)
"""


def poll(alice, project, work, rights="rwx"):
    """What the poller read while the owner ran the script."""
    (project / "poller.py").write_text(POLLER.replace('b"MARK"', 'b"MA" + b"RK"'))
    alice.au("grant", project, rights)
    poller = alice.start("run", "--", "python3", "poller.py", cwd=project)
    assert poller.stdout.readline() == "polling\n"
    # An editor is promised 30 ms between its close and its rename, so other tests must not hold it up.
    alice.sh(f"set -e; {work}\nsleep 0.3; touch stop", cwd=project, preexec_fn=lambda: os.nice(-19))
    read, said = poller.communicate()
    assert poller.returncode == 0, said
    return read.split()


@pytest.mark.parametrize("rights", ["rwx", "rx"])
def test_a_poller_never_reads_a_new_secret(alice, project, rights):
    (alice.home / "saves.py").write_text(SAVES)
    work = """python3 ~/saves.py
        echo MARK-key > src/server.pem; mkdir -p new/.aws; echo MARK-aws > new/.aws/config
        echo //r.example/:_authToken=MARK-3f9a1c77aa01 > .npmrc
        for n in 1 2 3 4 5 6; do git config remote.r$n.url https://me:MARK-pw$n@example.org/r.git; done
        echo MARK-ordinary > notes.md"""
    assert poll(alice, project, work, rights=rights) == ["MARK-ordinary"]


def test_renaming_a_new_secret_first_does_not_open_it(alice, project):
    alice.au("grant", project, "rwx")
    shell = Shell(alice, cwd=project)
    await_watcher(alice, project)
    watcher = process_of(shell, "agentuser-watch")
    watcher.suspend()  # so that the agent is always first
    alice.sh(
        """echo MARK-ordinary > src/notes.md; mkdir .aws; echo MARK-folder > .aws/config
        for name in .env id_rsa 4913; do echo MARK-$name > $name; done""",
        cwd=project,
    )
    shell("n=0; for name in .env id_rsa 4913; do mv $name moved$((n += 1)); done")
    assert shell("cat moved* src/notes.md 2>/dev/null") == "MARK-ordinary"
    assert "MARK" not in shell("mv .aws moved4; cat moved4/config")
    moved = sorted(path.name for path in project.glob("moved*"))
    assert len(moved) == 4
    watcher.resume()
    await_watcher(alice, project)
    assert shell("grep -rhs MARK- .") == "MARK-ordinary"
    shell.close()
    later = alice.au("run", "--", "sh", "-c", "grep -rhs MARK- . | sort", cwd=project)
    assert later.stdout.split() == ["MARK-ordinary"]
    assert "renamed it" in alice.au("why", project / moved[0]).stdout


def test_what_the_agent_made_or_was_given_stays_open(alice, project):
    alice.sh("echo given > given.pem; echo K=1 > .env.example; echo old > old.txt", cwd=project)
    alice.au("grant", project, "rwx")
    alice.au("grant", project / "given.pem", "r", "--include-private")
    shell = Shell(alice, cwd=project)
    shell("(umask 077; echo mine > own.key); mkdir .aws; echo mine > .aws/config; mv old.txt new.txt")
    shell("git init -q tmp && git -C tmp remote add origin https://me:hunter2x@example.org/r.git")
    wait_for(lambda: (project / "own.key").stat().st_uid == alice.uid)
    await_watcher(alice, project)
    assert shell("mv tmp clone; git -C clone remote") == "origin"
    assert shell("cat own.key .aws/config given.pem new.txt .env.example") == "mine\nmine\ngiven\nold\nK=1"
    # A copy has the agent's entry, and a name that is a secret's.
    alice.sh("cp -a .env.example .env; echo K=MARK >> .env", cwd=project)
    assert "MARK" not in shell("cat .env")
    shell.close()
    assert (project / "clone/.git/config").stat().st_uid == alice.uid
    later = alice.run("cat own.key .aws/config new.txt; git -C clone remote", cwd=project)
    assert later.stdout == "mine\nmine\nold\norigin\n"


def test_a_log_and_a_burst_of_new_files_are_read_whole(alice, project):
    alice.au("grant", project, "rwx")
    shell = Shell(alice, cwd=project)
    writer = alice.spawn("sh", "-c", "exec >log; echo line; exec cat", cwd=project)
    wait_for(lambda: (project / "log").exists() and (project / "log").read_text())
    alice.sh("mkdir burst; cd burst; seq 5000 | split -l 1 -a 4", cwd=project)
    assert shell("cat log; cat burst/* | wc -l") == "line\n5000"
    assert writer.poll() is None
    writer.stdin.close()
    writer.wait()


def test_exposure_lists_the_files_that_were_really_opened(alice, project):
    def opened():
        return alice.json("exposure", "--files")["files"]

    alice.sh("echo K=1 > .env", cwd=project)
    alice.au("grant", project, "rwx")
    assert opened() == {"paths": [], "complete": True, "gaps": []}
    for _ in range(2):
        alice.au("run", "--", "sh", "-c", "cat README.md README.md; echo >>own; rm own; ls src", cwd=project)
    assert opened() == {"paths": [f"{project}/README.md"], "complete": True, "gaps": []}
    assert f"{project}/README.md" in alice.au("exposure", "--files").stdout
    alice.au("reset")
    assert opened()["paths"] == []
    alice.au("run", "--bare", "--", "cat", "README.md", cwd=project)
    assert opened() == {"paths": [], "complete": False, "gaps": ["unchecked"]}
    assert "none on record" in alice.au("exposure", "--files").stdout


def test_opens_wait_for_the_checker_and_a_revoke_does_not(alice, project):
    alice.sh("mkdir ~/data; echo data > ~/data/file")
    for path in (project, alice.home / "data"):
        alice.au("grant", path, "rwx")
    shell = Shell(alice, cwd=project)
    assert shell("cat README.md") == "# proj"
    checker = process_of(shell)
    assert checker.uids().real not in (0, alice.uid, alice.json("show")["uid"])
    checker.suspend()
    assert (project / "src/main.py").read_text()  # the owner's own opens never wait
    assert alice.json("revoke", alice.home / "data")["ended"] == []
    assert "No such file" in shell(f"ls {alice.home}/data/file")
    assert shell("timeout -s KILL 0.3 cat src/main.py; echo $?").endswith("137")
    shell.send("cat src/main.py")
    os.kill(checker.pid, signal.SIGKILL)
    assert shell.output() == ""
    assert "the process that checks its opens has ended" in shell.close()


WITHOUT_FANOTIFY = """
import errno, os, sys, pyseccomp
rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
rules.set_attr(pyseccomp.Attr.CTL_NNP, 0)
rules.add_rule(pyseccomp.ERRNO(errno.ENOSYS), "fanotify_init")
rules.load()
os.execvp("runuser", ["runuser", "-u", sys.argv[1], "--", "/usr/local/bin/agentuser", *sys.argv[2:]])
"""


def test_a_session_is_refused_rather_than_unchecked_when_its_agent_has_no_group_left(
    alice, project, host_policy
):
    """The kernel counts groups by uid across private hosts, so this agent gets one that no other test has."""
    host_policy("uid_range = [200000000, 200000999]")
    crowded = alice.json("create", "crowded")["uid"]
    with contextlib.ExitStack() as groups:
        with credentials.counted_against(crowded), contextlib.suppress(OSError):
            while True:
                groups.callback(os.close, fanotify.group(fanotify.FAN_CLASS_NOTIF))
        assert "max_user_groups" in alice.run("true", "-a", "crowded", check=False).stderr
        assert "fanotify" not in alice.run("true", "--rm", cwd=project).stderr
    alice.run("true", "-a", "crowded")


def test_without_permission_events_covers_hold_and_the_owner_is_told(alice, project):
    def au(*arguments):
        command = [sys.executable, "-c", WITHOUT_FANOTIFY, alice.name, *arguments]
        return subprocess.run(command, cwd=project, capture_output=True, text=True, stdin=subprocess.DEVNULL)

    alice.sh("echo MARK > key.pem", cwd=project)
    alice.au("grant", project, "rwx")
    first = au("run", "cat", "README.md", "key.pem")
    assert first.stdout == "# proj\n" and "no fanotify permission events" in first.stderr
    assert "fanotify" not in au("run", "true").stderr
    assert "no fanotify permission events" in au("doctor").stdout
    assert alice.json("exposure", "--files")["files"]["gaps"] == ["unchecked"]
