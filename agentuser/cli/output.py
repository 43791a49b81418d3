"""Results on stdout: JSON for programs, lines and tables for people."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, TypeVar

from agentuser.api import Client
from agentuser.cli import messages
from agentuser.errors import printable
from agentuser.model import units

if TYPE_CHECKING:
    from rich.progress import Progress

T = TypeVar("T")


class _Bar:
    """A progress bar on a terminal, from the first report of a long walk until anything is printed."""

    def __init__(self) -> None:
        self.shown: Progress | None = None

    def update(self, done: int) -> None:
        if not sys.stderr.isatty():
            return
        if self.shown is None:
            # Slow to import, and only a long walk on a terminal needs them.
            from rich.console import Console
            from rich.progress import BarColumn, Progress

            columns = (BarColumn(), "{task.completed:,} files")
            self.shown = Progress(*columns, console=Console(stderr=True), transient=True)
            self.shown.add_task("", total=None)
            self.shown.start()
        self.shown.update(self.shown.task_ids[0], completed=done)

    def clear(self) -> None:
        if self.shown is not None:
            self.shown.stop()
            self.shown = None


bar = _Bar()


def client(owner: str | None) -> Client:
    return Client(owner, on_notice=say, on_progress=bar.update)


def say(text: str, hint: str = "") -> None:
    bar.clear()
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


def local_time(stamp: str | None) -> str:
    if stamp is None:
        return "never"
    return datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S")


def time_left(stamp: str | None) -> str:
    if stamp is None:
        return "never"
    return "in " + units.show_duration(datetime.fromisoformat(stamp).timestamp() - time.time())
