"""Rows about starting a session, ending it, and working in it."""

import functools
import itertools
import json
import os
import pwd
import subprocess
import time
from pathlib import Path

import psutil

from agentuser import layout
from benchmarks.measure import OURS, Line, expect, in_turns, part, timed
from benchmarks.stage import CODEX, HOST, PEERS


def launch(stage, rounds):
    """`true` from exec to exit, in a small git project that is writable, with one host allowed.

    codex, firejail and bwrap cannot allow one host, so they get no network. Each wrapper is first seen
    to run a command in the project, with another mount namespace or uid.
    """
    project = stage.user.home / "proj"
    Path("/etc/sudoers.d/bench").write_text(f"{stage.user.name} ALL=(nobody) NOPASSWD: ALL\n")
    native = next(PEERS.glob("codex/node_modules/@openai/codex-*/vendor/*/bin/codex"), "codex")
    codex = "sandbox", "-c", 'sandbox_mode="workspace-write"', "--"
    bwrap = "--unshare-all", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"
    with stage.agent("launch", project, HOST) as ours:
        wrappers = {
            OURS: ours,
            "srt": stage.srt(project, HOST),
            "`codex sandbox`, through npm": (CODEX, *codex),
            "`codex sandbox`, its binary": (native, *codex),
            "firejail": ("firejail", "--quiet", "--net=none", f"--whitelist={project}"),
            "bwrap": ("bwrap", *bwrap, "--bind", project, project),
            "`sudo -u`": ("sudo", "-n", "-u", "nobody"),
        }
        found = in_turns(rounds or 21, {name: _true(stage, w, project) for name, w in wrappers.items()})
    os.unlink("/etc/sudoers.d/bench")
    ours = found.pop(OURS)
    for name, theirs in found.items():
        yield Line("`run -- true`", "ms", ours, name, theirs, at_most=1.0 if "npm" in name else None)


def throwaway(stage, rounds):
    """`run --rm -- true` in a tree of 1,000 files: create, grant, run, revoke and destroy."""
    tree = stage.tree(1000)
    wrappers = {OURS: (layout.LAUNCHER, "run", "--rm", "--"), "srt": stage.srt(tree)}
    found = in_turns(rounds or 21, {name: _true(stage, words, tree) for name, words in wrappers.items()})
    left = [entry.pw_name for entry in pwd.getpwall() if entry.pw_name.startswith("au-")]
    expect(not left and not os.listxattr(tree), "a throwaway agent was left behind")
    yield Line("`run --rm -- true`, 1,000 files", "ms", found[OURS], "srt", found["srt"], at_most=0.65)


def nested(stage, rounds):
    """`run --rm -- true` in a tree whose 50 folders of 20 files are each a repository, and in one with none.

    The repositories are packed, as a clone is, and have git's sample hooks.
    """
    stage.user.sh(
        """set -e
        for n in $(seq 50); do
            mkdir -p plain/$n; for m in $(seq 20); do echo $n $m > plain/$n/$m.c; done
        done
        cp -r plain nested
        for top in nested/*; do (cd $top; git init -q; git add -A; git commit -qm All; git gc -q); done"""
    )
    words = layout.LAUNCHER, "run", "--rm", "--"
    trees = {name: _true(stage, words, stage.user.home / name) for name in ("nested", "plain")}
    found = in_turns(rounds or 11, trees)
    work = "`run --rm -- true`, 50 nested repositories"
    yield Line(work, "ms", found["nested"], "the same files without", found["plain"], at_most=2)


def _true(stage, wrapper, folder):
    @functools.cache
    def check():
        script = """readlink /proc/self/ns/mnt; id -u
            { test "$(id -un)" = nobody || { touch probe && rm probe; }; } && pwd"""
        mounts, uid, cwd = timed(stage.user, *wrapper, "sh", "-c", script, cwd=folder).output.split()
        expect(
            (mounts, int(uid)) != (os.readlink("/proc/self/ns/mnt"), stage.user.uid), "it confined nothing"
        )
        expect(cwd == str(folder), "it ran elsewhere")

    def sample():
        check()
        return timed(stage.user, *wrapper, "true", cwd=folder).ms

    return sample


