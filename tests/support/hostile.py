"""A real monitor whose service has been taken over: the test itself holds the service's channel."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from agentuser import layout
from agentuser.api import Client
from agentuser.errors import Error
from agentuser.monitor import audit, ledger
from agentuser.protocol import operations as op
from agentuser.protocol import wire
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.wire import Channel, Done
from agentuser.store.places import Places
from support import CHECKOUT, snapshot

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


def party(host, name):
    """An owner with an agent, which has a process, a file in its home and one in the owner's folder."""
    user = host.add_user(name)
    shown = Client(owner=user.name).create("worker")
    uid, folder = shown["uid"], user.home / "tree"
    user.sh("mkdir tree; echo owners >tree/owners")
    for path in (folder / "agents", Path(shown["home"], "kept")):
        path.write_text("agents\n")
        os.chown(path, uid, uid)
    sleeper = subprocess.Popen(["sleep", "600"], user=uid, group=uid, extra_groups=[])
    service = ledger.read().owners[str(user.uid)].service
    return SimpleNamespace(user=user, agent=uid, folder=folder, process=sleeper, service=service)


@pytest.fixture(scope="module", name="parties")
def parties_fixture(installed):
    made = party(installed, "alice"), party(installed, "bob")
    yield made
    for one in made:
        Client(owner=one.user.name).destroy("worker")
        one.process.wait()


@pytest.fixture(name="mine")
def mine_fixture(parties):
    return parties[0]


@pytest.fixture(name="theirs")
def theirs_fixture(parties):
    return parties[1]


@pytest.fixture(name="monitor")
def monitor_fixture(mine):
    with contextlib.closing(Hostile(mine.user)) as hostile:
        yield hostile


@pytest.fixture(name="refused")
def refused_fixture(monitor, parties):
    """refused(operation, *fds): the monitor says no, nothing changes, and it goes on answering."""

    def world():
        files = [*(f"/etc/{name}" for name in ("passwd", "group", "shadow")), layout.LEDGER]
        files += ["/proc/self/mountinfo", *(audit.path_of(one.user.uid) for one in parties)]
        trees = [layout.AGENTS_DIR, layout.OWNERS_RUN_DIR, *(one.user.home for one in parties)]
        alive = [one.process.poll() for one in parties]
        return [Path(path).read_bytes() for path in files], [*map(snapshot, trees)], alive

    def check(operation, *fds, says="the monitor refuses"):
        before = world()
        with pytest.raises(Error, match=says):
            if isinstance(operation, bytes):
                monitor.channel.sock.sendall(len(operation).to_bytes(4) + operation)
                monitor.channel.receive(wire.Message)
            else:
                monitor.ask(operation, *fds)
        assert world() == before and not monitor.channel.fds
        assert monitor.ask(op.CountUids()).room

    return check


def session_files(monitor, owner):
    """A lock and a folder, as the service makes them."""
    folder = Path(Places(owner.user.uid).run, "hostile")
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "files").mkdir(parents=True)
    (folder / "lock").touch()
    for name in ("lock", "files"):
        os.chown(folder / name, owner.service, 0)
    return [monitor.fd(folder / name, os.O_RDONLY) for name in ("lock", "files")]


def start(monitor, mine, **flags):
    monitor.ask(op.PrepareSession())
    asked = op.StartSession(mine.agent, **{"bare": False, "nested": False, "read_all": False, **flags})
    for fd in monitor.open(asked, *session_files(monitor, mine)):
        monitor.keep(fd)
    return [monitor.keep(fd) for fd in monitor.ask_for_fds(op.AwaitSession())[1]]
