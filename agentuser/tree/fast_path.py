"""The fast path for ordinary files, whose ACL depends on nothing but the one that they have now."""

import errno
import os
from collections.abc import Collection
from typing import NamedTuple

from agentuser.model import acl

BATCH = 200
OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY

Plans = dict[tuple[int, int, bytes], bytes]  # (mode, gid, ACL) to the ACL to write; empty for none


class Outcome(NamedTuple):
    others: list[str]  # names that need the full rules
    done: int
    written: int
    executables: int
    with_acls: bool = False


def apply(
    folder: int,
    names: list[str],
    plans: Plans,
    owner: int,
    journalled: Collection[int],
    dry_run: bool,
    until: float,
) -> Outcome:
    others, raw = [], b""
    written = executables = 0
    with_acls = False
    for name in names:
        try:
            fd = os.open(name, OPEN, dir_fd=folder)
        except OSError:
            others.append(name)
            continue
        try:
            mode, inode, _, links, uid, gid, _, _, _, _ = os.fstat(fd)
            try:  # neighbours are alike, and a guess saves a system call or an exception
                raw = os.getxattr(fd, acl.ACCESS) if raw or acl.ACCESS in os.listxattr(fd) else b""
            except OSError as error:
                if error.errno != errno.ENODATA:
                    raise
                raw = b""
            plan = plans.get((mode, gid, raw))
            if plan is None or uid != owner or links != 1 or inode in journalled:
                others.append(name)
                continue
            if plan:
                if until and os.fstat(fd).st_ctime > until:
                    others.append(name)
                    continue
                if not dry_run:
                    os.setxattr(fd, acl.ACCESS, plan)
                written += 1
            if raw:
                with_acls = True
            executables += mode >> 6 & 1
        except OSError:
            others.append(name)
        finally:
            os.close(fd)
    return Outcome(others, len(names) - len(others), written, executables, with_acls or bool(written))
