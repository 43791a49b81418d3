"""The files that a session finds in /run/agentuser: written by the service, readable by the agent alone."""

import os
import socket
from collections.abc import Iterable
from contextlib import ExitStack, suppress

from agentuser import layout
from agentuser.linux.fsuid import AsService
from agentuser.linux.opening import read_small
from agentuser.model import acl, environment
from agentuser.model.rights import R, W
from agentuser.running.mounts import Mounts


def open_to(owner: int, path: str, rights: int, others: int = 0) -> None:
    """Let the owner at one of the service's files in /run. Call it as the service."""
    entries = acl.Acl(rights | R | W, others, others, rights, ((owner, rights),))
    with suppress(OSError):  # on a /run without ACLs only root gets there
        os.setxattr(path, acl.ACCESS, acl.encode(entries))


class SessionFiles:
    """The folder is setgid, so all that is made in it has the agent's group."""

    def __init__(self, folder: str, bare: bool) -> None:
        self.folder = folder  # on the host
        self.inside = folder if bare else layout.RUN_DIR  # as the agent names it
        self._overlays: dict[str, str] = {}  # system file to the name of the file that is shown in its place
        self._parts: dict[str, dict[str, str]] = {}

    def make_folder(self, name: str) -> None:
        with AsService():
            os.mkdir(f"{self.folder}/{name}", 0o750)

    def write(self, name: str, content: bytes) -> None:
        """Readers see the old or the new content, except that an overlay must keep its inode."""
        path = f"{self.folder}/{name}"
        draft = path if name in self._overlays.values() else self._draft()
        with AsService():
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o640), "wb") as file:
                file.write(content)
                file.truncate()
            os.rename(draft, path)

    def write_part(self, name: str, part: str, text: str, first: bool = False) -> None:
        """Set one section of a file that several parts of the session add to, such as `gitconfig`."""
        parts = self._parts.get(name, {})
        if parts.get(part) != text:
            self._parts[name] = ({part: text} if first else {}) | parts | {part: text}
            self.write(name, os.fsencode(self.text_of(name)))

    def text_of(self, name: str) -> str:
        return "".join(self._parts.get(name, {}).values())

    def link(self, name: str, target: str) -> None:
        with AsService():
            os.symlink(target, draft := self._draft())
            os.rename(draft, f"{self.folder}/{name}")

    def open_link(self, target: str) -> int:
        """Make a symlink and open it, so that it can be mounted."""
        self.link(name := f".link-{os.urandom(8).hex()}", target)
        return self.open(name)

    def stand_in(self, name: str, content: bytes, executable: bool, mtime: int) -> None:
        """Write a file that is mounted over another. It keeps its inode, so the mount shows changes."""
        path = f"{self.folder}/{name}"
        with AsService():
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o640), "r+b") as file:
                if file.read() != content:
                    file.seek(0)
                    file.write(content)
                    file.truncate()
            os.chmod(path, 0o755 if executable else 0o644)
            os.utime(path, ns=(mtime, mtime))

    def open(self, name: str) -> int:
        with AsService():
            return os.open(f"{self.folder}/{name}", os.O_PATH | os.O_NOFOLLOW)

    def _draft(self) -> str:
        return f"{self.folder}/.draft-{os.urandom(8).hex()}"  # the supervisor's children write here too

    def overlay(self, system_file: str, name: str, content: bytes) -> None:
        """Show `content` in place of a system file. Takes effect only before the session starts."""
        self._overlays[system_file] = name
        self.write(name, content)

    def hide_hosts_passwords(self) -> None:
        """Show the files that pam_env reads, which anyone may open, without the passwords in their URLs."""
        for path in environment.HOSTS_FILES:
            with suppress(OSError):
                text = os.fsdecode(read_small(path) or b"")
                if "@" in text and (kept := environment.cleaned(text)) != text:
                    self.overlay(path, os.path.basename(path), os.fsencode(kept))

    def remove(self, name: str) -> None:
        try:
            with AsService():
                os.unlink(f"{self.folder}/{name}")
        except FileNotFoundError:
            pass

    def listen(self, name: str) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        with AsService():
            listener.bind(f"{self.folder}/{name}")
            os.chmod(f"{self.folder}/{name}", 0o660)
        listener.listen()
        return listener

    def mount(self, mounts: Mounts) -> None:
        """Mount the folder and the overlays. An overlay for a system file that the host lacks is left out."""
        shown = {path: name for path, name in self._overlays.items() if mounts.has(path)}
        for path, name in {self.inside: ".", **shown}.items():
            source = self.open(name)
            try:
                mounts.show(source, path)
            finally:
                os.close(source)

    def mount_links(self, mounts: Mounts, paths: Iterable[str]) -> None:
        """Give the session a copy of each of these symlinks of the host's, at the same path."""
        for path in paths:
            with suppress(OSError), ExitStack() as opened:
                opened.callback(os.close, source := self.open_link(os.readlink(path)))
                mounts.link(source, path)
