"""Mount calls. Targets are descriptors, so that no path can be swapped between check and use."""

import ctypes
import os
import stat

from agentuser.linux.libc import AT_EMPTY_PATH, U64, check, libc, syscall

READ_ONLY, NO_SUID, NO_DEV, NO_EXEC = 1, 2, 4, 8  # the same values for mount and mount_setattr

_AT_RECURSIVE, _MS_REC, _MS_PRIVATE = 0x8000, 0x4000, 1 << 18
_MNT_DETACH, _UMOUNT_NOFOLLOW = 2, 8
_OPEN_TREE_CLONE, _MOUNT_ATTR_IDMAP = 1, 0x100000
_MOVE_MOUNT_F_EMPTY_PATH, _MOVE_MOUNT_T_EMPTY_PATH = 0x04, 0x40
SYS_OPEN_TREE, SYS_MOVE_MOUNT, SYS_MOUNT_SETATTR = 428, 429, 442


class _MountAttr(ctypes.Structure):
    """struct mount_attr"""

    _fields_ = (("attr_set", U64), ("attr_clr", U64), ("propagation", U64), ("userns_fd", U64))


def mount(kind: str, target: str, flags: int, options: str = "") -> None:
    raw = kind.encode()
    check(libc.mount(raw, os.fsencode(target), raw, ctypes.c_ulong(flags), options.encode()), f"mount {kind}")


def make_private() -> None:
    check(libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None), "mount --make-rprivate")


def clone(fd: int, flags: int, *, recursive: bool = False, ids: int = 0, clear: int = 0) -> int:
    """A detached, private bind mount of what `fd` names, with `flags` added to the source's own.

    `ids` is a user namespace, through whose map the mount shows owners. The flags in `clear` are taken off.
    """
    depth = _AT_RECURSIVE if recursive else 0
    how = _OPEN_TREE_CLONE | os.O_CLOEXEC | AT_EMPTY_PATH | depth
    tree = syscall("open_tree", SYS_OPEN_TREE, fd, b"", how)
    flags |= _MOUNT_ATTR_IDMAP if ids else 0
    attributes = bytes(_MountAttr(attr_set=flags, attr_clr=clear, propagation=_MS_PRIVATE, userns_fd=ids))
    syscall("mount_setattr", SYS_MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH | depth, attributes, len(attributes))
    return tree


def set_read_only(fd: int, read_only: bool) -> None:
    """EBUSY if a file is open for writing."""
    attributes = bytes(_MountAttr(attr_set=READ_ONLY) if read_only else _MountAttr(attr_clr=READ_ONLY))
    syscall("mount_setattr", SYS_MOUNT_SETATTR, fd, b"", AT_EMPTY_PATH, attributes, len(attributes))


def attach(tree: int, target: int) -> None:
    """Attach a detached mount, or move an attached one."""
    flags = _MOVE_MOUNT_F_EMPTY_PATH | _MOVE_MOUNT_T_EMPTY_PATH
    syscall("move_mount", SYS_MOVE_MOUNT, tree, b"", target, b"", flags)


def unmount(name: str, *, lazy: bool = False) -> None:
    check(libc.umount2(os.fsencode(name), _UMOUNT_NOFOLLOW | (_MNT_DETACH if lazy else 0)), "umount")


def pivot_here() -> None:
    """Make the current folder the root, and drop the old root."""
    check(libc.pivot_root(b".", b"."), "pivot_root")
    check(libc.umount2(b".", _MNT_DETACH), "umount")
    os.chdir("/")


def clone_path(source: str, flags: int, recursive: bool = False) -> int:
    """For root's own paths."""
    fd = os.open(source, os.O_PATH)
    try:
        return clone(fd, flags, recursive=recursive)
    finally:
        os.close(fd)


def place(tree: int, path: str) -> None:
    """Attach a detached mount at a path of root's own, which is made if need be, and close it."""
    if stat.S_ISDIR(os.fstat(tree).st_mode):
        os.makedirs(path, exist_ok=True)
    elif not os.path.exists(path):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.mknod(path)
    attach(tree, target := os.open(path, os.O_PATH | os.O_NOFOLLOW))
    os.close(target)
    os.close(tree)
