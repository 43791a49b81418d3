"""Memory, as the sum of PSS over all of a command's processes: a shared page is counted once."""

import os
import select
import time

import psutil

from benchmarks.measure import Line, expect, in_turns
from benchmarks.network import CURL
from benchmarks.stage import HOST, SECRET

_MIB = 1 << 20


def pss(processes):
    total = 0
    for process in processes:
        try:
            total += process.memory_full_info().pss
        except psutil.NoSuchProcess:
            pass
    return total / _MIB


class Peak:
    """Pass it as `meanwhile`. It looks every 20 ms, so a run that it watches is not also timed."""

    mib = 0.0

    def __call__(self, pid):
        top, handle = psutil.Process(pid), os.pidfd_open(pid)
        while not select.select([handle], [], [], 0.02)[0]:
            self.mib = max(self.mib, pss([top, *top.children(recursive=True)]))
        os.close(handle)


def memory(stage, rounds):
    """One idle session with a granted project and a token, which has been used for one request.

    It counts every process that was not there before, except the agent's own command: the front end,
    monitor, supervisor, PAM holder, watcher, the session's first process and the gateway. The process that
    measures is Python too, so it takes a share of the interpreter's pages.
    """
    user, project, _ = stage.user, stage.user.home / "proj", stage.web
    user.au("secret", "add", "api", "--host", HOST, "--env", "KEY", input=SECRET)

    def sample():
        before = set(psutil.pids())
        session = user.spawn(*wrapper, "sh", "-c", f"{CURL} https://{HOST}/; exec cat", cwd=project)
        expect("ok" in session.stdout.readline(), "the token did not work")
        time.sleep(1)
        ours = [p for p in psutil.process_iter() if p.pid not in before and p.name() != "cat"]
        figures = pss(ours), len(ours)
        session.communicate()
        return figures

    with stage.agent("idle", project) as wrapper:
        stage.au("token", "issue", "-a", "idle", "api")
        found = in_turns(min(rounds or 5, 5), {0: sample})[0]
    if isinstance(found, Exception):
        raise found
    yield Line(f"An idle session with a token, {found[1]:g} processes", "MiB", found[0], at_most=85)
