"""Profiles: named bundles of what a program needs in a session. Parsing and combining, without I/O."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple, TypeVar

from agentuser.errors import Error
from agentuser.model import hosts, names, secrets, tomlfile
from agentuser.model.ports import PortPair
from agentuser.model.settings_files import Table, find, merged, nested
from agentuser.model.toolchains import is_too_wide

T = TypeVar("T")

ENVIRONMENT = "$"  # among `env_from`


class Key(NamedTuple):
    """A credential, for which the agent gets a token."""

    name: str
    env: list[str]  # the variables that may hold it; the token is put in all of them
    header: str
    hosts: list[str]
    source: str  # the file that says where it may go

    def serves(self, provider: str) -> bool:
        """Whether it is the key of the vendor that programs' settings call so."""
        return self.name == {"google": "gemini"}.get(provider, provider)


class Endpoint(NamedTuple):
    """A server that the owner may have chosen for the model. A place is a variable, or FILE:SETTING."""

    name: str
    when: Sequence[
        str
    ] = ()  # any of these places, or PLACE=PATTERN, chooses it; without any, having a URL does
    url: Sequence[str] = ()  # the first of which every {PLACE} is set
    provider: str = ""  # in place of those two: the place that names the default one among `providers`
    falls_back: bool = False  # the program takes another provider if that one has no key
    replaces: Sequence[str] = ()  # hosts that are closed then
    keys: Sequence[str] = ()  # the variables whose keys go to it, and then nowhere else
    passes: Sequence[str] = ()  # more variables that come along then
    env: Mapping[str, str] = {}
    headers: str = ""  # the variable that holds its extra headers
    setting: str = ""  # the FILE:SETTING that gets the URL
    needs_key: bool = False  # the run is refused without one
    keyless: str = ""  # unless this variable is set
    key_command: str = ""  # for the hint: what prints a key


class Profile(NamedTuple):
    """A parsed profile. A path that starts with `~/` is in the owner's home.

    Any other relative path names the same file in the owner's home and in the agent's.
    """

    name: str = ""
    source: str = ""
    login_keys: Sequence[str] = ()  # the variables whose keys make its login needless
    description: str = ""
    include: Sequence[str] = ()
    tools_from: Sequence[str] = ()  # like `include`, but without their hosts, keys and switches
    command: Sequence[str] = ()
    hosts: Sequence[str] = ()
    publish: Sequence[int | str] = ()
    login_ports: Mapping[
        str, int
    ] = {}  # published while there is no key, and the agent's home lacks this file
    keys: Sequence[Key] = ()
    programs: Sequence[str] = ()  # looked up on the owner's PATH
    folders: Sequence[str] = ()  # patterns; the ones that a program leads into are granted
    companions: Mapping[str, dict[str, str]] = {}  # with this folder go these, each named in a variable
    env: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    copy: Sequence[str] = ()
    settings: Mapping[str, list[str]] = {}  # of a JSON or TOML file, only these keys are copied
    mcp: Mapping[
        str, list[str]
    ] = {}  # for a JSON or TOML file: its table of servers, and how to name a variable
    instructions: Sequence[str] = ()  # files in the agent's home that get a note about the session
    requires: Mapping[str, str] = {}  # a program that it cannot do without, and its package
    path: Sequence[str] = ()  # searched after the owner's PATH
    own_hosts: Sequence[str] = ()  # it tries these unasked and works without, so a refusal is not reported
    endpoints: Sequence[Endpoint] = ()
    enforce: Mapping[str, list[str]] = {}  # like `settings`, but whole tables, and set again at each launch
    providers: Mapping[str, list[str]] = {}  # for a file: its providers, and the settings that select one
    env_from: Sequence[str] = ()  # where the program reads variables, the strongest first
    pass_env: Sequence[str] = ()  # patterns of those that come along
    key_commands: Mapping[
        str, str
    ] = {}  # a place that names a command, and the variable of the key that it prints
    moved: Mapping[str, str] = {}  # where the owner's file or folder is, if a variable is set
    layers: Mapping[
        str, list[str]
    ] = {}  # the files that together make up one of the owner's, the strongest last
    notes: Mapping[str, str] = {}  # said once if this place is set
    acp: Sequence[str] = ()  # commands that speak the Agent Client Protocol
    resume: Sequence[str] = ()  # the word after which the program names a conversation, when it exits
    nested: bool = False
    gpu: bool = False
    containers: bool = False
    read_all: bool = False
    sign: bool = False


_TOOL_FIELDS = ("programs", "folders", "companions", "env")


