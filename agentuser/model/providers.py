"""The model providers in an agent's settings file: each comes along, with a token in the place of its key."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from agentuser.model import credentials, secrets
from agentuser.model.endpoints import Routing, variable_for
from agentuser.model.profiles import Key
from agentuser.model.settings_files import Table
from agentuser.model.toolchains import NeededAccess

# The fields of Codex, opencode, pi and Qwen Code.
_URLS = ("base_url", "baseURL", "baseUrl", "endpoint", "api")
_KEYS = ("apiKey", "api_key", "authToken", "experimental_bearer_token")
_KEY_VARIABLES = ("env_key", "envKey", "env")
_HEADERS = ("headers", "http_headers", "customHeaders")


class Provider:
    """One provider of a settings file. `settings` is its copy for the agent, with no key in it.

    `vendors` are the profile's keys. `read` gives the text of a file that opencode's {file:PATH} names.
    """

    def __init__(
        self, routing: Routing, name: str, given: Table, vendors: Sequence[Key], read: Callable[[str], str]
    ) -> None:
        self._routing, self._name, self._read = routing, name, read
        self._what, self._has_key = f"the provider {name[:60]}", False
        self.hosts = [routing.allow(routing.expanded(url), self._what) for url in _urls(given)]
        # A provider that has a vendor's name overrides the program's own of that name.
        same = [key for key in vendors if key.serves(name)]
        vendors_hosts = [host for key in same for host in key.hosts]
        if self.hosts and not any(_urls(given.get("models"))):
            routing.closed.update(vendors_hosts)
        self._to = self.hosts or vendors_hosts
        self.settings: Table = self._cleaned(given)
        if self.hosts and not self._has_key:
            openai = [key for key in vendors if key.name == "openai" and given.get("requires_openai_auth")]
            for key in same or openai:
                routing.bind(
                    key.env[0], [*self.hosts, *(h for h in key.hosts if h not in routing.closed and same)]
                )

    def _cleaned(self, item: Any, field: str = "") -> Any:
        """A setting with a token's mark in the place of each key. None if it must stay behind."""
        if isinstance(item, list):
            return [kept for one in item if (kept := self._cleaned(one, field)) is not None]
        if isinstance(item, dict):
            if field == "auth":  # Codex's command that prints a key
                return self._stays_behind("its `auth` command")
            clean: Callable[[Any, str], Any] = self._header if field in _HEADERS else self._cleaned
            if field == "env_http_headers":
                clean = self._header_variable
            return {key: kept for key, value in item.items() if (kept := clean(value, key)) is not None}
        if not isinstance(item, str):
            return item
        if field in _KEYS:
            self._has_key = True
            return self._key(item, "")
        if field in _KEY_VARIABLES and item.isidentifier():
            self._has_key = True
            if self.hosts:
                self._routing.bind(item, self.hosts)
            return item
        if field in _URLS:
            return self._routing.expanded(item)
        return self._stays_behind(f"its {field}") if credentials.found_in(f"{field}={item}") else item

    def _key(self, text: str, header: str) -> Any:
        if not self._to:
            return self._stays_behind("its key, since it names no URL")
        label = f"{self._name} {header}".strip()
        if text.startswith("!"):  # pi's command that prints a key
            text = f"${variable_for(label)}"
            self._routing.wants.append(
                NeededAccess(self._what, self._to[0], text[1:], header or secrets.AUTO)
            )
        elif re.fullmatch(r"[A-Z][A-Z0-9]*_[A-Z0-9_]+", text) and self._routing.look_up(text):
            text = f"${text}"
        text = re.sub(r"\{file:([^}]+)\}", lambda match: self._read(match[1]).strip(), text)
        return self._routing.lend(label, text, self._to, header)

    def _header(self, value: Any, name: str) -> Any:
        if str(value).startswith("!") or "{file:" in str(value):
            return self._key(str(value), name)
        if not self._to:
            return self._cleaned(str(value), name) or None
        return self._routing.header(self._name, name, str(value), self._to)

    def _header_variable(self, variable: Any, name: str) -> str | None:
        value = self._header(f"${variable}", name)
        if value and "{{" not in value:
            self._routing.env[str(variable)] = value
        return str(variable)

    def _stays_behind(self, what: str) -> Any:
        self._routing.wants.append(NeededAccess(f"{self._what} comes along without {what}"))
        return None


def _urls(item: Any, field: str = "") -> Iterator[str]:
    if isinstance(item, dict):
        for key, value in item.items():
            yield from _urls(value, key)
    elif isinstance(item, list):
        for value in item:
            yield from _urls(value)
    elif isinstance(item, str) and item and field in _URLS and (field != "api" or "://" in item):
        yield item
