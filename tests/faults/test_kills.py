"""SIGKILL at every step. After the next command, the host is as it was before or as it would be after."""

import contextlib
import itertools
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from agentuser import layout
from support import wait_for, world
from support.remote import Shell
from support.step_hook import CHANGE, MESSAGE, STATE

# The look-up starts the gateway. The last line waits until .envrc has been taken from the agent, and the
# watcher has given the owner an entry on a new file.
LONG_WORK = f"""{world.WORK}; getent hosts example.test || true
    while test -O .envrc || ! ls -l team | grep -qF +; do sleep 0.05; done; echo done"""
PROBE = "cat %s/README.md 2>/dev/null; ls $AGENTUSER_TOKENS; getent hosts example.test | wc -l"
EVERY, MILESTONES = {CHANGE, STATE, MESSAGE}, {STATE, MESSAGE}
# Writing one of a session's files under /run counts as one step: the rename at its end.
DRAFTING = re.compile(r"create /run/.*/files/.*|os\.ch(own|mod) ")


class Scene(NamedTuple):
    command: tuple
    given: str = "grant"  # what the agent has at the start: nothing, account, grant or outlets
    live: bool = False  # with a session running
    kinds: set = EVERY  # fewer where the changes to files are those of another scene


RUN = "run", "-a", "worker", "--", "sh", "-c"
SCENES = {
    "create": Scene(("create", "worker"), "nothing"),
    "grant": Scene(("grant", "-a", "worker", ".", "rwx"), "account"),
    "narrow": Scene(("grant", "-a", "worker", ".", "r", "--traverse")),
    "revoke": Scene(("revoke", "-a", "worker", ".")),
    "destroy": Scene(("destroy", "worker"), "outlets"),
    "run": Scene((*RUN, LONG_WORK), "outlets"),
    "run-rm": Scene(
        ("run", "--rm", "--", "sh", "-c", f"{world.WORK}; echo done"), "nothing", kinds=MILESTONES
    ),
    "grant-live": Scene(("grant", "-a", "worker", ".", "rwx"), "account", live=True, kinds=MILESTONES),
    "revoke-live": Scene(("revoke", "-a", "worker", "."), live=True, kinds=MILESTONES),
    "net-revoke-live": Scene(("net", "revoke", "-a", "worker", "example.test"), "outlets", live=True),
    "token-revoke-live": Scene(("token", "revoke", "-a", "worker", "api"), "outlets", live=True),
    "destroy-live": Scene(("destroy", "worker"), live=True, kinds=MILESTONES),
}

# victim: whose steps are counted, and which. A process notices another's death only when they talk.
VICTIMS = {
    "service": ("service", EVERY),
    "monitor": ("monitor", {CHANGE, MESSAGE}),
    "watcher": ("watcher", EVERY),
    "pam_holder": (None, {MESSAGE}),
    "front end": ("service", {MESSAGE}),
    "gateway": ("service", {MESSAGE}),
    "first process": ("service", {MESSAGE}),
    "everything": ("service", {STATE}),  # a reboot
}
CASES = [
    *((scene, "service") for scene in SCENES),
    *((scene, "monitor") for scene in ("create", "destroy", "run", "run-rm")),
    *((s, v) for s in ("create", "grant", "revoke", "destroy", "run") for v in ("front end", "everything")),
    *(("run", victim) for victim in ("watcher", "pam_holder", "gateway", "first process")),
]


