"""The steps by which a service changes its session's mounts. It plans them, and finds every place.

Each step is made inside the session's mount namespace, where the kernel refuses any place outside it.
There the monitor makes system calls on descriptors, and opens, imports and runs nothing by path.
"""

import errno
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from agentuser.linux import credentials, descriptors, mounts, process
from agentuser.model.policy import Policy
from agentuser.monitor.call import Call, require
from agentuser.monitor.open_checks import OpenChecks
from agentuser.protocol import operations as op

_SAFE = mounts.NO_SUID | mounts.NO_DEV


class MountSteps:
    def __init__(
        self, agent: int, namespace: int, root: int, hidden: int, checks: OpenChecks | None, ids: int
    ) -> None:
        self._open_checks = checks
        self._ids = ids  # with containers, the map that keeps their users from owning files; otherwise 0
        self._host = os.open("/proc/self/ns/mnt", os.O_RDONLY), os.open("/", os.O_PATH)
        self._agent, self._namespace, self._root, self._hidden = agent, namespace, root, hidden
        self._own_devices = {os.stat(path, dir_fd=root).st_dev for path in (".", "dev/shm")}
        self._made: set[int] = set()  # the ids of the mounts that the service asked for, and so may change
        # The names of the hidden copies that were made before the last `unpin`, and since.
        self._old_copies: list[str] = []
        self._new_copies: list[str] = []
        self._opened: list[int] = []  # closed at the end of the step
        self._source_tree = -1  # what `bind` or `map` is about to attach

    def close(self) -> None:
        for fd in (*self._host, self._namespace, self._root, self._hidden):
            os.close(fd)

    def change(self, call: Call, asked: op.ChangeMounts) -> int:
        """Returns an errno, or 0."""
        step = _STEPS[asked.step]
        require(len(call.fds) == step.descriptors, "a step with the wrong descriptors")
        is_one_name = asked.name not in ("", ".", "..") and "/" not in asked.name
        require(is_one_name if step.takes_name else not asked.name, "a step with the wrong kind of name")
        try:
            if asked.step == "device":
                require(_may_pass_on(call, call.fds[0], asked.read_only), "a device that may not be granted")
            if step.clone_source:  # only the host's namespace can clone the host's mounts
                self._source_tree = self._closed_later(step.clone_source(self, call, asked))
                if asked.check_opens and self._open_checks:
                    self._open_checks.mark(self._source_tree, call.owner.uid)
            process.setns(self._namespace, process.CLONE_NEWNS)
            try:
                if step.on_own_mount and descriptors.mount_id(call.fds[0], asked.name) not in self._made:
                    return errno.EINVAL
                step.act(self, call, asked)
            finally:
                self._return_to_host()
        except OSError as error:
            return error.errno or errno.EINVAL
        finally:
            while self._opened:
                os.close(self._opened.pop())
        return 0

    def _return_to_host(self) -> None:
        namespace, root = self._host
        process.setns(namespace, process.CLONE_NEWNS)
        os.fchdir(root)
        os.chroot(".")

    def _clone_source(self, call: Call, asked: op.ChangeMounts) -> int:
        source, place = call.fds
        found = call.inode(source)
        is_there_already = (
            os.path.samestat(found, os.fstat(place)) and descriptors.mount_id(place) in self._made
        )
        require(
            is_there_already or _may_show(call, source, found, asked.read_only), "to mount a stranger's file"
        )
        ids = self._ids if stat.S_ISDIR(found.st_mode) and not asked.read_only else 0
        return mounts.clone(source, _SAFE | (mounts.READ_ONLY if asked.read_only else 0), ids=ids)

    def _clone_draft(self, call: Call, _: op.ChangeMounts) -> int:
        """In a draft, what is the owner's shows as the agent's."""
        source = call.fds[0]
        require(call.inode(source).st_uid == call.owner.uid, "to mount a stranger's file")
        ids = self._closed_later(process.id_map(call.owner.uid, call.owner.gid, self._agent))
        return mounts.clone(source, _SAFE, ids=ids)

    def _attach_device(self, call: Call, asked: op.ChangeMounts) -> None:
        """A new node with a device's numbers, which only root and the agent can open."""
        source, place = call.fds
        name = os.urandom(8).hex()
        os.mknod(name, stat.S_IFCHR, os.fstat(source).st_rdev, dir_fd=self._hidden)
        os.chown(name, 0, self._agent, dir_fd=self._hidden)
        os.chmod(name, 0o640 if asked.read_only else 0o660, dir_fd=self._hidden)
        node = self._closed_later(os.open(name, os.O_PATH, dir_fd=self._hidden))
        # A read-only mount keeps the node's mode as it is, and does not stop writes to the device.
        flags = mounts.NO_SUID | mounts.NO_EXEC | mounts.READ_ONLY
        self._attach(self._closed_later(mounts.clone(node, flags, clear=mounts.NO_DEV)), place)

    def _make_place(self, call: Call, asked: op.ChangeMounts) -> None:
        """Reply with an entry of a folder on the session's own tmpfs, which is made if it is missing."""
        (folder,) = call.fds
        found = os.fstat(folder)
        require(found.st_dev in self._own_devices, "to make a place outside the session's tmpfs")
        if found.st_uid == 0 and not found.st_mode & 0o777:  # a cover, which now needs a way to a grant in it
            os.chmod(".", 0o111, dir_fd=folder)
        call.given.append(_entry(folder, asked.name, asked.step == "folder", 0o755))

    def _attach_source(self, call: Call, _: op.ChangeMounts) -> None:
        self._attach(self._source_tree, call.fds[1])

    def _cover(self, call: Call, _: op.ChangeMounts) -> None:
        """Hide a place under an empty file or folder that nobody can open."""
        (place,) = call.fds
        blank = self._hidden_entry(like=place)[1]
        self._attach(self._closed_later(mounts.clone(blank, _SAFE | mounts.NO_EXEC)), place)

    def _set_read_only(self, call: Call, asked: op.ChangeMounts) -> None:
        """Or writable, but only if the source is the owner's and is not read-only on the host."""
        mount, source = call.fds
        require(os.path.sameopenfile(mount, source), "a source that is not the mount's")
        require(asked.read_only or os.fstat(source).st_uid == call.owner.uid, "to open a stranger's file")
        if self._ids and not asked.read_only:  # it may have been mounted without the map
            raise OSError(errno.EINVAL, "it must be mounted anew")
        is_read_only_on_host = bool(os.fstatvfs(source).f_flag & os.ST_RDONLY)
        mounts.set_read_only(mount, asked.read_only or is_read_only_on_host)

    def _park(self, call: Call, _: op.ChangeMounts) -> None:
        """Move a mount out of the agent's sight."""
        (mount,) = call.fds
        mounts.attach(mount, self._hidden_entry(like=mount)[1])

    def _move(self, call: Call, _: op.ChangeMounts) -> None:
        mount, place = call.fds
        mounts.attach(mount, place)

    def _unmount(self, call: Call, asked: op.ChangeMounts) -> None:
        """`unmount` fails if the mount is in use, and `detach` does not. A place that we made goes too."""
        os.fchdir(call.fds[0])
        mounts.unmount(asked.name, lazy=asked.step == "detach")
        if os.stat(".").st_dev not in self._own_devices:
            return
        if stat.S_ISDIR(os.lstat(asked.name).st_mode):
            os.rmdir(asked.name)
        else:
            os.unlink(asked.name)

    def _copy(self, call: Call, _: op.ChangeMounts) -> None:
        """Reply with a hidden, read-only copy of a mount, in which the service then pins names."""
        (mount,) = call.fds
        name, place = self._hidden_entry(like=mount)
        copy = self._closed_later(mounts.clone(mount, _SAFE | mounts.READ_ONLY))
        self._attach(copy, place)
        self._new_copies.append(name)
        call.given.append(os.dup(copy))

    def _pin(self, call: Call, _: op.ChangeMounts) -> None:
        """Mount a place on itself. Nobody in the namespace can rename or remove a mount point."""
        (place,) = call.fds
        mounts.attach(self._closed_later(mounts.clone(place, _SAFE)), place)

    def _unpin(self, _: Call, __: op.ChangeMounts) -> None:
        """Drop the copies from before the last `unpin`, with their pins. Newer ones have replaced them."""
        os.fchdir(self._hidden)
        for name in self._old_copies:
            mounts.unmount(name, lazy=True)
            os.rmdir(name)
        self._old_copies, self._new_copies = self._new_copies, []

    def _attach(self, tree: int, place: int) -> None:
        mounts.attach(tree, place)
        self._made.add(descriptors.mount_id(tree))

    def _hidden_entry(self, like: int) -> tuple[str, int]:
        """A new file or folder, as `like` is, with mode 0 and in a folder that only root can enter."""
        name = os.urandom(8).hex()
        return name, self._closed_later(_entry(self._hidden, name, stat.S_ISDIR(os.fstat(like).st_mode), 0))

    def _closed_later(self, fd: int) -> int:
        self._opened.append(fd)
        return fd


