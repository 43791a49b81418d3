"""Finding profiles, and turning them into fields of a run request. The service never reads one."""

import functools
import json
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from typing import TypeVar, cast

from agentuser import layout
from agentuser.client import dotfiles
from agentuser.client.caller import FrontEndUser
from agentuser.client.program_setup import OwnersFiles, ProgramSetup
from agentuser.client.results import ProfileInfo, ProfileSummary
from agentuser.errors import Error, usage
from agentuser.linux.opening import read_small
from agentuser.model import credentials, lists, names, ports, profiles, tomlfile
from agentuser.model.profiles import Profile
from agentuser.model.toolchains import NeededAccess, is_too_wide
from agentuser.protocol.requests import Run, RunKey
from agentuser.quoting import quote
from agentuser.tree.classify import Classifier

T = TypeVar("T")

_MAX_COPY = 64 << 10
_MAX_COPIES = 1 << 20  # of all folders together


def summaries(caller: FrontEndUser) -> list[ProfileSummary]:
    listed: list[ProfileSummary] = []
    for name in _names(caller):
        try:
            found, fault = _load(caller, name), None
        except Error as error:
            found, fault = Profile(), error.message
        listed.append(
            {"name": name, "description": found.description, "source": found.source, "error": fault}
        )
    return listed


def describe(caller: FrontEndUser, name: str) -> ProfileInfo:
    found = _load(caller, name)
    tables = {field: [one._asdict() for one in getattr(found, field)] for field in ("keys", "endpoints")}
    return cast(ProfileInfo, found._asdict() | tables)


def load(caller: FrontEndUser, wanted: Iterable[str]) -> Profile:
    found = profiles.combine(_load(caller, name) for name in wanted)
    if not found.programs:
        return found
    path = f"{layout.DATA_DIR}/managers.toml"
    managers = profiles.tools_of(profiles.parse("", read_small(path) or b"", path))
    return profiles.combine([managers, found])._replace(name=found.name)


def add_to(request: Run, caller: FrontEndUser, setup: ProgramSetup, given: Iterable[str]) -> None:
    """Add a profile to a request that has its `needs`. `given` are the variables that were set by hand."""
    profile, home = setup.profile, caller.home
    env = setup.env | dict(profile.env)
    patterns = [_at_real_place(pattern, home) for pattern in profile.folders]
    folders = [profiles.folder_of(need.path, patterns, home) for need in request.needs]
    for pattern, companions in profile.companions.items():
        if any(
            folder and profiles.folder_of(folder, [_at_real_place(pattern, home)], home) for folder in folders
        ):
            for variable, path in companions.items():
                path = _at_real_place(path, home)
                path = home + path[1:] if path.startswith("~") else path
                if os.path.isdir(path) and os.path.realpath(path) == path:
                    env[variable] = path
                    folders.append(path)
    keys = [key for key in profile.keys if not set(key.env) & set(given)]
    request.env = env | dict(request.env)
    request.authorities = dotfiles.text(caller, setup.key("NODE_EXTRA_CA_CERTS"))  # also from its settings
    request.endpoints, request.required_keys = setup.routing.origins, setup.routing.required
    request.enforced = {name: json.dumps(table, default=str) for name, table in setup.enforced.items()}
    request.hosts = [*profile.hosts, *request.hosts]
    request.ports = [*map(ports.parse, profile.publish), *request.ports]
    request.toolchains = list(dict.fromkeys(filter(None, folders)))
    request.keys = [entry for key in keys for entry in _key_entries(caller, key, setup)]
    request.aliases = [key.env for key in profile.keys]
    request.login_ports = profile.login_ports
    request.login_keys = profile.login_keys
    request.home_files, wants = setup.home_files, setup.wants
    for program, package in profile.requires.items():
        if not any(need.what == f"your {program}" for need in request.needs):
            wants.append(
                NeededAccess(f"{profile.name} needs {program}, and cannot fetch it: install {package}")
            )
    request.wants, request.instructions, request.own_hosts = wants, profile.instructions, profile.own_hosts
    request.settings = dict(request.settings) | _copies(caller, profile, setup.files)
    request.nested = profile.nested or request.nested
    request.gpu = profile.gpu or request.gpu
    request.containers = profile.containers or request.containers
    request.read_all = profile.read_all


def _at_real_place(pattern: str, home: str) -> str:
    """A toolchain may have been moved to another disk. Links count in folders that no agent is given."""
    reached, *left = pattern.split("/")
    while reached.startswith("~") and left and is_too_wide(reached, "~"):
        reached += "/" + left.pop(0)
        if os.path.islink(home + reached[1:]):
            return "/".join([os.path.realpath(home + reached[1:]), *left])
    return pattern


