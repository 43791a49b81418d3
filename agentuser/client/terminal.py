"""The owner's terminal: its modes during a session, and alerts on it and on the desktop."""

import fcntl
import os
import shutil
import termios
from contextlib import suppress
from typing import Any

from agentuser import layout
from agentuser.client import spawn
from agentuser.errors import printable

_OFLAG, _LFLAG, _CC = 1, 3, 6
# Leave the alternate screen in place; show the cursor; turn off colours, mouse, focus and paste reports.
_RESET = b"\x1b7\x1b[?1047l\x1b8\x1b[?25h\x1b[0m\x1b[?1000;1002;1003;1004;1006;2004l\x1b[<u"


class Terminal:
    """Raw only while the agent has both the keyboard and the screen; in a pipeline it stays as it is."""

    def __init__(self, master: int, fds: tuple[int, int, int], terminals: list[bool]) -> None:
        self.master = master
        self.screen = next(fds[index] for index in (1, 2, 0) if terminals[index])
        self.keyboard = fds[0] if terminals[0] else None
        self.interactive = terminals[0] and terminals[1]
        self._saved: list[Any] | None = None
        if self.in_foreground():  # else the modes are those of the shell's line editor
            termios.tcsetattr(master, termios.TCSANOW, termios.tcgetattr(self.screen))
        modes = termios.tcgetattr(master)
        self.end_of_file: bytes = modes[_CC][termios.VEOF]
        if not self.interactive:  # the owner's terminal echoes and translates already
            modes[_OFLAG] &= ~termios.OPOST
            modes[_LFLAG] &= ~termios.ECHO
            termios.tcsetattr(master, termios.TCSANOW, modes)
        self.resize()

    @property
    def is_raw(self) -> bool:
        return self._saved is not None

    def in_foreground(self) -> bool:
        try:
            return os.tcgetpgrp(self.screen) == os.getpgrp()
        except OSError:
            return True  # not our controlling terminal, so it has no job control for us

    def resize(self) -> None:
        try:
            fcntl.ioctl(
                self.master, termios.TIOCSWINSZ, fcntl.ioctl(self.screen, termios.TIOCGWINSZ, bytes(8))
            )
        except OSError:
            pass

    def take(self) -> None:
        if self.interactive and self._saved is None and self.in_foreground():
            try:
                self._saved, modes = termios.tcgetattr(self.screen), termios.tcgetattr(self.screen)
                modes[0] &= ~(
                    termios.BRKINT
                    | termios.ICRNL
                    | termios.INLCR
                    | termios.IGNCR
                    | termios.ISTRIP
                    | termios.IXON
                )
                modes[_OFLAG] &= ~termios.OPOST
                modes[_LFLAG] &= ~(termios.ECHO | termios.ICANON | termios.IEXTEN | termios.ISIG)
                modes[_CC][termios.VMIN], modes[_CC][termios.VTIME] = 1, 0
                termios.tcsetattr(self.screen, termios.TCSADRAIN, modes)
            except termios.error:
                pass
            self.resize()

    def give_back(self, reset: bool = False) -> None:
        """Unread input is dropped: it may be the terminal's answer to a query of the agent's."""
        saved, self._saved = self._saved, None
        if saved is not None:
            try:
                if reset:
                    os.write(self.screen, _RESET)
                termios.tcsetattr(self.screen, termios.TCSAFLUSH, saved)
            except (OSError, termios.error):
                pass


def alert(text: str, screen: int | None) -> None:
    """Tell the owner that a request waits. This never prompts, since the agent could imitate a prompt."""
    text = f"{printable(text)[:200]}; answer with: agentuser approve"
    if screen is not None:
        with suppress(OSError):  # OSC 9 is a notification in many terminals, and the others have the bell
            os.write(screen, f"\x1b]9;agentuser: {text}\x07\a".encode())
    program = shutil.which("notify-send", path=layout.SYSTEM_PATH)  # an agent may write to the owner's PATH
    if program:
        # The body may be read as markup.
        body = text.replace("&", "&amp;").replace("<", "&lt;").replace("\\", "\\\\")
        quiet = [(os.POSIX_SPAWN_OPEN, fd, "/dev/null", os.O_RDWR, 0) for fd in range(3)]
        with suppress(OSError):
            pid = os.posix_spawn(program, [program, "--", "agentuser", body], os.environ, file_actions=quiet)
            spawn.reap_later(pid)
