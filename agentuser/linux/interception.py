"""Hearing of others' calls that change a mode, times, an owner or an ACL, by seccomp notification."""

import ctypes
import errno
import fcntl
import os
from typing import NamedTuple

from agentuser.linux.libc import S32, S64, U32, U64, syscall
from agentuser.linux.process import SockFilter, SockFprog

UTIME_NOW, UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2

_GENERIC = {
    "fchmod": 52,
    "fchmodat": 53,
    "fchownat": 54,
    "fchown": 55,
    "utimensat": 88,
    "setxattr": 5,
    "lsetxattr": 6,
    "fsetxattr": 7,
    "removexattr": 14,
    "lremovexattr": 15,
    "fremovexattr": 16,
}
_X86_64 = {
    "chmod": 90,
    "fchmod": 91,
    "fchmodat": 268,
    "chown": 92,
    "fchown": 93,
    "lchown": 94,
    "fchownat": 260,
    "utime": 132,
    "utimes": 235,
    "futimesat": 261,
    "utimensat": 280,
    "setxattr": 188,
    "lsetxattr": 189,
    "fsetxattr": 190,
    "removexattr": 197,
    "lremovexattr": 198,
    "fremovexattr": 199,
}
# The number of seccomp itself, and those of the calls. The session's first filter lets no other ABI through.
_MACHINES = {
    "x86_64": (317, _X86_64),
    **dict.fromkeys(("aarch64", "riscv64", "loongarch64"), (277, _GENERIC)),
}
_ON_ALL = {"fchmodat2": 452, "setxattrat": 463, "removexattrat": 466}

_BPF_LOAD_WORD, _BPF_JUMP_IF_EQUAL, _BPF_RETURN = 0x20, 0x15, 0x06
_SECCOMP_RET_ALLOW, _SECCOMP_RET_USER_NOTIF = 0x7FFF0000, 0x7FC00000
_SECCOMP_SET_MODE_FILTER, _FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE_RECV = 1, 8, 32
_NOTIF_RECV, _NOTIF_SEND, _NOTIF_SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_USER_NOTIF_FLAG_CONTINUE = _USER_NOTIF_FD_SYNC_WAKE_UP = 1


class _SeccompNotif(ctypes.Structure):
    """struct seccomp_notif, with the fields of its struct seccomp_data."""

    _fields_ = (
        ("id", U64),
        ("pid", U32),
        ("flags", U32),
        ("nr", S32),
        ("arch", U32),
        ("instruction_pointer", U64),
        ("args", U64 * 6),
    )


class _SeccompNotifResp(ctypes.Structure):
    """struct seccomp_notif_resp"""

    _fields_ = (("id", U64), ("val", S64), ("error", S32), ("flags", U32))


class Utimbuf(ctypes.Structure):
    """struct utimbuf, the argument of utime(2)."""

    _fields_ = (("actime", S64), ("modtime", S64))


class TwoTimes(ctypes.Structure):
    """The two struct timespec of utimensat(2). utimes(2) has microseconds in place of nanoseconds."""

    _fields_ = (("atime_sec", S64), ("atime_nsec", S64), ("mtime_sec", S64), ("mtime_nsec", S64))


class XattrArgs(ctypes.Structure):
    """struct xattr_args, the argument of setxattrat(2)."""

    _fields_ = (("value", U64), ("size", U32), ("flags", U32))


class InterceptedCall(NamedTuple):
    id: int
    pid: int
    name: str
    arguments: tuple[int, ...]


class Listener:
    """Making one filters this process and all that it starts, so it must make no such call itself."""

    def __init__(self) -> None:
        if os.uname().machine not in _MACHINES:
            raise OSError(errno.ENOSYS, "this kind of processor is not known")
        seccomp, numbers = _MACHINES[os.uname().machine]
        self._names = {number: name for name, number in (numbers | _ON_ALL).items()}
        code = [(_BPF_LOAD_WORD, 0, 0, 0)]
        code += [(_BPF_JUMP_IF_EQUAL, len(self._names) - n, 0, call) for n, call in enumerate(self._names)]
        code += [(_BPF_RETURN, 0, 0, _SECCOMP_RET_ALLOW), (_BPF_RETURN, 0, 0, _SECCOMP_RET_USER_NOTIF)]
        program = b"".join(bytes(SockFilter(*step)) for step in code)
        try:  # from Linux 5.19, a signal does not cut short a call that we have heard of
            self.fd = _load(seccomp, _FLAG_NEW_LISTENER | _FLAG_WAIT_KILLABLE_RECV, program)
        except OSError:
            self.fd = _load(seccomp, _FLAG_NEW_LISTENER, program)
        try:  # from Linux 6.6, both sides stay on one core
            fcntl.ioctl(self.fd, _NOTIF_SET_FLAGS, _USER_NOTIF_FD_SYNC_WAKE_UP)
        except OSError:
            pass

    def receive(self) -> InterceptedCall | None:
        """None if its process has given up."""
        notice = _SeccompNotif()
        try:
            fcntl.ioctl(self.fd, _NOTIF_RECV, notice)
        except OSError:
            return None
        return InterceptedCall(notice.id, notice.pid, self._names[notice.nr], tuple(notice.args))

    def answer(self, call: InterceptedCall, is_done: bool) -> None:
        """The call succeeds, or else goes on to the kernel."""
        try:
            flags = 0 if is_done else _USER_NOTIF_FLAG_CONTINUE
            fcntl.ioctl(self.fd, _NOTIF_SEND, bytes(_SeccompNotifResp(id=call.id, flags=flags)))
        except OSError:
            pass  # its process is gone


def _load(seccomp: int, flags: int, program: bytes) -> int:
    header = SockFprog(len(program) // 8, program)
    return syscall("seccomp", seccomp, _SECCOMP_SET_MODE_FILTER, flags, bytes(header))
