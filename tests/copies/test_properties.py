"""After random changes to a random tree, `undo` gives the first tree, and `accept` gives the draft's."""

import random
import shlex

import pytest

from agentuser.api import Client
from support.copies import contents
from support.shell import Shell
from support.watcher import await_watcher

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


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4))])
def test_undoing_one_of_two_agents_keeps_every_other_change(alice, seed):
    """The twin gets the same changes, but for those of the agent that is undone."""
    rng, tree, client = random.Random(seed), alice.home / "tree", Client(owner=alice.name)
    actors = ("owner", "one", "two")
    alice.sh("for n in 0 1 2; do mkdir -p tree/$n; seq 30 > tree/$n/shared; done")
    alice.sh("for d in tree/*; do echo $d | tee $d/owner-0 $d/one-0 $d/two-0; done; cp -a tree twin")
    for name in actors[1:]:
        client.create(name)
        alice.au("grant", "-a", name, tree, "rwx")
    shells = {name: Shell(alice, "-a", name, cwd=tree) for name in actors[1:]}
    session = next(one["session"] for one in client.checkpoints("one"))

    def change(actor):
        def own():
            return f"{rng.randrange(3)}/{actor}-{rng.randrange(3)}"

        shared = f"{rng.randrange(3)}/shared"
        edit = f"sed '{5 + 10 * actors.index(actor)}s/$/ {rng.random()}/' {shared}"
        return rng.choice(
            (
                f'text=$({edit}); echo "$text" > {shared}',
                f"{edit} > {actor}.new; mv {actor}.new {shared}",
                f"p={own()}; test -d $p || echo {rng.random()} >> $p",
                f"rm -rf {own()}",
                f"p={own()}; rm -rf $p; mkdir -p $p/in; echo {rng.random()} > $p/in/file",
                f"mv -T {own()} {own()}",
                f"p={own()}; test -f $p && chmod +x $p",
            )
        )

    for actor in rng.sample(actors * 4, 12):
        changes = "\n".join(change(actor) for _ in range(6)) + "\ntrue"
        shells[actor].do(changes) if actor in shells else alice.sh(changes, cwd=tree)
        alice.sh(changes * (actor != "one"), cwd="twin")
        client.steps(session)  # which stores the versions so far
        await_watcher(alice, tree)
    for name, shell in shells.items():
        shell.end()
        client.destroy(name)  # whose ACL entries show in the modes
    assert contents(tree) != contents(alice.home / "twin")
    assert client.undo(session=session)["skipped"] == [] and contents(tree) == contents(alice.home / "twin")
    assert not client.undo(session=session)["changed"]
