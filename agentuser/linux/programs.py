"""The one way in which a service starts a program: with none of its own uids, and none of its descriptors."""

import os
import select
import subprocess
import time
from collections.abc import Container, Mapping, Sequence


def start(
    argv: Sequence[str],
    env: Mapping[str, str],
    stdin: int,
    stdout: int,
    stderr: int,
    pass_fds: Sequence[int] = (),
) -> subprocess.Popen[bytes]:
    """A shell would otherwise run as the real uid, which guards the secrets. This sets the saved uid too."""
    return subprocess.Popen(
        argv,
        env=env,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        user=os.geteuid(),
        group=os.getegid(),
    )


def output(
    argv: Sequence[str],
    env: Mapping[str, str],
    given: bytes,
    seconds: float,
    most: int,
    pass_fds: Sequence[int] = (),
    codes: Container[int] = (0,),
) -> bytes | None:
    """What it prints. None if it cannot start, has another exit code, takes longer or prints over `most`."""
    read, write = os.pipe()
    with open(read, "rb", 0) as printed, open(os.memfd_create("input"), "w+b", 0) as stdin:
        stdin.write(given)
        stdin.seek(0)
        try:
            child = start(argv, env, stdin.fileno(), write, subprocess.DEVNULL, pass_fds)
        except OSError:
            return None
        finally:
            os.close(write)
        data, deadline, waiting = bytearray(), time.monotonic() + seconds, select.poll()
        waiting.register(printed, select.POLLIN)
        while len(data) <= most and waiting.poll(max(deadline - time.monotonic(), 0) * 1000):
            if not (chunk := printed.read(1 << 16)):
                return bytes(data) if child.wait() in codes else None
            data += chunk
        child.kill()
        child.wait()
        return None
