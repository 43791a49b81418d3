"""What filesystems cannot do: some store an ACL and then ignore it, and many cannot hold a draft."""

import re
from collections.abc import Mapping

from agentuser import layout
from agentuser.model import names

DRAFT_HINT = "work on a copy with `agentuser run --draft`, or move the project to ext4, XFS, Btrfs or tmpfs"
DRAFTS_HOME_HINT = f"keep {layout.STATE_DIR} on ext4 or XFS, or on Btrfs with Linux 5.15 or later"

_IGNORING = ("fuse", "fuseblk", "9p", "vboxsf", "prl_fs", "cifs", "smb3")
_ENFORCING = ("fuse.fuse-overlayfs", "fuse.glusterfs", "fuse.ceph-fuse")  # they have the kernel check ACLs
# The Linux from which each has id-mapped mounts, by mount_setattr(2). One in neither list may have them.
_ID_MAPPED_FROM = {"ext4": (5, 12), "xfs": (5, 12), "btrfs": (5, 15), "f2fs": (5, 18), "tmpfs": (6, 3)}
_NEVER_ID_MAPPED = ("overlay", "nfs", "nfs4", "ramfs")


def kind_at(path: str, mounts: Mapping[str, str]) -> str:
    """The type of the filesystem that holds the path. `mounts` has the type at each mount point."""
    return mounts.get(max((point for point in mounts if names.inside(path, point)), key=len, default=""), "")


def ignores_acls(kind: str) -> bool:
    return kind.partition(".")[0] in _IGNORING and kind not in _ENFORCING


def kernel_version(release: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def why_no_drafts(kind: str, release: str) -> str:
    """Why this Linux cannot keep drafts on that kind of filesystem. Empty if nothing is known against it."""
    if kind in _NEVER_ID_MAPPED:
        return f"drafts need id-mapped mounts, which {kind} lacks"
    if kernel_version(release) < (oldest := _ID_MAPPED_FROM.get(kind, ())):
        return f"drafts on {kind} need Linux {'.'.join(map(str, oldest))}, and this is {release}"
    return ""
