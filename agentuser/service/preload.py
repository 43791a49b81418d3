"""Importing this loads all that a service or a gateway could need later.

The monitor does that only for root, when root runs a copy that the owner or the gateway cannot read.
"""

import importlib
import pkgutil

import agentuser
from agentuser.copies.store import build_dirs
from agentuser.store import database
from agentuser.tree import name_lists

_CALLERS = tuple(f"agentuser.{name}" for name in ("__main__", "api", "cli", "client", "install", "monitor"))
_LATE = (
    "array",
    "difflib",
    "encodings.idna",
    "encodings.utf_16",
    "encodings.utf_8_sig",
    "hashlib",
    "tomllib",
)

for _name in (*_LATE, "encodings.unicode_escape", "idna.uts46data"):
    importlib.import_module(_name)
for _module in pkgutil.walk_packages(agentuser.__path__, "agentuser."):
    if not _module.name.startswith(_CALLERS):
        importlib.import_module(_module.name)
name_lists.packaged_lists()
build_dirs.lists()
database.schema()
