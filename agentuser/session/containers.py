"""The supervisor's side of `run --containers`: the Docker socket, and ending what the engine would outlast.

The engine works on a copy of the session's mounts, which no later cover reaches. A container's users are
not the agent, so no ACL entry of the agent's keeps them from a file that is open to all. So once the engine
has its copy, the session ends when something new is closed, as it does at any revoke.
"""

import os
import shutil
import socket
import stat
import sys
from contextlib import suppress

from agentuser import layout
from agentuser.errors import Error
from agentuser.git import stand_ins
from agentuser.grants import granting
from agentuser.grants.checks import Target
from agentuser.linux import descriptors, inodes
from agentuser.linux.opening import read_small
from agentuser.model import names
from agentuser.model.view import COVER, Mount, serving
from agentuser.protocol.engine import StartEngine
from agentuser.protocol.operations import Step
from agentuser.protocol.session import KILLED
from agentuser.protocol.wire import Channel
from agentuser.quoting import quote
from agentuser.running.live import LiveSession
from agentuser.session.handle import SessionHandle
from agentuser.session.live_mounts import LiveMounts
from agentuser.session.moved_covers import CoveredFiles, closed_by_mode
from agentuser.store import grants
from agentuser.tree import classify

# Each program, and the package that has it on Debian and Ubuntu.
_PACKAGES = {
    "dockerd": "docker.io",
    "containerd": "containerd",
    "crun": "crun",
    "iptables": "iptables",
    "mount": "mount",
}
_SOCKET, _FOLDER = "docker.sock", "engine"
_LOOK_EVERY = 0.25  # seconds
_WARNING = (
    "containers can read a secret that you add or save anew until agentuser has noticed it, "
    "which then ends the session"
)


def missing_programs() -> Error | None:
    if not (missing := [name for name in _PACKAGES if not shutil.which(name, path=layout.SYSTEM_PATH)]):
        return None
    packages = " ".join(_PACKAGES[name] for name in missing)
    return Error(
        f"containers need {', '.join(missing)}, which this host lacks", f"sudo apt install {packages}"
    )


