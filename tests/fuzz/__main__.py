"""Run one target under atheris: TARGET CORPUS [libFuzzer's options]. See scripts/fuzz."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["agentuser"]):
    from fuzz.targets import TARGETS

target, seeds = TARGETS[sys.argv.pop(1)]
for number, seed in enumerate(seeds):
    Path(sys.argv[1], f"seed-{number}").write_bytes(seed)
atheris.Setup(sys.argv, target)
atheris.Fuzz()
