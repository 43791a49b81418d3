"""The steps by which a service changes its session's mounts. It plans them, and finds every place.

Each step is made inside the session's mount namespace, where the kernel refuses any place outside it.
There the monitor makes system calls on descriptors, and opens, imports and runs nothing by path.
"""

import errno
import os
import stat

from agentuser.linux import descriptors, mounts, process
from agentuser.monitor.call import Call, require
from agentuser.protocol import operations as op

_SAFE = mounts.NO_SUID | mounts.NO_DEV
_DESCRIPTORS = {"bind": 2, "map": 2, "flag": 2, "move": 2, "unpin": 0}  # one for the others


class MountSteps:
    def __init__(self, agent: int, namespace: int, root: int, hidden: int) -> None:
        self._host = os.open("/proc/self/ns/mnt", os.O_RDONLY), os.open("/", os.O_PATH)
        self._agent, self._namespace, self._root, self._hidden = agent, namespace, root, hidden
        self._own_devices = {os.stat(path, dir_fd=root).st_dev for path in (".", "dev/shm")}
        self._made: set[int] = set()  # the ids of the mounts that the service asked for, and so may change
        self._copies: tuple[list[str], list[str]] = [], []  # before the last `unpin`, and since

    def close(self) -> None:
        for fd in (*self._host, self._namespace, self._root, self._hidden):
            os.close(fd)

    def change(self, call: Call, asked: op.ChangeMounts) -> int:
        require(len(call.fds) == _DESCRIPTORS.get(asked.step, 1), "a step with the wrong descriptors")
        is_named = asked.name not in ("", ".", "..") and "/" not in asked.name
        wants_name = asked.step in ("folder", "file", "unmount", "detach")
        require(is_named if wants_name else not asked.name, "a step with the wrong kind of name")
        trees: list[int] = []
        try:
            if asked.step == "bind":  # only the host's namespace can clone the host's mounts
                trees.append(self._source(call, asked.read_only, *call.fds))
            elif asked.step == "map":  # a draft, in which what is the owner's shows as the agent's
                require(call.inode(call.fds[0]).st_uid == call.owner.uid, "to mount a stranger's file")
                trees.append(process.id_map(call.owner.uid, call.owner.gid, self._agent))
                trees.insert(0, mounts.clone(call.fds[0], _SAFE, ids=trees[0]))
            process.setns(self._namespace, process.CLONE_NEWNS)
            try:
                self._step(call, asked, trees)
            finally:
                process.setns(self._host[0], process.CLONE_NEWNS)
                os.fchdir(self._host[1])
                os.chroot(".")
        except OSError as error:
            return error.errno or errno.EINVAL
        finally:
            for tree in trees:
                os.close(tree)
        return 0

    def _source(self, call: Call, read_only: bool, source: int, target: int) -> int:
        """What the owner could grant, a file of the session's, or what the session has there already."""
        found = call.inode(source)
        is_again = os.path.samestat(found, os.fstat(target)) and descriptors.mount_id(target) in self._made
        is_public = found.st_uid == 0 and found.st_mode & stat.S_IROTH
        is_lent = read_only and (is_public or found.st_uid == call.caller.service_uid)
        is_own_link = stat.S_ISLNK(found.st_mode) and found.st_uid == call.caller.service_uid
        is_plain = stat.S_ISDIR(found.st_mode) or stat.S_ISREG(found.st_mode) or is_own_link
        is_allowed = is_plain and (is_lent or found.st_uid == call.owner.uid)
        if stat.S_ISSOCK(found.st_mode):  # the owner's, or open to all; root's only if host policy lists it
            listed = map(os.path.realpath, call.policy.socket_paths)
            may_lend = found.st_uid != 0 or os.readlink(descriptors.link_to(source)) in listed
            is_allowed = found.st_uid == call.owner.uid or (may_lend and bool(found.st_mode & stat.S_IWOTH))
        require(is_again or is_allowed, "to mount a stranger's file")
        return mounts.clone(source, _SAFE | mounts.READ_ONLY * read_only)

    def _step(self, call: Call, asked: op.ChangeMounts, opened: list[int]) -> None:
        step, fds = asked.step, call.fds

        def closed_later(fd: int) -> int:
            opened.append(fd)
            return fd

        def attach(tree: int, target: int) -> None:
            mounts.attach(tree, target)
            self._made.add(descriptors.mount_id(tree))

        if step == "unpin":  # drop the copies that came before the last `unpin`
            os.fchdir(self._hidden)
            for name in self._copies[0]:
                mounts.unmount(name, lazy=True)
                os.rmdir(name)
            self._copies = self._copies[1], []
        elif step in ("folder", "file"):  # reply with an entry of our own tmpfs, made if need be
            found = os.fstat(fds[0])
            require(found.st_dev in self._own_devices, "to make a place outside the session's tmpfs")
            if found.st_uid == 0 and not found.st_mode & 0o777:
                os.chmod(".", 0o111, dir_fd=fds[0])  # a cover, with a grant inside it
            call.given.append(_entry(fds[0], asked.name, step == "folder", 0o755))
        elif step in ("bind", "map"):  # a source, on a place
            attach(opened[0], fds[1])
        elif step == "cover":  # a place, with an empty file or folder that nobody can open
            blank = closed_later(self._fresh(fds[0])[1])
            attach(closed_later(mounts.clone(blank, _SAFE | mounts.NO_EXEC)), fds[0])
        else:
            if descriptors.mount_id(fds[0], asked.name) not in self._made:
                raise OSError(errno.EINVAL, "not a mount that the service asked for")
            if step == "flag":  # a mount, with its source: what is read-only on the host stays so
                require(os.path.sameopenfile(*fds), "a source that is not the mount's")
                is_owners = os.fstat(fds[1]).st_uid == call.owner.uid
                require(asked.read_only or is_owners, "to open a stranger's file")
                stays = bool(os.fstatvfs(fds[1]).f_flag & os.ST_RDONLY)
                mounts.set_read_only(fds[0], asked.read_only or stays)
            elif step in ("park", "move"):  # a mount, out of sight or to a place
                mounts.attach(fds[0], fds[1] if step == "move" else closed_later(self._fresh(fds[0])[1]))
            elif step == "copy":  # reply with a hidden copy of a mount, in which to pin
                name, place = self._fresh(fds[0])
                tree = closed_later(mounts.clone(fds[0], _SAFE | mounts.READ_ONLY))
                attach(tree, closed_later(place))
                self._copies[1].append(name)
                call.given.append(os.dup(tree))
            elif step == "pin":  # a place, on itself
                mounts.attach(closed_later(mounts.clone(fds[0], _SAFE)), fds[0])
            else:  # the mount on a folder's entry, unless it is busy or even so
                os.fchdir(fds[0])
                mounts.unmount(asked.name, lazy=step == "detach")
                if os.stat(".").st_dev in self._own_devices:
                    (os.rmdir if stat.S_ISDIR(os.lstat(asked.name).st_mode) else os.unlink)(asked.name)

    def _fresh(self, like: int) -> tuple[str, int]:
        name = os.urandom(8).hex()
        return name, _entry(self._hidden, name, stat.S_ISDIR(os.fstat(like).st_mode), 0)


def _entry(folder: int, name: str, is_folder: bool, mode: int) -> int:
    try:
        if is_folder:
            os.mkdir(name, mode, dir_fd=folder)
        else:
            os.mknod(name, stat.S_IFREG | mode, dir_fd=folder)
    except FileExistsError:
        pass
    return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
