"""Credentials that a command prints, such as `gh auth token`."""

import json
import os
import re
import select
import shlex
import stat
import time
from base64 import urlsafe_b64decode
from collections.abc import Iterator
from datetime import datetime

from agentuser.errors import Error, usage
from agentuser.linux import opening, programs
from agentuser.model import names, secrets
from agentuser.quoting import quote
from agentuser.tokens.order import Minted, MintOrder

_SEARCH = "/usr/local/bin:/usr/bin:/bin:/snap/bin:~/.local/bin:~/bin"


def check(order: MintOrder) -> list[str]:
    """The command's words, once no agent can change its program, its interpreter or a file that it names."""
    try:
        words = shlex.split(order.settings["command"])
    except ValueError as error:
        raise usage(f"cannot split the command into words: {error}", "check its quotes") from None
    if {"|", "||", "&&", ";", ">", "<"} & set(words):
        raise usage("the command is not run by a shell", "write it as: sh -c 'first | second'")
    words = [_expand(word, order) for word in words]
    words[0] = _find(words[0], order)
    # Arguments count as well, since they name the script in `python3 /path` and in `sh -c '. /path'`.
    named = [path for word in words[1:] for path in (word, *re.split(r"[\s=:;|&<>()'\"`]+", word))]
    named = [os.path.join("/", _expand(path, order)) for path in named if "/" in path]
    for path in (words[0], *_interpreters(words[0]), *named):
        if culprit := _changeable(path, order):
            raise Error(
                f"an agent can write {culprit}, and so change what the command does",
                "keep the program and its files outside writable grants and shared folders",
            )
    return words


def mint(order: MintOrder) -> Minted:
    words = check(order)
    started = time.time()
    try:
        code, output, errors = _run(words, _environment(order))
    except OSError as error:
        raise Error(f"cannot run {words[0]}: {error.strerror}", "check the command") from None
    value = secrets.trim(output)
    if code:
        # Only a hint quotes the command's own words, since messages go to the audit log.
        said = (errors.strip().splitlines() or [""])[-1]
        for word in value.split():
            said = said.replace(word, "***") if len(word) > 7 else said
        how = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
        hint = f"it said: {said[:300]}" if said else "run it yourself to see why"
        raise Error(f"{os.path.basename(words[0])} {how}", hint)
    if not value.strip():
        raise Error(f"{os.path.basename(words[0])} printed nothing", "it must print the credential on stdout")
    stated = _stated_expiry(value)
    if stated is not None and "lifetime" not in order.settings:
        return Minted(value, stated)
    return Minted(value, min(started + order.lifetime, float("inf") if stated is None else stated))


def _expand(word: str, order: MintOrder) -> str:
    return re.sub(r"^(~|\$HOME|\$\{HOME\})(?=/)", lambda _: order.owner.home, word)


def _search_path(order: MintOrder) -> list[str]:
    folders = [_expand(folder, order) for folder in _SEARCH.split(":")]
    return [folder for folder in folders if not _changeable(folder, order)]


def _find(program: str, order: MintOrder) -> str:
    folders = ["/"] if "/" in program else _search_path(order)
    for path in (os.path.join(folder, program) for folder in folders):
        if os.path.isfile(path) and os.access(path, os.X_OK, effective_ids=True):
            return path
    raise Error(f"there is no program {quote(program)} that {order.owner.name} can run", "give its full path")


def _interpreters(program: str) -> Iterator[str]:
    for _ in range(5):  # as deep as the kernel follows them
        try:
            with open(program, "rb") as file:
                line = os.fsdecode(file.readline(256))
        except (OSError, ValueError):
            return
        if not line.startswith("#!") or not (words := line[2:].split()):
            return
        yield from (os.path.join("/", word) for word in words if "/" in word)
        program = words[0]


def _changeable(path: str, order: MintOrder) -> str:
    """The first step on the way to `path`, through every symlink, that an agent could change; or nothing."""
    try:
        steps = opening.resolve(path)
    except OSError:  # a loop of symlinks, any of which might be an agent's
        return path
    for here in (step.path or "/" for step in steps):
        folder = os.path.dirname(here)
        if any(names.inside(here, writable) for writable in order.writable):
            return here
        try:
            shared = os.stat(folder).st_mode & stat.S_IWOTH
        except (OSError, ValueError):
            return ""
        try:
            status = os.lstat(here)
        except (OSError, ValueError):
            return folder if shared else ""
        if shared and not (os.stat(folder).st_mode & stat.S_ISVTX and status.st_uid in (0, order.owner.uid)):
            return folder
        if stat.S_ISREG(status.st_mode) and status.st_mode & stat.S_IWOTH:
            return here
    return ""


def _environment(order: MintOrder) -> dict[str, str]:
    owner = order.owner
    environment = {"HOME": owner.home, "USER": owner.name, "LOGNAME": owner.name}
    environment["PATH"] = ":".join(_search_path(order))
    # gh and op reach the desktop's keyring through these.
    if os.path.isdir(runtime := f"/run/user/{owner.uid}"):
        environment |= {"XDG_RUNTIME_DIR": runtime, "DBUS_SESSION_BUS_ADDRESS": f"unix:path={runtime}/bus"}
    return {**os.environ, **environment}


def _run(words: list[str], environment: dict[str, str]) -> tuple[int, str, str]:
    """Waits for the command, but not for a daemon that it leaves holding its pipes."""
    (output, stdout), (errors, stderr) = os.pipe(), os.pipe()
    child = programs.start(words, environment, 0, stdout, stderr)
    ended = os.pidfd_open(child.pid)
    read = {output: b"", errors: b""}
    while (ready := select.select([*read, ended], [], [])[0]) != [ended]:
        for fd in set(ready) - {ended}:
            read[fd] += os.read(fd, 1 << 16)
        read[errors] = read[errors][-4096:]
        if len(read[output]) > secrets.MAX_VALUE:
            child.kill()
            raise Error(
                f"it printed more than {secrets.MAX_VALUE >> 10} KiB", "it must print only the credential"
            )
    return child.wait(), os.fsdecode(read[output]), read[errors].decode(errors="replace")


def _stated_expiry(value: str) -> float | None:
    """From AWS's credential_process format, or from a JWT."""
    try:
        if value.lstrip().startswith("{"):
            return datetime.fromisoformat(json.loads(value)["Expiration"]).timestamp()
        _, claims, _ = value.split(".")
        return float(int(json.loads(urlsafe_b64decode(claims + "=="))["exp"]))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None
