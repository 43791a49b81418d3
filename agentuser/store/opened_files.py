"""Each agent's record of the granted files that it has opened since its last reset.

It is a file of paths, each ended by NUL, to which the open checkers of the agent's sessions append. An empty
file beside it stands for each reason why the record is not complete.
"""

import os
from contextlib import suppress
from typing import Literal, get_args

from agentuser.linux.fsuid import AsService
from agentuser.store.places import Places

# A session whose opens were not all checked; one from before there was a record; no room for more.
Gap = Literal["unchecked", "earlier", "full"]


def open_to_append(places: Places, agent: int) -> int:
    with AsService():
        return os.open(places.opened_files(agent), os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)


def exists(places: Places, agent: int) -> bool:
    with AsService():
        return os.path.exists(places.opened_files(agent))


def note_gap(places: Places, agent: int, gap: Gap) -> None:
    with AsService():
        os.close(os.open(f"{places.opened_files(agent)}.{gap}", os.O_WRONLY | os.O_CREAT, 0o600))


def read(places: Places, agent: int) -> tuple[list[str], list[Gap]]:
    path, paths = places.opened_files(agent), list[bytes]()
    with AsService():
        with suppress(FileNotFoundError), open(path, "rb") as file:
            paths = file.read().split(b"\0")[:-1]
        gaps = [gap for gap in get_args(Gap) if os.path.exists(f"{path}.{gap}")]
    return sorted(map(os.fsdecode, set(paths))), gaps


def forget(places: Places, agent: int) -> None:
    with AsService():
        for suffix in ("", *(f".{gap}" for gap in get_args(Gap))):
            with suppress(FileNotFoundError):
                os.unlink(places.opened_files(agent) + suffix)