class _MountStep(NamedTuple):
    act: Callable[[MountSteps, Call, op.ChangeMounts], None]  # inside the session's namespace
    descriptors: int
    takes_name: bool = False
    on_own_mount: bool = False  # its first descriptor, or the name in that, is on a mount of the service's
    clone_source: Callable[[MountSteps, Call, op.ChangeMounts], int] | None = None


_STEPS: dict[op.Step, _MountStep] = {
    "folder": _MountStep(MountSteps._make_place, 1, takes_name=True),
    "file": _MountStep(MountSteps._make_place, 1, takes_name=True),
    "bind": _MountStep(MountSteps._attach_source, 2, clone_source=MountSteps._clone_source),
    "map": _MountStep(MountSteps._attach_source, 2, clone_source=MountSteps._clone_draft),
    "device": _MountStep(MountSteps._attach_device, 2),
    "cover": _MountStep(MountSteps._cover, 1),
    "flag": _MountStep(MountSteps._set_read_only, 2, on_own_mount=True),
    "park": _MountStep(MountSteps._park, 1, on_own_mount=True),
    "move": _MountStep(MountSteps._move, 2, on_own_mount=True),
    "unmount": _MountStep(MountSteps._unmount, 1, takes_name=True, on_own_mount=True),
    "detach": _MountStep(MountSteps._unmount, 1, takes_name=True, on_own_mount=True),
    "copy": _MountStep(MountSteps._copy, 1, on_own_mount=True),
    "pin": _MountStep(MountSteps._pin, 1, on_own_mount=True),
    "unpin": _MountStep(MountSteps._unpin, 0),
}


