"""Run the rows, and print each line as soon as it is known."""

import argparse
import os
import platform
import subprocess
import sys
from pathlib import Path

import psutil

from benchmarks import commands, copies, memory, network, revokes, sessions, walks
from benchmarks.measure import Failed, Line
from benchmarks.stage import Stage
from support import in_private_host

ROWS = {
    "launch": sessions.launch,
    "exit": sessions.leave,
    "handback": sessions.handback,
    "throwaway": sessions.throwaway,
    "nested": sessions.nested,
    "ask": commands.ask,
    "apply": commands.apply,
    "walk": walks.walk,
    "modules": walks.modules,
    "catch-up": walks.catch_up,
    "toolchain": walks.toolchain,
    "million": walks.million,
    "copies": copies.copies,
    "steps": copies.steps,
    "copies-memory": copies.memory,
    "reflinks": copies.reflinks,
    "inside": sessions.inside,
    "beside": sessions.beside,
    "join": sessions.join,
    "tunnel": network.tunnel,
    "swap": network.swap,
    "memory": memory.memory,
    "revoke": revokes.revoke,
}


def main():
    parser = argparse.ArgumentParser(prog="scripts/bench")
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--quick", dest="rounds", action="store_const", const=3)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"there is no row '{unknown[0]}'; choose from {', '.join(ROWS)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not in_private_host():
        parser.error("this makes accounts and edits sudoers; run it with scripts/bench")

    load, broken = os.getloadavg()[0], False
    with Stage() as stage:
        print(
            "| Work | agentuser | Against | Theirs | Ratio | Target | Result |\n|---|--:|---|--:|--:|---|---|"
        )
        for name in options.rows or ROWS:
            for line in _lines(name, stage, options.rounds):
                print("|", " | ".join(line.cells()), "|", flush=True)
                broken |= isinstance(line.ours, Failed)
        print(f"\n{_machine()}; load {load:.1f} at the start.\nPeers: {', '.join(stage.versions())}.")
    return int(broken)


def _lines(name, stage, rounds):
    try:
        yield from ROWS[name](stage, rounds)
    except Failed as error:
        yield Line(name, "", error)


def _machine():
    cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.partition(": ")[2] for line in cpuinfo if "model name" in line), platform.machine())
    filesystem = subprocess.check_output(["findmnt", "-no", "FSTYPE", "-T", "/home"], text=True).split()[-1]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model}, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{filesystem}, Linux {platform.release()}, {platform.freedesktop_os_release()['PRETTY_NAME']}, "
        f"Python {platform.python_version()}"
    )


sys.exit(main())
