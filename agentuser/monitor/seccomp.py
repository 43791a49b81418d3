"""The system calls that ordinary work does not need, compiled once for each boot."""

import errno
import os
import socket
import termios

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import fanotify, process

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
_NOT_FOR_CHECKER = "clone connect execve execveat fork pidfd_getfd ptrace sendmmsg sendmsg vfork"
_CHECKERS_MARK_FLAGS = {fanotify.FAN_MARK_ADD, fanotify.FAN_MARK_IGNORED_MASK, fanotify.FAN_MARK_EVICTABLE}
_LAST_FAMILY, _SOCK_TYPE_MASK = 63, 0xF
_INT = 0xFFFFFFFF  # the kernel ignores the upper half of an int argument, so the filter must too


def program(nested: bool, read_all: bool, is_checker: bool = False) -> bytes:
    source = os.stat(__file__)
    path = (
        f"{layout.RUN_DIR}/seccomp-{source.st_ino}-{source.st_ctime_ns}-{nested:d}{read_all:d}{is_checker:d}"
    )
    if not os.path.exists(path):
        draft = f"{path}.{os.getpid()}"
        _compile(draft, nested, read_all, is_checker)
        os.rename(draft, path)
    with open(path, "rb") as file:
        return file.read()


def for_checker() -> bytes:
    """The session's filter and more; `open_checks.py` says why."""
    return program(False, False, is_checker=True)


def _compile(path: str, nested: bool, read_all: bool, is_checker: bool) -> None:
    try:
        import pyseccomp  # 24 ms, which only the first launch after a boot pays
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
    for request in (termios.TIOCSTI, termios.TIOCLINUX):
        refuse(errno.EPERM, "ioctl", (1, _INT, request))
    # vsock, for one, leads out of a network namespace. With the host's files in view, so do Unix sockets.
    allowed = {socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, *(() if read_all else (socket.AF_UNIX,))}
    for family in set(range(_LAST_FAMILY + 1)) - allowed:
        refuse(errno.EAFNOSUPPORT, "socket", (0, _INT, family))
    for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW) if read_all else ():
        refuse(errno.EAFNOSUPPORT, "socketpair", (1, _SOCK_TYPE_MASK, kind))
    if not nested:
        refuse(errno.EPERM, _NESTING)
        refuse(errno.ENOSYS, "clone3")
        for flag in process.NAMESPACES:
            refuse(errno.EPERM, "clone unshare", (0, flag, flag))
    if is_checker:
        refuse(errno.EPERM, _NOT_FOR_CHECKER)
        refuse(errno.EPERM, "fanotify_mark", (1, fanotify.FAN_MARK_IGNORED_MASK, 0))
        for flag in {1 << bit for bit in range(32)} - _CHECKERS_MARK_FLAGS:
            refuse(errno.EPERM, "fanotify_mark", (1, flag, flag))
    with open(path, "wb") as file:
        rules.export_bpf(file)
