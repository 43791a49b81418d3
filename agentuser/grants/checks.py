"""What may be granted at all. Runs with the owner's credentials, so it reveals nothing else."""

import errno
import os
import pwd
import stat
from typing import NamedTuple

from agentuser import layout
from agentuser.errors import Error, Refused, usage
from agentuser.grants import sockets, validity
from agentuser.linux import descriptors, inodes, opening
from agentuser.model import acl, filesystems, names, rights
from agentuser.model.owner import Owner
from agentuser.model.policy import Policy
from agentuser.model.records import DEVICE
from agentuser.model.rights import R, W, X
from agentuser.quoting import quote
from agentuser.tree import acls
from agentuser.tree.classify import ORDINARY, Classifier

_KERNELS = ("/proc", "/sys", "/dev", "/run")
_OURS = (
    layout.STATE_DIR,
    layout.CONFIG_DIR,
    layout.INSTALL,
    layout.SUDOERS,
    layout.PAM_FILE,
    layout.LAUNCHER,
)
_SYSTEM = frozenset(
    {"/", "/boot", "/home", "/media", "/mnt", "/srv", "/tmp", "/var", "/var/tmp", "/var/lib", "/var/cache"}
    | {
        f"/usr{local}{name}"
        for local in ("", "/local")
        for name in ("", "/bin", "/sbin", "/lib", "/lib64", "/share")
    }
    | set(Policy().system_paths)
)


class Target(NamedTuple):
    path: str
    identity: str
    all_private: bool
    socket_user: int | None = None  # for a socket, whose it is


def resolve(path: str, verb: str) -> str:
    """The real path, which must exist."""
    if not path.startswith("/"):
        raise usage(f"'{path}' is not an absolute path")
    try:
        return os.path.realpath(path, strict=True)
    except (OSError, RecursionError) as error:
        reason = getattr(error, "strerror", None) or "Too many levels of symbolic links"
        own = "you can pass on only the access that you have"
        if filesystems.kind_at(path, inodes.mount_table()).startswith("fuse"):
            own = "FUSE admits no other user; mount it with -o allow_other, then use `agentuser run --draft`"
        hint = own if isinstance(error, PermissionError) else "check the path, or make it first"
        raise Refused(f"cannot {verb} {path}: {reason.lower()}; nothing was changed", hint) from None


def grantable(
    path: str,
    wanted: int,
    owner: Owner,
    policy: Policy,
    classifier: Classifier,
    include_private: bool,
    for_copy: bool,
) -> Target:
    verb = _verb(for_copy)
    real = resolve(path, verb)

    def refuse(reason: str, hint: str) -> Error:
        return Error(f"cannot {verb} {real}: {reason}; nothing was changed", hint)

    if real in _SYSTEM or real in policy.system_paths:
        raise refuse(
            "it is a system folder", "grant a project's folder; sessions already see the system's programs"
        )
    mode = there.st_mode if not for_copy and (there := opening.lstat(real)) else 0
    is_socket = stat.S_ISSOCK(mode)
    is_device = names.inside(real, "/dev") and (stat.S_ISCHR(mode) or stat.S_ISBLK(mode))
    is_served = is_socket and names.inside(real, "/run") and not names.inside(real, layout.RUN_DIR)
    if any(names.inside(real, folder) for folder in _KERNELS) and not (is_served or is_device):
        raise refuse(
            "nothing under /proc, /sys, /dev or /run can be granted, but for single devices and sockets",
            "copy what the agent needs into a project",
        )
    if any(names.inside(real, ours) or names.inside(ours, real) for ours in map(os.path.realpath, _OURS)):
        raise refuse("that would reach agentuser's own files", "grant a project's folder")
    if forbidden := validity.forbidden_by(policy, owner, real):
        raise refuse(
            f"host policy forbids granting {forbidden}",
            f"grant a narrower path, or ask an admin ({layout.CONFIG})",
        )
    if is_device:
        from agentuser.grants import devices  # few grants are of one

        if obstacle := devices.obstacle(real, wanted, policy):
            raise refuse(*obstacle)
        return Target(real, DEVICE, False)
    if wanted & W and names.inside(os.path.realpath(owner.home), real):
        raise refuse("with a writable home folder, sshd would refuse your login", "grant a folder inside it")
    try:
        fd = opening.open_path(real)
    except OSError as error:
        raise refuse(os.strerror(error.errno or 0).lower(), "check the path") from None
    try:
        found = os.fstat(fd)
        is_folder = stat.S_ISDIR(found.st_mode)
        if is_socket and stat.S_ISSOCK(found.st_mode):
            if obstacle := sockets.obstacle(fd, real, wanted, owner, policy, include_private):
                raise refuse(*obstacle)
            return Target(real, inodes.identity(fd), False, found.st_uid)
        if is_socket or not (is_folder or stat.S_ISREG(found.st_mode)):
            raise refuse(
                "it is not a file, folder or socket", "to reach a service, use `agentuser net allow`"
            )
        secret = classifier.classify(real, found.st_mode, ORDINARY).secret or any(
            names.inside(real, place) for place in classifier.secret_places
        )
        if secret and not include_private:
            again = f"agentuser grant {quote(real)} {rights.show(wanted)} --include-private"
            raise refuse("it holds secrets", f"prefer a token; if you mean it: {again}")
        if obstacle := _obstacle(fd, real, found, wanted, owner, for_copy):
            raise refuse(*obstacle)
        return Target(real, inodes.lasting_identity(fd), _all_private(fd, found) if is_folder else False)
    finally:
        os.close(fd)


