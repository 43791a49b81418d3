"""Setting an agent's version of a protected file aside, so that it cannot run as the owner.

While the agent runs, the file is withheld. It keeps its name, so git and the agent go on as usual. It belongs
to the owner, so the agent cannot chmod it, and its mode gives the owner nothing. An ACL entry for the
service's own uid marks it. When the agent has finished, the file is renamed to NAME.disarmed.
"""

import os
import stat
from collections.abc import Callable
from contextlib import suppress

from agentuser.context import Context
from agentuser.linux import descriptors, files
from agentuser.model import acl, targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.owner import Owner
from agentuser.model.records import Grant
from agentuser.model.rights import R, W, X
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import InodeChange
from agentuser.store.locks import Lock
from agentuser.tree.acls import Node
from agentuser.tree.by_root import change_now

SUFFIX = ".disarmed"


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
    node: Node,
    folder: int,
    content: bytes,
    target: Acl,
    note: Callable[[int], object],
    is_unchanged: Callable[[], bool],
) -> bool:
    """Put the content in a fresh inode, which no descriptor or mapping of the agent's leads to.

    `note` gets the new inode before any walk can find it under the file's name.
    """
    name = f".{os.urandom(6).hex()}{SUFFIX}"
    _create(folder, name, content, target, os.fstat(node.fd).st_mtime_ns)
    try:
        with open(
            os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb", 0
        ) as fresh:
            note(fresh.fileno())
        if not is_in_place(node, folder):
            return False
        files.exchange(name, node.name, folder)
        if is_in_place(node, folder, name) and is_unchanged():
            return True
        files.exchange(name, node.name, folder)  # the agent has just replaced it again
        return False
    finally:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)


def disarm(node: Node, folder: int, replacement: tuple[bytes, Acl] | None) -> str:
    """Returns its new name. The replacement is written first, so a full disk leaves all as it was."""
    name = _free_name(node.name, folder)
    if replacement is None:
        os.rename(node.name, name, src_dir_fd=folder, dst_dir_fd=folder)
        return name
    _create(folder, name, *replacement)
    try:
        files.exchange(name, node.name, folder)
    except OSError:
        os.unlink(name, dir_fd=folder)
        raise
    return name


def _create(folder: int, name: str, content: bytes, target: Acl, mtime: int | None = None) -> None:
    fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, stat.S_IRUSR | stat.S_IWUSR, dir_fd=folder)
    try:
        with open(fd, "wb", closefd=False) as file:
            file.write(content)
        os.setxattr(fd, acl.ACCESS, acl.encode(target))
        if mtime is not None:  # git's index has it
            os.utime(fd, ns=(mtime, mtime))
    except OSError:
        os.unlink(name, dir_fd=folder)
        raise
    finally:
        os.close(fd)


def _free_name(name: str, folder: int) -> str:
    stem = os.fsdecode(os.fsencode(name)[:200])
    candidate = stem + SUFFIX
    while os.access(candidate, os.F_OK, dir_fd=folder, effective_ids=True, follow_symlinks=False):
        candidate = f"{stem}.{os.urandom(3).hex()}{SUFFIX}"
    return candidate
