"""git's config format: reading it as git does, writing it, and keeping only what is harmless."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

Values = list[str | None]  # None for a key without `=`, which means true
Settings = dict[str, Values]  # by the name that `git config --list` shows

_TOKEN = re.compile(
    r"[ \t\r\n]+|[#;][^\n]*"
    r'|\[(?P<section>[A-Za-z0-9.-]*)(?:[ \t\r]+"(?P<sub>(?:[^"\\\n]|\\[^\n])*+)")?\]'
    r"|(?P<key>[A-Za-z][A-Za-z0-9-]*+)[ \t]*"
    r'(?:=(?P<value>(?:[^"\\#;\n]|\\(?:[ntb"\\]|\r?\n|\Z)|"(?:[^"\\\n]|\\(?:[ntb"\\]|\r?\n))*+")*+)'
    r"(?:[#;][^\n]*)?)?(?:\r?\n|\Z)"
)
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\b": "\b", "\\\n": "", "\\\r\n": ""}
_WRITTEN = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "\t": "\\t", "\b": "\\b"})
# Nothing that git would read as a quote, an escape, a comment or an option; `::` names a remote helper.
_PLAIN_VALUE = r"(?!-)(?!.*::)[\w @:/.,'~+*^%=-]*"
_PLAIN_NAME = r"[\w./@+ -]+"

_HARMLESS = {
    "core": "repositoryformatversion filemode bare logallrefupdates ignorecase symlinks precomposeunicode "
    "autocrlf eol sparsecheckout sparsecheckoutcone worktree",
    "extensions": "objectformat refstorage worktreeconfig relativeworktrees",
    "user": "name email",
    "remote": "url pushurl fetch push tagopt mirror promisor partialclonefilter",
    "branch": "remote merge rebase pushremote",
    "submodule": "url active branch",
    "init": "defaultbranch",
    "pull": "rebase ff",
    "push": "default autosetupremote",
    "commit": "gpgsign",
    "index": "sparse",
    "gc": "auto",
    "lfs": "repositoryformatversion",
}


class _Piece(NamedTuple):
    text: str
    header: str  # the section that it is in, with its subsection
    name: str = ""  # of a setting; "[" for a header, and "?" for the rest of a file that git refuses
    value: str | None = None


def split(name: str) -> tuple[str, str, str]:
    """Section, subsection and key."""
    section, _, rest = name.partition(".")
    subsection, _, key = rest.rpartition(".")
    return section, subsection, key


def parse(text: str) -> Settings:
    """As far as git would read it."""
    found: Settings = {}
    for piece in _pieces(text):
        if "." in piece.name[1:] and piece.name[0] != ".":
            found.setdefault(piece.name, []).append(piece.value)
    return found


def values(text: str, section: str, key: str) -> list[str]:
    """A subsection counts as its section."""
    wanted = (piece for piece in _pieces(text) if split(piece.name)[::2] == (section, key))
    return [piece.value for piece in wanted if piece.value]


def render(settings: Mapping[str, Values]) -> str:
    sections: dict[str, str] = {}
    for name, given in settings.items():
        header = name.rpartition(".")[0]
        sections[header] = sections.get(header, "") + _lines(name, given)
    return "".join(_header(header) + lines for header, lines in sections.items() if lines)


def edit(text: str, changes: Mapping[str, Values]) -> str:
    """Set each name to its values, or remove it. All else stays as it was typed."""
    blocks: list[list[_Piece]] = [[]]
    for piece in _pieces(text if text.endswith("\n") or not text else text + "\n"):
        blocks += [[]] * (piece.name == "[")
        blocks[-1].append(piece)
    added: dict[str, Settings] = {}
    for name, given in changes.items():
        added.setdefault(name.rpartition(".")[0], {})[name] = given
    touched, result = set(added), []
    for block in blocks:
        if not block or block[0].header not in touched:
            result += [piece.text for piece in block]
            continue
        kept = [piece.text for piece in block if piece.name not in changes]
        new = "".join(_lines(*item) for item in added.pop(block[0].header, {}).items())
        if new or "".join(kept[1:]).strip():
            lines = re.sub(r"\n\t+(?=\t|\Z)", "\n", "".join(kept))  # the indents of what was removed
            result.append(lines + "\n" * (not lines.endswith("\n")) + new)
    return "".join(result) + "".join(map(render, added.values()))


def is_harmless(name: str, given: Iterable[str | None]) -> bool:
    """Whether it can make git run nothing."""
    section, _, key = split(name)
    return bool(
        key in _HARMLESS.get(section, "").split()
        and re.fullmatch(_PLAIN_NAME, name)
        and all(value is not None and re.fullmatch(_PLAIN_VALUE, value) for value in given)
    )


def harmless(text: str, worktree_allowed: Callable[[str], bool]) -> str | None:
    """The settings that can run nothing, written afresh; None when that is all of them."""
    kept: Settings = {}
    # What releases of git, or libgit2, might read in different ways is never left as it stands.
    dropped = bool(re.search(r"[\\\0-\x08\x0b\x0c\x0e-\x1f]|\r(?!\n)", text))
    for piece in _pieces(text):
        if piece.name in ("", "["):
            continue
        if is_harmless(piece.name, [piece.value]) and (
            split(piece.name)[2] != "worktree" or worktree_allowed(piece.value or "")
        ):
            kept.setdefault(piece.name, []).append(piece.value)
        else:
            dropped = True
    return render(kept) if dropped else None


def _pieces(text: str) -> Iterator[_Piece]:
    header, at = "", int(text.startswith("\ufeff"))
    yield _Piece(text[:at], header)
    while at < len(text):
        match = _TOKEN.match(text, at)
        if match is None or match[0] == "[]":
            yield _Piece(text[at:], header, "?")
            return
        at = match.end()
        if match["section"] is not None:
            subsection = "" if match["sub"] is None else "." + re.sub(r"\\(.)", r"\1", match["sub"])
            header = match["section"].lower() + subsection
            yield _Piece(match[0], header, "[")
        elif match["key"]:
            yield _Piece(match[0], header, f"{header}.{match['key'].lower()}", _value(match["value"]))
        else:
            yield _Piece(match[0], header)


def _value(raw: str | None) -> str | None:
    if raw is None or not ('"' in raw or "\\" in raw):
        return raw and raw.strip(" \t\r")
    parts, blanks, quoted = list[str](), "", False
    for part in re.findall(r'(?s)\\\r\n|\\.?|"|[ \t\r]+|[^\\" \t\r]+', raw):
        if part[0] in " \t\r" and not quoted:
            blanks += part * bool(parts)
            continue
        quoted ^= part == '"'
        parts += filter(None, (blanks, _ESCAPES.get(part, part[1:]) if part[0] in '\\"' else part))
        blanks = ""
    return "".join(parts)


def _header(header: str) -> str:
    section, dot, subsection = header.partition(".")
    escaped = subsection.replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ")
    return f'[{section} "{escaped}"]\n' if dot else f"[{section}]\n"


def _lines(name: str, given: Values) -> str:
    key, lines = name.rpartition(".")[2], []
    for value in given:
        if value is None:
            lines.append(f"\t{key}\n")
        else:
            quote = '"' * (value != value.strip(" ") or any(char in value for char in "#;\r"))
            lines.append(f"\t{key} = {quote}{value.translate(_WRITTEN)}{quote}\n")
    return "".join(lines)
