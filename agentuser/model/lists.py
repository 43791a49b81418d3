"""The name lists of data/paths.toml, which a host and an owner can extend."""

import re
import zlib
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from agentuser.errors import Error
from agentuser.model import guards, tomlfile

KEYS = (
    *("secret", "secret_files", "secret_folders", "secret_with_token", "not_secret", "dotenv", "home_secret"),
    *("protected", "git", "build", "vendored"),
)
_PLAIN_NAMES, _PLAIN_PATHS = ("git", "vendored"), ("home_secret",)  # these are compared, and not matched
_MAX_ALTERNATIVES = 500
_ADDED_ENDS = (guards.DISARMED_SUFFIX, guards.SUBSTITUTE_SUFFIX)

# What editors and people add to the name of a copy: .env~, id_rsa.bak, .env.swp, #.env#, key.pem.1.
_COPY_WORDS = ("bak", "bkp", "backup", "old", "orig", "save", "prev", "copy", "new", "tmp", "temp", "rej")
_SWAP_WORDS = ("swp", "swo", "swx", "kate-swp", "crswap", "un~")  # of a hidden file: vim makes .NAME.swp
_COPY_ENDS = ("~", "#", ")", "___", *"0123456789", *_COPY_WORDS, *_SWAP_WORDS)
_COPY_END = rf"(?:~|[._ -](?:{'|'.join(_COPY_WORDS)})\d*|\.~?[\d_-]+~?| \(\d+\)|___jb_(?:tmp|old)___)$"


class Patterns:
    """Globs that match the end of a path, component by component, in any case."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.parts = [tuple(pattern.lower().strip("/").split("/")) for pattern in patterns]
        self._by_name: dict[str, list[tuple[str, ...]]] = {}
        self._globs: list[tuple[str, str, tuple[str, ...]]] = []  # with how a matching name starts and ends
        for parts in self.parts:
            if _is_glob(parts[-1]):
                self._globs.append((*_fixed_ends(parts[-1]), parts))
            else:
                self._by_name.setdefault(parts[-1], []).append(parts)
        self._depth = max(map(len, self.parts), default=0)

    def match(self, path: str) -> bool:
        tail = [part.lower() for part in path.rsplit("/", self._depth)]
        name = tail[-1]
        candidates = [
            parts for start, end, parts in self._globs if name.endswith(end) and name.startswith(start)
        ]
        candidates += self._by_name.get(name, ())
        return any(
            len(parts) <= len(tail) and all(map(_same, tail[::-1], parts[::-1])) for parts in candidates
        )


class Lists:
    def __init__(self, tables: Mapping[str, list[str]]) -> None:
        self.fingerprint = zlib.crc32(ascii(tables).encode())
        self.home_secret = tables["home_secret"]
        self.vendored = frozenset(tables["vendored"])
        self.git = frozenset(name.lower() for name in tables["git"])
        self.secret_files = Patterns(tables["secret"] + tables["secret_files"])
        self.secret_folders = Patterns(tables["secret"] + tables["secret_folders"])
        self.secret_with_token = Patterns(tables["secret_with_token"])
        self.not_secret = Patterns(tables["not_secret"])
        self.dotenv = Patterns(tables["dotenv"])
        self.protected = Patterns(tables["protected"])
        self.build = Patterns(tables["build"])
        # The folders on the way to a protected path, such as .vscode.
        self.leading = Patterns({"/".join(p[:n]) for p in self.protected.parts for n in range(1, len(p))})
        every = (
            self.secret_files,
            self.dotenv,
            self.secret_folders,
            self.secret_with_token,
            self.protected,
            self.build,
            self.leading,
        )
        last = (
            {parts[-1] for patterns in every for parts in patterns.parts}
            | {f"*{end}" for end in _ADDED_ENDS}
            | {".git"}
        )
        # In *-adminsdk-*.json the telling part is the middle: its end alone would let every .json through.
        middles = {name: name.split("*") for name in last if _has_middle(name)}
        self._middles = tuple(pieces[1] for pieces in middles.values())
        self._after_middles = tuple({pieces[2] for pieces in middles.values()})
        globs = [_fixed_ends(name) for name in last if _is_glob(name) and name not in middles]
        self._literals = frozenset(name for name in last if not _is_glob(name))
        self._starts = tuple(start for start, end in globs if len(start) >= len(end))
        self._ends = tuple(end for start, end in globs if len(start) < len(end))
        # Most names are ruled out by their first two and last two characters.
        ends = (*self._ends, *self._after_middles, *_COPY_ENDS)
        self._heads, self._tails = {start[:2] for start in self._starts}, {end[-2:] for end in ends}
        self._has_short = "" in self._heads | self._tails or any(len(head) == 1 for head in self._heads)

    def may_match(self, name: str) -> bool:
        """Whether any list might match a file of that name. It is quick, and false for nearly every name."""
        name = name.lower()
        if name in self._literals:
            return True
        tails = self._tails
        if not (self._has_short or name[:2] in self._heads or name[-2:] in tails or name[-1:] in tails):
            return False
        if name.startswith(self._starts) or name.endswith(self._ends):
            return True
        if name.endswith(self._after_middles) and any(middle in name for middle in self._middles):
            return True
        return name.endswith(_COPY_ENDS) and any(map(self.may_match, originals(name)))


def matters_without_lists(name: str) -> bool:
    """`may_match` for a folder in which the lists do not count, as in an installed package."""
    name = name.lower()
    return name == ".git" or name.endswith(_ADDED_ENDS)


def originals(name: str) -> list[str]:
    """The names that this one may be a backup of, or an editor's working copy."""
    name = name.lower()
    if not name.endswith(_COPY_ENDS):
        return []
    stem, _, end = name.rpartition(".")
    if end in _SWAP_WORDS:
        return [one for one in (stem, stem[1:] * stem.startswith(".")) if one]
    if name[0] == name[-1] == "#":
        return [name[1:-1]] * (len(name) > 2)
    shorter = re.sub(_COPY_END, "", name)
    return [shorter] if shorter and shorter != name else []


