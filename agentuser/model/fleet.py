"""Policy files: agents with all that they have, and the secrets that they rely on."""

import os.path
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from agentuser.errors import Error, printable
from agentuser.model import allow, hosts, issuers, names, ports, rights, secrets, tomlfile, units

Table = dict[str, Any]
Shown = Mapping[str, Any]  # a result or a part of one, read by the names in this module's tables
# In canonical form and without defaults, under the names of the API's keyword arguments.
Settings = dict[str, Any]
# (path as written, owner or None) -> the real path
Resolve = Callable[[str, str | None], str]

PATH, DENY, NET, PUBLISH, TOKEN = "paths", "deny", "net", "publish", "tokens"
OUTLETS = (NET, PUBLISH, TOKEN)

# For each kind of entry: the key that a lone string stands for, and its other keys with their types.
_ENTRIES: dict[str, tuple[str, dict[str, type]]] = {
    PATH: (
        "rights",
        {"ttl": str, "unprotect": list}
        | dict.fromkeys(("include_private", "traverse", "inherit", "no_inherit", "sensitive"), bool),
    ),
    NET: ("host", {"ttl": str, "local": bool}),
    TOKEN: ("secret", {"ttl": str, "allow": list, "reveal": bool}),
}
_AGENT = {"owner": str, "ttl": str, "profiles": list, "accept_exposure": bool}
_SECRET = {
    "owner": str,
    "hosts": list,
    "local": bool,
    "env": str,
    "header": str,
    "username": str,
    "issuer": str,
}


class AgentPlan(NamedTuple):
    name: str
    owner: str | None
    settings: Settings
    accept_exposure: bool
    entries: dict[str, dict[Any, Settings]]  # by kind, then by path, host, port or secret


class SecretPlan(NamedTuple):
    name: str
    owner: str | None
    settings: Settings


class Fleet(NamedTuple):
    agents: list[AgentPlan]
    secrets: list[SecretPlan]

    def by_owner(self, default: str) -> dict[str, "Fleet"]:
        parts: dict[str, Fleet] = {}
        for agent in self.agents:
            parts.setdefault(agent.owner or default, Fleet([], [])).agents.append(agent)
        for secret in self.secrets:
            parts.setdefault(secret.owner or default, Fleet([], [])).secrets.append(secret)
        return parts or {default: self}


def parse(raw: bytes, source: str, resolve: Resolve) -> Fleet:
    """Check all that can be checked without the host."""
    top = tomlfile.parse(raw, source)
    tomlfile.check_keys(top, ("agents", "secrets"), source)
    if not top:  # with --prune, a file that was cut short would destroy every agent
        raise Error(f"{source} is empty", "start it with [agents.NAME], or with [agents] to mean none")
    fleet = Fleet([], [])
    for section in top:
        tables: Table = tomlfile.get(top, section, {}, source)
        for name, table in tables.items():
            where = f"{source}: {section}.{name}"
            if not isinstance(table, dict):
                raise Error(f"{where} must be a table", f"put it under a line such as [{section}.NAME]")
            if section == "agents":
                fleet.agents.append(_agent(name, table, where, resolve))
            else:
                fleet.secrets.append(_secret(name, table, where))
    return fleet


@contextmanager
def located(where: str) -> Iterator[None]:
    """Say in an error which part of the file it is about."""
    try:
        yield
    except Error as error:
        message = error.message if error.message.startswith(where) else f"{where}: {error.message}"
        raise Error(message, error.hint) from None


def _settings(table: Table, types: dict[str, type], where: str) -> Settings:
    found: Settings = {
        key: tomlfile.strings(table, key, where) if kind is list else tomlfile.get(table, key, kind(), where)
        for key, kind in types.items()
    }
    if "ttl" in table:
        found["ttl"] = units.show_duration(units.parse_duration(found["ttl"]))
    return _given(found)


def _given(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if value}


