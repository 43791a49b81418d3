"""The service's hold on a session that the monitor runs."""

import fcntl
import os
import socket
import stat

from agentuser.context import Context
from agentuser.linux.fsuid import AsService
from agentuser.model.records import SessionRecord
from agentuser.protocol.operations import AwaitSession, EndSession, StartSession
from agentuser.protocol.requests import Run
from agentuser.protocol.session import Answer, HomeHas
from agentuser.protocol.wire import Channel
from agentuser.running import control
from agentuser.running.mounts import Mounts


class SessionHandle:
    """Made early, so that PAM and the view are set up on one core while grants are walked on another."""

    def __init__(
        self, ctx: Context, record: SessionRecord, request: Run, limits: tuple[int, int, int]
    ) -> None:
        self._monitor = ctx.monitor
        self._folder = folder = ctx.places.session(record.id)
        self.listener = socket.socket(socket.AF_UNIX)
        self.pid, self.pidfd = 0, -1  # of the first process
        self.mounts: Mounts | None = None  # a bare session has none
        self.confirmed: bool | None = None  # once it has ended: whether its last process was seen to go
        control.clear_session(ctx, record.id)
        with AsService():
            os.mkdir(folder, 0o711)
            os.mkdir(f"{folder}/files", 0o700)
            self._lock = os.open(f"{folder}/lock", os.O_RDWR | os.O_CREAT, 0o600)
            files = os.open(f"{folder}/files", os.O_RDONLY)
        flags = request.bare, request.nested, request.read_all
        start = StartSession(record.agent, *flags, *limits, request.containers)
        cgroup, (init, *sockets) = ctx.monitor.ask_for_fds(start, self._lock, files)
        self.cgroup = cgroup.value  # its path, where the kernel holds the limits
        os.close(files)
        self.init = Channel.on(init)
        self.engine = sockets.pop(0) if request.containers else None
        # For the agent's own copies of git's config and hooks; -1 on a full disk.
        self.private = sockets.pop() if sockets and stat.S_ISDIR(os.fstat(sockets[-1]).st_mode) else -1
        self.sockets = [socket.socket(fileno=fd) for fd in sockets]

    def announce(self, agent: str) -> None:
        """From now on it counts as running. The PAM holder has the lock too, until its last process ends."""
        with AsService():
            self.listener.bind(f"{self._folder}/control")
            os.chmod(f"{self._folder}/control", 0o600)
            self.listener.listen(64)
            with open(f"{self._folder}/agent", "w") as file:
                file.write(agent)
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    def home_has(self, path: str) -> bool:
        """Ask init, since only the agent can enter its home. If init has failed, `await_view` says why."""
        self.init.tell(HomeHas(path))
        return self.init.receive(Answer) == Answer(True)

    def await_view(self) -> None:
        pid, (self.pidfd, *root) = self._monitor.ask_for_fds(AwaitSession())
        self.pid, self.mounts = pid.value, Mounts(self._monitor, root[0]) if root else None

    def kill(self) -> None:
        self._monitor.ask(EndSession(wait=False))

    def finish(self) -> None:
        """Wait until the session has no process left."""
        if self.confirmed is None:
            self.confirmed = False
            self.listener.close()
            self.init.close()
            if self.mounts:
                os.close(self.mounts.root)
            self.confirmed = bool(self._monitor.ask(EndSession(wait=True)).value)

    def release(self) -> None:
        if self.confirmed:
            # Closing is not enough: a child that was forked just now still has a copy of the descriptor.
            fcntl.flock(self._lock, fcntl.LOCK_UN)
        os.close(self._lock)
