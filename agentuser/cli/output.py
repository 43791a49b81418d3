"""Results on stdout: JSON for programs, lines and tables for people."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TypeVar

from agentuser.api import Client
from agentuser.cli import messages
from agentuser.cli.messages import bar as bar
from agentuser.errors import printable
from agentuser.model import units

T = TypeVar("T")


def client(owner: str | None) -> Client:
    return Client(owner, on_notice=say, on_progress=bar.update)


def say(text: str, hint: str = "") -> None:
    sys.stdout.flush()
    messages.say(text, hint)


def emit(result: T, as_json: bool, for_people: Callable[[T], object]) -> None:
    bar.clear()
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        for_people(result)


def line(text: str = "") -> None:
    print(printable(text), flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], empty: str = "", indent: str = "") -> None:
    """Aligned columns that are never cut or wrapped, so that grep and awk work on them."""
    cells = [[printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows]
    if not cells:
        if empty:
            line(indent + empty)
        return
    if header:
        cells.insert(0, [title.upper() for title in header])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "  ".join(map(str.ljust, row, widths)).rstrip(), flush=True)


def more(number: int, how: str) -> None:
    if number > 0:
        line(f"  and {number:,} more ({how})")


def short(path: str) -> str:
    """Relative, if it lies in the current folder."""
    here = os.getcwd().rstrip("/")
    return "." if path == here else path.removeprefix(here + "/")


def local_time(stamp: str | None) -> str:
    if stamp is None:
        return "never"
    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def time_left(stamp: str | None) -> str:
    if stamp is None:
        return "never"
    return "in " + units.show_duration(datetime.fromisoformat(stamp).timestamp() - time.time())