def _agent(name: str, table: Table, where: str, resolve: Resolve) -> AgentPlan:
    with located(where):
        names.check_name(name)
        tomlfile.check_keys(table, (*_AGENT, PATH, DENY, *OUTLETS), where)
        settings = _settings(table, _AGENT, where)
        for profile in settings.get("profiles", ()):
            names.check_name(profile, "profile")
    owner, accept = settings.pop("owner", None), settings.pop("accept_exposure", False)

    entries: dict[str, dict[Any, Settings]] = {}
    for kind in (PATH, DENY, *OUTLETS):
        entries[kind] = {}
        with located(f"{where}.{kind}"):
            for key, entry in _entries(kind, table.get(kind), f"{where}.{kind}"):
                key = resolve(key, owner) if kind in (PATH, DENY) else key
                if entries[kind].setdefault(key, entry) != entry:
                    raise Error(f"{key} is there twice, with different settings", "keep one")

    if len({ports.parse(port).host for port in entries[PUBLISH]}) < len(entries[PUBLISH]):
        raise Error(f"{where}: one host port is published twice", "keep one")
    for path in entries[DENY]:
        if path in entries[PATH]:
            raise Error(f"{where}: {path} is in both paths and deny", "keep one")
    sensitive = [path for path, entry in entries[PATH].items() if entry.get("sensitive")]
    if sensitive and any(entries[kind] for kind in OUTLETS) and not accept:
        raise Error(
            f"{where}: the agent could send the sensitive {sensitive[0]} out",
            "drop its net, publish and tokens, or add accept_exposure = true",
        )
    return AgentPlan(name, owner, settings, accept, entries)


def _entries(kind: str, value: Any, where: str) -> Iterator[tuple[Any, Settings]]:
    if value is None:
        return
    if kind == PATH:
        if not isinstance(value, dict):
            raise Error("must be a table", 'for example: paths = { "proj" = "rw" }')
        keys = _ENTRIES[PATH][1]
        for path, entry in value.items():
            if isinstance(entry, dict) and not any(key.startswith("right") or key in keys for key in entry):
                # TOML reads notes.txt = "r" as a table.
                hint = f'a path with a dot needs quotes: "{".".join([path, *entry][:2])}" = "r"'
                raise Error(f"'{path}' has no rights", hint)
            with located(f"{where}: '{path}'"):
                letters, settings = _entry(kind, entry, f"{where}: '{path}'")
                settings = {"rights": rights.show(rights.parse(letters)), **settings}
            if "unprotect" in settings:
                settings["unprotect"] = sorted(set(map(os.path.normpath, settings["unprotect"])))
            yield path, settings
        return
    for entry in value if isinstance(value, list) else [value]:
        if kind == PUBLISH:
            if type(entry) not in (int, str):
                raise Error("must be a list of ports", 'for example: publish = [3000], or ["5174:5173"]')
            yield ports.parse(entry).written, {}
        elif kind == DENY:
            if not isinstance(entry, str):
                raise Error("must be a list of paths", 'for example: deny = ["proj/deploy"]')
            yield entry, {}
        elif kind == NET:
            host, settings = _entry(kind, entry, where)
            yield hosts.parse(host, settings.get("local", False)).text, settings
        else:
            secret, settings = _entry(kind, entry, where)
            settings["allow"] = allow.parse(settings.get("allow", []))
            yield names.check_name(secret, "secret"), _given(settings)


def _entry(kind: str, entry: Any, where: str) -> tuple[str, Settings]:
    main, types = _ENTRIES[kind]
    table = entry if isinstance(entry, dict) else {main: entry}
    tomlfile.check_keys(table, (main, *types), where)
    if main not in table:
        raise Error(f"'{main}' is missing", f'add {main} = "..."')
    return tomlfile.get(table, main, "", where), _settings(table, types, where)


