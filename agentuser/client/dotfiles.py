"""Reading the owner's settings files, any of which may be a link into a project that an agent can write."""

import os
import stat

from agentuser.client.caller import Caller
from agentuser.grants.opening import read_small

MAX_SIZE = 512 << 10


def config_home(caller: Caller) -> str:
    chosen = variable(caller, "XDG_CONFIG_HOME")
    return chosen if chosen.startswith("/") else f"{caller.home}/.config"


def variable(caller: Caller, name: str) -> str:
    """Root's own variables say nothing about the owner that it acts for."""
    return "" if caller.is_switched else os.environ.get(name, "")


def read(caller: Caller, path: str) -> bytes:
    """Nothing for what is missing, unreadable or too large.

    The first link counts. A further one, which an agent may have made, must keep the name or be root's.
    """
    path = caller.home + path[1:] if path.startswith("~/") else path
    if not path.startswith("/"):
        return b""
    try:
        with caller:
            if stat.S_ISLNK(os.lstat(path).st_mode):
                named = os.readlink(path) if _is_settled(os.path.dirname(path), caller) else path
                path = os.path.realpath(path)
                if os.path.basename(path) != os.path.basename(named) and not _is_public(path):
                    return b""
            raw = read_small(path) or b""
    except (OSError, ValueError):
        return b""
    return raw if len(raw) <= MAX_SIZE else b""


def text(caller: Caller, path: str) -> str:
    raw = read(caller, path)
    return "" if b"\0" in raw else os.fsdecode(raw)


def _is_settled(folder: str, caller: Caller) -> bool:
    """Whether it is the home or one of its dot folders, and so in no project."""
    real = os.path.realpath(folder)
    return real == caller.home or (real.startswith(f"{caller.home}/.") and real == folder.replace("//", "/"))


def _is_public(path: str) -> bool:
    found = os.stat(path)
    return found.st_uid == 0 and bool(found.st_mode & stat.S_IROTH)
