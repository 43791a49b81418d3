"""All that a session's first process needs to know. It crosses a socket, so it is plain data."""

from typing import Any, NamedTuple

from agentuser.model.owner import Owner
from agentuser.model.records import Agent
from agentuser.model.view import Mount


class Spec(NamedTuple):
    owner: Owner
    agent: Agent
    argv: list[str]
    cwd: str
    defaults: dict[str, str]  # the environment that PAM may override
    environment: dict[str, str]  # and what it may not
    terminals: list[bool]  # for stdin, stdout and stderr
    joined: bool  # stdout and stderr are one file
    home_files: dict[str, str]  # written into the home where they are missing
    mounts: list[Mount]
    system_paths: list[str]
    folder: str  # the session's own, on the host
    overlays: dict[str, str]
    tmp_size: int
    max_tasks: int
    bare: bool
    nested: bool
    read_all: bool

    @classmethod
    def load(cls, fields: list[Any]) -> "Spec":
        spec = cls(*fields)
        return spec._replace(
            owner=Owner(*spec.owner),
            agent=Agent(*spec.agent),
            mounts=[Mount(*mount) for mount in spec.mounts],
        )
