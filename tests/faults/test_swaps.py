"""An agent that rearranges the tree during a walk gets nothing outside it changed."""

import os
import random

import pytest

from agentuser.linux.files import exchange
from support import snapshot, world
from support.remote import Shell

_FILL = "mkdir -p $d/sub; for f in file .envrc sub/file; do echo text >$d/$f; done"
# The decoys have the tree's own names, so a walk that strays finds what it is looking for.
_TREE = f"for d in proj/a proj/b decoy; do {_FILL}; done"
_MADE = f"d=made; {_FILL}"
_OUTSIDE = "decoy", "agents"
_PAIRS = {
    "a": "decoy",
    "b/file": "decoy/file",
    "b/sub": "agents/sub",
    "made": "agents",
    "made/file": "agents/file",
}

# Run by an agent, this swaps each name with a symlink as fast as it can.
_RACER = """
import ctypes, itertools, os, sys
swap, swaps = ctypes.CDLL(None).renameat2, 0
for name in itertools.cycle(os.fsencode(name) for name in sys.argv[1:]):
    swaps += swap(-100, name, -100, name + b'.link', 2) == 0
    if swaps % 100 == 0 and os.path.exists('stop'):
        break
print(swaps)
"""


class Scene:
    """`decoy` is the owner's, with an entry that a revoke would remove; handback would take `agents`."""

    def __init__(self, alice, client):
        self.home, self.project = alice.home, alice.home / "proj"
        uid = client.create("worker")["uid"]
        alice.sh(f"{_TREE}; cp -r decoy agents; setfacl -Rm u:{uid}:rwx decoy")
        for path in snapshot(alice.home / "agents"):
            os.chown(alice.home / "agents" / path, uid, uid)
        self.before = self.outside()

    def outside(self):
        found = {
            f"{top}/{path}": entry for top in _OUTSIDE for path, entry in snapshot(self.home / top).items()
        }
        return {path: (found.get(path), os.lstat(self.home / path).st_ctime_ns) for path in (".", *found)}

    def links(self, names):
        return "; ".join(f"ln -sfn {self.home / _PAIRS[name]} {name}.link" for name in names)


COMMANDS = [
    ("grant", "-a", "worker", ".", "rwx"),
    ("run", "-a", "worker", "--", "sh", "-c"),
    ("revoke", "-a", "worker", "."),
    ("grant", "-a", "worker", ".", "rw"),
    ("destroy", "worker"),
]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.matrix
def test_swaps_between_any_two_steps_change_nothing_outside(alice, client, stepped, seed):
    """The test makes the agent's renames, so that they fall exactly between a look and an act."""
    scene, chance, swaps = Scene(alice, client), random.Random(seed), 0
    alice.sh(scene.links(["a", "b/file", "b/sub"]), cwd="proj")
    script = f"{_MADE}; {scene.links(['made', 'made/file'])}; touch finished"
    for args in COMMANDS:
        with stepped(alice, *args, *[script] * (args[0] == "run"), cwd="proj") as command:
            for _ in command:
                if args[0] != "run" or (scene.project / "finished").exists():
                    swaps += sum(swap(scene.project, name) for name in _PAIRS if chance.random() < 0.5)
        assert (result := command.finish()).returncode == 0, result.stderr
        assert scene.outside() == scene.before, args
    assert swaps > 100 and world.traces(alice) == []


def swap(project, name):
    path = project / name
    if path.parent.is_symlink() or not os.path.lexists(f"{path}.link"):
        return False
    exchange(str(path), f"{path}.link")
    return True


def test_an_agent_that_races_the_walks_changes_nothing_outside(alice, client):
    scene = Scene(alice, client)
    client.grant(scene.project, "rwx", unprotect=["."])
    racer = Shell(alice, cwd="proj")
    assert racer(f"{_MADE}; {scene.links(_PAIRS)}") == ""
    racer.send(f'python3 -c "{_RACER}" a b/file b/sub made')
    for args in COMMANDS:
        alice.au(*args, *["mkdir b/new; touch b/new/file"] * (args[0] == "run"), cwd="proj")
        assert scene.outside() == scene.before, args
    alice.sh("touch proj/stop")
    assert int(racer.output()) > 100
    alice.au("destroy", "default")
    assert scene.outside() == scene.before


@pytest.mark.parametrize("command", [("grant", "proj", "rwx"), ("revoke", "proj")], ids=lambda c: c[0])
def test_a_folder_moved_up_under_a_deep_walk_does_not_lead_it_out(alice, client, stepped, command):
    """A deep walk climbs back through `..`, which from the moved folder leads to the owner's home."""
    scene, levels = Scene(alice, client), 100
    alice.sh(f"cd proj; for _ in $(seq {levels}); do mkdir decoy d z; cd d; done; touch bottom")
    if command[0] == "revoke":
        client.grant(scene.project, "rwx", agent="worker")
    with stepped(alice, *command, "-a", "worker") as walk:
        next(step for step in walk if step.what == "bottom")
        os.rename(scene.project / ("d/" * 10), scene.project / "moved")
    assert walk.finish().returncode == 0
    assert scene.outside() == scene.before


def test_links_in_an_agents_home_are_not_followed_when_it_is_emptied(alice, client):
    scene = Scene(alice, client)
    script = f"cd; mkdir -p b made; {scene.links(_PAIRS)}; ln -s .. up; ln -s / root; chmod 0 b ."
    for command in ("reset", "destroy"):
        alice.run(script, "-a", "worker")
        alice.au(command, *["-a"] * (command == "reset"), "worker")
        assert scene.outside() == scene.before
    assert world.traces(alice) == []
