"""The system calls that ordinary work does not need, compiled once for each boot."""

import errno
import os

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import process

_DENIED = """
    acct add_key bpf delete_module fanotify_init finit_module init_module ioperm iopl kexec_file_load
    kexec_load keyctl lookup_dcookie modify_ldt open_by_handle_at perf_event_open quotactl quotactl_fd reboot
    request_key swapoff swapon syslog uselib userfaultfd vhangup
"""
_NESTING = (
    "chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree pivot_root setns umount2"
)
# Callers fall back to older calls on ENOSYS. No filter can see the arguments of these.
_ABSENT = "io_uring_enter io_uring_register io_uring_setup"
_NAMESPACES = (
    process.NEW_USER,
    process.NEW_MOUNT,
    process.NEW_PID,
    process.NEW_NET,
    process.NEW_IPC,
    process.NEW_UTS,
    process.NEW_CGROUP,
)
_TYPING_IOCTLS = (0x5412, 0x541C)  # TIOCSTI, TIOCLINUX
_UNIX, _INET, _INET6, _NETLINK, _LAST_FAMILY = 1, 2, 10, 16, 63
_DATAGRAM_TYPES = (2, 3)
_INT = 0xFFFFFFFF  # the kernel ignores the upper half of an int argument, so the filter must too


def program(nested: bool, read_all: bool) -> bytes:
    source = os.stat(__file__)
    path = f"{layout.RUN_DIR}/seccomp-{source.st_ino}-{source.st_ctime_ns}-{nested:d}{read_all:d}"
    if not os.path.exists(path):
        draft = f"{path}.{os.getpid()}"
        _compile(draft, nested, read_all)
        os.rename(draft, path)
    with open(path, "rb") as file:
        return file.read()


def _compile(path: str, nested: bool, read_all: bool) -> None:
    try:
        import pyseccomp
    except (ImportError, OSError, RuntimeError):
        raise Error("libseccomp is missing", "install libseccomp2 (libseccomp on Fedora)") from None

    # Calls of any other architecture, such as 32-bit x86, kill the process.
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.set_attr(pyseccomp.Attr.ACT_BADARCH, pyseccomp.KILL_PROCESS)

    def refuse(code: int, calls: str, *conditions: tuple[int, int, int]) -> None:
        arguments = [
            pyseccomp.Arg(index, pyseccomp.MASKED_EQ, mask, value) for index, mask, value in conditions
        ]
        for call in calls.split():
            if pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call) >= 0:
                rules.add_rule(pyseccomp.ERRNO(code), call, *arguments)

    refuse(errno.EPERM, _DENIED)
    refuse(errno.ENOSYS, _ABSENT)
    for request in _TYPING_IOCTLS:
        refuse(errno.EPERM, "ioctl", (1, _INT, request))
    # vsock, for one, leads out of a network namespace. With the host's files in view, so do Unix sockets.
    for family in set(range(_LAST_FAMILY + 1)) - {_INET, _INET6, _NETLINK, *(() if read_all else (_UNIX,))}:
        refuse(errno.EAFNOSUPPORT, "socket", (0, _INT, family))
    for kind in _DATAGRAM_TYPES if read_all else ():
        refuse(errno.EAFNOSUPPORT, "socketpair", (1, 0xF, kind))
    if not nested:
        refuse(errno.EPERM, _NESTING)
        refuse(errno.ENOSYS, "clone3")
        for flag in _NAMESPACES:
            refuse(errno.EPERM, "clone unshare", (0, flag, flag))
    with open(path, "wb") as file:
        rules.export_bpf(file)
