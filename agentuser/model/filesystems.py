"""Filesystems that store an ACL and then ignore it, so that no system call shows the fault."""

from collections.abc import Mapping

from agentuser.model import names

DRAFT_HINT = "work on a copy with `agentuser run --draft`, or move the project to ext4, XFS, Btrfs or tmpfs"

_IGNORING = ("fuse", "fuseblk", "9p", "vboxsf", "prl_fs", "cifs", "smb3")
_ENFORCING = ("fuse.fuse-overlayfs", "fuse.glusterfs", "fuse.ceph-fuse")  # they have the kernel check ACLs


def kind_at(path: str, mounts: Mapping[str, str]) -> str:
    """The type of the filesystem that holds the path. `mounts` has the type at each mount point."""
    return mounts.get(max((point for point in mounts if names.inside(path, point)), key=len, default=""), "")


def ignores_acls(kind: str) -> bool:
    return kind.partition(".")[0] in _IGNORING and kind not in _ENFORCING
