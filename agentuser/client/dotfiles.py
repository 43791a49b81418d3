"""Reading the owner's settings files, any of which may be a link into a project that an agent can write."""

import os
import stat
from collections.abc import Iterator

from agentuser.client.caller import FrontEndUser
from agentuser.git import repository
from agentuser.linux.opening import MAX_SMALL
from agentuser.model import names, units
from agentuser.model.toolchains import NeededAccess

MAX_SIZE = 512 << 10

_MAX_ENTRIES = 2000


def config_home(caller: FrontEndUser) -> str:
    chosen = variable(caller, "XDG_CONFIG_HOME")
    return chosen if chosen.startswith("/") else f"{caller.home}/.config"


def in_home(caller: FrontEndUser, path: str) -> str:
    """With the owner's home in the place of a leading `~` or `$HOME`."""
    top, slash, rest = path.partition("/")
    return caller.home + slash + rest if top in ("~", "$HOME", "${HOME}") else path


def variable(caller: FrontEndUser, name: str) -> str:
    """Root's own variables say nothing about the owner that it acts for."""
    return "" if caller.is_switched else os.environ.get(name, "")


def read(caller: FrontEndUser, path: str, most: int = MAX_SIZE) -> bytes:
    """Nothing for what is missing, unreadable or too large. The caller's `unread` gets the last two."""
    try:
        return read_or_raise(caller, path, most)
    except (OSError, ValueError) as error:
        caller.unread.append(unread(path, getattr(error, "strerror", None) or str(error)))
        return b""


def read_or_raise(caller: FrontEndUser, path: str, most: int) -> bytes:
    """Nothing for what is missing, or no file. A ValueError says why we do not take it."""
    if not path.startswith(("/", "~/")) or "\0" in path:
        return b""
    try:
        with caller:
            fd = os.open(_followed(caller, path), os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (FileNotFoundError, NotADirectoryError):
        return b""
    try:
        found = os.fstat(fd)
        if found.st_size > most:
            raise ValueError(f"it is larger than {units.show_size(most)}")
        return os.read(fd, found.st_size) if stat.S_ISREG(found.st_mode) else b""
    finally:
        os.close(fd)


def unread(path: str, reason: str) -> NeededAccess:
    return NeededAccess(f"the session goes without your {path}: {reason[:1].lower()}{reason[1:200]}")


def read_by_its_name(caller: FrontEndUser, path: str) -> bytes:
    """For a file of the home that is passed on as it is: every link must keep the name."""
    with caller:
        is_kept = os.path.basename(os.path.realpath(path)) == os.path.basename(path)
    if not is_kept:
        caller.unread.append(unread(path, "it is a link to a file of another name"))
    return read(caller, path, MAX_SMALL) if is_kept else b""


def texts_in(caller: FrontEndUser, top: str) -> Iterator[tuple[str, str]]:
    """Each text file beneath a folder, by its relative name."""
    left, seen = [("", top)], 0
    for prefix, folder in left:
        try:
            with caller:
                real = os.path.realpath(_followed(caller, folder))
                entries = [(e.name, e.is_dir(), e.is_symlink()) for e in os.scandir(real)]
        except (OSError, ValueError):
            continue
        for name, is_folder, is_link in sorted(entries):
            if (seen := seen + 1) > _MAX_ENTRIES:
                return
            if name in (".git", "node_modules", ".venv") or (is_link and not _is_trusted(real, caller)):
                continue
            if is_folder:
                left.append((f"{prefix}{name}/", f"{real}/{name}"))
            elif found := text(caller, f"{real}/{name}"):
                yield prefix + name, found


def text(caller: FrontEndUser, path: str) -> str:
    raw = read(caller, path)
    return "" if b"\0" in raw else os.fsdecode(raw)


def _followed(caller: FrontEndUser, path: str) -> str:
    """Where a settings file really is. Raises ValueError if an agent may have redirected it.

    The owner's own link may lead anywhere. An agent may have made any further one, so that must keep the
    file's name, or lead to a file of root's that all can read.
    """
    path = in_home(caller, path)
    if not path.startswith("/"):
        raise ValueError(path)
    if not stat.S_ISLNK(os.lstat(path).st_mode):
        return path
    named, real = (
        os.readlink(path) if _is_trusted(os.path.dirname(path), caller) else path,
        os.path.realpath(path),
    )
    if os.path.basename(real) != os.path.basename(named.rstrip("/")) and not _is_public(real):
        raise ValueError("it leads, by a link that an agent could have made, to a file of another name")
    return real


def _is_trusted(folder: str, caller: FrontEndUser) -> bool:
    """Whether links in it are taken for the owner's: it is the home, or a dot folder in no repository."""
    real = os.path.realpath(folder)
    above = (one for one in (real, *names.ancestors(real)) if one.startswith(f"{caller.home}/"))
    in_dot_folder = real.startswith(f"{caller.home}/.")
    return real == caller.home or (in_dot_folder and not any(map(repository.is_work_tree, above)))


def _is_public(path: str) -> bool:
    found = os.stat(path)
    return found.st_uid == 0 and bool(found.st_mode & stat.S_IROTH)
