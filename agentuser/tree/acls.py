"""An inode that a walk has open, and reading its ACLs and its content."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from agentuser.errors import Error
from agentuser.linux import descriptors
from agentuser.linux.fsuid import AsService
from agentuser.model import acl
from agentuser.model.acl import Acl
from agentuser.protocol.monitor import Monitor
from agentuser.protocol.operations import OpenFile
from agentuser.tree.facts import Inode


class Node(NamedTuple):
    """One open inode."""

    fd: int
    path: str
    name: str
    stat: os.stat_result
    is_listable: bool = False  # a folder that is open for reading; any other descriptor may be O_PATH

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.stat.st_mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.stat.st_mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.stat.st_mode)

    @property
    def handle(self) -> int | str:
        """For the calls on attributes, which refuse an O_PATH descriptor."""
        return self.fd if self.is_listable else descriptors.link_to(self.fd)


def read(fd: int, mode: int) -> Acl:
    raw = _attribute(descriptors.link_to(fd), acl.ACCESS)
    return acl.decode(raw) if raw else acl.from_mode(mode)


def inode_of(node: Node) -> Inode:
    found, handle = node.stat, node.handle
    try:  # most inodes have no ACL, and one call that succeeds is quicker than two that fail
        present = [] if node.is_link else os.listxattr(handle)
    except OSError:
        present = [acl.ACCESS, acl.DEFAULT]
    access = _attribute(handle, acl.ACCESS) if acl.ACCESS in present else b""
    default = _attribute(handle, acl.DEFAULT) if acl.DEFAULT in present else b""
    return Inode(found.st_mode, found.st_uid, found.st_gid, access, default)


def _attribute(handle: int | str, name: str) -> bytes:
    try:
        return os.getxattr(handle, name)
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return b""
        raise


@contextmanager
def opened(node: Node, monitor: Monitor) -> Iterator[int]:
    """A file, open for reading, whether it is the owner's, an agent's or withheld from the owner."""
    link, flags = descriptors.link_to(node.fd), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY
    try:
        fd = os.open(link, flags)
    except PermissionError:
        if os.fstat(node.fd).st_uid == os.geteuid():
            with AsService():
                fd = os.open(link, flags)
        else:
            try:
                fd = monitor.open(OpenFile(), node.fd)[0]
            except Error:
                raise PermissionError(node.path) from None  # another user's
    try:
        yield fd
    finally:
        os.close(fd)


def content(node: Node, monitor: Monitor, most: int) -> bytes | None:
    """Up to one byte more than `most`. None if the file cannot be read."""
    try:
        with opened(node, monitor) as fd:
            return os.pread(fd, min(os.fstat(fd).st_size, most) + 1, 0)
    except OSError:
        return None