def leave(stage, rounds):
    """From the command's last act to the exit of `agentuser run`, handback included.

    The command replaces one file in each of ten folders, as an editor does. Afterwards all ten must be
    the owner's again. It works for two seconds first, so that the watcher is up, as in any real session.
    """
    tree = stage.tree(100_000)
    files = [f"part{index}/part{index}/part5/file1.c" for index in range(10)]
    script = f"sleep 2; sed -i 's/^/x/' {' '.join(files)} && stat -c %u {files[0]} && exec date +%s.%N"

    def ours():
        run = timed(stage.user, *wrapper[:-1], "--no-checkpoint", "sh", "-c", script, cwd=tree)
        maker, moment = run.output.split()
        owners = {os.stat(tree / path).st_uid for path in files}
        expect(int(maker) not in owners and owners == {stage.user.uid}, "the files were not handed back")
        return (run.ended - float(moment)) * 1000

    with stage.agent("exit", tree) as wrapper:
        find = "find", tree, "-uid", stage.user.json("show", "-a", "exit")["uid"]
        found = in_turns(rounds or 11, {OURS: ours, "find": lambda: timed(stage.user, *find).ms})
    work = "Exit after changing 10 of 100,000 files, with no checkpoint"
    yield Line(work, "ms", found[OURS], "`find -uid`", found["find"], at_most=1.0)


def handback(stage, rounds):
    """From the last act of a command that has made 200,000 files to the exit, against root's `chown -R`."""
    user, tree = stage.user, stage.user.home / "made"
    script = """import os, time
for n in range(20_000):
    os.makedirs(f"out/{n // 100}/{n}")
    for m in range(10): os.mknod(f"out/{n // 100}/{n}/{m}.o", 0o100644)
print(time.time())"""

    def sample():
        run = timed(user, *wrapper[:-1], "--no-checkpoint", "python3", "-c", script, cwd=tree)
        expect(os.stat(tree / "out/7/700/7.o").st_uid == user.uid, "the files were not handed back")
        chown = timed(stage.host.root, "chown", "-R", "1:1", tree / "out")
        subprocess.run(["rm", "-r", tree / "out"], check=True)
        return (run.ended - float(run.output)) * 1000, chown.ms

    user.call("mkdir", tree)
    with stage.agent("handback", tree) as wrapper:
        found = in_turns(rounds or 3, {OURS: sample})[OURS]
    yield Line("Handback of 200,000 new files", "ms", part(found, 0), "`chown -R`", part(found, 1), at_most=3)


_MAKEFILE = "prog: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -o $@ $^\n"
_UNIT = '#include <stdio.h>\n#include <stdlib.h>\nint f{0}(int n) {{ return printf("%d", abs(n) * {0}); }}\n'


