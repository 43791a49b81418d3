"""The fast path for an agent's ordinary files: root does to each what it did to one like it."""

import os
from typing import NamedTuple

from agentuser.model import acl
from agentuser.tree import acls, fast_path
from agentuser.tree.fast_path import Outcome
from agentuser.tree.state import DirState, Node

# What depends on a file's name or content is ruled out before, so this is all that its treatment depends on.
Key = tuple[int, int, int, bytes]  # mode, uid, gid and ACL


class Plans(NamedTuple):
    """What a walk has learnt about the files in one kind of folder."""

    owners: fast_path.Plans
    agents: dict[Key, acls.RootPlan]


def key(node: Node, raw: bytes) -> Key:
    return node.stat.st_mode, node.stat.st_uid, node.stat.st_gid, raw


def apply(writer: acls.Acls, place: DirState, names: list[str], plans: dict[Key, acls.RootPlan]) -> Outcome:
    others, executables, focus = [], 0, writer.job.focus
    until = focus.until if focus else 0.0
    for name in names:
        try:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=place.fd)
        except OSError:
            others.append(name)
            continue
        try:
            node = Node(fd, f"{place.path}/{name}", name, os.fstat(fd))
            plan = plans.get(key(node, acls.read_raw(fd, acl.ACCESS)))
            if plan is None or node.stat.st_nlink != 1 or 0 < until < node.stat.st_ctime:
                others.append(name)
                continue
            writer.follow(plan, node)
            executables += node.stat.st_mode >> 6 & 1
        finally:
            os.close(fd)
    if place.baseline is None:  # the agent is at work, and a late write would undo its next chmod
        writer.by_root.flush()
    return Outcome(others, len(names) - len(others), 0, executables)