def _secret(name: str, table: Table, where: str) -> SecretPlan:
    with located(where):
        names.check_name(name, "secret")
        if "value" in table:
            raise Error(
                "a policy file holds no secret's value", f"store it with: agentuser secret add {name}"
            )
        tomlfile.check_keys(table, (*_SECRET, "settings"), where)
        found = _settings(table, _SECRET, where)
        given: Table = tomlfile.get(table, "settings", {}, where)
        given = {key: str(item) if type(item) is int else item for key, item in given.items()}
        flat = {key: " ".join(tomlfile.strings(given, key, where)) for key in given}
        issuer = found.get("issuer") or ("command" if "command" in flat else secrets.FIXED)
        header = secrets.check_header(found.get("header", secrets.BEARER))
        found |= {
            "settings": issuers.check_settings(issuer, flat),
            "issuer": issuer,
            "hosts": secrets.check_hosts(found.get("hosts", []), issuer),
            "env": "env" in found and secrets.check_variable(found["env"]),
            "header": issuer != secrets.SSH and header,
            "username": secrets.check_username(found.get("username", ""), header),
        }
    return SecretPlan(name, found.get("owner"), secret_settings(found))


def secret_settings(listed: Shown) -> Settings:
    """The settings of a secret as `secret list` gives it."""
    return _given({key: listed.get(key) for key in (*_SECRET, "settings") if key != "owner"})


def plan_of(shown: Shown) -> AgentPlan:
    """The plan that an agent, as `show` gives it, already matches. What lasts for one run is left out."""

    def settings(item: Shown, keys: Sequence[str]) -> Settings:
        found = {key: item[key] for key in keys}
        return _given(found | {"ttl": found.get("ttl") and units.show_duration(found["ttl"])})

    entries = {
        kind: {item[key]: settings(item, keys) for item in shown[field] if not item.get("session")}
        for kind, field, key, keys in (
            (PATH, "grants", "path", ["rights", *(key for key in _ENTRIES[PATH][1] if key != "no_inherit")]),
            (DENY, "denies", "path", []),
            (NET, "net", "host", [*_ENTRIES[NET][1]]),
            (TOKEN, "tokens", "secret", [*_ENTRIES[TOKEN][1]]),
        )
    }
    lasting = (item for item in shown["published"] if not item["session"])
    entries[PUBLISH] = {ports.PortPair(item["port"], item["session_port"]).written: {} for item in lasting}
    sensitive = any(entry.get("sensitive") for entry in entries[PATH].values())
    exposed = sensitive and any(entries[kind] for kind in OUTLETS)
    return AgentPlan(shown["name"], shown["owner"], settings(shown, ["ttl", "profiles"]), exposed, entries)


def to_toml(agents: Sequence[Shown]) -> str:
    """A policy file for agents as `show` gives them."""
    blocks = []
    for plan in map(plan_of, agents):
        header = f"agents.{_key(plan.name)}"
        table = _given({**plan.settings, "accept_exposure": plan.accept_exposure})
        for kind in (DENY, *OUTLETS):
            if entries := plan.entries[kind]:
                table[kind] = [
                    {_ENTRIES[kind][0]: key, **more} if more else key for key, more in entries.items()
                ]
        blocks.append([f"[{header}]", *(f"{key} = {toml_value(value)}" for key, value in table.items())])
        if paths := plan.entries[PATH]:
            short = {path: entry if len(entry) > 1 else entry["rights"] for path, entry in paths.items()}
            blocks.append([f"[{header}.paths]", *(f"{_key(k)} = {toml_value(v)}" for k, v in short.items())])
    return "\n\n".join(map("\n".join, blocks)) + "\n"


def toml_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{_key(key)} = {toml_value(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml_value, value)) + "]"
    if not isinstance(value, str):
        return str(value).lower()
    if any("\ud800" <= char <= "\udfff" for char in value):
        raise Error(f"TOML cannot hold the name {printable(value)}, which is not UTF-8", "use --json")
    escaped = value.replace("\\", "\\\\").replace('"', '\\"')
    return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08X}" for char in escaped) + '"'


def _key(key: str) -> str:
    return key if key.isascii() and key.replace("-", "_").isidentifier() else toml_value(key)
