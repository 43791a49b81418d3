"""Init's part in letting an agent change the modes and times of its owner's files.

Only an inode's owner may do that. So init catches each such call, finds its target with the agent's own
rights, and passes on those for an inode of the owner's. Nothing here is trusted: the chmod server checks
the descriptor, and a call that it declines goes on to the kernel, which refuses it.

Outside, the owner and the agent would be one user, and handback makes them so. So a `chown` between the two,
as xz and many editors make for a file's replacement, succeeds and changes nothing.
"""

import os

from agentuser.linux.interception import (
    UTIME_NOW,
    UTIME_OMIT,
    InterceptedCall,
    Listener,
    TwoTimes,
    Utimbuf,
    XattrArgs,
)
from agentuser.linux.libc import AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW
from agentuser.protocol.session import Answer, ChmodRequest, NeedsChmodServer
from agentuser.protocol.wire import Channel

_ACCESS, _DEFAULT = b"system.posix_acl_access", b"system.posix_acl_default"
_OWN = {b"/proc/self/": b"", b"/proc/thread-self/": b"", b"/dev/fd/": b"fd/"}  # these would lead to init's
_PATH_MAX, _XATTR_SIZE_MAX = 4096, 65536
_MAX_WAITING = 32
_UNCHANGED = 0xFFFFFFFF  # as a uid or gid


class ChmodIntercept:
    def __init__(self, owner: int, groups: list[int], supervisor: Channel) -> None:
        self._owner, self._supervisor = owner, supervisor
        self._uids, self._gids = {owner, os.getuid()}, {*groups, os.getgid()}
        self._listener = Listener()
        self._server: Channel | None = None
        self._waiting: list[InterceptedCall] = []

    @classmethod
    def start(cls, owner: int | None, groups: list[int], supervisor: Channel) -> "ChmodIntercept | None":
        """None where it cannot work, as in a container whose runtime has the one listener allowed."""
        try:
            return None if owner is None else cls(owner, groups, supervisor)
        except OSError:
            return None

    def fds(self) -> list[int]:
        """To wait on."""
        answers = [self._server.fileno()] if self._server and self._waiting else []
        return answers + [self._listener.fd] * (len(self._waiting) < _MAX_WAITING)

    def attend(self, readable: list[int]) -> None:
        if self._server and self._server.fileno() in readable:
            self._listener.answer(self._waiting.pop(0), self._server.receive(Answer) == Answer(True))
        if self._listener.fd in readable and (call := self._listener.receive()):
            is_done = False
            try:
                if "chown" in call.name:
                    is_done = self._stays_the_owners(_CallingThread(call))
                elif self._pass_on(_CallingThread(call)):
                    return self._waiting.append(call)
            except (OSError, OverflowError, ValueError):
                pass  # the kernel has the right error for it
            self._listener.answer(call, is_done)

    def _stays_the_owners(self, caller: "_CallingThread") -> bool:
        """False, too, for a call that the kernel allows."""
        path, follows = caller.target()
        found, (uid, gid) = os.stat(path, follow_symlinks=follows), caller.ids()
        is_allowed = found.st_uid == os.getuid() and uid in (_UNCHANGED, found.st_uid)
        if found.st_uid not in self._uids or (is_allowed and gid in (_UNCHANGED, os.getgid())):
            return False
        is_ours = uid in (_UNCHANGED, *self._uids) and gid in (_UNCHANGED, found.st_gid, *self._gids)
        return is_ours and caller.has_our_ids()

    def _pass_on(self, caller: "_CallingThread") -> bool:
        path, follows = caller.target()
        if os.stat(path, follow_symlinks=follows).st_uid != self._owner or not (request := caller.request()):
            return False
        if self._server is None:
            self._server, theirs = Channel.pair()
            self._supervisor.tell(NeedsChmodServer(), [theirs.fileno()])
            theirs.close()
        fd = os.open(path, os.O_PATH | (0 if follows else os.O_NOFOLLOW))
        try:
            self._server.send(request, [fd])
        finally:
            os.close(fd)
        return True


