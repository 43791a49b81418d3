"""All that a caller can ask of root. A request's fields are its handler's keyword arguments."""

import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, get_args, get_origin

from agentuser.errors import usage
from agentuser.protocol.wire import Message

CHANGES = "changes"  # runs under the owner's lock, after settling, and is audited
READS = "reads"  # settles only if that needs no waiting
OWN = "own"  # locks, settles and audits by itself

# name: (module under agentuser.helper, handler, kind)
REQUESTS = {
    "create": ("agents", "create", CHANGES),
    "destroy": ("agents", "destroy", CHANGES),
    "reset": ("agents", "reset", CHANGES),
    "stop": ("agents", "stop", OWN),
    "gc": ("agents", "gc", OWN),
    "purge": ("agents", "purge", OWN),
    "grant": ("grants", "grant", CHANGES),
    "deny": ("grants", "deny", CHANGES),
    "revoke": ("grants", "revoke", CHANGES),
    "sync": ("grants", "sync", CHANGES),
    "net.allow": ("net", "allow", CHANGES),
    "net.revoke": ("net", "revoke", CHANGES),
    "net.publish": ("net", "publish", CHANGES),
    "net.unpublish": ("net", "unpublish", CHANGES),
    "secret.add": ("secrets", "add", CHANGES),
    "secret.remove": ("secrets", "remove", CHANGES),
    "token.issue": ("tokens", "issue", CHANGES),
    "token.revoke": ("tokens", "revoke", CHANGES),
    "run": ("run", "run", OWN),
    "list": ("reports", "list_agents", READS),
    "show": ("reports", "show", READS),
    "ps": ("reports", "ps", READS),
    "log": ("reports", "log", READS),
    "review": ("review", "review", READS),
    "why.path": ("why", "why_path", READS),
    "why.host": ("net", "why_host", READS),
    "secret.list": ("secrets", "list_secrets", READS),
    "token.list": ("tokens", "list_tokens", READS),
    "exposure": ("exposure", "exposure", READS),
    "inspect": ("inspect", "inspect", READS),
}

UNLOGGED = frozenset({"value", "env", "argv", "proxy", "keys"})  # fields that can hold secrets


class Request(NamedTuple):
    name: str
    kind: str
    handler: Callable[..., Message]
    fields: Message


def parse(name: object, fields: object) -> Request:
    """Check a request against its handler's signature, field by field."""
    if not isinstance(name, str) or name not in REQUESTS or not isinstance(fields, dict):
        raise usage("the root helper does not know this request", "run `sudo agentuser setup` to update it")
    module, function, kind = REQUESTS[name]
    __import__(f"agentuser.helper.{module}")
    handler = getattr(sys.modules[f"agentuser.helper.{module}"], function)
    code = handler.__code__
    known = code.co_varnames[code.co_argcount : code.co_argcount + code.co_kwonlyargcount]
    for field in known:
        if field not in fields and field not in (handler.__kwdefaults__ or {}):
            raise usage(f"the request '{name}' lacks its field '{field}'")
    for field, value in fields.items():
        if field not in known or not conforms(value, handler.__annotations__[field]):
            raise usage(f"the request '{name}' has a bad field '{field[:60]}'")
    return Request(name, kind, handler, fields)


def conforms(value: Any, kind: Any) -> bool:
    """Types are str, int, bool, None, and unions, lists and string-keyed dicts of them."""
    origin, parts = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return any(conforms(value, part) for part in parts)
    if origin is list:
        return type(value) is list and all(conforms(item, parts[0]) for item in value)
    if origin is dict:
        return type(value) is dict and all(
            conforms(k, str) and conforms(v, parts[1]) for k, v in value.items()
        )
    if type(value) is not kind:
        return False
    if kind is str:
        try:
            return b"\0" not in value.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            return False
    return kind is not int or abs(value) < 1 << 62
