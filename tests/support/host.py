"""Private hosts: the one that the tests run in, and fresh ones inside it."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import psutil

from agentuser import layout
from support import CHECKOUT, in_private_host
from support.users import User

# Never reused, so that nothing a finished test left behind belongs to a later test's user.
_uids = itertools.count(20000)


class Host:
    """This private host or, given a process in another, that one."""

    def __init__(self, pid=None):
        self.pid = pid
        self.enter = (
            ["nsenter", f"--target={pid}", "--mount", "--pid", "--net", "--uts", "--ipc"] if pid else []
        )
        self.root = User("root", 0, 0, "/root", self.enter)

    def path(self, path):
        """Where the test process finds one of this host's files."""
        return Path(f"/proc/{self.pid}/root{path}" if self.pid else path)

    def install(self):
        """Install the working tree, as `agentuser setup` does.

        A fresh host starts from a copy of this one's environment, which `setup` then only has to check.
        """
        if self.pid and os.path.exists(layout.INSTALL):
            subprocess.run(["cp", "-a", layout.INSTALL, self.path("/opt")], check=True)
        script = "from agentuser.install.setup import install; install([])"
        self.root.call(sys.executable, "-B", "-c", script, cwd=CHECKOUT)

    def add_user(self, name, member=True, unique=True):
        """Make an account with a 0700 home and a git identity. A unique name ends in the uid."""
        uid = next(_uids)
        name += str(uid) if unique else ""
        user = User(name, uid, uid, f"/home/{name}", self.enter)
        groups = f"--groups {layout.GROUP}" if member else ""
        self.root.sh(
            f"""set -e
            groupadd --gid {uid} {name}
            useradd --no-log-init --uid {uid} --gid {uid} {groups} --shell /bin/bash --password '*' {name}
            install -d -m 700 -o {uid} -g {uid} {user.home}
            printf '[user]\\nname = {name}\\nemail = {name}@example.org\\n' > {user.home}/.gitconfig
            printf '[init]\\ndefaultBranch = main\\n' >> {user.home}/.gitconfig
            chown {uid}:{uid} {user.home}/.gitconfig"""
        )
        return user


@contextlib.contextmanager
def fresh_host():
    """Another private host, on which agentuser is not installed."""
    command = [CHECKOUT / "scripts/private-host", "sh", "-c", "echo ready; exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"ready\n"
        (unshare,) = psutil.Process(process.pid).children()
        (pid_1,) = unshare.children()
        host = Host(pid_1.pid)
        try:
            yield host
        finally:
            host.root.end_processes()


def make_project(user, name="proj"):
    """A git project with one commit in ~/NAME, next to ~/notes.txt."""
    user.sh(
        f"""set -e
        echo 'private notes' > notes.txt
        mkdir -p {name}/src && cd {name}
        echo '# proj' > README.md
        echo 'print("hello")' > src/main.py
        git init -q && git add -A && git commit -qm 'First commit'"""
    )
    return user.home / name


if __name__ == "__main__":  # scripts/private-host --install
    assert in_private_host()
    Host().install()
    make_project(Host().add_user("alice", unique=False))
