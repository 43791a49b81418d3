"""Running a command one step at a time, so that a test can act between any two.

The product has no hook for this. `step_hook` is put into the private host's installed copy instead.
"""

import contextlib
import os
import py_compile
import select
import shutil
import signal
import socket
import struct
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from agentuser import layout
from support import step_hook, wait_for
from support.step_hook import role_named


class Step(NamedTuple):
    pid: int
    role: str  # see `role_named`
    kind: str
    what: str


@contextlib.contextmanager
def hook_installed():
    site = next(Path(layout.INSTALL).glob("lib/*/site-packages"))
    module, loader = site / "step_hook.py", site / "step_hook.pth"
    shutil.copy(step_hook.__file__, module)
    compiled = Path(py_compile.compile(module))
    loader.write_text("import step_hook\n")
    try:
        yield
    finally:
        for path in (loader, module, compiled):
            path.unlink()


class Stepped:
    """Iterate over it: each step waits until the next is asked for. After the block, all run freely."""

    def __init__(self, user, *args, **options):
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(step_hook.SOCKET)
        os.chmod(step_hook.SOCKET, 0o777)
        self._listener.listen(16)
        self._waiting = None
        self._pids = {}
        self._deadline = float("inf")
        self.process = user.start(*args, **{"stdin": subprocess.DEVNULL, **options})
        self._front_end = psutil.Process(self.process.pid)
        self._seen = {self._front_end}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.unlink(step_hook.SOCKET)
        self._listener.close()
        if self._waiting:
            self._waiting.close()

    def __iter__(self):
        while self._living() and time.monotonic() < self._deadline:
            if select.select([self._listener], [], [], 0.02)[0]:
                self._waiting = self._listener.accept()[0]
                if said := self._waiting.recv(300):
                    credentials = self._waiting.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
                    step = Step(struct.unpack("iII", credentials)[0], *os.fsdecode(said).split(" ", 2))
                    self._pids[step.role] = step.pid
                    with contextlib.suppress(psutil.NoSuchProcess):
                        self._seen.add(psutil.Process(step.pid))
                    yield step
                self._waiting.close()

    def steps_of(self, role):
        """Those of one role, until it has been idle for a second. All other processes run freely."""
        self._deadline = time.monotonic() + 60
        for step in self:
            if step.role == role:
                yield step
                self._deadline = time.monotonic() + 1
            else:
                self.release()

    def release(self):
        """Let the process that waits now run on without reporting."""
        with contextlib.suppress(BrokenPipeError):
            self._waiting.send(b"!")

    def processes(self):
        """The command's living processes, the agent's too."""
        for process in self._living():
            with contextlib.suppress(psutil.NoSuchProcess):
                self._seen.update(process.children(recursive=True))
        return self._living()

    def find(self, role):
        return [process for process in self.processes() if _role(process) == role]

    def kill(self, victim):
        """SIGKILL a role, or "everything". False if no such process is there at this step."""
        found = self.processes()
        if victim == "front end":
            found = [process for process in found if process == self._front_end]
        elif victim in self._pids:
            found = [process for process in found if process.pid == self._pids[victim]]
        elif victim != "everything":
            found = self.find(victim)
        # All are stopped first, so that none sees another die.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        return bool(found)

    def finish(self):
        """Wait until the last of its processes is gone."""
        if self.process.stdin:
            self.process.stdin.close()
            self.process.stdin = None
        wait_for(lambda: not self.processes())
        output = self.process.communicate()
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, *output)

    def _living(self):
        return [process for process in self._seen if _is_alive(process)]


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _role(process):
    try:
        return role_named(psutil.Process(process.pid).name())
    except psutil.NoSuchProcess:
        return None
