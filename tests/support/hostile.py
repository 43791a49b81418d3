"""A real monitor whose service has been taken over: the test itself holds the service's channel."""

import os
import socket
import subprocess
import sys

from agentuser.protocol.monitor import Monitor
from agentuser.protocol.wire import Channel, Done
from support import CHECKOUT

_BOOT = """
import sys, types
from agentuser.protocol.wire import Done

def take_over(mandate, front, monitor):
    front.send(Done(), [monitor.fileno()])
    monitor.close()
    front.receive_body()

sys.modules["agentuser.service.main"] = types.SimpleNamespace(main=take_over)
from agentuser.monitor.main import main
main()
"""


class Hostile(Monitor):
    def __init__(self, owner):
        self._front, theirs = Channel.pair()
        with theirs.sock:
            self.process = subprocess.Popen(
                [sys.executable, "-B", "-c", _BOOT],
                stdin=theirs.sock,
                cwd=CHECKOUT,
                env={"AGENTUSER_OWNER": owner.name},
            )
        assert self._front.receive(Done)
        super().__init__(Channel(socket.socket(fileno=self._front.take_fds()[0])))
        self._opened = []

    def fd(self, path, flags=os.O_PATH | os.O_NOFOLLOW, **options):
        """Any file at all, since the test is root. A real service could open fewer."""
        return self.keep(os.open(path, flags, **options))

    def keep(self, fd):
        self._opened.append(fd)
        return fd

    def close(self):
        for fd in self._opened:
            os.close(fd)
        self.channel.close()
        self._front.close()
        assert self.process.wait(60) == 0
