"""The system calls that ordinary work does not need, compiled once for each boot."""

import errno
import os
import socket
import termios

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import fanotify, process

_DENIED = """
    acct bpf delete_module fanotify_init finit_module init_module ioperm iopl kexec_file_load
    kexec_load lookup_dcookie modify_ldt open_by_handle_at perf_event_open quotactl quotactl_fd reboot
    swapoff swapon syslog uselib userfaultfd vhangup
"""
_KEYRINGS = "add_key keyctl request_key"
_NESTING = """
    chroot fsconfig fsmount fsopen fspick mount mount_setattr move_mount open_tree open_tree_attr pivot_root
    setns umount2
"""
# Callers fall back to older calls on ENOSYS. No filter can see the arguments of these.
_ABSENT = "io_uring_enter io_uring_register io_uring_setup"
_NOT_FOR_CHECKER = "clone connect execve execveat fork pidfd_getfd ptrace sendmmsg sendmsg vfork"
_CHECKERS_MARK_FLAGS = {fanotify.FAN_MARK_ADD, fanotify.FAN_MARK_IGNORED_MASK, fanotify.FAN_MARK_EVICTABLE}
# An older libseccomp knows these by no name. From 424 on, a call has the same number on every architecture.
_NUMBERS = {
    "io_uring_setup": 425,
    "io_uring_enter": 426,
    "io_uring_register": 427,
    "open_tree": 428,
    "move_mount": 429,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "fspick": 433,
    "clone3": 435,
    "pidfd_getfd": 438,
    "mount_setattr": 442,
    "quotactl_fd": 443,
    "open_tree_attr": 467,
}
_LAST_KNOWN = 467  # nobody has looked at what later calls can do, so they get ENOSYS, as on an older kernel
_LAST_FAMILY, _SOCK_TYPE_MASK = 63, 0xF
_INT = 0xFFFFFFFF  # the kernel ignores the upper half of an int argument, so the filter must too


def program(nested: bool, read_all: bool, is_checker: bool = False, is_engine: bool = False) -> bytes:
    source = os.stat(__file__)
    kind = f"{nested:d}{read_all:d}{is_checker:d}{is_engine:d}"
    path = f"{layout.RUN_DIR}/seccomp-{source.st_ino}-{source.st_ctime_ns}-{kind}"
    if not os.path.exists(path):
        draft = f"{path}.{os.getpid()}"
        _compile(draft, nested, read_all, is_checker, is_engine)
        os.rename(draft, path)
    with open(path, "rb") as file:
        return file.read()


def for_checker() -> bytes:
    """The session's filter and more; `open_checks.py` says why."""
    return program(False, False, is_checker=True)


def _compile(path: str, nested: bool, read_all: bool, is_checker: bool, is_engine: bool) -> None:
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
            number = _NUMBERS.get(call) or pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, call)
            if number >= 0:  # or else this architecture has no such call
                rules.add_rule(pyseccomp.ERRNO(code), number, *arguments)

    refuse(errno.EPERM, _DENIED)
    refuse(errno.ENOSYS if is_engine else errno.EPERM, _KEYRINGS)  # crun gives up at any other error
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
    with open(path, "wb", buffering=0) as file:
        file.write(_refusing_newer_calls())
        rules.export_bpf(file)


def _refusing_newer_calls() -> bytes:
    """BPF to go before libseccomp's, which has no rule for a range, and which kills x32's calls."""
    load_number, jump_if_above, give, ret_errno, last_native = 0x20, 0x25, 0x06, 0x00050000, 0x3FFFFFFF
    steps = (
        (load_number, 0, 0, 0),
        (jump_if_above, 2, 0, last_native),
        (jump_if_above, 0, 1, _LAST_KNOWN),
        (give, 0, 0, ret_errno | errno.ENOSYS),
    )
    return b"".join(bytes(process.SockFilter(*step)) for step in steps)
