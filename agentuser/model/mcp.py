"""The owner's MCP servers without their keys, and what each would need in a session."""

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
)
_KEYS_NAME = r"(?i)token|key|secret|pass|auth|cred|cookie|session|_pat$|_dsn$"
_PLAIN_VALUE = r"[\w.-]{0,15}|[~.]?/[\w./-]{0,200}|https?://[\w.:-]+(/[a-z/.-]*\d?/?)?"
# Some services put the key into the URL's query, or make it a part of the path.
_KEY_IN_URL = r"://[^\s\"]*(\?|/(?=[\w=-]*\d)[\w=-]{20})"
_KEY_AS_ARGUMENT = r"""(?i)"--?[\w-]*(token|key|secret|password|header)(=|", ")|"[\w]*(token|key|secret)="""
_REGISTRIES = {"npx": "registry.npmjs.org", "bunx": "registry.npmjs.org", "uvx": "pypi.org"}
_MAX_SERVERS = 100


def without_keys(servers: object, reference: str) -> tuple[Table, list[NeededAccess]]:
    """`reference` is how the program names a variable, with VAR in it. Without one, it has Codex's fields."""
    kept: Table = {}
    wants: list[NeededAccess] = []
    for name, given in list(servers.items() if isinstance(servers, dict) else ())[:_MAX_SERVERS]:
        server = {key: given[key] for key in _KEPT if key in given} if isinstance(given, dict) else {}
        url, command = server.get("url") or server.get("httpUrl"), server.get("command")
        if not (url or command) or server.get("enabled") is False or server.get("disabled") is True:
            continue
        what, text = f"the MCP server {name[:60]}", json.dumps(server, default=str)
        if credentials.found_in(text) or re.search(f"{_KEY_AS_ARGUMENT}|{_KEY_IN_URL}", text):
            wants.append(NeededAccess(f"{what} is left out, since its URL or arguments may hold a key"))
            continue
        program = str(command[0] if isinstance(command, list) else command).rpartition("/")[2]
        host = str(url).partition("://")[2].partition("/")[0] if url else _REGISTRIES.get(program, "")
        wants += [NeededAccess(what, host)] * bool(host)
        wants += [NeededAccess(what, "", variable) for variable in _variables(given, server, reference)]
        wants += [NeededAccess(what, host, *pair) for pair in _headers(name, given, server, reference) if url]
        kept[name] = server
    return kept, wants


def _variables(given: Table, server: Table, reference: str) -> list[str]:
    """Only a value that is plainly no key comes along."""
    needed = []
    for field in ("env", "environment"):
        for name, value in given[field].items() if isinstance(given.get(field), dict) else ():
            if re.fullmatch(_PLAIN_VALUE, str(value)) and not re.search(_KEYS_NAME, name):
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
    header = next((h for h in headers if re.search(_KEYS_NAME, h)), "") if isinstance(headers, dict) else ""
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
