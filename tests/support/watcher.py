"""Waiting until a session's watcher has dealt with all changes so far."""

import contextlib
import os
import threading
from pathlib import Path

import psutil

from agentuser.store.locks import TreeLock
from agentuser.store.places import Places
from support import wait_for
from support.shell import ACCESS, has_acl


def await_watcher(owner, granted, folder=None):
    """A new file that stays open gets its entry last of all, and an entry that is lost comes back in turn.

    The file is made in `folder`, which is by default the top of the `granted` tree.
    """
    beacon = owner.write(Path(folder or granted, "beacon"), "")
    with beacon.open("a"):
        wait_for(lambda: has_acl(beacon))
        os.removexattr(beacon, ACCESS)
        wait_for(lambda: has_acl(beacon))
    with TreeLock(Places(owner.uid)).of(str(granted)):  # held until the end of the walk that did it
        beacon.unlink()


@contextlib.contextmanager
def await_watcher_on_request(owner, granted):
    """Gives the definition of a shell function `await_watcher`, for a script inside the session."""
    folder, is_over, failures = Path(granted, ".await-watcher"), threading.Event(), []
    request = folder / "request"
    owner.call("mkdir", "-p", folder)

    def serve():
        while not is_over.wait(0.02):
            if os.path.exists(request):
                try:
                    await_watcher(owner, granted, folder)
                except AssertionError as failure:
                    failures.append(failure)
                finally:
                    request.unlink()

    (thread := threading.Thread(target=serve)).start()
    try:
        yield f"await_watcher() {{ : >{request}; while test -e {request}; do sleep 0.05; done; }}"
    finally:
        is_over.set()
        thread.join()
    assert not failures, f"the watcher did not act: {failures}"


def process_of(shell, name="agentuser-open"):
    children = psutil.Process(shell.process.pid).children(recursive=True)
    return next(child for child in children if child.name() == name)
