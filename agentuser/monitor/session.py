"""The one session that a monitor may run, and the order in which its operations may come.

The monitor forks the PAM holder, which forks the session's first process. That builds the view as root,
becomes the agent and reports back. To end the session the monitor hangs up on the holder, as its death would.
"""

import contextlib
import enum
import errno
import os
import socket
import stat

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import credentials, fanotify, process, sockets
from agentuser.monitor import cgroup, children, pam_holder
from agentuser.monitor.call import Call, require
from agentuser.monitor.children import Caller
from agentuser.monitor.mounts import MountSteps
from agentuser.monitor.network import Namespace
from agentuser.monitor.open_checks import OpenChecks
from agentuser.protocol import operations as op
from agentuser.protocol import wire
from agentuser.protocol.child import Child
from agentuser.protocol.stages import Built, Ended, SessionStart, Stage
from agentuser.protocol.wire import Channel, Done


class Phase(enum.Enum):
    """A session goes through these in order. It can skip ahead to ENDING, and never goes back."""

    NONE = "there is no session"
    PREPARED = "the session is only prepared"
    STARTING = "the session is starting"
    RUNNING = "the session is running"
    ENDING = "the session is ending"
    ENDED = "the session has ended"


_UNMAPPED = 65534  # as a user namespace shows a uid that it does not map
_STARTED = (Phase.STARTING, Phase.RUNNING, Phase.ENDING, Phase.ENDED)

# The phases in which each operation is allowed. One that is not listed here has nothing to do with a session.
ORDER: dict[type, tuple[Phase, ...]] = {
    op.PrepareSession: (Phase.NONE,),
    op.OpenChangeEvents: (Phase.PREPARED, Phase.STARTING, Phase.RUNNING),
    op.StartSession: (Phase.PREPARED,),
    op.ReachOpenChecker: (Phase.STARTING,),
    op.AwaitSession: (Phase.STARTING,),
    op.ChangeMounts: (Phase.RUNNING, Phase.ENDING),
    op.SetRedirects: _STARTED,
    op.StartGateway: _STARTED,  # after the end too, to pass on the agent's last bytes
    op.StopGateway: tuple(Phase),
    op.EndSession: tuple(Phase),
}


