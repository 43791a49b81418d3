"""The owner's MCP servers without their keys, and what each would need in a session."""

import itertools
import json
import re
from typing import Any

from agentuser.model import credentials, names
from agentuser.model.toolchains import NeededAccess

Table = dict[str, Any]

_KEPT = (
    *("type", "command", "args", "url", "httpUrl", "enabled", "disabled", "timeout", "description"),
    *("startup_timeout_sec", "tool_timeout_sec", "enabled_tools", "disabled_tools", "includeTools"),
    *("excludeTools", "bearer_token_env_var", "env_vars", "env_http_headers"),
    *("tools", "exposure", "toolExposure", "default_tools_approval_mode"),
)
# Those of them that limit which of a server's tools the model may use.
_LIMITS = ("enabled_tools", "disabled_tools", "includeTools", "excludeTools", "tools", "toolExposure")
KEYS_NAME = r"(?i)token|key|secret|pass|auth|cred|cookie|session"  # of a header
_PLAIN_VALUE = r"[\w.-]{0,40}|[~.]?/[\w./ -]{0,200}|https?://[\w.:-]+(/[\w/.-]*)?"
# The last word in the name of a variable whose value may come along.
_HARMLESS = """
    level mode env debug verbose port host hostname region timeout dir directory path file root home url
    endpoint database db lang tz format model transport version profile limit toolsets unbuffered
"""
_PASSWORD_FLAGS = r"-[pPaHk]|--(headers?|user|login)"  # mysql, redis-cli, curl
_REGISTRIES = {"npx": "registry.npmjs.org", "bunx": "registry.npmjs.org", "uvx": "pypi.org"}
_MAX_SERVERS = 100


def without_keys(servers: object, reference: str) -> tuple[Table, list[NeededAccess]]:
    """A table of MCP servers without their keys, and what each would need in a session.

    `reference` is how the agent's program names a variable, such as ${VAR}. Codex has no such form: without
    one, its own fields name the variables.
    """
    kept: Table = {}
    wants: list[NeededAccess] = []
    for name, given in list(servers.items() if isinstance(servers, dict) else ())[:_MAX_SERVERS]:
        server = {key: given[key] for key in _KEPT if key in given} if isinstance(given, dict) else {}
        url, command = server.get("url") or server.get("httpUrl"), server.get("command")
        if not (url or command) or server.get("enabled") is False or server.get("disabled") is True:
            continue
        what = f"the MCP server {name[:60]}"
        if _is_called_with_key(server):
            wants.append(NeededAccess(f"{what} is left out, since its URL or arguments may hold a key"))
            continue
        program = str(command[0] if isinstance(command, list) else command).rpartition("/")[2]
        host = str(url).partition("://")[2].partition("/")[0] if url else _REGISTRIES.get(program, "")
        wants += [NeededAccess(what, host)] * bool(host)
        wants += [NeededAccess(what, "", variable) for variable in _variables(given, server, reference)]
        wants += [NeededAccess(what, host, *pair) for pair in _headers(name, given, server, reference) if url]
        kept[name] = server
    return kept, wants


def commands(servers: Table) -> list[tuple[str, list[str]]]:
    """For each server that is a program: what to call it in a message, and its command line."""
    return [
        (f"the MCP server {name[:60]}", _words(one)) for name, one in servers.items() if one.get("command")
    ]


def restrictions(table: str, servers: Table) -> Table:
    """The servers that the owner has limited to some tools, each whole, under the name of their table."""
    limited = {name: server for name, server in servers.items() if not server.keys().isdisjoint(_LIMITS)}
    return {table: limited} if limited else {}


def holds_key(server: Table) -> bool:
    """Whether a server may hold a key. It is in ACP's form, with lists of names and values."""
    variables, headers = (
        [
            (str(one.get("name")), str(one.get("value")))
            for one in _listed(server.get(field))
            if isinstance(one, dict)
        ]
        for field in ("env", "headers")
    )
    return (
        _is_called_with_key({field: server[field] for field in _KEPT if field in server})
        or not all(_is_harmless(name, value) for name, value in variables if value)
        or any(re.search(KEYS_NAME, name) or credentials.looks_random(value) for name, value in headers)
    )


def _is_called_with_key(server: Table) -> bool:
    text = json.dumps(server, default=str)
    return credentials.found_in(text) or credentials.without_keys_in_urls(text) != text or _passes_key(server)


def _words(server: Table) -> list[str]:
    return [str(word) for field in ("command", "args") for word in _listed(server.get(field))]


def _passes_key(server: Table) -> bool:
    """Whether any argument might be a key: by its looks, or by the flag or the name before it."""
    words = _words(server)
    for word, following in itertools.pairwise([*words, "-"]):
        name, is_assigned, value = word.partition("=")
        if is_assigned or word.startswith("-"):
            is_telling = credentials.is_named_as_one(name) or re.fullmatch(_PASSWORD_FLAGS, name)
            if is_telling and (value or not following.startswith("-")) and not (value or following).isdigit():
                return True
        if re.fullmatch(r"-p\w{4,}", word) or (
            is_assigned and word[0] != "-" and not _is_harmless(name, value)
        ):
            return True
        if any(map(credentials.looks_random, re.split(r"[^\w+-]", word))):
            return True
    return False


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [*str(value or "").split()]


def _is_harmless(name: str, value: str) -> bool:
    """Whether a server's variable is known to hold no key, as LOG_LEVEL is."""
    if value.lower() in ("true", "false", "0", "1"):
        return True
    words = credentials.words_of(name)
    is_known = words and words[-1] in _HARMLESS.split() and not credentials.is_named_as_one(name)
    is_plain = re.fullmatch(_PLAIN_VALUE, value) and not any(map(credentials.looks_random, value.split("/")))
    return bool(is_known and is_plain)


def _variables(given: Table, server: Table, reference: str) -> list[str]:
    """Take the values that may be keys out of a server's variables, and return those variables' names."""
    needed = []
    for field in ("env", "environment"):
        for name, value in given[field].items() if isinstance(given.get(field), dict) else ():
            if _is_harmless(name, str(value)):
                server.setdefault(field, {})[name] = value
            elif name.isidentifier():
                needed.append(name)
                if reference:
                    server.setdefault(field, {})[name] = reference.replace("VAR", name)
    if needed and not reference:
        server["env_vars"] = [*(server["env_vars"] if type(server.get("env_vars")) is list else ()), *needed]
    return needed


def _headers(name: str, given: Table, server: Table, reference: str) -> list[tuple[str, str]]:
    """The variable for the server's key, and the header in which it goes."""
    if isinstance(server.get("bearer_token_env_var"), str):
        return [(server["bearer_token_env_var"], "bearer")]
    headers = given.get("headers") or given.get("http_headers")
    header = next((h for h in headers if re.search(KEYS_NAME, h)), "") if isinstance(headers, dict) else ""
    if not header:
        return []
    variable, is_bearer = (
        f"MCP_{names.slug(name).replace('-', '_').upper()}_TOKEN",
        header.lower() == "authorization",
    )
    if reference:
        server["headers"] = {header: "Bearer " * is_bearer + reference.replace("VAR", variable)}
    else:
        server |= (
            {"bearer_token_env_var": variable} if is_bearer else {"env_http_headers": {header: variable}}
        )
    return [(variable, "bearer" if is_bearer else header.lower())]
