"""Telling the owner that a request waits. This never prompts: the agent could imitate that."""

import _thread
import os
import shutil
from contextlib import suppress

from agentuser import layout
from agentuser.client import spawn
from agentuser.errors import printable


def alert(text: str, screen: int | None) -> None:
    text = f"{printable(text)[:200]}; answer with: agentuser approve"
    if screen is not None:
        with suppress(OSError):  # OSC 9 is a notification in many terminals, and the others have the bell
            os.write(screen, f"\x1b]9;agentuser: {text}\x07\a".encode())
    program = shutil.which("notify-send", path=layout.SYSTEM_PATH)  # an agent may write to the owner's PATH
    if program:
        body = (
            text.replace("&", "&amp;").replace("<", "&lt;").replace("\\", "\\\\")
        )  # it may be read as markup
        quiet = [(os.POSIX_SPAWN_OPEN, fd, "/dev/null", os.O_RDWR, 0) for fd in range(3)]
        with suppress(OSError):
            pid = os.posix_spawn(program, [program, "--", "agentuser", body], os.environ, file_actions=quiet)
            _thread.start_new_thread(spawn.reap, (pid,))
