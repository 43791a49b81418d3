"""The results that the client puts together by itself. The service's are in `protocol/results.py`."""

from collections.abc import Mapping, Sequence
from typing import TypedDict

from agentuser.protocol.results import Changed, DestroyResult, Finding


class ProfileSummary(TypedDict):
    name: str
    description: str
    source: str
    error: str | None


class KeyInfo(TypedDict):
    name: str
    env: list[str]
    header: str
    hosts: list[str]
    source: str


class ProfileInfo(TypedDict):
    """`model.profiles.Profile` explains the fields."""

    name: str
    source: str
    login_keys: Sequence[str]
    description: str
    include: Sequence[str]
    tools_from: Sequence[str]
    command: Sequence[str]
    hosts: Sequence[str]
    publish: Sequence[int | str]
    login_ports: Mapping[str, int]
    keys: list[KeyInfo]
    programs: Sequence[str]
    folders: Sequence[str]
    companions: Mapping[str, dict[str, str]]
    env: Mapping[str, str]
    files: Mapping[str, str]
    copy: Sequence[str]
    settings: Mapping[str, list[str]]
    mcp: Mapping[str, list[str]]
    instructions: Sequence[str]
    requires: Mapping[str, str]
    path: Sequence[str]
    own_hosts: Sequence[str]
    endpoints: list[Mapping[str, object]]
    enforce: Mapping[str, list[str]]
    providers: Mapping[str, list[str]]
    env_from: Sequence[str]
    pass_env: Sequence[str]
    key_commands: Mapping[str, str]
    moved: Mapping[str, str]
    layers: Mapping[str, list[str]]
    notes: Mapping[str, str]
    acp: Sequence[str]
    resume: Sequence[str]
    nested: bool
    gpu: bool
    containers: bool
    read_all: bool
    sign: bool


class DoctorResult(TypedDict):
    ok: bool
    checks: list[Finding]


class AppliedChange(TypedDict):
    """`before` and `after` are settings as a policy file has them, or None for what does not exist."""

    owner: str
    agent: str | None
    action: str
    kind: str
    name: str | int
    before: Mapping[str, object] | None
    after: Mapping[str, object] | None
    line: str


class ApplyResult(Changed):
    changes: list[AppliedChange]


class DestroyAllResult(TypedDict):
    changed: bool
    destroyed: list[DestroyResult]
