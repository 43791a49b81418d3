"""The fanotify groups through which a session's opens are checked, and starting the process that does it.

Whoever holds the group of opens can add a mark to it, and then read every file that anyone opens under that
mark. So no service ever gets that group. The checker has it under a uid of its own, and its seccomp filter
lets it add only marks that ask for fewer events, and pass on no descriptor.

The monitor keeps the group too. If the checker dies, opens then wait, and are not allowed.
"""

import importlib
import os
import resource
import stat
from contextlib import suppress

from agentuser.linux import credentials, descriptors, fanotify, process
from agentuser.monitor import children
from agentuser.monitor.children import Caller
from agentuser.protocol.wire import Channel


class OpenChecks:
    """Raises OSError where the kernel, or the container that we are in, has no permission events."""

    def __init__(self) -> None:
        self.opens = fanotify.group(fanotify.FAN_CLASS_CONTENT)
        try:
            # A kernel without them refuses only marks. This one has no effect.
            fanotify.mark(self.opens, fanotify.FAN_MARK_IGNORED_MASK, fanotify.FAN_OPEN_PERM, "/")
            self.renames = fanotify.group(fanotify.FAN_CLASS_NOTIF | fanotify.FAN_REPORT_FID)
        except OSError:
            os.close(self.opens)
            raise

    def mark(self, mount: int, owner: int) -> None:
        """Have each open through a detached mount checked. Other mounts of the same files never wait."""
        path, found = descriptors.link_to(mount), os.fstat(mount)
        fanotify.mark(self.opens, fanotify.FAN_MARK_MOUNT, fanotify.FAN_OPEN_PERM, path)
        if found.st_uid == owner and stat.S_ISDIR(found.st_mode):
            # These events carry no name and no descriptor. overlayfs, for one, cannot report them.
            with suppress(OSError):
                events = fanotify.FAN_MOVE_SELF | fanotify.FAN_ONDIR
                fanotify.mark(self.renames, fanotify.FAN_MARK_FILESYSTEM, events, path)


def start_checker(caller: Caller, syscalls: bytes, fds: list[int]) -> None:
    """Called by a session's first process, while that is still root and still has the host's mounts.

    In the session's PID namespace, the checker can tell the session's renames from everybody else's.
    """
    service, opens, renames = fds

    def run() -> None:
        process.set_name("agentuser-open")
        for fd in (1, 2):
            os.dup2(0, fd)
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # one for each open that waits
        uid = caller.service_uid + 1
        children.preload_unless_readable(caller, uid, uid, ())
        credentials.become(uid, uid, keep=credentials.CAP_LEASE)  # a lease shows whether a file has a writer
        process.load_seccomp(syscalls)
        importlib.import_module("agentuser.opens.main").main(Channel.on(service), opens, renames)

    process.fork(run, keep=fds)