class _CallingThread:
    """A process that waits in a call."""

    def __init__(self, call: InterceptedCall) -> None:
        self._name, self._arguments = call.name, call.arguments
        self._proc = b"/proc/%d/" % call.pid
        self._is_at = call.name.endswith(("at", "at2"))

    def target(self) -> tuple[bytes, bool]:
        """A path that leads us there, and whether to follow a symlink at its end."""
        name, (first, second, third, fourth, fifth, _) = self._name, self._arguments
        if name[0] == "f" and not self._is_at:
            return self._folder(first), True
        start, address = (first, second) if self._is_at else (AT_FDCWD, first)
        given = {"fchmodat2": fourth, "utimensat": fourth, "fchownat": fifth}
        given |= {"setxattrat": third, "removexattrat": third}
        flags = given.get(name, AT_SYMLINK_NOFOLLOW * (name[0] == "l"))
        path = self._text(address) if address else b""
        if not path:
            if _signed(start) == AT_FDCWD or (address and not flags & AT_EMPTY_PATH):
                raise ValueError("no path")
            return self._folder(start), True
        follows = not flags & AT_SYMLINK_NOFOLLOW
        for prefix, inside in _OWN.items():
            if path.startswith(prefix):
                return self._proc + inside + path[len(prefix) :], follows
        return self._proc + b"root" + path if path[:1] == b"/" else self._folder(start) + b"/" + path, follows

    def ids(self) -> tuple[int, int]:
        uid, gid, *_ = self._arguments[1 + self._is_at :]
        return uid & _UNCHANGED, gid & _UNCHANGED

    def has_our_ids(self) -> bool:
        """In a nested namespace, the same numbers name other users."""
        with open(self._proc + b"uid_map", "rb") as theirs, open("/proc/self/uid_map", "rb") as ours:
            return theirs.read() == ours.read()

    def request(self) -> ChmodRequest | None:
        name, (value, *more) = self._name, self._arguments[1 + self._is_at :]
        if "chmod" in name:
            return ChmodRequest(mode=value & 0o7777)
        if name.endswith("xattrat"):  # its flags come first, and the new value is in a struct
            value, address = more[:2]
            raw = self._read(address, len(bytes(XattrArgs()))) if name == "setxattrat" else bytes(XattrArgs())
            more = [(given := XattrArgs.from_buffer_copy(raw)).value, given.size]
        if "xattr" in name:
            attribute = self._text(value)
            if attribute == _ACCESS and "set" in name and 0 < more[1] <= _XATTR_SIZE_MAX:
                return ChmodRequest(acl=self._read(more[0], more[1]).hex())
            return ChmodRequest() if attribute in (_ACCESS, _DEFAULT) else None
        if not value:
            return ChmodRequest(times=(0, UTIME_NOW, 0, UTIME_NOW))
        if name == "utime":
            whole = Utimbuf.from_buffer_copy(self._read(value, len(bytes(Utimbuf()))))
            return ChmodRequest(times=(whole.actime, 0, whole.modtime, 0))
        times = TwoTimes.from_buffer_copy(self._read(value, len(bytes(TwoTimes()))))
        scale = 1 if name == "utimensat" else 1000
        # Beside UTIME_NOW and UTIME_OMIT, tar leaves the seconds as it finds them in memory.
        read = times.atime_sec if times.atime_nsec < UTIME_OMIT else 0
        written = times.mtime_sec if times.mtime_nsec < UTIME_OMIT else 0
        return ChmodRequest(times=(read, times.atime_nsec * scale, written, times.mtime_nsec * scale))

    def _folder(self, fd: int) -> bytes:
        return self._proc + (b"cwd" if _signed(fd) == AT_FDCWD else b"fd/%d" % _signed(fd))

    def _read(self, address: int, size: int) -> bytes:
        memory = os.open(self._proc + b"mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, address)
        finally:
            os.close(memory)

    def _text(self, address: int) -> bytes:
        data = self._read(address, _PATH_MAX)
        return data[: data.index(b"\0")]


def _signed(argument: int) -> int:
    return (argument + (1 << 31) & 0xFFFFFFFF) - (1 << 31)