class EngineLink:
    def __init__(
        self, session: LiveSession, view: LiveMounts, handle: SessionHandle, max_tasks: int, cores: list[int]
    ) -> None:
        assert handle.engine is not None
        self._session, self._view, self._handle = session, view, handle
        self._channel, self._limits = Channel.on(handle.engine), (max_tasks, cores)
        self._copied: dict[str, Mount] = {}  # the mounts that the engine has
        self._is_copying = False
        self._real_configs: set[str] = set()  # git configs that containers see in place of a stand-in
        self._files: CoveredFiles | None = None
        files, shim = session.files, read_small(f"{os.path.dirname(__file__)}/oci_shim.py") or b""
        files.make_folder(_FOLDER)
        files.write(f"{_FOLDER}/start", read_small(f"{layout.DATA_DIR}/engine.sh") or b"")
        python = os.fsencode(os.path.realpath(sys.executable))
        files.stand_in(f"{_FOLDER}/runc", b"#!" + python + b" -IS\n" + shim, executable=True, mtime=0)
        self._listener = files.listen(_SOCKET)
        session.environment["DOCKER_HOST"] = f"unix://{files.inside}/{_SOCKET}"
        session.ctx.notice(_WARNING, "add secrets between sessions")
        session.loop.watch(self._listener.fileno(), self._hear_first_use)

    def refresh(self) -> None:
        """A revoke ends the session as it ends a nested one."""

    def close(self) -> None:
        self._listener.close()
        self._channel.close()
        if self._files:
            for old, new in self._files.moved().items():
                self._deny(old, new)
            self._files.close()

    def _deny(self, old: str, new: str) -> None:
        """Without the agent's lock, whose holder may be waiting for this session. Handback walks there."""
        ctx, agent = self._session.ctx, self._session.agent
        grants.add(
            ctx.store, granting.draft(ctx, agent.uid, Target(new, "", False), 0)._replace(state="live")
        )
        ctx.record_if_able(agent.name, "deny", {"path": new, "reason": f"it was moved from {old}"})
        ctx.notice(
            f"{old} has moved to {new}, which is now closed in its place",
            f"to open it: agentuser revoke{names.agent_option(agent.name)} {quote(new)}",
        )

    def _hear_first_use(self) -> None:
        self._session.loop.unwatch(self._listener.fileno())
        self._view.when_done(self._start_engine)

    def _start_engine(self) -> None:
        """Between two changes of the mounts, so that the copy has every cover."""
        if self._session.ending or not (mounts := self._handle.mounts):
            return
        try:
            self._files = CoveredFiles(self._view.plan)
        except OSError as error:
            return self._session.end(KILLED, f"its closed files cannot be kept from containers: {error}")
        self._look()
        mounts.before_cover, mounts.before_step = self._before_cover, self._before_step
        self._copied, self._is_copying = self._view.plan.mounts, True
        self._channel.tell(self._order(), [self._listener.fileno()])
        self._listener.close()
        self._session.loop.watch(self._channel.fileno(), self._hear_copied)

    def _order(self) -> StartEngine:
        session = self._session
        here = f"{session.files.inside}/{_FOLDER}"
        environment = {name: value for name, value in session.environment.items() if name == "SSL_CERT_FILE"}
        environment |= {
            "PATH": layout.SYSTEM_PATH,
            "HOME": session.agent.home,
            "DATA": f"{session.agent.home}/.local/share/docker",
            "HERE": here,
            "OWN_ADDRESS": layout.OWN_ADDRESS,
            "RESOLVER": layout.RESOLVER,
            "GATEWAY": f"127.0.0.1:{layout.GATEWAY_PORT}",
        }
        return StartEngine(f"{here}/start", environment, *self._limits)

    def _hear_copied(self) -> None:
        """Or that it has died."""
        self._session.loop.unwatch(self._channel.fileno())
        self._is_copying = False

    def _look(self) -> None:
        self._session.loop.call_in(_LOOK_EVERY, self._look)
        self._look_for_moves()
        for path in self._real_configs:
            self._check_config(path)

    def _check_config(self, path: str) -> None:
        """The owner's `git config` replaces the file. That matters only if it holds a password."""
        if classify.holds_credential(read_small(path) or b""):
            self._session.end(KILLED, f"its containers could have read {path}, which holds a credential")

    def _look_for_moves(self) -> bool:
        if moved := self._files.moved() if self._files else {}:
            self._session.end(KILLED, f"{min(moved)} is closed, and was moved while it had containers")
        return bool(moved)

    def _before_step(self, step: Step) -> None:
        """No cover comes off a file that has moved, and none while the engine is copying the mounts."""
        if step not in ("park", "unmount", "detach"):
            return
        if self._look_for_moves():
            raise Error("a closed file was moved")
        if self._is_copying:
            with suppress(OSError):
                self._channel.sock.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
                return
            raise Error("its mounts changed just as its container engine was starting", "start it again")

    def _before_cover(self, place: int) -> None:
        """A cover goes from every namespace when the owner replaces its file, so the inode counts too.

        Hooks are covered only to be replaced by the agent's own, and connecting to a socket takes `w`.
        """
        path = os.readlink(descriptors.link_to(place))
        has = serving(self._copied, path)
        if has is None or (
            has.kind == COVER and (has.path != path or has.identity == inodes.identity(place))
        ):
            return
        plan, mode = self._view.plan, os.fstat(place).st_mode
        stand_in = plan.mounts[path].stand_in if path in plan.mounts else ""
        is_harmless = stand_in.startswith(stand_ins.PRIVATE) or (stat.S_ISSOCK(mode) and not mode & 0o022)
        if stand_in.startswith(stand_ins.LINK):
            self._real_configs.add(path)
            self._check_config(path)
        elif not (is_harmless or path in closed_by_mode(plan)):
            self._session.end(
                KILLED, f"its containers could have read {path}, which is closed or was replaced"
            )