def inside(stage, rounds):
    """The same commands in a session that is already running and in the owner's shell, on the same tree.

    `git status` and `grep -r` go through a repository of 100,000 files; the build is `make -j2` on 60
    C files, and `npm ci` installs eslint, jest, typescript and webpack from a cache, with the watcher at
    work. The shell that runs the command times it. The tree is granted for both, so both pay for its ACLs.
    """
    user, tree, source = stage.user, stage.tree(100_000), stage.user.home / "build"
    user.sh(
        "git init -q && git -c core.looseCompression=0 add -A && git -c gc.auto=0 commit -qm All", cwd=tree
    )
    user.write(source / "Makefile", _MAKEFILE)
    user.write(source / "main.c", "int f7(int); int main(void) { f7(6); return 0; }\n")
    for index in range(59):
        user.write(source / f"unit{index}.c", _UNIT.format(index))
    works = {
        "`git status`": (tree, "git status --porcelain --branch", "## main"),
        "A build": (source, "make -sj2 && ./prog && rm prog *.o", "42"),
        "`grep -r`": (tree, "grep -rh --exclude-dir=.git 'line 1999 9$' .", "line 1999 9"),
    }

    modules = user.home / "modules-ci"
    user.sh(f"mkdir {modules}; cp {PEERS}/modules/package*.json {modules}")
    subprocess.run(["cp", "-r", PEERS / "npm-cache", modules / ".cache"], check=True)
    subprocess.run(["chown", "-R", f"{user.uid}:{user.gid}", modules], check=True)
    install = "npm ci --offline --no-audit --ignore-scripts --silent --cache .cache"
    works["`npm ci`"] = (
        modules,
        f"{install} && ls */.bin/jest && rm -r node_modules",
        "node_modules/.bin/jest",
    )
    targets = {"A build": 1.05, "`grep -r`": 1.2, "`npm ci`": 1.15}

    def sample(shell, folder, command, wanted):
        clock = "$EPOCHREALTIME"
        print(f"cd {folder}; t={clock}; out=$({{ {command}; }} 2>&1); echo $t {clock} $out", file=shell.stdin)
        shell.stdin.flush()
        began, ended, *output = shell.stdout.readline().split()
        expect(" ".join(output) == wanted, f"{command} printed {' '.join(output)[:200]}")
        return (float(ended) - float(began)) * 1000

    with stage.agent("inside", tree) as wrapper:
        for folder in (source, modules):
            stage.au("grant", "-a", "inside", folder, "rwx")
        user.sh("sleep 1; git status", cwd=tree)  # the ACLs changed every ctime, so git reads all files once
        shells = {
            "in": user.spawn(*wrapper[:-1], "--no-checkpoint", "bash", cwd=tree),
            "out": user.spawn("bash"),
        }
        for name, work in works.items():
            found = in_turns(
                rounds or 21, {k: functools.partial(sample, s, *work) for k, s in shells.items()}
            )
            yield Line(
                f"{name} in a session", "ms", found["in"], "outside", found["out"], at_most=targets.get(name)
            )
        for shell in shells.values():
            shell.communicate()

        def first_grep():
            shell = user.spawn(*wrapper[:-1], "--no-checkpoint", "bash", cwd=tree)
            sample(shell, tree, "sleep 3; echo up", "up")  # the watcher has been through the tree by then
            extra = sample(shell, *works["`grep -r`"]) - sample(outside, *works["`grep -r`"])
            shell.communicate()
            return extra / 100

        outside = user.spawn("bash")
        found = in_turns(rounds or 5, {OURS: first_grep})[OURS]
        outside.communicate()
        yield Line("A session's first `grep -r`: more than outside, for each file", "µs", found, at_most=40)
    user.sh("rm -rf .git", cwd=tree)


_MAKER = """import os, sys, time
for line in sys.stdin:
    with open(line.strip(), "w") as file: file.write("text")
    print(time.time(), flush=True)"""
_USER = """import os, sys, time
for line in sys.stdin:
    while not os.access(line.strip(), os.W_OK): time.sleep(0.001)
    print(time.time(), flush=True)"""
_CHURN = "while :; do mkdir churn; (cd churn; seq 500 | xargs touch); rm -r churn; sleep 0.05; done"


