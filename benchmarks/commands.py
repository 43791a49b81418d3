"""Rows about commands that change nothing."""

import functools

from benchmarks.measure import OURS, Line, expect, in_turns
from benchmarks.stage import HOST

_HOSTS = 300


def ask(stage, rounds):
    """Each command that only asks, against a whole `run -- true` of the agent that it asks about."""
    project, agent = stage.user.home / "proj", ("-a", "ask")
    commands = {  # with a word that the answer must hold
        ("list",): "ask",
        ("show", *agent): HOST,
        ("ps",): "no agent is running",
        ("log", *agent): "net.allow",
        ("why", *agent, "README.md"): "README.md",
        ("net", "list", *agent): HOST,
        ("checkpoints", *agent): "true",
    }

    def sample(words, wanted):
        done = stage.au(*words, cwd=project)
        expect(wanted in done.output, f"it printed {done.output[:200]}")
        return done.ms

    with stage.agent("ask", project, HOST):
        (launch := functools.partial(sample, ("run", *agent, "true"), ""))()
        asking = {words: functools.partial(sample, words, wanted) for words, wanted in commands.items()}
        found = in_turns(rounds or 11, {OURS: launch, **asking})
    for words in commands:
        name = " ".join(words).partition(" -a")[0]
        yield Line(f"`{name}`", "ms", found[words], "`run -- true`", found[OURS], at_most=1.0)


def apply(stage, rounds):
    """`apply --check` with 300 hosts: for an agent that has none of them, and for one that has all."""
    hosts = ", ".join(f'"host{number}.example.test"' for number in range(_HOSTS))
    files = {
        name: stage.user.write(f"{name}.toml", f"[agents.{name}]\nnet = [{hosts}]\n")
        for name in ("none", "all")
    }
    wanted = {"none": f"{_HOSTS} changes to make", "all": "nothing to change"}

    def check(name):
        done = stage.au("apply", "--check", files[name])
        expect(wanted[name] in done.output, f"it printed {done.output[-200:]}")
        return done.ms

    with stage.agent("none"), stage.agent("all"):
        applied = stage.au("apply", files["all"])
        found = in_turns(rounds or 5, {name: functools.partial(check, name) for name in files})
    for name, ms in found.items():
        yield Line(f"`apply --check`, {_HOSTS} hosts, {name} of them granted", "ms", ms, at_most=2000)
    yield Line(f"`apply`, {_HOSTS} new hosts", "ms", applied.ms)