def _may_show(call: Call, source: int, found: os.stat_result, read_only: bool) -> bool:
    """Whether a source is one that the owner could grant, or one of the session's own files."""
    is_owners = found.st_uid == call.owner.uid
    is_services = found.st_uid == call.caller.service_uid
    if stat.S_ISSOCK(found.st_mode):
        if is_owners:
            return True
        listed = map(os.path.realpath, call.policy.socket_paths)
        if found.st_uid == 0 and os.readlink(descriptors.link_to(source)) not in listed:
            return False
        return bool(found.st_mode & stat.S_IWOTH)
    if stat.S_ISLNK(found.st_mode):
        return is_services and read_only
    if stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode):
        is_public = found.st_uid == 0 and bool(found.st_mode & stat.S_IROTH)
        return is_owners or (read_only and (is_public or is_services))
    return False


def listed_devices(policy: Policy) -> set[str]:
    """The real paths of all that `device_paths` matches now."""
    import glob  # few sessions have a device

    return {os.path.realpath(path) for pattern in policy.device_paths for path in glob.glob(pattern)}


def _may_pass_on(call: Call, source: int, read_only: bool) -> bool:
    """Whether a source is a character device that host policy lists, and that the owner could open.

    It is not opened to find out: that alone can reset a serial port or start a watchdog.
    """
    found, path = os.fstat(source), os.readlink(descriptors.link_to(source))
    if not (stat.S_ISCHR(found.st_mode) and path in listed_devices(call.policy)):
        return False

    def as_owner() -> None:
        credentials.become(call.owner.uid, call.owner.gid, call.owner.groups)
        if not os.access(path, os.R_OK if read_only else os.R_OK | os.W_OK):
            raise PermissionError

    # In a mount namespace of its own, a service could give any node a listed name.
    return os.path.samestat(found, os.lstat(path)) and not process.attempt(as_owner)


def _entry(folder: int, name: str, is_folder: bool, mode: int) -> int:
    try:
        if is_folder:
            os.mkdir(name, mode, dir_fd=folder)
        else:
            os.mknod(name, stat.S_IFREG | mode, dir_fd=folder)
    except FileExistsError:
        pass
    return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