def beside(stage, rounds):
    """From one side's close of a new file until the other side may write it, in a tree of 1,000 files.

    Under churn, a second session of the agent keeps making and removing 500 files in another folder.
    """
    user, tree, numbers = stage.user, stage.tree(1000), itertools.count()

    def sample(maker, taker):
        time.sleep(0.4)
        name = f"beside{next(numbers)}"
        for process in (taker, maker):
            print(name, file=process.stdin, flush=True)
        made, usable = (float(process.stdout.readline()) for process in (maker, taker))
        return (usable - made) * 1000

    with stage.agent("beside", tree) as wrapper:
        inside = *wrapper[:-1], "--no-checkpoint"
        pair = (_MAKER, _USER)
        owners = [user.spawn("python3", "-c", script, cwd=tree) for script in pair]
        agents = [user.spawn(*inside, "python3", "-c", script, cwd=tree) for script in pair]
        ways = {
            "The owner's new file, until the agent may write it": (owners[0], agents[1]),
            "The agent's new file, until the owner may write it": (agents[0], owners[1]),
        }
        for load in ("idle", "under churn"):
            churn = [user.spawn(*inside, "sh", "-c", _CHURN, cwd=tree)] if load != "idle" else []
            time.sleep(2)
            found = in_turns(
                rounds or 21, {way: functools.partial(sample, *two) for way, two in ways.items()}
            )
            for way, samples in found.items():
                yield Line(f"{way}, {load}", "ms", samples, at_most=50 if load == "idle" else None)
        stage.au("stop", "-a", "beside")
        for process in (*owners, *agents, *churn):
            process.communicate()
    user.sh("rm -rf beside* churn", cwd=tree)


_HARNESS = """import json, os, statistics, subprocess, time, psutil
from agentuser.api import Client
def ms(run):
    began = time.perf_counter()
    run(["true"], check=True)
    return (time.perf_counter() - began) * 1000
def held():
    time.sleep(0.5)  # the last keeper is on its way out
    every = psutil.Process().children(recursive=True)
    ours = [p for p in every if p.name() in ("agentuser-run", "agentuser-init")]
    print(json.dumps([os.getpid(), *(p.pid for p in ours)]), flush=True)
    input()
with Client().session(rm=True, checkpoint=False) as session:
    pairs = [(ms(session.run), ms(subprocess.run)) for _ in range(500)]
    print(json.dumps([statistics.median(side) for side in zip(*pairs)]))
    held()
    for _ in range(10_000): ms(session.run)
    held()"""


def join(stage, rounds):
    """`true` in a session that is running: by `exec`, and by `session.run` in turns with `subprocess.run`.

    Growth is that of the Python process, the supervisor and init together, after a first 500 commands.
    """
    user, project = stage.user, stage.user.home / "proj"
    native = next(PEERS.glob("codex/node_modules/@openai/codex-*/vendor/*/bin/codex"), "codex")
    name = user.au("run", "--rm", "--detach", cwd=project).stdout.strip()
    wrappers = {
        OURS: (layout.LAUNCHER, "exec", "--"),
        "codex": (native, "sandbox", "-c", 'sandbox_mode="workspace-write"', "--"),
    }
    found = in_turns(rounds or 21, {key: _true(stage, words, project) for key, words in wrappers.items()})
    stage.au("stop", name)
    yield Line(
        "`exec -- true`", "ms", found[OURS], "`codex sandbox`, its binary", found["codex"], at_most=0.6
    )

    harness = user.spawn(f"{layout.INSTALL}/bin/python", "-c", _HARNESS, cwd=project)
    ours, theirs = json.loads(harness.stdout.readline())
    yield Line('`session.run(["true"])`', "ms", ours, "`subprocess.run`", theirs, at_most=3)

    def held():
        line = harness.stdout.readline()
        expect(line, line or harness.stderr.read())
        processes = [psutil.Process(pid) for pid in json.loads(line)]
        expect(len(processes) == 3, "the supervisor or init was not found")
        time.sleep(0.5)
        figures = sum(p.memory_info().rss for p in processes) / (1 << 20), sum(p.num_fds() for p in processes)
        print(file=harness.stdin, flush=True)
        return figures

    before, after = held(), held()
    harness.communicate()
    yield Line("Memory's growth over 10,000 commands", "MiB", after[0] - before[0], at_most=2)
    yield Line("Descriptors' growth over 10,000 commands", "more", after[1] - before[1], at_most=0)
