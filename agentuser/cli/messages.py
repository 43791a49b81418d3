"""What agentuser says on stderr."""

import os

from agentuser.cli.bar import bar
from agentuser.errors import printable


def say(text: str, hint: str = "") -> None:
    bar.clear()
    lines = f"agentuser: {printable(text)}\n" + (f"hint: {printable(hint)}\n" if hint else "")
    if os.isatty(2):
        lines = lines.replace("\n", "\r\n")  # a session may have the terminal in raw mode
    try:
        os.write(2, lines.encode())
    except OSError:
        pass
