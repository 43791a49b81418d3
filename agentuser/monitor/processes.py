"""Finding and ending an agent's processes. Of /proc, only the kernel's own numbers are read."""

import os
import signal
import time
from collections.abc import Callable

from agentuser.errors import Error
from agentuser.linux import descriptors, mounts, process
from agentuser.monitor.call import Call, require
from agentuser.protocol import operations as op
from agentuser.protocol.child import Child
from agentuser.protocol.wire import Channel, Done

_PATIENCE = 20.0

Status = dict[bytes, list[bytes]]


def end(call: Call, asked: op.EndProcesses) -> op.Number:
    """Also those started outside any session, as with `sudo -u`. The uid is the agent's alone."""
    call.user_of(asked.agent)
    return op.Number(_end_all(_run_by(asked.agent)))


def end_descendants() -> None:
    """For a caller that adopts orphans: each generation becomes its children once the one before is dead."""
    own = [b"%d" % os.getpid()]
    try:
        while True:
            _end_all(lambda status: status[b"PPid"] == own)
            os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        pass


def view(call: Call, asked: op.ViewProcesses) -> Done:
    """A child builds it, since that takes a mount namespace of its own."""
    call.user_of(asked.agent)

    def build(theirs: Channel) -> None:
        names = ["stat", *map(str, _living(_run_by(asked.agent)))]
        process.unshare(process.CLONE_NEWNS)
        mounts.make_private()
        mounts.mount("proc", "/proc", mounts.NO_SUID, "hidepid=0")
        mounts.mount("tmpfs", "/run", mounts.NO_SUID, "mode=755")
        for name in names:
            try:
                mounts.place(mounts.clone_path(f"/proc/{name}", mounts.READ_ONLY), f"/run/{name}")
            except FileNotFoundError:
                pass
        theirs.send(Done(), [mounts.clone_path("/run", mounts.READ_ONLY, recursive=True)])

    child = Child("agentuser-proc", build)
    is_built = child.channel.receive(Done)
    child.wait()
    if not is_built:
        raise Error("this host's /proc hides the agent's processes", "mount it without hidepid")
    call.given += child.channel.take_fds()
    return Done()


def open_memory_map(call: Call, _: op.OpenMemoryMap) -> Done:
    """The kernel checks who may read it at the open, and ties it to the program that runs then."""
    folder = call.fds[0]
    require(descriptors.filesystem(folder) == descriptors.PROC_SUPER_MAGIC, "a folder outside /proc")
    call.user_of(os.fstat(folder).st_uid)
    call.given.append(os.open("smaps_rollup", os.O_RDONLY, dir_fd=folder))
    return Done()


def _run_by(uid: int) -> Callable[[Status], bool]:
    return lambda status: b"%d" % uid in status[b"Uid"][:3]


def _matches(pid: int, wanted: Callable[[Status], bool]) -> bool:
    try:
        with open(f"/proc/{pid}/status", "rb") as lines:  # the kernel escapes line breaks in the name
            status = {key: rest.split() for key, _, rest in (line.partition(b":") for line in lines)}
    except (FileNotFoundError, ProcessLookupError):
        return False
    # A main thread that has ended shows as a zombie, while the others run on.
    return wanted(status) and (status[b"State"][0] != b"Z" or status[b"Threads"] != [b"1"])


def _living(wanted: Callable[[Status], bool]) -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit() and _matches(int(name), wanted)]


def _end_all(wanted: Callable[[Status], bool]) -> int:
    ended, deadline = set(), time.monotonic() + _PATIENCE
    while victims := _living(wanted):
        if time.monotonic() > deadline:
            hint = "it may be stuck on a dead mount; then run `agentuser gc`"
            raise Error(f"process {victims[0]} does not end", hint)
        for pid in victims:
            try:
                handle = os.pidfd_open(pid)
                try:
                    if _matches(pid, wanted):  # the pid was not reused before the handle was taken
                        signal.pidfd_send_signal(handle, signal.SIGKILL)
                        ended.add(pid)
                finally:
                    os.close(handle)
            except ProcessLookupError:
                pass
        time.sleep(0.005)
    return len(ended)
