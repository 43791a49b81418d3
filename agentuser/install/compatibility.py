"""Whether sessions that the installed version started can go on under this one.

A running session keeps its own code, but it shares the state with every later command and takes orders
from them. So it can outlive an upgrade only if neither the state's format nor a message has changed. Both
are read from the code itself, so there is no version number to remember.
"""

import functools
import hashlib
import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args, get_origin

import agentuser
from agentuser import layout
from agentuser.monitor import ledger
from agentuser.protocol.wire import Message
from agentuser.store import database

# In the installed environment. packaging/preinst reads it too.
FINGERPRINT_FILE = "fingerprint"


@functools.cache
def fingerprint() -> str:
    """A digest of the state's schema, and of the tag, fields and types of every message."""
    messages = sorted({f"{kind.TAG}{_fields(kind)}" for kind in _message_classes()})
    return hashlib.sha256(repr((ledger.FORMAT, database.schema(), messages)).encode()).hexdigest()


def matches_installed() -> bool:
    """Versions up to 0.2 recorded no fingerprint, and never match."""
    recorded = Path(layout.INSTALL, FINGERPRINT_FILE)
    return recorded.is_file() and recorded.read_bytes().strip() == fingerprint().encode()


def _message_classes() -> Iterator[type[Message]]:
    package = Path(agentuser.__file__).parent
    for path in package.rglob("*.py"):
        if re.search(rb"\btag=", path.read_bytes()):  # importing every module would take a second
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            for found in vars(importlib.import_module(name)).values():
                if isinstance(found, type) and issubclass(found, Message) and found.TAG:
                    yield found


def _fields(kind: type[Message]) -> list[tuple[str, str, bool]]:
    """Each field's name and type, and whether a sender may leave it out."""
    return [(name, _describe(annotation), hasattr(kind, name)) for name, annotation in kind.FIELDS.items()]


def _describe(annotation: Any) -> str:
    """A type as the wire sees it: the same after a class is renamed or moved, and under any Python."""
    if parts := get_args(annotation):
        origin = get_origin(annotation).__name__.removesuffix("Type")  # `X | Y` is Union or UnionType
        return f"{origin}[{', '.join(map(_describe, parts))}]"
    if not isinstance(annotation, type):  # one of a Literal's values
        return repr(annotation)
    if issubclass(annotation, Message):
        return "|".join(sorted(annotation.FAMILY))
    if issubclass(annotation, tuple):  # a NamedTuple
        return str([(name, _describe(part)) for name, part in annotation.__annotations__.items()])
    return annotation.__name__