class MonitoredSession:
    def __init__(self, caller: Caller, service: int) -> None:
        self.phase = Phase.NONE
        self._caller = caller
        self._service = service  # its pid
        self._holder: Channel  # from PREPARED on
        self._agent = 0  # its uid
        self._cgroup = ""
        self._writers = 0  # with containers, the id map for writable folders
        self._network: Namespace | None = None  # a bare session has neither of these two
        self._mounts: MountSteps | None = None
        self._open_checks: OpenChecks | None = None
        self._to_checker: list[int] = []  # until the service has fetched them
        self._gave_change_events = False
        self._gateway: Child | None = None
        self._niceness = os.getpriority(os.PRIO_PROCESS, 0)
        self._may_have_processes = False

    def check_order(self, operation: object) -> None:
        kind = type(operation)
        require(kind not in ORDER or self.phase in ORDER[kind], f"{kind.__name__} when {self.phase.value}")

    def prepare(self, _: Call, __: op.PrepareSession) -> Done:
        self._holder = Child("agentuser-pam", lambda monitor: pam_holder.hold(self._caller, monitor)).channel
        self.phase = Phase.PREPARED
        return Done()

    def open_change_events(self, call: Call, _: op.OpenChangeEvents) -> Done:
        """The kernel lets the service mark only folders that its owner may read, and so could list anyway."""
        require(not self._gave_change_events, "a second group of change events")
        self._gave_change_events = True
        with credentials.counted_against(self._caller.service_uid):
            call.given.append(fanotify.group(fanotify.FAN_CLASS_NOTIF | fanotify.FAN_REPORT_DFID_NAME))
        return Done()

    def start(self, call: Call, asked: op.StartSession) -> op.Text:
        user = call.account(asked.agent)
        call.policy.check_session(asked.bare, asked.nested, asked.read_all, call.owner.uid)
        if asked.containers:
            call.policy.check_containers(asked.bare, asked.read_all)
        lock, folder = call.fds
        self._check_services_file(call, lock, stat.S_IFREG)
        self._check_services_file(call, folder, stat.S_IFDIR)
        engine = self._prepare_containers(asked.agent) if asked.containers else []
        if not (asked.bare or engine):
            self._network = Namespace(gateway_uid=asked.agent + 1)
        self.phase, self._agent = Phase.STARTING, asked.agent

        os.fchown(folder, -1, asked.agent)
        os.fchmod(folder, 0o2750)  # so that what the service makes there has the agent's group
        if not asked.bare:  # a bare session stays in its caller's cgroup, to which a unit's firewall is tied
            self._cgroup = cgroup.make(asked)
        services_end, inits_end = Channel.pair()
        start = SessionStart(
            asked.agent, user, asked.bare, asked.nested, asked.read_all, self._cgroup, asked.containers
        )
        network = [self._network.fd] if self._network else []
        for_checker = [] if asked.bare or asked.read_all else self._prepare_open_checks(asked.agent)
        self._holder.tell(start, [lock, inits_end.fileno(), *network, *engine[:2], *for_checker])
        inits_end.close()
        if for_checker:
            os.close(for_checker[0])

        for fd in engine[:2]:
            os.close(fd)
        call.given += [services_end.sock.detach(), *engine[2:]]
        if self._network:
            call.given += [sock.detach() for sock in self._network.sockets]
        with contextlib.suppress(OSError):  # on a full disk the session does without
            call.given.append(_private_git_folder(call, user))
        return op.Text(self._cgroup)

    def _prepare_containers(self, agent: int) -> list[int]:
        """The engine's user namespace, its end of its channel, and the service's end."""
        from agentuser.monitor import containers  # few sessions have any

        users, network, self._writers = containers.namespaces(agent)
        self._network = Namespace(_UNMAPPED, network)
        os.close(network)
        return [users, *(end.sock.detach() for end in Channel.pair())]

    def _prepare_open_checks(self, agent: int) -> list[int]:
        """The checker's end of its channel, and the two groups. Nothing where the kernel cannot check."""
        try:
            with credentials.counted_against(agent):  # root's 128 groups would soon be gone
                self._open_checks = checks = OpenChecks()
        except OSError as error:
            if error.errno == errno.EMFILE:
                hint = "end one, use another agent, or have an admin raise fs.fanotify.max_user_groups"
                raise Error("the agent has as many sessions as can have their opens checked", hint) from None
            return []
        services_end, checkers_end = Channel.pair()
        self._to_checker = [services_end.sock.detach(), os.dup(checks.renames)]
        return [checkers_end.sock.detach(), checks.opens, checks.renames]

    def reach_open_checker(self, call: Call, _: op.ReachOpenChecker) -> Done:
        call.given += self._to_checker
        self._to_checker = []
        return Done()

    def _check_services_file(self, call: Call, fd: int, kind: int) -> None:
        """It must be one that the service made in its own folder in /run."""
        found = call.inode(fd)
        is_services = found.st_uid == self._caller.service_uid and stat.S_IFMT(found.st_mode) == kind
        require(is_services and found.st_dev == os.stat(layout.OWNERS_RUN_DIR).st_dev, "a stranger's file")

    def await_view(self, call: Call, _: op.AwaitSession) -> op.Number:
        stage = self._holder.receive(Stage)
        if not isinstance(stage, Built):
            raise Error("the session ended while it was being set up", "see `agentuser doctor`")
        self.phase, self._may_have_processes = Phase.RUNNING, True
        first_process, *view = self._holder.take_fds()
        call.given.append(first_process)
        if view:
            namespace, root, hidden = view
            self._mounts = MountSteps(self._agent, namespace, root, hidden, self._open_checks, self._writers)
            call.given.append(os.dup(root))
        process.make_urgent(0)
        process.make_urgent(self._service)
        return op.Number(stage.pid)

    def change_mounts(self, call: Call, asked: op.ChangeMounts) -> op.Number:
        return op.Number(require(self._mounts, "mounts without a session's view").change(call, asked))

    def set_redirects(self, _: Call, asked: op.SetRedirects) -> Done:
        self._namespace().redirect(asked.loopback, asked.wait)
        return Done()

    def start_gateway(self, call: Call, _: op.StartGateway) -> Done:
        network, uid = self._namespace().fd, self._agent + 1
        require(self._gateway is None, "a second gateway")
        self._gateway = Child(
            "agentuser-gw", lambda service: children.gateway(self._caller, uid, service, network), [network]
        )
        services_end = self._gateway.channel.sock
        with contextlib.suppress(PermissionError):  # with this, the largest message fits at once
            services_end.setsockopt(socket.SOL_SOCKET, sockets.SO_SNDBUFFORCE, wire.MAX_REQUEST)
        call.given.append(services_end.detach())
        return Done()

    def stop_gateway(self, *_: object) -> Done:
        if self._gateway:
            self._gateway.stop()
            self._gateway.wait()
            self._gateway = None
        return Done()

    def end(self, _: object, asked: op.EndSession) -> op.Number:
        if self.phase in (Phase.PREPARED, Phase.STARTING, Phase.RUNNING):
            self.phase = Phase.ENDING
            self._holder.sock.shutdown(socket.SHUT_WR)
        if self.phase is Phase.ENDING and asked.wait:
            self._wait_for_holder()
            self.phase = Phase.ENDED
            if self._mounts:
                self._mounts.close()
                self._mounts = None
            cgroup.remove(self._cgroup)
            os.setpriority(os.PRIO_PROCESS, 0, self._niceness)
        return op.Number(int(not self._may_have_processes))

    def _wait_for_holder(self) -> None:
        """Until it says that the last process is gone, or dies. A failure that it sent before is skipped."""
        ended = wire.encode(Ended())[4:]
        while body := self._holder.receive_body():
            if body == ended:
                self._may_have_processes = False
                return

    def abandon(self) -> None:
        """The service is gone."""
        self.end(None, op.EndSession(wait=True))
        self.stop_gateway()

    def _namespace(self) -> Namespace:
        return require(self._network, "a network without a session that has one")


def _private_git_folder(call: Call, user: str) -> int:
    """Beside the agent's home: where the service keeps the agent's own copies of git's config and hooks."""
    path = layout.home_of(user) + ".git"
    os.makedirs(path, exist_ok=True)
    os.chown(path, call.owner.uid, call.owner.gid)
    return os.open(path, os.O_PATH)
