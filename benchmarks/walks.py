"""Rows about granting and revoking large trees."""

import json
import os
import subprocess

from agentuser.layout import LAUNCHER
from benchmarks.measure import OURS, Line, expect, in_turns, timed
from benchmarks.memory import Peak
from benchmarks.stage import PEERS

_ACCESS = "system.posix_acl_access"
_SETFACL = "`setfacl -R`"


def walk(stage, rounds):
    """`grant PATH rwx` plus `revoke PATH`, against `setfacl -R -m` plus `setfacl -R -x`.

    setfacl writes what a grant in the owner's home does: the agent's entry, and no default ACL. The masks
    that it leaves behind are cleared off the clock. Memory is the peak over the front end, the monitor, the
    service and its worker.
    """
    with stage.agent("walk"):
        found = _against_setfacl(stage, stage.tree(100_000), rounds)
        peak = _peak(stage, 100_000)
    work = "Grant plus revoke, 100,000 files"
    yield Line(work, "ms", found[OURS], _SETFACL, found[_SETFACL], at_most=1.0)
    yield Line(f"{work}: memory", "MiB", peak, at_most=60)


def modules(stage, rounds):
    """As `walk`, on the node_modules of eslint, jest, typescript and webpack."""
    tree = stage.user.home / "modules"
    tree.mkdir()
    subprocess.run(["cp", "-rL", "--no-preserve=links", PEERS / "modules/node_modules", tree], check=True)
    subprocess.run(["chown", "-R", f"{stage.user.uid}:{stage.user.gid}", tree], check=True)
    with stage.agent("walk"):
        found = _against_setfacl(stage, tree, rounds)
    work = f"Grant plus revoke, a node_modules of {sum(len(files) for *_, files in os.walk(tree)):,} files"
    yield Line(work, "ms", found[OURS], _SETFACL, found[_SETFACL], at_most=1.5)


def catch_up(stage, rounds):
    """What 100,000 unchanged files add to the time until a command starts, with no checkpoint."""
    small, large = stage.tree(100), stage.tree(100_000)

    def start(name, tree):
        done = timed(stage.user, LAUNCHER, "run", "-a", name, "--no-checkpoint", "date", "+%s.%N", cwd=tree)
        return (float(done.output) - done.began) * 1000

    with stage.agent("small", small), stage.agent("large", large):
        found = in_turns(
            rounds or 15,
            {
                "large": lambda: start("large", large),
                "small": lambda: start("small", small),
                "find": lambda: timed(stage.user, "find", large, "-name", "none").ms,
            },
        )
    added = found["large"] - found["small"]
    yield Line("Catch-up at a launch, 100,000 files", "ms", added, "`find`", found["find"], at_most=0.3)


def toolchain(stage, rounds):
    """A second agent gets a read-only tree of 250,000 files, and gives it back."""
    tree = stage.tree(250_000)

    def both():
        grant = stage.au("grant", "-a", "second", tree, "rx", "--json")
        expect(json.loads(grant.output)["opened"] > 250_000, "the grant left files out")
        return grant.ms + stage.au("revoke", "-a", "second", tree).ms

    with stage.agent("second"):
        found = in_turns(rounds or 5, {OURS: both})
    yield Line("A second agent on a toolchain of 250,000 files", "ms", found[OURS], at_most=1000)


def _against_setfacl(stage, tree, rounds):
    uid, sample = stage.user.json("show", "-a", "walk")["uid"], next(tree.glob("*/*"))

    def ours():
        grant = stage.au("grant", "-a", "walk", tree, "rwx")
        expect(_ACCESS in os.listxattr(sample), "the grant wrote no ACL")
        revoke = stage.au("revoke", "-a", "walk", tree)
        expect(not os.listxattr(sample), "the revoke left an ACL")
        return grant.ms + revoke.ms

    def setfacl():
        add = timed(stage.user, "setfacl", "-R", "-m", f"u:{uid}:rwX", tree)
        expect(_ACCESS in os.listxattr(sample), "it wrote no ACL")
        remove = timed(stage.user, "setfacl", "-R", "-x", f"u:{uid}", tree)
        timed(stage.user, "setfacl", "-R", "-b", tree)
        return add.ms + remove.ms

    return in_turns(rounds or 7, {OURS: ours, _SETFACL: setfacl})


def million(stage, rounds):
    """Our grant plus revoke on 1,000,000 files, against the same on 100,000."""
    sizes = large, small = 1_000_000, 100_000
    with stage.agent("walk"):
        found = in_turns(rounds or 3, {size: lambda size=size: _both(stage, size) for size in sizes})
        peaks = [_peak(stage, size) for size in sizes]
    work = "Grant plus revoke, 1,000,000 files"
    yield Line(work, "ms", found[large], "100,000 files", found[small], at_most=11)
    yield Line(f"{work}: memory", "MiB", peaks[0], "100,000 files", peaks[1], at_most=2)


def _both(stage, count, meanwhile=None):
    tree = stage.tree(count)
    grant = stage.au("grant", "-a", "walk", tree, "rwx", "--json", meanwhile=meanwhile)
    expect(json.loads(grant.output)["written"] > count, "the grant left files out")
    expect(_ACCESS in os.listxattr(tree / "part1/file1.c"), "the grant wrote no ACL")
    revoke = stage.au("revoke", "-a", "walk", tree, meanwhile=meanwhile)
    expect(not os.listxattr(tree / "part1/file1.c") and not os.listxattr(tree), "the revoke left an ACL")
    return grant.ms + revoke.ms


def _peak(stage, count):
    _both(stage, count, peak := Peak())
    return peak.mib
