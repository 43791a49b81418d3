"""Rows about checkpoints and drafts, on trees with ten files of 4 KB to a folder."""

import contextlib
import os
import subprocess
from pathlib import Path

import psutil

from agentuser import layout
from agentuser.store.places import Places
from benchmarks.measure import OURS, Line, expect, in_turns, timed
from benchmarks.memory import Peak

_PER_FOLDER = 10
_CP, _FIND, _WITHOUT = "`cp -a --reflink=auto`", "`find`, with a stat of each file", "without"


def copies(stage, rounds):
    """What a checkpoint or a draft adds to the time until the command starts, against a run with neither."""
    with _tree(stage, 50_000) as tree:
        yield from _first(stage, rounds, tree, "50,000 files")
        with stage.agent("copies", tree):
            found = in_turns(
                rounds or 9,
                {
                    OURS: lambda: _start(stage, tree, "-a", "copies"),
                    _WITHOUT: lambda: _start(stage, tree, "-a", "copies", "--no-checkpoint"),
                    _FIND: lambda: timed(stage.user, "find", tree, "-size", "+1G").ms,
                },
            )
        added = found[OURS] - found[_WITHOUT]
        yield Line("A later checkpoint, 50,000 files", "ms", added, _FIND, found[_FIND], at_most=1.2)


def steps(stage, rounds):
    """The recorder's CPU time for twenty steps' worth of edits, and its store after a file was rewritten."""
    edits = "for n in $(seq 20); do echo $n | tee -a ?.c >/dev/null; sleep .15; done; echo; read _"
    rewrites = "for n in $(seq 200); do head -c 1M /dev/urandom >busy; sleep .1; done"
    spent = {}
    for count in (1000, 100_000):
        with _tree(stage, count, size=100) as tree, stage.agent("copies", tree):
            session = stage.user.start("run", "-a", "copies", "--", "sh", "-c", edits, cwd=tree)
            session.stdout.readline()
            (recorder,) = (
                p for p in psutil.Process(session.pid).children(True) if p.name() == "agentuser-steps"
            )
            spent[count] = sum(recorder.cpu_times()[:2]) * 1000
            expect("10 files changed" in session.communicate("\n")[1], "the edits were not noted")
            if count == 1000:
                before = _stored(stage)
                stage.au("run", "-a", "copies", "--", "sh", "-c", rewrites, cwd=tree)
                grown = _stored(stage) - before
    yield Line(
        "20 edits of 10 files, 100,000 files: CPU",
        "ms",
        spent[100_000],
        "1,000 files",
        spent[1000],
        at_most=2,
    )
    yield Line("A file of 1 MiB, rewritten 200 times: store", "MiB", grown, at_most=12)


def _stored(stage):
    folder = Path(Places(stage.user.uid).snapshot_store("checkpoints"))
    return sum(path.stat().st_size for path in folder.glob("*/*")) / (1 << 20)


def memory(stage, rounds):
    """The peak over all of the command's processes."""
    with _tree(stage, 200_000, size=100) as tree, stage.agent("copies", tree):
        commands = {
            "Checkpoints": [("run", "-a", "copies", "--", "sh", "-c", "echo x >> 0.c")] * 2,
            "`diff` and `undo` of a tree that was deleted": [("diff", "--stat"), ("undo",)],
            "A draft and `accept`": [("run", "--draft", "--rm", "--", "touch", "new"), ("accept",)],
        }
        for work, steps in commands.items():
            if "undo" in work:
                stage.au("run", "-a", "copies", "--", "sh", "-c", "rm -r *", cwd=tree)
            peak = Peak()
            for step in steps:
                stage.au(*step, cwd=tree, meanwhile=peak)
            yield Line(f"{work}, 200,000 files: memory", "MiB", peak.mib, at_most=100)


