"""Setting an agent's version of a protected file aside, so that it cannot run as the owner.

While the agent runs, the file is withheld. It keeps its name, so git and the agent go on as usual. It belongs
to the owner, so the agent cannot chmod it, and its mode gives the owner nothing. An ACL entry for the
service's own uid marks it. When the agent has finished, the file is renamed to NAME.disarmed.
"""

import os
import stat
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NamedTuple

from agentuser.context import Context
from agentuser.linux import descriptors, files, inodes, opening
from agentuser.model import acl, guards, targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.owner import Owner
from agentuser.model.records import Grant
from agentuser.model.rights import R, W, X
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import InodeChange
from agentuser.store.locks import Lock
from agentuser.tree.acls import Node
from agentuser.tree.by_root import change_now


class NewFile(NamedTuple):
    content: bytes
    acl: Acl
    group: int = -1  # by default, what a new file gets in the folder where it is made


def lock(ctx: Context) -> Lock:
    """Held while one protected file is dealt with. It is short, so an event reader can wait for it."""
    return Lock(ctx.places, "judging")


def is_withheld(found: os.stat_result, current: Acl) -> bool:
    return targets.is_withheld(current, found.st_uid, os.geteuid(), os.getuid())


def intended_mode(found: os.stat_result, current: Acl) -> int:
    """The mode that the agent meant the file to have, before the umask."""
    if is_withheld(found, current):
        return targets.withheld_mode(current, found.st_uid)
    is_shared = (current.group & current.group_bits | current.other) & R
    return (R | W | current.user & X) * (0o111 if is_shared else 0o100)


def withhold(node: Node, current: Acl, wants: Entries, owner: Owner, monitor: Monitor) -> None:
    """In place, so that nothing which the agent is still writing is lost."""
    mode = intended_mode(node.stat, current)
    entries = {uid: rights & mode >> 6 for uid, rights in wants if rights}
    entries |= {os.getuid(): R, owner.uid: mode >> 6 & X | mode & W}
    target = Acl(0, 0, 0, mode >> 6, tuple(sorted(entries.items())))
    if node.stat.st_uid != owner.uid:  # the mode goes first, so it is shut even if the ACL does not fit
        change_now(monitor, node.fd, node.path, InodeChange(0, owner.gid, acl.encode(target).hex()))
    elif target != current:
        try:
            os.setxattr(descriptors.link_to(node.fd), acl.ACCESS, acl.encode(target))
        except OSError:
            os.chmod(descriptors.link_to(node.fd), 0)
            raise


def set_executable(fd: int, current: Acl, grant: Grant, is_executable: bool) -> None:
    """For the agent now, and for the owner once it is no longer withheld."""
    bit, entries = X * is_executable, dict(current.users)
    entries[os.geteuid()] = entries.get(os.geteuid(), 0) & W | bit
    entries[grant.agent] = grant.rights & (R | W | bit)
    target = Acl(0, 0, 0, R | W | bit, tuple(sorted(entries.items())))
    os.setxattr(descriptors.link_to(fd), acl.ACCESS, acl.encode(target))


def is_in_place(node: Node, folder: int, name: str = "") -> bool:
    try:
        return os.path.samestat(os.lstat(name or node.name, dir_fd=folder), node.stat)
    except FileNotFoundError:
        return False


def replace_inode(
    node: Node, folder: int, top: str, fresh: NewFile, is_unchanged: Callable[[], bool]
) -> str | None:
    """Put a file in a fresh inode, which no descriptor or mapping of the agent's leads to.

    Returns that inode's identity, or None if the agent has changed the file meanwhile. The copy is made in
    `top`, the granted folder, since an agent's `rm -r` of any other would fail while it is there.
    """
    try:
        with ExitStack() as opened:
            opened.callback(os.close, stage := opening.open_path(top))
            return _swap(node, folder, stage, fresh, is_unchanged)
    except OSError:  # it is read-only, has moved, or belongs to another subvolume or quota
        return _swap(node, folder, folder, fresh, is_unchanged)


def tag_of(name: str) -> str:
    """How the name of that file's copy ends. The recorder learns from it which file is being replaced."""
    return f".{zlib.crc32(os.fsencode(name)):08x}{guards.DISARMED_SUFFIX}"


def _swap(
    node: Node, folder: int, stage: int, fresh: NewFile, is_unchanged: Callable[[], bool]
) -> str | None:
    name = f".{os.urandom(6).hex()}{tag_of(node.name)}"
    identity = _create(stage, name, fresh, os.fstat(node.fd).st_mtime_ns)
    try:
        if not is_in_place(node, folder):
            return None
        files.exchange(name, node.name, stage, folder)
        if is_in_place(node, stage, name) and is_unchanged():
            return identity
        files.exchange(name, node.name, stage, folder)  # the agent has just replaced it again
        return None
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=stage)


def disarm(node: Node, folder: int, replacement: NewFile | None) -> str:
    """Returns its new name. The replacement is written first, so a full disk leaves all as it was."""
    name = _free_name(node.name, folder)
    if replacement is None:
        os.rename(node.name, name, src_dir_fd=folder, dst_dir_fd=folder)
        return name
    _create(folder, name, replacement)
    try:
        files.exchange(name, node.name, folder, folder)
    except OSError:
        os.unlink(name, dir_fd=folder)
        raise
    return name


def _create(folder: int, name: str, new: NewFile, mtime: int | None = None) -> str:
    """Returns its identity."""
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IRUSR | stat.S_IWUSR, dir_fd=folder)
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(new.content)
        os.fchown(fd, -1, new.group)
        os.setxattr(fd, acl.ACCESS, acl.encode(new.acl))
        if mtime is not None:  # git's index has it
            os.utime(fd, ns=(mtime, mtime))
        return inodes.identity(fd)
    except OSError:
        os.unlink(name, dir_fd=folder)
        raise
    finally:
        os.close(fd)


def _free_name(name: str, folder: int) -> str:
    stem = os.fsdecode(os.fsencode(name)[:200])
    candidate = stem + guards.DISARMED_SUFFIX
    while os.access(candidate, os.F_OK, dir_fd=folder, effective_ids=True, follow_symlinks=False):
        candidate = f"{stem}.{os.urandom(3).hex()}{guards.DISARMED_SUFFIX}"
    return candidate
