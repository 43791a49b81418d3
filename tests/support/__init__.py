"""What the tests share. The fixtures are in conftest.py."""

import os
import stat
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("AGENTUSER_TEST_CACHE", "/var/cache/agentuser-test"))
NEW_GIT = CACHE / "git/bin/git"  # one that has reftable, if tests/requirements/git.fetch found any


def in_private_host():
    return os.geteuid() == 0 and os.path.isdir("/run/private-host")


def wait_for(condition, timeout=60):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            code = getattr(condition, "__code__", None)
            where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(condition)
            raise AssertionError(f"still false after {timeout} s: {where}")
        time.sleep(0.02)
    return value


def snapshot(tree):
    """Map each relative path ("." for the top) to (mode, uid, gid, access ACL, default ACL)."""
    found = {}
    pending = [os.fspath(tree)]
    while pending:
        path = pending.pop()
        status = os.lstat(path)
        names = os.listxattr(path, follow_symlinks=False)
        acls = [
            os.getxattr(path, name, follow_symlinks=False) if name in names else None
            for name in ("system.posix_acl_access", "system.posix_acl_default")
        ]
        found[os.path.relpath(path, tree)] = (
            stat.filemode(status.st_mode),
            status.st_uid,
            status.st_gid,
            *acls,
        )
        if stat.S_ISDIR(status.st_mode):
            pending += [os.path.join(path, name) for name in os.listdir(path)]
    return found
