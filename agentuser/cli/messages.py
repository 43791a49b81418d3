"""What agentuser shows on stderr: messages, and a progress bar for long work."""

import os
from typing import TYPE_CHECKING

from agentuser.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress


def say(text: str, hint: str = "") -> None:
    bar.clear()
    lines = f"agentuser: {printable(text)}\n" + (f"hint: {printable(hint)}\n" if hint else "")
    if os.isatty(2):
        lines = lines.replace("\n", "\r\n")  # a session may have the terminal in raw mode
    try:
        os.write(2, lines.encode())
    except OSError:
        pass


class _Bar:
    """A progress bar on a terminal, from the first report of long work until anything is printed."""

    def __init__(self) -> None:
        self.shown: Progress | None = None

    def update(self, done: int) -> None:
        """0 says that the work is over."""
        if not done or not os.isatty(2):
            self.clear()
            return
        if self.shown is None:
            # Slow to import, and only long work on a terminal needs them.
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
