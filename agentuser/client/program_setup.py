"""The owner's set-up of a profile's program: its endpoint, keys, restrictions, settings and MCP servers."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from agentuser.client import dotfiles
from agentuser.client.caller import FrontEndUser
from agentuser.errors import Error
from agentuser.model import credentials, mcp, names, settings_files
from agentuser.model.endpoints import Routing
from agentuser.model.profiles import ENVIRONMENT, Profile, pick
from agentuser.model.providers import Provider
from agentuser.model.settings_files import Table, merged
from agentuser.model.toolchains import NeededAccess

_MAX_SIZE = 64 << 20  # Claude Code keeps its history of each project among its settings
# Without a file that has one of these words, the program might go to its vendor, or do what was forbidden.
_WEIGHTY = rb"(?i)base_?url|provider|_USE_|selectedType|permission|deny|denied|exclude"


class OwnersFiles:
    """The program's files in the owner's home, wherever variables have moved them."""

    def __init__(self, caller: FrontEndUser, profile: Profile) -> None:
        self._caller, self._profile = caller, profile
        self._tables: dict[str, Table] = {}
        self.unread: list[NeededAccess] = []

    def path(self, name: str) -> str:
        for usual, moved in self._profile.moved.items():
            if names.inside(name, usual) and (place := self._expanded(moved)):
                return os.path.abspath(place) + name[len(usual) :]
        if name.startswith(".config/"):
            return dotfiles.config_home(self._caller) + name.removeprefix(".config")
        return os.path.join(self._caller.home, name)

    def matching(self, by_name: Mapping[str, list[str]]) -> list[tuple[str, list[str]]]:
        """With each file that a name with `*` stands for, as for Codex's NAME.config.toml."""
        found = [pair for pair in by_name.items() if "*" not in pair[0]]
        for name in (name for name in by_name if "*" in name):
            found += [(one, by_name[name]) for one in self._named_by(name)]
        return found

    def _named_by(self, name: str) -> list[str]:
        if "*" not in name:
            return [name]
        folder, pattern = os.path.split(self.path(name))
        with self._caller:
            found = [f"{os.path.dirname(name)}/{one}" for one in sorted(glob.glob(pattern, root_dir=folder))]
        return list(dict.fromkeys([*(one for one in self._profile.layers if fnmatchcase(one, name)), *found]))

    def table(self, name: str) -> Table:
        """All of the file's layers together."""
        if name not in self._tables:
            self._tables[name] = {}
            for layer in (
                one for some in self._profile.layers.get(name, [name]) for one in self._named_by(some)
            ):
                self._tables[name] = merged(self._tables[name], self._layer(name, layer), add_lists=True)
        return self._tables[name]

    def _layer(self, name: str, layer: str) -> Table:
        """A variable may name a file, or hold the settings themselves."""
        raw, place = b"", self._expanded(layer)
        is_inline = place.lstrip().startswith("{")
        source = (
            layer if is_inline else place and os.path.abspath(place if "$" in layer else self.path(place))
        )
        try:
            raw = os.fsencode(place) if is_inline else dotfiles.read_or_raise(self._caller, source, _MAX_SIZE)
            return settings_files.parse(name, raw) if raw else {}
        except OSError as error:  # the program cannot read it outside either
            reason = error.strerror
        except ValueError as error:
            reason = str(error)
            matters = any(
                fnmatchcase(name, one) for one in (*self._profile.enforce, *self._profile.providers)
            )
            if matters and (not raw or re.search(_WEIGHTY, raw)):
                hint = "correct it: it may choose an endpoint, or forbid something"
                raise Error(f"cannot read {source}: {reason}", hint) from None
        self.unread.append(dotfiles.unread(source, reason or ""))
        return {}

    def _expanded(self, text: str) -> str:
        """Nothing if it starts with a variable that is not set."""
        if not text.startswith("$"):
            return text
        variable, slash, rest = text[1:].partition("/")
        value = dotfiles.variable(self._caller, variable)
        value = self._caller.home + value[1:] if value.startswith("~/") else value
        return value and value + slash + rest


