"""Namespaces and the life of processes."""

import ctypes
import os
import signal
import sys
from collections.abc import Callable, Iterable

from agentuser.linux.libc import U8, U16, U32, check, libc, prctl

CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWUTS, CLONE_NEWIPC = 0x00020000, 0x02000000, 0x04000000, 0x08000000
CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET = 0x10000000, 0x20000000, 0x40000000
NAMESPACES = [CLONE_NEWNS, CLONE_NEWCGROUP, CLONE_NEWUTS, CLONE_NEWIPC]
NAMESPACES += (CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET)
_PR_SET_PDEATHSIG, _PR_SET_NAME, _PR_SET_SECCOMP, _PR_SET_CHILD_SUBREAPER = 1, 15, 22, 36
_SECCOMP_MODE_FILTER = 2
_MIN_NICE = -20


class SockFilter(ctypes.Structure):
    """struct sock_filter: one BPF instruction."""

    _fields_ = (("code", U16), ("jt", U8), ("jf", U8), ("k", U32))


class SockFprog(ctypes.Structure):
    """struct sock_fprog: a seccomp filter's number of instructions, and their address."""

    _fields_ = (("len", U16), ("filter", ctypes.c_char_p))


def unshare(flags: int) -> None:
    check(libc.unshare(flags), "unshare")


def setns(fd: int, flags: int) -> None:
    """Acts on the calling thread."""
    check(libc.setns(fd, flags), "setns")


def die_with_parent() -> None:
    """The kernel forgets this at any change of uid, so call it after the last one."""
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def adopt_orphans() -> None:
    prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_name(name: str) -> None:
    """What `ps -o comm` shows; at most 15 characters."""
    buffer = ctypes.create_string_buffer(name.encode())
    prctl(_PR_SET_NAME, ctypes.addressof(buffer))


def trim_heap() -> None:
    """Give freed memory back to the kernel."""
    libc.malloc_trim(0)


def disregard(*_: object) -> None:
    """A signal handler that does nothing. Unlike SIG_IGN, it is not passed on to the programs we start."""


def make_urgent(pid: int) -> None:
    """Keep a process from queueing behind a fork bomb. Its children are ordinary again."""
    try:
        if os.getpriority(os.PRIO_PROCESS, pid) <= 0:  # else they would not inherit the caller's niceness
            os.sched_setscheduler(pid, os.sched_getscheduler(pid) | os.SCHED_RESET_ON_FORK, os.sched_param(0))
            os.setpriority(os.PRIO_PROCESS, pid, _MIN_NICE)
    except OSError:
        pass  # a container without CAP_SYS_NICE


def load_seccomp(program: bytes) -> None:
    header = SockFprog(len(program) // 8, program)
    prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, ctypes.addressof(header))


def close_other_fds(keep: Iterable[int]) -> None:
    """Close every descriptor above stderr but these."""
    low = 3
    for fd in sorted(keep):
        if fd > low:  # closerange(n, n) closes everything from n up on some Python releases
            os.closerange(low, fd)
        low = max(low, fd + 1)
    os.closerange(low, 0x7FFFFFFF)


def fork(work: Callable[[], int | None], keep: Iterable[int] | None = None) -> int:
    """Run `work` in a child that exits with its result. With `keep`, it has only those descriptors."""
    pid = os.fork()
    if pid:
        return pid
    code = 125
    try:
        if keep is not None:
            close_other_fds(keep)
        code = work() or 0
    except BaseException as error:
        print(f"agentuser: {type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(code)


def id_map(uid: int, gid: int, seen_as: int) -> int:
    """A user namespace with no process in it, for a mount that shows those two ids as another."""
    return mapped_namespaces(f"{uid} {seen_as} 1", f"{gid} {seen_as} 1")[0]


def mapped_namespaces(uids: str, gids: str, with_network: bool = False) -> list[int]:
    """A user namespace with these maps and no process, and if asked a network that it owns."""
    flags = CLONE_NEWUSER | (CLONE_NEWNET if with_network else 0)
    pid = fork(lambda: libc.unshare(flags) or libc.kill(os.getpid(), signal.SIGSTOP), keep=())
    try:
        os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        for name, lines in (("uid_map", uids), ("gid_map", gids)):
            with open(f"/proc/{pid}/{name}", "w") as file:
                file.write(lines)
        return [
            os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("user", "net")[: 1 + with_network]
        ]
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def attempt(work: Callable[[], object]) -> int:
    """Try something in a child; the errno with which it fails, or 0."""

    def child() -> int:
        try:
            work()
        except OSError as error:
            return error.errno or 1
        return 0

    return abs(os.waitstatus_to_exitcode(os.waitpid(fork(child), 0)[1]))


def every() -> list[tuple[int, str, int]]:
    """The pid, state and parent of each process in /proc."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", 0) as file:
                state, parent = file.read().rpartition(b")")[2].split()[:2]
        except (OSError, ValueError):
            continue
        found.append((int(name), chr(state[0]), int(parent)))
    return found
