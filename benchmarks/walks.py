"""Rows about granting and revoking large trees."""

import json
import os

from benchmarks.measure import OURS, Line, expect, in_turns, timed
from benchmarks.memory import Peak

_ACCESS = "system.posix_acl_access"


def walk(stage, rounds):
    """`grant PATH rwx` plus `revoke PATH`, against `setfacl -R -m` plus `setfacl -R -x`.

    setfacl writes the entries that a grant does: the agent's, and default entries for the agent and the
    owner. With the last, a folder's ACLs outgrow an ext4 inode and take a block, so it runs without it too.
    The masks that setfacl leaves behind are cleared off the clock. Memory is the peak over the front
    end, the monitor, the service and its worker.
    """
    tree, owner = stage.tree(100_000), stage.user.uid

    def setfacl(*more):
        entries = f"u:{uid}", f"d:u:{uid}", *more
        add = timed(stage.user, "setfacl", "-R", "-m", ",".join(f"{one}:rwX" for one in entries), tree)
        expect(_ACCESS in os.listxattr(tree / "part1/file1.c"), "it wrote no ACL")
        remove = timed(stage.user, "setfacl", "-R", "-x", ",".join(entries), tree)
        timed(stage.user, "setfacl", "-R", "-b", "-k", tree)
        return add.ms + remove.ms

    with stage.agent("walk"):
        uid = stage.user.json("show", "-a", "walk")["uid"]
        peers = {
            "`setfacl -R`, same entries": lambda: setfacl(f"d:u:{owner}"),
            "`setfacl -R`, the agent's alone": setfacl,
        }
        found = in_turns(rounds or 7, {OURS: lambda: _both(stage, 100_000), **peers})
        peak = _peak(stage, 100_000)
    work = "Grant plus revoke, 100,000 files"
    for name in peers:
        yield Line(work, "ms", found[OURS], name, found[name], at_most=1.0)
    yield Line(f"{work}: memory", "MiB", peak, at_most=60)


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
