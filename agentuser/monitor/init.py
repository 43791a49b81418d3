"""A session's first process, for as long as it is root: it builds the view, and becomes the agent.

Nothing is imported once it is in the session's view, and nothing is read from the service until it is the agent.
"""

import array  # noqa: F401  (socket.send_fds would import it too late)
import os
import resource
import signal
from typing import NamedTuple

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import credentials, process
from agentuser.model.owner import Mandate
from agentuser.monitor import command, view
from agentuser.protocol import wire
from agentuser.protocol.session import Built, Start
from agentuser.protocol.wire import Channel

_RESET = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


class Init(NamedTuple):
    mandate: Mandate
    start: Start
    from_pam: dict[str, str]
    syscalls: bytes

    def main(self, monitor: Channel, to_service: int, network: list[int]) -> int:
        start, holder = self.start, os.getppid()
        process.close_other_fds([monitor.fileno(), to_service, *network])
        try:
            handles = self._prepare(network)
            keep = credentials.CAP_DAC_READ_SEARCH if start.read_all else None
            credentials.become(start.agent, start.agent, keep=keep)
            process.die_with_parent()
            process.load_seccomp(self.syscalls)
            monitor.send(Built(os.getpid()), [os.pidfd_open(os.getpid()), *handles])
        except OSError as error:
            what = f"{error.filename}: " if error.filename else ""
            message = f"cannot set up the session: {what}{error.strerror}"
            monitor.tell(wire.failure(Error(message, "see `agentuser doctor`")))
            return 125
        process.close_other_fds([to_service])
        if start.bare and os.getppid() != holder:
            return 125
        return command.run(Channel.on(to_service), layout.home_of(start.user), self.from_pam)

    def _prepare(self, network: list[int]) -> list[int]:
        process.set_name("agentuser-init")
        os.setsid()
        for number in _RESET:
            signal.signal(number, signal.SIG_DFL)
        with open("/proc/self/oom_score_adj", "w") as score:
            score.write("800")  # when memory runs out, the agent goes before the owner's programs
        process.make_urgent(0)  # it takes a fork bomb along
        if self.start.bare:
            process.adopt_orphans()
            return []
        open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (open_files[1], open_files[1]))
        os.umask(0o022)
        handles = view.enter(self.mandate, self.start, network[0])
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
        return handles
