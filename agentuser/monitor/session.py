"""The one session that a monitor may run, and the order in which its operations may come."""

import contextlib
import os
import signal
import socket
import stat

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import process, sockets
from agentuser.monitor import cgroup, children, pam_holder
from agentuser.monitor.call import Call, require
from agentuser.monitor.children import Caller
from agentuser.monitor.mounts import MountSteps
from agentuser.monitor.network import Namespace
from agentuser.protocol import operations as op
from agentuser.protocol import wire
from agentuser.protocol.stages import Built, Ended, SessionStart, Stage
from agentuser.protocol.wire import Channel, Done


class Session:
    def __init__(self, caller: Caller, service: int) -> None:
        self._caller, self._service = caller, service
        self._holder: Channel | None = None
        self._agent = self._gateway = 0  # a uid, and a pid
        self._cgroup = ""
        self._network: Namespace | None = None
        self._mounts: MountSteps | None = None
        self._niceness = os.getpriority(os.PRIO_PROCESS, 0)
        self._built = self._ending = self._ended = False

    @property
    def is_running(self) -> bool:
        return self._built and not self._ending

    def prepare(self, _: Call, __: op.PrepareSession) -> Done:
        require(self._holder is None, "a second session")
        self._holder, theirs = Channel.pair()
        process.fork(lambda: pam_holder.hold(self._caller, theirs), keep=[theirs.fileno()])
        theirs.close()
        return Done()

    def start(self, call: Call, asked: op.StartSession) -> op.Text:
        holder = require(self._holder, "a session that was not prepared")
        require(not (self._agent or self._ending), "a second session")
        user, (lock, folder) = call.account(asked.agent), call.fds
        call.policy.check_session(asked.bare, asked.nested, asked.read_all, call.owner.uid)
        run_device = os.stat(layout.OWNERS_RUN_DIR).st_dev
        for fd, is_kind in ((lock, stat.S_ISREG), (folder, stat.S_ISDIR)):
            found = call.inode(fd)
            is_services = found.st_uid == self._caller.service_uid and is_kind(found.st_mode)
            require(is_services and found.st_dev == run_device, "a stranger's file")
        self._network = None if asked.bare else Namespace(asked.agent + 1)
        self._agent = asked.agent
        os.fchown(folder, -1, asked.agent)
        os.fchmod(folder, 0o2750)  # so that what the service makes there has the agent's group
        ours, theirs = Channel.pair()
        self._cgroup = "" if asked.bare else cgroup.make(asked)  # a bare one must keep a unit's firewall too
        start = SessionStart(asked.agent, user, asked.bare, asked.nested, asked.read_all, self._cgroup)
        holder.tell(start, [lock, theirs.fileno(), *([self._network.fd] if self._network else [])])
        theirs.close()
        call.given += [one.detach() for one in (ours.sock, *(self._network.sockets if self._network else ()))]
        with contextlib.suppress(OSError):  # on a full disk the session does without
            os.makedirs(private := layout.home_of(user) + ".git", exist_ok=True)
            os.chown(private, call.owner.uid, call.owner.gid)
            call.given.append(os.open(private, os.O_PATH))
        return op.Text(self._cgroup)

    def await_view(self, call: Call, _: op.AwaitSession) -> op.Number:
        require(self._agent and not (self._built or self._ending), "a session that is not starting")
        stage = (holder := require(self._holder, "a session that was not prepared")).receive(Stage)
        if not isinstance(stage, Built):
            raise Error("the session ended while it was being set up", "see `agentuser doctor`")
        first, *view = holder.take_fds()
        self._built, self._mounts = True, MountSteps(self._agent, *view) if view else None
        call.given += [first, *map(os.dup, view[1:2])]
        for pid in (0, self._service):
            process.make_urgent(pid)
        return op.Number(stage.pid)

    def change_mounts(self, call: Call, asked: op.ChangeMounts) -> op.Number:
        return op.Number(require(self._mounts, "mounts without a session's view").change(call, asked))

    def set_redirects(self, _: Call, asked: op.SetRedirects) -> Done:
        self._namespace().redirect(asked.loopback, asked.wait)
        return Done()

    def start_gateway(self, call: Call, _: op.StartGateway) -> Done:
        network, uid = self._namespace().fd, self._agent + 1
        require(not self._gateway, "a second gateway")
        ours, theirs = Channel.pair()
        try:  # so that two large messages can cross without either side waiting for the other
            ours.sock.setsockopt(socket.SOL_SOCKET, sockets.SO_SNDBUFFORCE, wire.MAX_REQUEST)
        except PermissionError:
            pass
        self._gateway = process.fork(lambda: children.gateway(self._caller, uid, theirs, network))
        theirs.close()
        call.given.append(ours.sock.detach())
        return Done()

    def stop_gateway(self, *_: object) -> Done:
        if self._gateway:
            os.kill(self._gateway, signal.SIGKILL)  # ours until it is reaped, so the pid cannot be another's
            os.waitpid(self._gateway, 0)
            self._gateway = 0
        return Done()

    def end(self, _: object, asked: op.EndSession) -> op.Number:
        """Without its monitor, the PAM holder ends the session."""
        if self._holder and not self._ending:
            self._ending = True
            self._holder.sock.shutdown(socket.SHUT_WR)
        while self._holder and asked.wait and not self._ended and (body := self._holder.receive_body()):
            self._ended = body == wire.encode(Ended())[4:]
        if asked.wait:
            if self._mounts:
                self._mounts.close()
            self._mounts = None
            cgroup.remove(self._cgroup)
            os.setpriority(os.PRIO_PROCESS, 0, self._niceness)
        return op.Number(int(self._ended or not self._built))

    def abandon(self) -> None:
        """The service is gone."""
        self.end(None, op.EndSession(wait=True))
        self.stop_gateway()

    def _namespace(self) -> Namespace:
        return require(self._network, "a network without a session that has one")