def parse(sources: Iterable[tuple[str, bytes]], strictly: bool = False) -> Lists:
    """Read the lists from several files, of which later ones add to earlier ones.

    A pattern that could never match is refused only if `strictly`. The state may hold such a file from an
    older version, and taking access away must not fail on it.
    """
    tables: dict[str, list[str]] = {key: [] for key in KEYS}
    for source, raw in sources:
        table = tomlfile.parse(raw, source)
        tomlfile.check_keys(table, KEYS, source)
        for key in KEYS:
            for pattern in tomlfile.strings(table, key, source):
                for one in _alternatives(pattern.strip()) if len(pattern) <= 255 else [""]:
                    parts = _parts(one)
                    if fault := _fault(key, parts, strictly):
                        hint = "write it like .tool/hooks, *.key or config/{a,b}.json"
                        raise Error(f"{source}: {key}: '{pattern[:80]}' {fault}", hint)
                    is_folder = key == "secret" and one.endswith("/")
                    tables["secret_folders" if is_folder else key].append("/".join(parts))
    return Lists(tables)


def _alternatives(pattern: str) -> list[str]:
    """Expand {a,b} as a shell does. Past a limit the braces stay, and the pattern is then refused."""
    done, pending = list[str](), [pattern]
    while pending and len(done) + len(pending) <= _MAX_ALTERNATIVES:
        text = pending.pop()
        if "{" in text and (found := re.search(r"\{([^{}]*,[^{}]*)\}", text)):
            pending += [text[: found.start()] + one + text[found.end() :] for one in found[1].split(",")]
        else:
            done.append(text)
    return [pattern] if pending else done


def _parts(pattern: str) -> list[str]:
    """A pattern matches at any depth, and a folder goes with its contents, so ** at an end is dropped."""
    parts = [part for part in pattern.removeprefix("~/").split("/") if part not in ("", ".")]
    if parts[1:] and parts[0] == "**":
        del parts[0]
    return [*parts[:-1], "*"] if parts[-1:] == ["**"] else parts


def _fault(key: str, parts: list[str], strictly: bool) -> str:
    text = "/".join(parts)
    if not parts or ".." in parts:
        return "is not a pattern"
    if not strictly:
        return ""
    if "**" in parts:
        return "has ** in its middle, which is not supported"
    if text.startswith("!") or re.search(r"[{}\\]|\$\w", text):
        return "would match only itself: !, \\, $VARIABLE and unpaired braces mean nothing here"
    if key in _PLAIN_NAMES + _PLAIN_PATHS and (_is_glob(text) or (key in _PLAIN_NAMES and parts[1:])):
        return f"must be a plain {'name' if key in _PLAIN_NAMES else 'path'} in this list"
    return ""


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
