"""All that agentuser can leave on a host for one owner, as a value that tests compare."""

import contextlib
import os
import pwd
import sqlite3
import subprocess
import tempfile
from pathlib import Path

import psutil

from agentuser import layout
from agentuser.model import acl
from agentuser.monitor.ledger import UID_RANGES
from agentuser.store.places import Places
from support import snapshot

# A file of each kind that a grant treats in its own way. `shared` has a mask that cannot be derived.
_PROJECT = """set -e; mkdir -p "$1"; cd "$1"; mkdir -p src .git/hooks
    for name in README.md src/main.py run.sh key .env shared team .git/config; do echo "# $name" >$name; done
    chmod 755 run.sh; chmod 600 key; chmod 664 team; setfacl -m u:daemon:rw,m::r shared; ln -s src link"""

# What an agent leaves for handback: new, private, replaced and setuid files, and one that runs as the owner.
WORK = """set -e; mkdir -m 700 made; echo new >made/file; chmod 4700 made/file; ln -s file made/link
    echo edited >draft; mv draft team; echo 'run me' >.envrc; echo mine >~/own"""


def make_project(user, path="proj"):
    user.call("sh", "-c", _PROJECT, "sh", path)
    return user.home / path


def is_agent(uid):
    return any(first <= uid <= last for first, last in UID_RANGES)


def agents_processes():
    """Of all agents and gateways."""
    found = psutil.process_iter(["uids", "status", "name"])
    return [
        p for p in found if is_agent(p.info["uids"].effective) and p.info["status"] != psutil.STATUS_ZOMBIE
    ]


def files(tree):
    """Like `snapshot`, with contents, and with accounts by name: one that is gone shows as STRAY."""

    def named(uid):
        try:
            return pwd.getpwuid(uid).pw_name
        except KeyError:
            return f"STRAY {uid}"

    def entries(raw):
        return raw and (value := acl.decode(raw))._replace(users=[(named(u), r) for u, r in value.users])

    found = {}
    for name, (mode, uid, gid, access, default) in snapshot(tree).items():
        path = Path(tree, name)
        content = os.readlink(path) if mode[0] == "l" else path.read_bytes() if mode[0] == "-" else None
        found[name] = (mode, named(uid), named(gid), entries(access), entries(default), content)
    return found


def traces(owner):
    """The owner's agents in the account files, their homes, sessions' folders, and any mount of ours."""
    prefix = f"au-{owner.name}-"
    found = [
        f"{name}: {line.partition(':')[0]}"
        for name in ("passwd", "shadow", "group", "gshadow")
        for line in Path("/etc", name).read_text().splitlines()
        if line.startswith(prefix)
    ]
    found += [f"home: {path.name}" for path in Path(layout.AGENTS_DIR).glob(prefix + "*")]
    found += ["a session's folder" for _ in Path(layout.OWNERS_RUN_DIR).glob("*/session-*")]
    points = [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()]
    watched = (f"{owner.home}/", layout.RUN_DIR + "/", layout.AGENTS_DIR)
    return sorted(found + [f"mount: {point}" for point in points if point.startswith(watched)])


def stored(client):
    """What `list` says, less what differs from one agent of a name to the next."""
    return {
        agent["name"]: {
            "grants": [(grant["path"], grant["rights"]) for grant in agent["grants"]],
            "denies": agent["denies"],
            "net": [item["host"] for item in agent["net"]],
            "tokens": [token["secret"] for token in agent["tokens"]],
            "sessions": len(agent["sessions"]),
        }
        for agent in client.agents()
    }


class Disk:
    """A small ext4 filesystem in a file."""

    def __init__(self, image, point):
        self.image, self.point = image, Path(point)

    def mount(self):
        subprocess.run(["mount", "-o", "loop,X-mount.mkdir", self.image, self.point], check=True)

    def unmount(self):
        subprocess.run(["umount", "--lazy", self.point], check=True)

    def fill(self, leave=0):
        """Use up every block but `leave`."""
        with open(self.point / "filler", "ab", buffering=0) as filler:
            for size in (1 << 20, 4096):
                with contextlib.suppress(OSError):
                    while True:
                        os.posix_fallocate(filler.fileno(), os.fstat(filler.fileno()).st_size, size)
            filler.truncate((os.fstat(filler.fileno()).st_size // 4096 - leave) * 4096)
        assert os.statvfs(self.point).f_bavail <= leave + 1

    def fill_for_good(self):
        """Use up the inodes too. Handback frees the blocks of some ACLs, which is room for a small file."""
        (self.point / "filler").touch()
        with contextlib.suppress(OSError):
            for number in range(os.statvfs(self.point).f_files):
                (self.point / f"filler{number}").touch()
        self.fill()

    def free(self):
        for path in self.point.glob("filler*"):
            path.unlink()


@contextlib.contextmanager
def disk(point, owner=0):
    """Without a journal, so that freed blocks can be used at once."""
    with tempfile.NamedTemporaryFile() as image:
        image.truncate(16 << 20)
        options = "-q", "-b4096", "-I256", "-m0", "-O^has_journal", f"-Eroot_owner={owner}:{owner}"
        subprocess.run(["mkfs.ext4", *options, image.name], check=True)
        made = Disk(image.name, point)
        made.mount()
        try:
            (made.point / "lost+found").rmdir()
            yield made
        finally:
            made.unmount()


def state_of(owner):
    """The owner's state file, open. Root can do that, and SQLite leaves its other files to the service."""
    return contextlib.closing(sqlite3.connect(Places(owner.uid).state, timeout=60, isolation_level=None))
