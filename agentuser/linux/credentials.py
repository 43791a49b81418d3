"""Giving up root."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentuser.linux.libc import check, libc, prctl

CAP_DAC_READ_SEARCH, CAP_LEASE = 2, 28
_PR_SET_DUMPABLE, _PR_SET_KEEPCAPS, _PR_CAPBSET_READ, _PR_CAPBSET_DROP = 4, 8, 23, 24
_PR_SET_NO_NEW_PRIVS, _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE = 38, 47, 2
_LINUX_CAPABILITY_VERSION_3 = 0x20080522


def forbid_gains(keep: int | None = None) -> None:
    """No exec by this thread, or by what it starts, gains a right. Needs root."""
    for capability in range(64):
        if capability != keep and libc.prctl(_PR_CAPBSET_READ, ctypes.c_ulong(capability), 0, 0, 0) > 0:
            prctl(_PR_CAPBSET_DROP, capability)
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def become(
    uid: int, gid: int, groups: Sequence[int] = (), *, real: int | None = None, keep: int | None = None
) -> None:
    """Give up root for good, and every capability but the one numbered `keep`, which outlasts an exec.

    With `real` as its real and saved uid, `uid` can neither signal nor trace the process.
    """
    forbid_gains(keep)
    prctl(_PR_SET_KEEPCAPS, keep is not None)
    os.setgroups(groups)
    os.setresgid(gid, gid, gid)
    os.setresuid(real or uid, uid, real or uid)
    sets = (ctypes.c_uint32 * 6)(*[0 if keep is None else 1 << keep] * 3)  # uid 0 would keep them all
    check(libc.capset((ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0), sets), "capset")
    if keep is not None:
        prctl(_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_RAISE, keep)
    prctl(_PR_SET_DUMPABLE, 0)


@contextmanager
def counted_against(uid: int) -> Iterator[None]:
    """Stay root in all but the effective uid, by which the kernel keeps its limits for each user."""
    header, sets = (ctypes.c_uint32 * 2)(_LINUX_CAPABILITY_VERSION_3, 0), (ctypes.c_uint32 * 6)()
    check(libc.capget(header, sets), "capget")
    os.seteuid(uid)
    try:
        check(libc.capset(header, sets), "capset")
        yield
    finally:
        os.seteuid(0)
