"""After random changes to a random tree, `undo` gives the first tree, and `accept` gives the draft's."""

import random
import shlex

import pytest

from support.copies import contents

NAMES = ("a", "b", "c", "a b", "é", "-x", "x\ny", "\udcff")


def script(rng, steps):
    """A step that makes no sense where it falls fails in the same way for everybody."""

    def path():
        return shlex.quote("./" + "/".join(rng.choices(NAMES, (9, 9, 9, 1, 1, 1, 1, 1), k=rng.randint(1, 3))))

    kinds = (
        lambda: f'p={path()}; mkdir -p "$(dirname "$p")"; seq {rng.choice((0, 1, 9, 30000))} > "$p"',
        lambda: f'p={path()}; rm -rf "$p"; echo {rng.random()} > "$p"',
        lambda: f"printf 'x\\0' >> {path()}",
        lambda: f'p={path()}; rm -f "$p"; mkdir -p "$p"',
        lambda: f"rm -rf {path()}",
        lambda: f"mv -T {path()} {path()}",
        lambda: f"ln -sfT {rng.choice(('/nowhere/x', 'none/x'))} {path()}",
        lambda: f'p={path()}; test -f "$p" && chmod {rng.choice((644, 755))} "$p"',
    )
    return "\n".join(step() for step in rng.choices(kinds, (6, 2, 2, 2, 1, 3, 1, 3), k=steps)) + "\ntrue"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4))])
def test_undo_gives_the_first_tree_and_accept_the_drafts(alice, seed):
    rng, tree, twin = random.Random(seed), alice.home / "tree", alice.home / "twin"
    for number in range(8):  # each folder is a case of its own
        alice.sh(f"mkdir -p tree/{number}; cd tree/{number}\n{script(rng, 40)}")
    for _ in range(2):
        first = contents(tree)
        changes = "\n".join(f"(cd {number}\n{script(rng, 25)})" for number in range(8))
        alice.run(changes, "--rm", cwd=tree)
        assert contents(tree) != first
        assert alice.json("undo", cwd=tree)["skipped"] == [] and contents(tree) == first
        alice.sh(f"rm -rf twin; cp -a tree twin; cd twin\n{changes}")
        alice.run(changes, "--draft", "-a", "drafter", cwd=tree)
        assert contents(tree) == first
        alice.au("accept", cwd=tree)
        assert contents(tree) == contents(twin)
        assert alice.json("diff", "-a", "drafter", cwd=tree)["files"] == []