def reflinks(stage, rounds):
    """With the project and the owner's copies on one Btrfs or XFS, in a loop file: 2,000 files of 512 KB."""
    shelves = os.path.dirname(Places(stage.user.uid).state)
    stage.au("gc")
    with _loop_disk() as (kind, disk), contextlib.ExitStack() as mounted:
        subprocess.run(["cp", "-a", shelves, f"{disk}/state"], check=True)
        os.mkdir(f"{disk}/home")
        os.chown(f"{disk}/home", stage.user.uid, stage.user.gid)
        subprocess.run(["mount", "--bind", f"{disk}/state", shelves], check=True)
        mounted.callback(subprocess.run, ["umount", "--lazy", shelves])
        with _tree(stage, 2000, 512 << 10, f"{disk}/home") as tree:
            yield from _first(stage, rounds, tree, f"1 GB on {kind}")
            before = _used(disk)
            _start(stage, tree, "--draft", "-a", "linked")
            yield Line(f"A draft, 1 GB on {kind}: disk", "MiB", _used(disk) - before)
            stage.au("destroy", "linked")


def _first(stage, rounds, tree, what):
    def checkpoint():
        subprocess.run(["rm", "-rf", Places(stage.user.uid).snapshot_store("checkpoints")], check=True)
        os.sync()
        return _start(stage, tree, "-a", "copies", "--checkpoint")

    def draft():
        os.sync()
        took = _start(stage, tree, "-a", "drafter", "--draft")
        stage.au("reset", "drafter")
        return took

    def cp():
        os.sync()
        took = timed(stage.user, "cp", "-a", "--reflink=auto", tree, f"{tree}.copy").ms
        timed(stage.user, "rm", "-r", f"{tree}.copy")
        return took

    with stage.agent("drafter"):
        idle = lambda: _start(stage, tree, "-a", "drafter")  # noqa: E731
        drafts = in_turns(rounds or 5, {OURS: draft, _WITHOUT: idle, _CP: cp})
    with stage.agent("copies", tree):
        without = lambda: _start(stage, tree, "-a", "copies", "--no-checkpoint")  # noqa: E731
        first = in_turns(rounds or 5, {OURS: checkpoint, _WITHOUT: without})
    for work, found in (("A first checkpoint", first), ("A draft", drafts)):
        yield Line(f"{work}, {what}", "ms", found[OURS] - found[_WITHOUT], _CP, drafts[_CP], at_most=1.0)


def _start(stage, tree, *options):
    run = timed(stage.user, layout.LAUNCHER, "run", *options, "--", "date", "+%s.%N", cwd=tree)
    return (float(run.output) - run.began) * 1000


@contextlib.contextmanager
def _tree(stage, count, size=4096, parent=None):
    top, folders = f"{parent or stage.user.home}/copies-{count}", []
    os.setegid(stage.user.gid)
    os.seteuid(stage.user.uid)
    try:
        for index in range(count // _PER_FOLDER):
            folders.append(f"{folders[(index - 1) // 10]}/part{index % 10}" if index else top)
            os.mkdir(folders[-1])
            for number in range(_PER_FOLDER):
                with open(f"{folders[-1]}/{number}.c", "wb") as file:
                    file.write(os.urandom(size // 2).hex().encode())
    finally:
        os.seteuid(0)
        os.setegid(0)
    yield top
    subprocess.run(["rm", "-rf", top], check=True)


@contextlib.contextmanager
def _loop_disk():
    image, disk = "/var/tmp/reflinks.img", "/mnt/reflinks"
    made = """for kind in xfs btrfs; do
        mkfs.$kind -qf "$0" >/dev/null && mount -o loop,X-mount.mkdir "$0" "$1" && echo $kind && break
    done"""
    with open(image, "wb") as file:
        file.truncate(8 << 30)
    kind = subprocess.run(["sh", "-c", made, image, disk], capture_output=True, text=True).stdout.strip()
    os.unlink(image)
    expect(kind, "it needs xfsprogs or btrfs-progs, and a loop device")
    try:
        yield {"xfs": "XFS", "btrfs": "Btrfs"}[kind], disk
    finally:
        subprocess.run(["umount", "--lazy", disk])


def _used(disk):
    os.sync()
    found = os.statvfs(disk)
    return (found.f_blocks - found.f_bfree) * found.f_frsize / (1 << 20)