def _key_entries(caller: FrontEndUser, key: profiles.Key, setup: ProgramSetup) -> list[RunKey]:
    """Without a value, an entry stands for the stored secret that has its variable."""
    is_chosen = not setup.routing.bound.keys().isdisjoint(key.env)
    # Root's own keys must not go where another user's profile or settings say.
    trusted = not (caller.acts_for_another and (is_chosen or key.source.startswith(_folders(caller)[0])))
    entries = [RunKey(key.name, key.header, " ".join(key.hosts), name, "", is_chosen) for name in key.env]
    for entry in entries:
        if (value := setup.key(entry.env)) and (trusted or value != os.environ.get(entry.env, "").strip()):
            return [entry._replace(value=value)]
    return entries


def _folders(caller: FrontEndUser) -> list[str]:
    """Where profiles are looked up, in order. No project folder is among them, since agents write there."""
    tops = (f"{caller.home}/{layout.OWNER_CONFIG_DIR}", layout.CONFIG_DIR, layout.DATA_DIR)
    return [f"{top}/profiles/" for top in tops]


def _names(caller: FrontEndUser) -> list[str]:
    found = set()
    for folder in _folders(caller):
        listed = _read(caller, folder, lambda path: os.listdir(path) if os.path.isdir(path) else [])
        found |= {name.removesuffix(".toml") for name in listed if name.endswith(".toml") and name[0] != "."}
    return sorted(found)


def _read(caller: FrontEndUser, path: str, read: Callable[[str], T]) -> T:
    try:
        with caller if path.startswith(_folders(caller)[0]) else nullcontext():
            return read(path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}", "make it readable, or remove it") from None


def _sources(caller: FrontEndUser, name: str) -> Iterator[tuple[str, bytes]]:
    if "/" in name or name.endswith(".toml"):
        raise usage(
            "a profile is given by its name, never by a path: an agent could edit a project's file",
            f"copy {quote(name)} into {quote(_folders(caller)[0])}",
        )
    for folder in _folders(caller):
        path = f"{folder}{names.check_name(name, 'profile')}.toml"
        if (raw := _read(caller, path, read_small)) is not None:
            yield path, raw


def _load(caller: FrontEndUser, name: str, within: tuple[str, ...] = ()) -> Profile:
    """A profile that includes its own name gets the one that it hides."""
    sources = list(_sources(caller, name))
    path, raw = next((source for source in sources if source[0] not in within), ("", b""))
    if not path:
        if sources:
            raise Error(f"{within[-1]}: '{name}' includes itself", "remove it from that list")
        where, hint = f"{within[-1]}: " if within else "", tomlfile.nearest(name, _names(caller))
        raise Error(f"{where}there is no profile '{name}'", hint, 1 if within else 2)
    own = profiles.parse(name, raw, path)
    parts = [profiles.tools_of(_load(caller, other, (*within, path))) for other in own.tools_from]
    parts += [_load(caller, other, (*within, path)) for other in own.include]
    return profiles.combine([*parts, own])._replace(name=name, source=path, description=own.description)


def _copies(caller: FrontEndUser, profile: Profile, files: OwnersFiles) -> dict[str, str]:
    """Text files only. In a folder, what holds a secret stays behind."""
    found, room = {}, _MAX_COPIES
    for name in profile.copy:
        if raw := dotfiles.read_by_its_name(caller, files.path(name)):
            if _holds_secrets(name):
                raise Error(f"a profile cannot copy ~/{name}: it holds secrets", "list a key in its place")
            if len(raw) <= _MAX_COPY and b"\0" not in raw:
                found[name] = os.fsdecode(raw)
    for name in profile.copy:
        for inner, text in dotfiles.texts_in(caller, files.path(name)):
            fits = len(text) <= _MAX_COPY and len(json.dumps(text)) <= room
            if fits and not (_holds_secrets(f"{name}/{inner}") or credentials.is_issued_in(text)):
                found[f"{name}/{inner}"], room = text, room - len(json.dumps(text))
    return found


@functools.cache
def _classifier() -> Classifier:
    path = f"{layout.DATA_DIR}/paths.toml"
    return Classifier(lists.parse([(path, read_small(path) or b"")]), ())


def _holds_secrets(name: str) -> bool:
    """For a path relative to the home."""
    classifier = _classifier()
    kind = classifier.classify_below("/", f"/{name}", stat.S_IFREG, lambda _: lambda _: False)
    in_place = any(names.inside(name, place) for place in classifier.lists.home_secret)
    return kind.secret or kind.in_secret or in_place