class Trial:
    def __init__(self, alice, client, scene):
        self.alice, self.client, self.scene = alice, client, scene
        self.project = world.make_project(alice)
        self.pristine = world.files(alice.home)
        self.shell = None
        if scene.given != "nothing":
            client.create("worker")
        if scene.given in ("grant", "outlets"):
            client.grant(self.project, "rwx", agent="worker")
        if scene.given == "outlets":
            client.net_allow("example.test", agent="worker")
            client.token_issue("api", agent="worker")
        if scene.live:
            self.shell = Shell(alice, "-a", "worker")

    def look(self):
        """It starts with `list`, which like any command first recovers what a crash left."""
        found = {"stored": world.stored(self.client)}
        found |= {"files": world.files(self.alice.home), "traces": world.traces(self.alice)}
        if self.shell and found["stored"]:
            found["session sees"] = ""
            with contextlib.suppress(BrokenPipeError):
                found["session sees"] = self.shell(PROBE % self.project)
        return found

    def clear(self, stored):
        """Returns the files as they are when no agent is left."""
        for name in stored:
            self.client.destroy(name)
        self.alice.end_processes()
        assert world.traces(self.alice) == []
        left = world.files(self.alice.home)
        shutil.rmtree(self.project)
        return left


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("name", "victim"), CASES)
@pytest.mark.matrix(
    "create-monitor",
    "grant-front end",
    "revoke-service",
    "destroy-everything",
    "revoke-live-service",
    "run-watcher",
)
def test_a_kill_leaves_the_state_before_or_after(alice, client, stepped, name, victim, stride):
    scene, (role, kinds) = SCENES[name], VICTIMS[victim]
    client.secret_add("api", "real-value", hosts=["api.example.test"])

    def counted(command):
        for step in command:
            wanted = step.kind in kinds & scene.kinds and role in (None, step.role)
            is_there = not wanted or victim not in ("gateway", "first process") or command.find(victim)
            if wanted and is_there and not DRAFTING.fullmatch(step.what):
                yield step

    trial = Trial(alice, client, scene)
    before = trial.look()
    with stepped(alice, *scene.command, cwd="proj") as command:
        total = sum(1 for _ in counted(command))
    assert (result := command.finish()).returncode == 0, result.stderr
    after = trial.look()
    undone = trial.clear(after["stored"])
    assert before != after and "STRAY" not in str(undone)
    assert undone == trial.pristine or name.startswith("run")

    kills, failures = 0, []
    for number in range(min(total, stride) // 2, total, stride):
        trial = Trial(alice, client, scene)
        with stepped(alice, *scene.command, cwd="proj") as command:
            step = next(itertools.islice(counted(command), number, None), None)
            kills += bool(step and command.kill(victim))
        result = command.finish()
        if not scene.live:
            wait_for(lambda: not world.agents_processes())
        if victim == "everything":
            shutil.rmtree(layout.RUN_DIR)
        if scene.live or victim == "everything":  # `list` would not wait for a session's own clearing up
            client.gc()
        found = trial.look()
        left = trial.clear(found["stored"])
        try:
            assert "Traceback" not in result.stderr and "internal error" not in result.stderr
            if name.startswith("run") and "done" not in result.stdout:
                assert_partly_worked(alice, found["files"], before["files"], after["files"])
                assert_partly_worked(alice, left, trial.pristine, undone)
                assert {**found, "files": None} == {**after, "files": None}
            else:
                is_undone = found == before or (scene.live and is_only_cut(found, before, after))
                if not is_undone or result.returncode == 0 or name.startswith("run"):
                    assert found == after
                assert left == undone
        except AssertionError as error:
            failures.append(f"killed at {number} of {total}, before {step}: {error}")
    assert not failures, "\n\n".join(failures)
    assert kills


def is_only_cut(found, before, after):
    """Access is taken from a running session first, and stays taken whatever becomes of the command."""
    wanted = {**before, "session sees": after.get("session sees", "")}
    if not after["stored"]:  # there the cut ends the session
        wanted["stored"] = {"worker": {**before["stored"]["worker"], "sessions": 0}}
        wanted["traces"] = [trace for trace in before["traces"] if trace != "a session's folder"]
    return found == wanted


def assert_partly_worked(owner, found, before, after):
    """The agent's own command was cut short: whatever it did make is the owner's, and harmless."""
    assert before.keys() <= found.keys() and ".envrc" not in str([*found]).replace(".envrc.disarmed", "")
    for path, (mode, user, group, *rest) in found.items():
        if path in before:
            assert found[path] in (before[path], after[path]), path
        else:
            assert (user, group) == (owner.name,) * 2 and "s" not in mode and "STRAY" not in str(rest), path


@pytest.mark.parametrize("options", [(), ("--bare",)], ids=["namespaces", "bare"])
@pytest.mark.parametrize("victim", ["front end", "service", "monitor", "pam_holder", "first process"])
@pytest.mark.matrix(
    "front end-bare",
    "service-namespaces",
    "monitor-bare",
    "pam_holder-namespaces",
    "first process-namespaces",
)
def test_no_process_of_an_agents_outlives_its_session(alice, client, stepped, victim, options):
    stubborn = "trap '' HUP INT TERM; (setsid sleep 600 &); touch ~/up; sleep 600"
    up = Path(client.create("default")["home"], "up")
    client.grant(world.make_project(alice), "rwx")
    with stepped(alice, "run", *options, "--", "sh", "-c", stubborn, cwd="proj") as command:
        next(step for step in command if "Signal" in step.what)
    wait_for(up.exists)
    assert len(world.agents_processes()) >= 3 and command.kill(victim)
    assert command.finish().returncode not in (0, 1)
    assert not world.agents_processes()
    client.gc()
    assert "a session's folder" not in world.traces(alice) and client.show()["sessions"] == []


@pytest.mark.parametrize("program", ["useradd", "userdel"])
def test_an_account_tool_killed_between_its_files_leaves_no_half_account(alice, client, program):
    """It replaces passwd, shadow, group and gshadow one by one, and its lock files stay behind."""
    path = Path("/usr/sbin", program)
    for number in range(1, 20):
        if program == "userdel":
            client.create("worker")
        real = path.rename(f"{path}.real")
        try:
            inject = f"-e inject=/^rename:signal=KILL:when={number}"
            path.write_text(f'#!/bin/sh\nexec strace -o /dev/null {inject} {real} "$@"\n')
            path.chmod(0o755)
            result = alice.au("create" if program == "useradd" else "destroy", "worker", check=False)
        finally:
            real.rename(path)
        if result.returncode == 0:
            break
        assert "internal error" not in result.stderr
        client.gc()
        assert (world.traces(alice), client.agents()) == ([], []), number
    assert number > 4