def parse(name: str, raw: bytes, source: str) -> Profile:
    table = tomlfile.parse(raw, source)
    tomlfile.check_keys(table, Profile._fields[3:], source)
    if not table:
        raise Error(f"{source} sets nothing", "fill it in, or remove it")

    def each(key: str, check: Callable[[str], T]) -> list[T]:
        return [_at(f"{source}: {key}", check, item) for item in tomlfile.strings(table, key, source)]

    def entries(key: str, check: Callable[[str], str], read: Callable[[Any, str, str], T]) -> dict[str, T]:
        inner, where = tomlfile.get(table, key, dict[str, Any](), source), f"{source}: {key}"
        return {_at(where, check, item): read(inner, item, where) for item in inner}

    if isinstance(table.get("command"), str) and len(table["command"].split()) > 1:
        raise Error(f"{source}: 'command' must be a list of words", 'like command = ["tool", "--flag"]')
    ports = table.get("publish", [])
    keys = list(entries("keys", _secret_name, partial(_key, source=source)).values())
    return Profile(
        name=name,
        source=source,
        login_keys=[variable for key in keys for variable in key.env if "login_ports" in table],
        description=tomlfile.get(table, "description", "", source),
        include=each("include", _profile_name),
        tools_from=each("tools_from", _profile_name),
        command=each("command", str),
        hosts=each("hosts", lambda text: hosts.parse(text).text),
        publish=[
            _published(port, f"{source}: publish") for port in (ports if type(ports) is list else [ports])
        ],
        login_ports=entries("login_ports", _home_file, lambda inner, key, where: _port(inner[key], where)),
        keys=keys,
        programs=each("programs", lambda text: names.check_name(text.replace("+", "x"), "program") and text),
        folders=each("folders", _folder),
        companions=entries("companions", _folder, _companions),
        env=entries("env", names.check_variable, _text),
        files=entries("files", _home_file, _text),
        copy=each("copy", _home_file),
        settings=entries("settings", _settings_file, tomlfile.strings),
        mcp=entries("mcp", _settings_file, _servers),
        instructions=each("instructions", _home_file),
        requires=entries("requires", lambda text: names.check_name(text, "program"), _text),
        path=each("path", _folder),
        own_hosts=each("own_hosts", lambda text: hosts.parse(text).text),
        endpoints=list(entries("endpoints", _profile_name, _endpoint).values()),
        enforce=entries("enforce", _settings_file, tomlfile.strings),
        providers=entries("providers", _settings_file, _some),
        env_from=each("env_from", lambda text: text if text == ENVIRONMENT else _home_file(text)),
        pass_env=each("pass_env", str),
        key_commands=entries("key_commands", str, _text),
        moved=entries("moved", _home_file, _text),
        layers=entries("layers", _settings_file, _some),
        notes=entries("notes", str, _text),
        acp=each("acp", str),
        resume=each("resume", str),
        nested=tomlfile.get(table, "nested", False, source),
        gpu=tomlfile.get(table, "gpu", False, source),
        containers=tomlfile.get(table, "containers", False, source),
        sign=tomlfile.get(table, "sign", False, source),
        read_all=tomlfile.get(table, "read_all", False, source),
    )


def combine(profiles: Iterable[Profile]) -> Profile:
    """Several profiles as one. Lists add up, and of two values for one thing the later wins.

    The result has the name of the profile whose command it has.
    """
    whole: dict[str, Any] = Profile()._asdict()
    for profile in profiles:
        leads = profile.command or not whole["command"]
        for field, value in profile._asdict().items():
            if field in ("name", "source", "description", "command"):
                whole[field] = value if leads else whole[field]
            elif isinstance(value, Sequence):
                whole[field] = [*whole[field], *(item for item in value if item not in whole[field])]
            elif field == "enforce":  # a profile of one's own must not drop restrictions by naming more
                both = {name: [*whole[field].get(name, ()), *more] for name, more in value.items()}
                whole[field] = whole[field] | {name: list(dict.fromkeys(one)) for name, one in both.items()}
            else:
                whole[field] = whole[field] | value
    for field in ("keys", "endpoints"):
        whole[field] = list({one.name: one for one in whole[field]}.values())
    return Profile(**whole)


def tools_of(profile: Profile) -> Profile:
    return Profile(**{field: getattr(profile, field) for field in _TOOL_FIELDS})


def folder_of(path: str, patterns: Iterable[str], home: str) -> str | None:
    """The listed folder that `path` lies in. A `*` stays within one name."""
    for pattern in patterns:
        top = home.rstrip("/") if pattern.startswith("~") else ""
        wanted, parts = pattern.split("/")[1:], path[len(top) :].split("/")[1:]
        if path.startswith(top + "/") and len(parts) >= len(wanted) and all(map(fnmatchcase, parts, wanted)):
            folder = "/".join([top, *parts[: len(wanted)]])
            if not is_too_wide(folder, home):
                return folder
    return None


def project_agent(profile: str, folder: str) -> str:
    """The name of the agent that a profile makes for a folder. Two folders of one name get two agents."""
    label = "-".join(filter(None, names.slug(folder.rpartition("/")[2]).split("-")))
    return "-".join(filter(None, (profile[:24], label[:24].rstrip("-"), names.folder_mark(folder))))


def pick(table: Table, wanted: Iterable[str], whole: bool = False) -> Table:
    """The settings with these dotted names, or for `NAME=PATTERN` only with such a value.

    Without `whole`, only plain values are taken, since a table could hold anything.
    """
    picked: Table = {}
    for name, _, pattern in (text.partition("=") for text in wanted):
        for path, value in find(table, name):
            if (whole or isinstance(value, str | int | float)) and fnmatchcase(str(value), pattern or "*"):
                picked = merged(picked, nested(path, value))
    return picked