def check_route(path: str, writable: list[str], for_copy: bool = False) -> None:
    """An agent can put a symlink where a path that gets granted again, as by a playbook, used to be."""
    refusal = f"cannot {_verb(for_copy)} {path}"
    try:
        links = [step.path for step in opening.resolve(path) if step.is_link]
    except OSError:
        raise Error(f"{refusal}: too many levels of symbolic links", "name the real path") from None
    for link in links:
        if any(names.inside(link, top) for top in writable):
            raise Error(
                f"{refusal}: an agent could have made the symlink {link}; nothing was changed",
                f"if you mean it, name the real path: {quote(os.path.realpath(path))}",
            )


def _verb(for_copy: bool) -> str:
    return "make a draft of" if for_copy else "grant"


def _obstacle(
    fd: int, path: str, found: os.stat_result, wanted: int, owner: Owner, for_copy: bool
) -> tuple[str, str] | None:
    """Why no ACL can be written there. What all may read needs none, unless it is another user's."""
    needed = R | X if stat.S_ISDIR(found.st_mode) else R
    open_to_all = not wanted & W and found.st_mode & needed == needed
    if found.st_uid != owner.uid:
        if (
            open_to_all
            and found.st_uid == 0
            and os.access(descriptors.link_to(fd), needed, effective_ids=True)
        ):
            return None
        hint = "act for its owner with --owner" if owner.uid == 0 else "you can grant only what you own"
        return f"it belongs to {_user_name(found.st_uid)}, not to {owner.name}", hint
    if open_to_all and os.fstatvfs(fd).f_flag & os.ST_RDONLY:
        return None
    if os.fstatvfs(fd).f_flag & os.ST_RDONLY:
        return "its filesystem is read-only", "remount it, or move the project"
    if not for_copy and (fault := _without_acls(fd, path, open_to_all)):
        return fault, filesystems.DRAFT_HINT
    if found.st_mode & stat.S_ISGID and owner.uid and found.st_gid not in owner.groups:
        return (
            "it is setgid for a group that you are not in, and an ACL would clear that",
            "join the group first",
        )
    if found.st_nlink > 1 and stat.S_ISREG(found.st_mode) and not open_to_all:
        return "it has hard links elsewhere, which would be granted too", "grant a copy of it"
    if not os.access(descriptors.link_to(fd), needed, effective_ids=True):
        return "you cannot read it yourself", f"chmod u+rX {quote(path)}"
    return None


def _without_acls(fd: int, path: str, open_to_all: bool) -> str:
    kind = filesystems.kind_at(path, inodes.mount_table())
    try:
        os.getxattr(descriptors.link_to(fd), acl.ACCESS)
    except OSError as error:
        if error.errno != errno.ENODATA:
            return f"{kind} has no POSIX ACLs"
    return (
        f"{kind} stores POSIX ACLs but ignores them"
        if filesystems.ignores_acls(kind) and not open_to_all
        else ""
    )


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"


def _all_private(fd: int, found: os.stat_result) -> bool:
    """Whether the folder and all of its entries are owner-only, as under umask 077."""

    def private(handle: int, mode: int) -> bool:
        current = acls.read(handle, mode)  # another agent's entry shows in the mode, but not here
        return stat.S_ISLNK(mode) or not (current.other or current.group & current.group_bits)

    if not private(fd, found.st_mode):
        return False
    with os.scandir(descriptors.link_to(fd)) as entries:
        for entry in entries:
            try:
                handle = os.open(entry.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
            except FileNotFoundError:
                continue
            try:
                if not private(handle, os.fstat(handle).st_mode):
                    return False
            finally:
                os.close(handle)
    return True
