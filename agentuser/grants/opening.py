"""The one way to open a user's path. All of this runs with the owner's credentials."""

import errno
import functools
import os
import stat
from collections.abc import Iterable

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import files, inodes
from agentuser.linux.reading import read_small as read_small
from agentuser.model import names
from agentuser.model.owner import Owner
from agentuser.model.policy import Policy
from agentuser.model.records import Grant


def open_path(path: str) -> int:
    """An O_PATH descriptor, reached through no symlink. A final symlink is opened as itself."""
    return files.open_exact(path, os.O_PATH | os.O_NOFOLLOW)


def lstat(path: str) -> os.stat_result | None:
    try:
        fd = open_path(path)
    except OSError:
        return None
    try:
        return os.fstat(fd)
    finally:
        os.close(fd)


def is_gone(path: str) -> bool:
    """False for what is only out of reach."""
    try:
        os.close(open_path(path))
    except OSError as error:
        return error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)
    return False


def identity(path: str) -> str:
    """Empty when the path cannot be reached."""
    try:
        fd = open_path(path)
    except OSError:
        return ""
    try:
        return inodes.identity(fd)
    finally:
        os.close(fd)


def spellings(path: str) -> list[str]:
    """A granted folder may have been replaced by a symlink, so the path as it is written comes first."""
    folder, name = os.path.split(path)
    return [os.path.join(os.path.realpath(folder), name), os.path.realpath(path)]


def stale(grants: Iterable[Grant]) -> list[int]:
    """The ids of grants whose path no longer leads to what was granted. A deny is for a name, and holds."""
    return [grant.id for grant in grants if grant.rights and identity(grant.path) != grant.identity]


def forbidden_by(policy: Policy, owner: Owner, path: str) -> str | None:
    for entry in policy.forbidden_paths:
        forbidden = os.path.realpath(owner.home + entry[1:] if entry.startswith("~") else entry)
        if names.inside(path, forbidden) or names.inside(forbidden, path):
            return forbidden
    return None


def read_plain(path: str, most: int, anyones: bool = False) -> bytes | None:
    """Through no symlink, all of a regular file: the owner's or one that is open to all, unless `anyones`."""
    try:
        fd = files.open_exact(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return None
    try:
        found = os.fstat(fd)
        is_open = anyones or found.st_uid == os.geteuid() or found.st_mode & stat.S_IROTH
        is_fit = stat.S_ISREG(found.st_mode) and is_open and found.st_size <= most
        return os.read(fd, found.st_size) if is_fit else None
    finally:
        os.close(fd)


@functools.cache
def packaged_lists() -> tuple[str, bytes]:
    """Cached, so that it can be read ahead where the owner cannot read the installation."""
    path = f"{layout.DATA_DIR}/paths.toml"
    with open(path, "rb") as file:
        return path, file.read()


def list_files(owner: Owner) -> list[tuple[str, bytes]]:
    """The owner's additions to the name lists, if any."""
    path = f"{owner.home}/{layout.OWNER_CONFIG_DIR}/paths.toml"
    try:
        raw = read_small(path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", "make it readable, or remove it") from None
    return [] if raw is None else [(path, raw)]
