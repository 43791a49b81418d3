"""What an agent made: opened to the owner while the agent runs, and made the owner's afterwards.

Only root can change an inode that is the agent's, so the monitor does that.
"""

import os
import stat

from agentuser.model import acl, guards, names, rules, targets
from agentuser.model.acl import Acl, Entries
from agentuser.model.rights import RWX, R, X
from agentuser.protocol.operations import InodeChange
from agentuser.tree import survey
from agentuser.tree.acls import Acls, RootPlan
from agentuser.tree.state import DirState, Node


def open_to_owner(writer: Acls, node: Node, current: Acl, wants: Entries) -> bytes | None:
    """The agent stays the inode's owner, since only an owner can chmod it.

    Returns what an inode like this one can be given with no more ado: an ACL, or nothing.
    """
    job, maker = writer.job, node.stat.st_uid
    baseline = writer.derive(current)
    entries = targets.entries(baseline, wants, node.is_folder)
    entries[job.owner.uid] = RWX if node.is_folder else baseline.user | R
    entries[maker] = entries[job.owner.uid]  # has no effect, but marks the owner's entry as ours
    sticky = node.is_folder and node.stat.st_mode & stat.S_ISVTX  # would keep the owner from its entries
    if not sticky and all(current.allows(uid) == rights for uid, rights in entries.items() if uid != maker):
        return b""
    if sticky:
        writer.by_root.now(
            node.fd, node.path, InodeChange(mode=stat.S_IMODE(node.stat.st_mode) & (stat.S_ISGID | 0o777))
        )
    target = acl.add(baseline, entries)
    is_written = writer.write(node, False, target, Acl(baseline.user, 0, baseline.other))
    return acl.encode(target) if is_written and not sticky else None


def is_private(node: Node, parent: DirState, owner: int) -> bool:
    """Whether an agent's folder is to stay as it is until handback, as postgres and gpg insist.

    No mode keeps root's programs out, and under umask 077 this mode says nothing.
    """
    return node.is_folder and not node.stat.st_mode & 0o077 and owner != 0 and parent.umask & 0o077 != 0o077


def goes_early(node: Node) -> bool:
    """An ACL would show an agent's 0600 file as 0660, and ssh refuses such a key of its caller's."""
    return node.is_file and not node.stat.st_mode & 0o077 and node.stat.st_nlink == 1


def baseline_for(writer: Acls, node: Node, parent: DirState, current: Acl) -> tuple[Acl, int]:
    """The permissions and group that the owner would have given it, or that the file it replaced had."""
    gid, raw = (node.is_file and parent.originals.get(node.name)) or (parent.new_gid, b"")
    if gid not in writer.job.owner.groups:
        gid = parent.new_gid
    replaced = acl.decode(raw) if raw else None
    return targets.handed_back(
        writer.derive(current), replaced, parent.default, parent.umask, node.is_folder
    ), gid


def take(
    writer: Acls, node: Node, baseline: Acl, gid: int, wants: Entries, setgid: bool = False
) -> RootPlan | None:
    """It keeps a group that the owner is not in only if the kernel gave it that, in a setgid folder."""
    owner = writer.job.owner
    if gid not in (owner.gid, *owner.groups):
        setgid = setgid and gid == node.stat.st_gid and bool(node.stat.st_mode & stat.S_ISGID)
        gid = gid if gid == node.stat.st_gid else owner.gid
    return writer.take(node, baseline, wants, gid, stat.S_ISGID * setgid)


def note_risks(writer: Acls, node: Node, parent: DirState) -> None:
    """Tell `review` about executables, build files and symlinks that the agent made."""
    job, agent = writer.job, node.stat.st_uid
    if node.is_link:
        grant = rules.nearest((grant for grant in job.former if grant.agent == agent), node.path)
        if not leads_inside(node.path, grant.path if grant else job.root):
            writer.tally.find(agent, node.path, "symlink", os.readlink("", dir_fd=node.fd))
    elif node.is_file and not parent.vendored and not parent.protected:
        if job.lists.build.match(node.path):
            writer.tally.find(agent, node.path, guards.BUILD)
        elif node.stat.st_mode >> 6 & X:
            writer.tally.find(agent, node.path, "executable")


def leads_inside(path: str, folder: str) -> bool:
    if len(path) > survey.MAX_PATH:
        return False
    try:
        return names.inside(os.path.realpath(path), folder)
    except (OSError, RecursionError, ValueError):
        return False
