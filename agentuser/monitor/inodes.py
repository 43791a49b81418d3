"""Root's only acts inside a user's tree. Each is on a descriptor, and none follows a name."""

import os
import stat

from agentuser.linux import descriptors
from agentuser.monitor.call import Call, require
from agentuser.protocol import operations as op
from agentuser.protocol.wire import Done

_ACCESS, _DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
_OWNERS_RIGHTS = slice(12, 14)  # in an ACL's hex


def change(call: Call, asked: op.ChangeInodes) -> op.Numbers:
    """All are checked before any is made."""
    is_whole = len(asked.chosen) == len(call.fds) and {*asked.chosen} == {*range(len(asked.changes))}
    require(is_whole, "changes without their descriptors")
    pairs = [(fd, asked.changes[place]) for fd, place in zip(call.fds, asked.chosen, strict=True)]
    checked = set()  # most of a batch are alike in all that `_check` looks at
    for fd, wanted in pairs:
        found = call.inode(fd)
        if (facts := (found.st_mode, found.st_uid, found.st_gid, id(wanted))) not in checked:
            _check(call, found, wanted)
            checked.add(facts)
    return op.Numbers([_make(fd, wanted, call.owner.uid) for fd, wanted in pairs])


def _check(call: Call, found: os.stat_result, wanted: op.InodeChange) -> None:
    is_folder, acls = stat.S_ISDIR(found.st_mode), (wanted.access or "", wanted.default or "")
    require(all(len(text) % 2 == 0 and not text.strip("0123456789abcdef") for text in acls), "a bad ACL")
    if found.st_uid == call.owner.uid and is_folder and found.st_mode & stat.S_ISGID:
        # The owner's own write of an ACL would clear the bit, if it is not in the folder's group.
        same = wanted.access is None or wanted.access[_OWNERS_RIGHTS] == f"{found.st_mode >> 6 & 7:02x}"
        require(same and wanted.mode is None and wanted.group is None, "more than entries on a setgid folder")
        return
    call.user_of(found.st_uid)
    require(not (stat.S_ISBLK(found.st_mode) or stat.S_ISCHR(found.st_mode)), "a device")
    require(
        not stat.S_ISLNK(found.st_mode) or wanted == op.InodeChange(group=wanted.group), "a symlink's mode"
    )
    # A group that the owner is not in can only have come from a setgid folder.
    group = found.st_gid if wanted.group is None else wanted.group
    owners = group in (call.owner.gid, *call.owner.groups)
    require(owners or group == found.st_gid, "a group that is not the owner's")
    may_be_setgid = is_folder and (owners or found.st_mode & stat.S_ISGID)
    setgid = stat.S_ISGID if may_be_setgid else 0
    require(not (wanted.mode or 0) & ~(0o777 | setgid), "a setuid, setgid or sticky bit")


def _make(fd: int, wanted: op.InodeChange, owner: int) -> int:
    """The owner changes last, so after a crash the inode is still the agent's and is taken again."""
    try:
        if wanted.if_mode is not None and os.fstat(fd).st_mode != wanted.if_mode:
            return 0
        if wanted.mode is not None:
            if wanted.group is not None:  # first, so that a setgid bit never lands on the old group
                descriptors.chown(fd, -1, wanted.group)
            os.chmod(descriptors.link_to(fd), wanted.mode)
        if wanted.access is not None:
            descriptors.set_attribute(fd, _ACCESS, bytes.fromhex(wanted.access))
        if wanted.default:
            descriptors.set_attribute(fd, _DEFAULT, bytes.fromhex(wanted.default))
        elif wanted.default is not None:
            os.removexattr(descriptors.link_to(fd), _DEFAULT)
        if wanted.group is not None:
            descriptors.chown(fd, owner, wanted.group)
    except OSError as error:
        return error.errno or 1
    return 0


def open_file(call: Call, _: op.OpenFile) -> Done:
    found = call.inode(call.fds[0])
    call.user_of(found.st_uid)
    require(stat.S_ISREG(found.st_mode), "what is not a regular file")
    call.given.append(os.open(descriptors.link_to(call.fds[0]), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
    return Done()


def give_file(call: Call, asked: op.GiveFile) -> Done:
    call.account(asked.agent)
    for fd in call.fds:
        found = call.inode(fd)
        is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
        require(is_plain and found.st_uid == call.owner.uid, "what is not a plain file of the owner's")
    for fd in call.fds:
        descriptors.chown(fd, asked.agent, asked.agent)
    return Done()
