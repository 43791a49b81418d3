import os
from pathlib import Path

from agentuser.linux.libc import syscall
from support.remote import Shell

PIDFD_GETFD = 438


def test_handback_does_not_wait_for_a_child_that_still_has_the_sessions_lock(alice, project):
    shell = Shell(alice, "--grant", ".:rw", cwd=project)
    shell("touch new")
    (session,) = alice.json("show")["sessions"]
    fds = Path(f"/proc/{session['pid']}/fd").iterdir()
    (lock,) = (int(fd.name) for fd in fds if os.path.realpath(fd).endswith(f"/session-{session['id']}/lock"))
    with open(os.pidfd_open(session["pid"])) as supervisor:
        copy = syscall("pidfd_getfd", PIDFD_GETFD, supervisor.fileno(), lock, 0)
    try:
        shell.close()
        assert (project / "new").stat().st_uid == alice.uid
    finally:
        os.close(copy)