def _at(where: str, check: Callable[[str], T], text: str) -> T:
    try:
        return check(text)
    except Error as error:
        raise Error(f"{where}: {error.message}", error.hint) from None


def _profile_name(text: str) -> str:
    return names.check_name(text.strip(), "profile")


def _secret_name(text: str) -> str:
    return names.check_name(text, "secret")


def _text(table: dict[str, Any], key: str, where: str) -> str:
    value = table[key]
    if type(value) in (int, bool):
        return str(value).lower()
    if not isinstance(value, str) or "\0" in value:
        raise Error(f"{where}: '{key}' must be a string", "put its value, and a name with dots, in quotes")
    return value


def _published(value: object, where: str) -> int | str:
    """A port to publish: a number, or "HOST_PORT:SESSION_PORT"."""
    if not (isinstance(value, str) and re.fullmatch(r"[0-9]{1,5}:[0-9]{1,5}", value)):
        return _port(value, where)
    return PortPair(*(_port(int(part), where) for part in value.split(":"))).written


def _port(value: object, where: str) -> int:
    if type(value) is not int or not 1024 <= value <= 65535:
        raise Error(
            f"{where}: {str(value)[:40]!r} is not a port", "use a number from 1024 to 65535, unquoted"
        )
    return value


def _key(table: dict[str, Any], name: str, where: str, source: str) -> Key:
    fields, where = tomlfile.get(table, name, dict[str, Any](), where), f"{where}.{name}"
    tomlfile.check_keys(fields, ("env", "header", "hosts"), where)
    variables = [_at(where, secrets.check_variable, text) for text in tomlfile.strings(fields, "env", where)]
    bound = tomlfile.strings(fields, "hosts", where)
    if not (variables and bound):
        raise Error(f"{where} needs 'env' and 'hosts'", 'like env = "MY_KEY" and hosts = ["api.example.com"]')
    header = _at(where, secrets.check_header, tomlfile.get(fields, "header", secrets.BEARER, where))
    bound = [_at(where, lambda text: secrets.check_hosts([text], secrets.FIXED)[0], host) for host in bound]
    return Key(name, variables, header, bound, source)


def _endpoint(table: dict[str, Any], name: str, where: str) -> Endpoint:
    fields, where = tomlfile.get(table, name, dict[str, Any](), where), f"{where}.{name}"
    tomlfile.check_keys(fields, Endpoint._fields[1:], where)
    given: dict[str, Any] = {
        field: tomlfile.strings(fields, field, where)
        if usual == ()
        else tomlfile.get(fields, field, usual, where)
        for field, usual in Endpoint._field_defaults.items()
    }
    found = Endpoint(name, **given)
    for variable in (*found.keys, *found.env):
        _at(where, secrets.check_variable, variable)
    if not (found.url or found.when or found.provider) or (found.needs_key and not found.keys):
        raise Error(f"{where} needs 'url', and with 'needs_key' also 'keys'", 'like url = "{MY_BASE_URL}"')
    if found.setting:
        _at(where, _settings_file, found.setting.partition(":")[0])
    return found._replace(env={variable: _text(given["env"], variable, where) for variable in found.env})


def _some(table: dict[str, Any], file: str, where: str) -> list[str]:
    if not (given := tomlfile.strings(table, file, where)):
        raise Error(f"{where}: '{file}' is empty", "fill it in, or remove it")
    return given


def _companions(table: dict[str, Any], folder: str, where: str) -> dict[str, str]:
    inner = tomlfile.get(table, folder, dict[str, Any](), where)
    return {_at(where, names.check_variable, k): _at(where, _folder, _text(inner, k, where)) for k in inner}


def _servers(table: dict[str, Any], file: str, where: str) -> list[str]:
    given = tomlfile.strings(table, file, where)
    if len(given) not in (1, 2):
        raise Error(f"{where}: '{file}' needs one or two strings", 'like ["mcpServers", "${VAR}"]')
    return given


def _parts(text: str) -> list[str]:
    return [part for part in text.strip().split("/") if part not in ("", ".")]


def _folder(text: str) -> str:
    parts = _parts(text)
    in_home = parts[:1] == ["~"]
    folder = ("" if in_home else "/") + "/".join(parts)
    if not (in_home or text.strip().startswith("/")) or ".." in parts:
        raise Error(f"'{text[:80]}' is not a full path", "write it like ~/.tool or /srv/tool")
    if is_too_wide(folder, "~") or folder in ("/", "~/*", "~/.*"):
        raise Error(f"{folder} holds more than a toolchain", "name the tool's own folder")
    return folder


def _home_file(text: str) -> str:
    parts = _parts(text.strip().removeprefix("~/"))
    if not parts or ".." in parts or text.strip().startswith("/") or "\0" in text:
        raise Error(f"'{text[:80]}' is not a file inside a home", "write it like .tool/settings.json")
    return "/".join(parts)


def _settings_file(text: str) -> str:
    if not text.strip().endswith((".json", ".toml")):
        raise Error(f"'{text[:80]}' is neither a .json nor a .toml file", "list it under copy instead")
    return _home_file(text)
