"""Reading the owner's settings files, any of which may be a link into a project that an agent can write."""

import os
import stat
from collections.abc import Iterator

from agentuser.client.caller import FrontEndUser
from agentuser.git import repository
from agentuser.linux.opening import MAX_SMALL, read_small
from agentuser.model import names

MAX_SIZE = 512 << 10

_MAX_ENTRIES = 2000


def config_home(caller: FrontEndUser) -> str:
    chosen = variable(caller, "XDG_CONFIG_HOME")
    return chosen if chosen.startswith("/") else f"{caller.home}/.config"


def variable(caller: FrontEndUser, name: str) -> str:
    """Root's own variables say nothing about the owner that it acts for."""
    return "" if caller.is_switched else os.environ.get(name, "")


def read(caller: FrontEndUser, path: str, most: int = MAX_SIZE) -> bytes:
    """Nothing for what is missing, unreadable or too large."""
    try:
        with caller:
            raw = read_small(_followed(caller, path)) or b""
    except (OSError, ValueError):
        return b""
    return raw if len(raw) <= most else b""


def read_by_its_name(caller: FrontEndUser, name: str) -> bytes:
    """For a file of the home that is passed on as it is: every link must keep the name."""
    with caller:
        is_kept = os.path.basename(os.path.realpath(f"{caller.home}/{name}")) == os.path.basename(name)
    return read(caller, f"~/{name}", MAX_SMALL) if is_kept else b""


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
    path = caller.home + path[1:] if path.startswith("~/") else path
    if not path.startswith("/"):
        raise ValueError(path)
    if not stat.S_ISLNK(os.lstat(path).st_mode):
        return path
    named, real = (
        os.readlink(path) if _is_trusted(os.path.dirname(path), caller) else path,
        os.path.realpath(path),
    )
    if os.path.basename(real) != os.path.basename(named.rstrip("/")) and not _is_public(real):
        raise ValueError(path)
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
