"""Asking the kernel what a process's seccomp filter says to a system call.

An unprivileged `reboot` gives EPERM with or without a filter, so the error alone proves nothing. The
probe therefore adds a filter of its own, which hands the call to a tracer that is not there. Any refusal
outranks that; otherwise the call ends with ENOSYS and is never carried out.
"""

import json

import pyseccomp

PASSES = "ENOSYS"

_PROGRAM = r"""
import ctypes, errno, json, os, struct, sys

libc = ctypes.CDLL(None, use_errno=True)
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN, TRACE, ALLOW = 0x20, 0x15, 0x06, 0x7FF00000, 0x7FFF0000

def words(*values):
    return [ctypes.c_ulong(value) for value in (*values, *[0] * 7)[:7]]

def intercept(number):
    steps = (LOAD_NUMBER, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, number)
    steps += (RETURN, 0, 0, TRACE), (RETURN, 0, 0, ALLOW)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    assert libc.prctl(*words(PR_SET_NO_NEW_PRIVS, 1)) == 0
    assert libc.prctl(*words(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program))) == 0

def answer(call, carry_out):
    if (pid := os.fork()) == 0:
        code = 255
        try:
            if not carry_out:
                intercept(call[0])
            code = ctypes.get_errno() if libc.syscall(*words(*call)) == -1 else 0
        finally:
            os._exit(code)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return errno.errorcode[code] if code else "done"

calls, carry_out = json.load(sys.stdin)
print(json.dumps({label: answer(call, carry_out) for label, call in calls.items()}))
"""


def number(name):
    """Negative if this architecture has no such call. One that libseccomp may not know is given by number."""
    return int(name) if name.isdigit() else pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name)


def answers(user, calls, session=None, carry_out=False):
    """Map each call, written as "NAME [ARGUMENT...]", to the name of its error, or to "done".

    `session` holds the options of `run`; None asks outside any. Calls that do not exist here are left out.
    """
    known = {
        call: [number(name), *(int(word, 0) for word in arguments)]
        for call in calls
        for name, *arguments in [call.split()]
        if number(name) >= 0
    }
    assert known
    run = ("agentuser", "run", *session, "--") if session is not None else ()
    return json.loads(user.call(*run, "python3", "-c", _PROGRAM, input=json.dumps([known, carry_out])).stdout)
