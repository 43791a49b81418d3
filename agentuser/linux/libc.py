"""Calling into libc, with failures raised as OSError."""

import ctypes
import os

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW = 0x100
AT_EMPTY_PATH = 0x1000

U8, U16, U32, U64 = ctypes.c_uint8, ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64
S16, S32, S64 = ctypes.c_int16, ctypes.c_int32, ctypes.c_int64


def check(result: int, what: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), what)
    return result


def syscall(what: str, number: int, *args: int | bytes | None) -> int:
    """A call that older libcs do not wrap. Numbers above 423 are the same on all architectures."""
    words = [ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in (number, *args)]
    return check(libc.syscall(*words), what)


def prctl(option: int, *values: int) -> None:
    check(libc.prctl(option, *(ctypes.c_ulong(value) for value in (*values, 0, 0, 0)[:4])), "prctl")
