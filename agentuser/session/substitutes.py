"""What a session sees in the place of a closed file, so that the programs which read it still start."""

import errno
import functools
import os
import zlib
from collections.abc import Callable

from agentuser.git import config_format, repository, setting_rules, stand_ins
from agentuser.grants.plan import MountPlan
from agentuser.linux import inodes, opening
from agentuser.model import guards
from agentuser.model.guards import SUBSTITUTE_SUFFIX
from agentuser.model.view import COVER
from agentuser.running.files import SessionFiles

# A stand-in with this in front is a file of the owner's: its identity, a space and its path.
OWNERS = "owners:"

_COMMENT_FILE = "closed.env"
_MAX_INCLUDES = 20


class Substitutes:
    def __init__(self, files: SessionFiles) -> None:
        self._files = files
        self._written: set[str] = set()

    def added(self, plan: MountPlan) -> MountPlan:
        """The owner's NAME.agent comes first, and then git's version, which `plan` already shows."""
        closed, mounts = stand_ins.closed_files(plan), dict(plan.mounts)
        found = {(guard.kind, guard.path): guard.identity for guard in plan.guards}
        for path, identity in closed.items():
            if (mount := mounts[path]).kind != COVER:
                continue
            substitute = path + SUBSTITUTE_SUFFIX
            if (guards.SUBSTITUTE, substitute) in found and plan.shows(substitute):
                shown = f"{OWNERS}{found[guards.SUBSTITUTE, substitute]} {substitute}"
            elif mount.stand_in:
                continue
            elif (guards.DOTENV, path) in found:
                shown = self._write(_COMMENT_FILE, lambda: guards.DOTENV_COMMENT)
            elif (guards.NAMED, path) in found and len(self._written) <= _MAX_INCLUDES:
                name = f"included-{zlib.crc32(os.fsencode(path + identity)):x}"
                shown = self._write(name, functools.partial(_without_credentials, path))
            else:
                continue
            mounts[path] = mount._replace(stand_in=shown)
        return plan.with_mounts(mounts)

    def _write(self, name: str, content: Callable[[], bytes]) -> str:
        if name not in self._written:
            self._files.write(name, content())
            self._written.add(name)
        return name


def open_owners(stand_in: str) -> int:
    """Only the very file that a walk has found to be open to the agent."""
    identity, _, path = stand_in.removeprefix(OWNERS).partition(" ")
    fd = opening.open_path(path)
    if inodes.identity(fd) != identity:
        os.close(fd)
        raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), path)
    return fd


def _without_credentials(config: str) -> bytes:
    """git gives up if it cannot read a config that another includes."""
    settings = setting_rules.for_agent(config_format.parse(repository.read_text(config)))
    return os.fsencode(config_format.render(settings))