class ProgramSetup:
    def __init__(
        self, caller: FrontEndUser, profile: Profile, cwd: str, argv: Sequence[str], given: Mapping[str, str]
    ) -> None:
        """`given` are the variables that were set by hand."""
        self._caller, self._given = caller, {**profile.env, **given}
        self.files = OwnersFiles(caller, profile)
        self._variables = self._read_variables(profile)
        self.routing = Routing(profile, self._look_up)
        self.enforced: dict[str, Table] = {}  # by file, what is set in the agent's copy at each launch
        self.servers: list[tuple[str, list[str]]] = []  # each MCP server that is a command, and its words
        self.wants: list[NeededAccess] = []
        for place, url in self.routing.settings.items():
            name, _, key = place.partition(":")
            self._enforce(name, settings_files.nested(key.split("."), url))
        self._add_providers(profile, argv)
        self._add_restrictions(profile)
        self.profile = self.routing.profile()
        self._require_helpers_keys()
        self.env = self._passed(profile) | self.routing.env
        self.home_files = self._home_files(profile, cwd)
        self.wants += [NeededAccess(text) for when, text in profile.notes.items() if self.routing.holds(when)]
        self.wants += self.routing.wants + self.files.unread

    def key(self, variable: str) -> str:
        return self.routing.values.get(variable) or self._variables.get(variable, "").strip()

    def _read_variables(self, profile: Profile) -> dict[str, str]:
        found: dict[str, str] = {}
        for source in reversed(dict.fromkeys([*profile.env_from, ENVIRONMENT])):
            name, _, key = source.partition(":")
            table: Any = dict(os.environ) if source == ENVIRONMENT else self.files.table(name)
            table = table.get(key, {}) if key else table
            for variable, value in table.items() if isinstance(table, dict) else ():
                found[variable] = "" if value is None else str(value).lower() if value is True else str(value)
        return found

    def _look_up(self, place: str) -> Any:
        name, is_setting, key = place.partition(":")
        if is_setting:
            return next((value for _, value in settings_files.find(self.files.table(name), key)), None)
        if self._caller.acts_for_another and self._variables.get(name) == os.environ.get(name):
            # Another user's settings must not get at root's variables by naming them.
            is_address = name.endswith(("_URL", "_BASE")) or "_USE_" in name
            return self._given.get(name, self._variables.get(name) if is_address else None)
        return self._given.get(name, self._variables.get(name))

    def _passed(self, profile: Profile) -> dict[str, str]:
        wanted = (name for name in self._variables if any(fnmatchcase(name, one) for one in profile.pass_env))
        found = {
            name: str(value) for name in wanted if name.isidentifier() and (value := self._look_up(name))
        }
        for name in [name for name, value in found.items() if credentials.found_in(value)]:
            self.wants.append(NeededAccess(f"{name} stays behind, since it may hold a key"))
            del found[name]
        return found

    def _enforce(self, name: str, table: Table) -> None:
        if table:
            self.enforced[name] = merged(self.enforced.get(name, {}), table)

    def _add_restrictions(self, profile: Profile) -> None:
        for name, wanted in self.files.matching(profile.enforce):
            picked = pick(self.files.table(name), wanted, whole=True)
            if credentials.is_issued_in(settings_files.render(".json", picked)):
                raise Error(f"a rule in {self.files.path(name)} holds a key", "take the key out of it")
            self._enforce(name, settings_files.with_owners_home(picked, self._caller.home))

    def _add_providers(self, profile: Profile, argv: Sequence[str]) -> None:
        """Where settings select among the providers, only those that they or the command name come along."""
        listed, routing = self.files.matching(profile.providers), self.routing
        selected = [
            str(value)
            for name, (_, *selectors) in listed
            for selector in selectors
            for _, value in settings_files.find(self.files.table(name), selector)
        ]
        in_command = {re.split("[=/]", word)[-2 if "/" in word else -1].strip("\"'") for word in argv}
        named = {*selected, *in_command}
        for name, (tables, *selectors) in listed:
            table = self.files.table(name)

            def read(path: str, beside: str = os.path.dirname(self.files.path(name))) -> str:
                return dotfiles.text(
                    self._caller, path if path.startswith("~/") else os.path.join(beside, path)
                )

            for path, given in (pair for one in tables.split() for pair in settings_files.find(table, one)):
                if selectors and path[-1] not in named:
                    continue
                entries = [
                    one for one in (given if isinstance(given, list) else [given]) if isinstance(one, dict)
                ]
                found = [Provider(routing, path[-1], entry, profile.keys, read) for entry in entries]
                kept = [provider.settings for provider in found]
                if found:
                    self._enforce(
                        name, settings_files.nested(path, kept if isinstance(given, list) else kept[0])
                    )
                if any(provider.hosts for provider in found):
                    routing.replace_vendors(path[-1], in_command)
        routing.keep_to_default(self.key, in_command)

    def _require_helpers_keys(self) -> None:
        """A command that prints the key needs the owner's logins, so it has to run outside, as a secret's."""
        for place, variable in self.profile.key_commands.items():
            key = next((key for key in self.profile.keys if variable in key.env), None)
            if key and (command := self._look_up(place)):
                others = [n for one in self.profile.keys if one.hosts == key.hosts for n in one.env]
                command = "" if credentials.found_in(str(command)) else str(command)
                why = f"your key comes from the command in {place}, which has to run outside the session"
                self.routing.require(why, [variable, *others], key.hosts[0], command)

    def _home_files(self, profile: Profile, cwd: str) -> dict[str, str]:
        found, settings = dict(profile.files), dict(self.files.matching(profile.settings))
        for name in {**settings, **profile.mcp}:
            owners = self.files.table(name)
            picked = pick(owners, settings.get(name, ()))
            if name in profile.mcp:
                key, *reference = profile.mcp[name]
                here: Any = owners
                for part in ("projects", cwd):  # where Claude Code keeps a project's own
                    here = here.get(part) if isinstance(here.get(part), dict) else {}
                for table in (owners, here):
                    servers, more = mcp.without_keys(table.get(key), "".join(reference))
                    for off in here.get("disabledMcpServers") or ():
                        servers.pop(off, None)
                    picked = merged(picked, {key: servers} if servers else {})
                    self.wants += more
                    self.servers += mcp.commands(servers)
                    self._enforce(name, mcp.restrictions(key, servers))
            if picked:
                whole = merged(settings_files.parse(name, found.get(name, "").encode()), picked)
                found[name] = settings_files.render(name, whole)
        return found
