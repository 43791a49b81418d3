"""Where the owner has told an agent's program to send its prompts, and which keys may go there."""

import re
from collections.abc import Callable, Container, Iterable
from fnmatch import fnmatchcase
from typing import Any

from agentuser.errors import Error
from agentuser.model import credentials, hosts, mcp, names, secrets
from agentuser.model.profiles import Endpoint, Key, Profile
from agentuser.model.toolchains import NeededAccess, RequiredKey
from agentuser.quoting import quote

LookUp = Callable[[str], Any]  # the value of a variable or of FILE:SETTING, or None

_PLACE = r"\{([^{}]+)\}"
_REFERENCE = r"\{env:(\w+)\}|\$\{(\w+)\}|\$([A-Za-z_]\w*)"  # opencode's, and everyone else's
# What local servers are given in place of a key. As a token, it would be blotted out of their replies.
_NO_KEYS = (
    r"(?i)|ollama|lm-?studio|vllm|llama(.?cpp)?|local|empty|none|null|dummy|unused|no.?key|not.?needed|n/a"
)


class Routing:
    """Gathers the chosen endpoints. `profile` then gives the hosts and keys that follow from them."""

    def __init__(self, profile: Profile, look_up: LookUp) -> None:
        self._profile, self.look_up = profile, look_up
        self.origins: list[str] = []  # each as SCHEME://HOST:PORT
        self.env: dict[str, str] = {}  # with {{VAR}} where a token goes
        self.values: dict[
            str, str
        ] = {}  # keys that stood in a file or a header, by the variable made for each
        self.settings: dict[str, str] = {}  # by FILE:SETTING, a URL that the program reads only there
        self.wants: list[NeededAccess] = []
        self.required: list[RequiredKey] = []
        self.closed: set[str] = set()  # the vendors' hosts that an endpoint replaces
        self.bound: dict[str, list[str]] = {}  # by variable, the hosts that its key may go to
        self._headers: dict[str, str] = {}  # by variable, where that is not one of the usual ones
        for endpoint in profile.endpoints:
            self._follow(endpoint)

    def holds(self, condition: str) -> bool:
        """Whether a profile's condition holds: a place (a variable or FILE:SETTING), or PLACE=PATTERN."""
        place, _, pattern = condition.partition("=")
        value = self.look_up(place)
        is_set = bool(value) and str(value).lower() not in ("0", "false", "no", "off")
        return is_set and fnmatchcase(str(value), pattern or "*")

    def expanded(self, text: str) -> str:
        return re.sub(_REFERENCE, lambda match: str(self.look_up("".join(match.groups(""))) or ""), text)

    def allow(self, url: str, source: str) -> str:
        """Allow an endpoint's URL for the run. Returns its host, as a grant would name it."""
        scheme, _, rest = (url := url.strip()).partition("://")
        if "@" in rest.partition("/")[0] or credentials.found_in("?" + rest.partition("?")[2]):
            raise Error(f"the URL in {source} holds a credential", "give the key in the key's own variable")
        try:
            if scheme.lower() not in ("http", "https"):
                raise Error("it must start with https:// or http://")
            (host, port), rule = hosts.parse_target(url), hosts.parse(url)
        except Error as error:
            raise Error(f"the URL in {source} cannot be used: {error.message}", "correct it") from None
        origin = f"{scheme.lower()}://{hosts.join(hosts.site_name(url) or host, port)}"
        self.origins += [origin] * (origin not in self.origins)
        return rule.text

    def bind(self, variable: str, to: Iterable[str], header: str = "") -> None:
        self.bound[variable] = list(dict.fromkeys([*self.bound.get(variable, ()), *to]))
        if header and header.lower() not in secrets.KEY_HEADERS:
            self._headers[variable] = header

    def lend(self, label: str, text: str, to: list[str], header: str = "") -> str:
        """Bind a key, or a reference to one, to those hosts. Returns the {{VAR}} that stands for it."""
        scheme = "".join(re.findall(r"(?i)^(?:bearer|token) +", text))
        text = text.removeprefix(scheme).strip()
        if re.fullmatch(_NO_KEYS, text):
            return scheme + text
        if match := re.fullmatch(_REFERENCE, text):
            variable = "".join(match.groups(""))
        else:
            variable = variable_for(label)
            while self.values.setdefault(variable, self.expanded(text)) != self.expanded(text):
                variable += "_"
        self.bind(variable, to, header)
        return scheme + "{{" + variable + "}}"

    def header(self, label: str, name: str, text: str, to: list[str]) -> str:
        """A header's value for the session: as it is, unless it may be a key."""
        value = self.expanded(text)
        is_random = any(map(credentials.looks_random, re.split(r"[^\w+-]", value)))
        if re.search(mcp.KEYS_NAME, name) or is_random or credentials.found_in(value):
            return self.lend(f"{label} {name}", text, to, name)
        return value

    def profile(self) -> Profile:
        """The profile, with each chosen endpoint's keys bound to it alone, less the hosts it replaces."""
        profile, keys, left = self._profile, [], dict(self.bound)
        for key in profile.keys:
            chosen = list(dict.fromkeys(host for name in key.env for host in left.pop(name, ())))
            if chosen and not set(chosen) <= set(key.hosts):
                header = next(filter(None, map(self._headers.get, key.env)), secrets.AUTO)
                keys.append(key._replace(hosts=chosen, header=header))
            elif kept := [host for host in key.hosts if host in chosen or host not in self.closed]:
                keys.append(key._replace(hosts=kept))
        keys += [
            Key(secret_name(name), [name], self._headers.get(name, secrets.AUTO), to, profile.source)
            for name, to in left.items()
        ]
        return profile._replace(
            keys=keys,
            hosts=[host for host in profile.hosts if host not in self.closed],
            own_hosts=[*profile.own_hosts, *sorted(self.closed)],
            login_keys=[*profile.login_keys, *self.bound],
        )

    def replace_vendors(self, provider: str, in_command: Container[str]) -> None:
        """If this provider is the default one, close the vendors, but for those that the command names."""
        named = {host for key in self._profile.keys if key.name in in_command for host in key.hosts}
        for endpoint in self._profile.endpoints:
            if endpoint.provider and str(self.look_up(endpoint.provider)).partition("/")[0] == provider:
                self.closed.update(set(endpoint.replaces) - named)

    def keep_to_default(self, has_key: Callable[[str], object], in_command: Iterable[str]) -> None:
        """For a program that takes any provider with a key when its default one has none."""
        for endpoint in (one for one in self._profile.endpoints if one.falls_back):
            provider = str(self.look_up(endpoint.provider) or "")
            own = [key for key in self._profile.keys if key.serves(provider)]
            held = [key for key in self._profile.keys if any(map(has_key, key.env))]
            if provider and not any(key in held for key in own):
                self.replace_vendors(provider, {*in_command, *(key.name for key in own)})
                if not self.origins and any(self.closed.issuperset(key.hosts) for key in held):
                    what = f"your default provider is {provider[:60]}, so other vendors' keys stay behind"
                    self.wants.append(NeededAccess(what))

    def require(self, why: str, variables: list[str], host: str, command: str) -> None:
        """Have the run refused unless one of these variables has a key."""
        add = f"agentuser secret add {secret_name(variables[0])} --host {quote(host)} --env {variables[0]}"
        hint = f"{add} --header {secrets.AUTO}" + f" --command {quote(command)}" * bool(command)
        self.required.append(RequiredKey(why, hint, " ".join(variables), host))

    def _follow(self, endpoint: Endpoint) -> None:
        because = next(filter(self.holds, endpoint.when), "").partition("=")[0]
        template = next((url for url in endpoint.url if all(map(self.holds, re.findall(_PLACE, url)))), None)
        if not (because if endpoint.when else template):
            return
        if template is None:
            lacking = [place for url in endpoint.url[-1:] for place in re.findall(_PLACE, url)]
            raise Error(
                f"{because} chooses {endpoint.name}, "
                + ("whose address is not known" if lacking else "to which a session cannot log in"),
                f"set {' and '.join(lacking)}"
                if lacking
                else f"change {because}, and name a gateway by its URL",
            )
        places = re.findall(_PLACE, template)
        url = re.sub(
            _PLACE, lambda m: "" if "=" in m[1] else self.expanded(str(self.look_up(m[1]))), template
        )
        host = self.allow(url, " and ".join(places) or endpoint.name)
        self.closed.update(endpoint.replaces)
        for name in (*places, *endpoint.passes, because, endpoint.keyless):
            if name.isidentifier() and (value := self.look_up(name)):
                self.env[name] = str(value)
        self.env |= endpoint.env
        self.settings |= {endpoint.setting: url} if endpoint.setting else {}
        for variable in endpoint.keys:
            if (value := self.look_up(variable)) and re.fullmatch(_NO_KEYS, str(value)):
                self.env[variable] = str(value)
            else:
                self.bind(variable, [host])
        if endpoint.headers and (text := self.look_up(endpoint.headers)):
            self.env[endpoint.headers] = self._header_lines(endpoint.name, str(text), host)
        if endpoint.needs_key and not (endpoint.keyless and self.holds(endpoint.keyless)):
            why = f"{because or places[0]} chooses {endpoint.name}, and your login stays outside a session"
            why += f": it needs a key in {endpoint.keys[0]}"
            self.require(why, list(endpoint.keys), host, endpoint.key_command)

    def _header_lines(self, label: str, text: str, host: str) -> str:
        """`NAME: VALUE`, on lines or, for Gemini CLI, between commas."""
        parts = re.split(r"(\n|\\n|,(?=\s*[\w-]+\s*:))", text)
        for index, (name, _, value) in enumerate(part.partition(":") for part in parts):
            if index % 2 == 0:
                value = value and self.header(label, name.strip(), value.strip(), [host])
                parts[index] = f"{name}: {value}" if value else ""
        return "".join(parts)


def variable_for(label: str) -> str:
    return "KEY_" + names.slug(label).replace("-", "_").upper()[:48]


def secret_name(variable: str) -> str:
    return names.slug(variable).lstrip("-")[: names.MAX_NAME]
