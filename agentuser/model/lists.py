"""The name lists of data/paths.toml, which a host and an owner can extend."""

import zlib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from agentuser.errors import Error
from agentuser.model import tomlfile

KEYS = (
    *("secret", "secret_folders", "secret_with_token", "not_secret", "home_secret"),
    *("protected", "git", "build", "vendored"),
)


class Patterns:
    """Globs that match the end of a path, component by component, in any case."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.parts = [tuple(pattern.lower().strip("/").split("/")) for pattern in patterns]
        self._by_name: dict[str, list[tuple[str, ...]]] = {}
        for parts in self.parts:
            self._by_name.setdefault("*" if _is_glob(parts[-1]) else parts[-1], []).append(parts)
        self._depth = max(map(len, self.parts), default=0)

    def match(self, path: str) -> bool:
        tail = [part.lower() for part in path.rsplit("/", self._depth)]
        candidates = self._by_name.get(tail[-1], []) + self._by_name.get("*", [])
        return any(
            len(parts) <= len(tail) and all(map(_same, tail[::-1], parts[::-1])) for parts in candidates
        )


class Lists:
    def __init__(self, tables: Mapping[str, list[str]]) -> None:
        self.fingerprint = zlib.crc32(ascii(tables).encode())
        self.home_secret = tables["home_secret"]
        self.vendored = frozenset(tables["vendored"])
        self.git = frozenset(name.lower() for name in tables["git"])
        self.secret = Patterns(tables["secret"])
        self.secret_folders = Patterns(tables["secret_folders"])
        self.secret_with_token = Patterns(tables["secret_with_token"])
        self.not_secret = Patterns(tables["not_secret"])
        self.protected = Patterns(tables["protected"])
        self.build = Patterns(tables["build"])
        # The folders on the way to a protected path, such as .vscode.
        self.leading = Patterns({"/".join(p[:n]) for p in self.protected.parts for n in range(1, len(p))})
        every = (
            self.secret,
            self.secret_folders,
            self.secret_with_token,
            self.protected,
            self.build,
            self.leading,
        )
        last = {parts[-1] for patterns in every for parts in patterns.parts} | {".git", "*.disarmed"}
        # In *-adminsdk-*.json the telling part is the middle: its end alone would let every .json through.
        middles = {name: name.split("*") for name in last if _has_middle(name)}
        self._middles = tuple(pieces[1] for pieces in middles.values())
        self._after_middles = tuple({pieces[2] for pieces in middles.values()})
        globs = [_fixed_ends(name) for name in last if _is_glob(name) and name not in middles]
        self._literals = frozenset(name for name in last if not _is_glob(name))
        self._starts = tuple(start for start, end in globs if len(start) >= len(end))
        self._ends = tuple(end for start, end in globs if len(start) < len(end))

    def may_match(self, name: str) -> bool:
        """A quick test that rules out nearly every name."""
        name = name.lower()
        if name in self._literals or name.startswith(self._starts) or name.endswith(self._ends):
            return True
        return name.endswith(self._after_middles) and any(middle in name for middle in self._middles)


def parse(sources: Iterable[tuple[str, bytes]]) -> Lists:
    """Later files add to earlier ones."""
    tables: dict[str, list[str]] = {key: [] for key in KEYS}
    for source, raw in sources:
        table = tomlfile.parse(raw, source)
        tomlfile.check_keys(table, KEYS, source)
        for key in KEYS:
            for pattern in tomlfile.strings(table, key, source):
                parts = [
                    part for part in pattern.strip().removeprefix("~/").split("/") if part not in ("", ".")
                ]
                if not parts or ".." in parts or len(pattern) > 255:
                    raise Error(
                        f"{source}: {key}: '{pattern[:80]}' is not a pattern", "write it like .tool/hooks"
                    )
                tables[key].append("/".join(parts))
    return Lists(tables)


def _is_glob(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


def _has_middle(glob: str) -> bool:
    return glob.startswith("*") and glob.count("*") == 2 and not _is_glob(glob.replace("*", ""))


def _same(name: str, pattern: str) -> bool:
    if not _is_glob(pattern):
        return name == pattern
    start, end = _fixed_ends(pattern)  # most names fail here, which saves compiling the glob
    return name.startswith(start) and name.endswith(end) and fnmatchcase(name, pattern)


def _fixed_ends(glob: str) -> tuple[str, str]:
    pieces = glob.replace("?", "*").replace("[", "*").replace("]", "*").split("*")
    return pieces[0], pieces[-1]
