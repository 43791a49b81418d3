"""An agent's own copies of a repository's config and hooks, which last as long as its home.

KEY/             the owner's; the agent can only pass through
  base.json      what the agent was last given, to tell its changes from the owner's
  own/config     the agent can write own/ and hooks/, so both are read as hostile
  hooks/
"""

import fcntl
import json
import os
import stat
from collections.abc import Callable
from contextlib import ExitStack, suppress

from agentuser.context import Context
from agentuser.git import config_changes, config_format, setting_rules
from agentuser.git.config_format import Settings
from agentuser.linux import descriptors, files, opening, walker
from agentuser.linux.walker import Folder
from agentuser.model.records import Agent
from agentuser.protocol.operations import GiveFile, OpenFile
from agentuser.protocol.wire import MAX_FDS
from agentuser.store import git_changes as stored
from agentuser.store.git_changes import ConfigChange

_MAX_HOOKS = 500
_MAX_HOOK = 64 << 20
_LARGE_HOOK = 64 << 10  # such a one does not wait in memory for the others
_TEMPORARY = "draft"  # each file is written under this name and a number, and then renamed into place
_FOLDER = os.O_RDONLY | os.O_DIRECTORY

_File = tuple[int, str, bytes, int]  # its folder, name, content and mode


class PrivateCopies:
    """An agent's copies for one git folder. `with` keeps out the agent's other sessions."""

    def __init__(self, ctx: Context, agent: Agent, private: int, key: str, identity: str) -> None:
        self._ctx, self._agent, self._identity = ctx, agent, identity
        self._private, self._key = private, key
        self._opened = ExitStack()

    def __enter__(self) -> "PrivateCopies":
        self._top = self._folder(self._private, self._key, 0o711)
        fcntl.flock(self._top, fcntl.LOCK_EX)
        self._saved = self._read(self._top, "base.json", 64 << 20) or b"{}"
        try:
            self._bases = json.loads(self._saved)
        except ValueError:  # cut short by a power failure
            self._bases = {}
        return self

    def __exit__(self, *_: object) -> None:
        with self._opened:
            if (text := json.dumps(self._bases).encode()) != self._saved:
                os.close(self._write_temporary(0, text, 0o600))
                self._put_in_place(0, self._top, "base.json")

    def config(self, path: str) -> None:
        """Merge the owner's file into the agent's. Where both have changed a setting, the owner wins."""
        name, own = os.path.basename(path), self._folder(self._top, "own", 0o777)
        real = config_changes.parsed(path)
        pending = config_changes.current(self._ctx, path, real)
        given = real | {change.name: change.new for change in pending if change.agent == self._agent.uid}
        raw = self._read(own, name, config_changes.MAX_CONFIG)
        base: Settings = self._bases.get(name, {})
        found = config_format.parse(os.fsdecode(raw)) if raw and base else base
        changed = {
            key: found.get(key, [])
            for key in base | found
            if found.get(key, []) != base.get(key, []) == given.get(key, [])
        }
        room = max(stored.MAX_FOR_CONFIG - len(pending), 0)
        going = [
            key
            for key, new in changed.items()
            if setting_rules.may_go_back(key, new) or setting_rules.moves_a_submodule(path, key, new)
        ][:room]
        agent = self._agent
        news = [
            ConfigChange(path, self._identity, agent.uid, agent.name, key, real.get(key, []), changed[key])
            for key in going
        ]
        if news:
            stored.put(self._ctx.store, news)
            stored.delete(self._ctx.store, (change for change in news if change.old == change.new))
        self._bases[name] = _without_unset(given | {key: changed[key] for key in going})
        if (merged := _without_unset(given | changed)) != found or not (raw and base):
            self._give([(own, name, os.fsencode(config_format.render(merged)), 0o644)])

    def hooks(self, path: str, is_closed: Callable[[str], bool]) -> bool:
        """Copy those that the owner has changed since the last time. False if they cannot all be."""
        folders = {"": self._folder(self._top, "hooks", 0o777)}
        known, seen = self._bases.setdefault("hooks", {}), set()
        due: list[_File] = []
        stamps: dict[str, list[int]] = {}  # of those

        def give_due() -> None:
            self._give(due)
            known.update(stamps)
            due.clear()

        for name, found in _list_hooks(path, is_closed):
            seen.add(name)
            if len(seen) > _MAX_HOOKS or found.st_size > _MAX_HOOK:
                return False
            above, _, last = name.rpartition("/")
            stamp = [found.st_ino, found.st_mtime_ns, found.st_size, found.st_mode & stat.S_IXUSR]
            if stat.S_ISDIR(found.st_mode):
                folders[name] = self._folder(folders[above], last, 0o777)
            elif known.get(name) != stamp:
                if stat.S_ISLNK(found.st_mode):
                    os.symlink(os.readlink(f"{path}/{name}"), self._free_name(0), dir_fd=self._top)
                    self._put_in_place(0, folders[above], last)
                    known[name] = stamp
                elif (content := opening.read_plain(f"{path}/{name}", _MAX_HOOK)) is None:
                    return False
                else:
                    due.append((folders[above], last, content, 0o755 if stamp[3] else 0o644))
                    stamps[name] = stamp
                    if len(due) == MAX_FDS or len(content) > _LARGE_HOOK:
                        give_due()
        give_due()
        for name in known.keys() - seen:
            del known[name]
            with suppress(OSError):
                above, _, last = name.rpartition("/")
                os.unlink(last, dir_fd=self._close_later(files.open_exact(above or ".", dir_fd=folders[""])))
        return True

    def _close_later(self, fd: int) -> int:
        self._opened.callback(os.close, fd)
        return fd

    def _folder(self, parent: int, name: str, mode: int) -> int:
        with suppress(FileExistsError):
            os.mkdir(name, 0o700, dir_fd=parent)
        fd = self._close_later(files.open_exact(name, _FOLDER, dir_fd=parent))
        if stat.S_IMODE(os.fstat(fd).st_mode) != mode:
            os.chmod(fd, mode)
        return fd

    def _read(self, folder: int, name: str, most: int) -> bytes | None:
        try:
            place = self._close_later(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder))
        except FileNotFoundError:
            return None
        found = os.fstat(place)
        if not (stat.S_ISREG(found.st_mode) and found.st_mode & stat.S_IRUSR) or found.st_size > most:
            return None
        try:
            fd = os.open(descriptors.link_to(place), os.O_RDONLY | os.O_NONBLOCK)
        except PermissionError:
            fd = self._ctx.monitor.open(OpenFile(), place)[0]
        with open(fd, "rb") as file:
            return file.read(found.st_size)

    def _free_name(self, number: int) -> str:
        with suppress(FileNotFoundError):
            os.unlink(f"{_TEMPORARY}{number}", dir_fd=self._top)
        return f"{_TEMPORARY}{number}"

    def _write_temporary(self, number: int, content: bytes, mode: int) -> int:
        """The caller closes the descriptor."""
        fd = os.open(self._free_name(number), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._top)
        with open(fd, "wb") as file:
            file.write(content)
            file.flush()
            os.chmod(fd, mode)
            return os.dup(fd)

    def _put_in_place(self, number: int, folder: int, name: str) -> None:
        os.rename(f"{_TEMPORARY}{number}", name, src_dir_fd=self._top, dst_dir_fd=folder)

    def _give(self, given: list[_File]) -> None:
        """With one call to the monitor, since each new repository has a dozen sample hooks."""
        with ExitStack() as opened:
            fds = []
            for number, (_, _, content, mode) in enumerate(given):
                fds.append(self._write_temporary(number, content, mode))
                opened.callback(os.close, fds[-1])
            if fds:
                self._ctx.monitor.ask(GiveFile(self._agent.uid), *fds)
        for number, (folder, name, _, _) in enumerate(given):
            self._put_in_place(number, folder, name)


def _without_unset(settings: Settings) -> Settings:
    return {name: given for name, given in settings.items() if given}


def _list_hooks(top: str, is_closed: Callable[[str], bool]) -> list[tuple[str, os.stat_result]]:
    """What the agent could read there, each folder before its contents. It stops soon after the limit."""
    listed: list[tuple[str, os.stat_result]] = []

    def visit(fd: int, path: str) -> Folder:
        try:
            folder = Folder(fd, path, os.fstat(fd))
            with os.scandir(fd) as entries:
                for entry in entries:
                    inner, found = f"{path}/{entry.name}", entry.stat(follow_symlinks=False)
                    is_plain = stat.S_IFMT(found.st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
                    if len(listed) > _MAX_HOOKS:
                        break
                    if is_plain and found.st_mode & 0o044 and not is_closed(inner):
                        folder.pending += [entry.name] * stat.S_ISDIR(found.st_mode)
                        listed.append((inner[len(top) + 1 :], found))
        except OSError:
            os.close(fd)
            raise
        return folder

    def enter(parent: Folder, name: str) -> Folder:
        return visit(walker.open_folder(parent.fd, name), f"{parent.path}/{name}")

    walker.walk(visit(files.open_exact(top, _FOLDER), top), enter)
    return listed
