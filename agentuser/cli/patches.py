"""Showing a diff. Its text is the agent's, so on a terminal every control character is spelt out."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator

from agentuser.cli import output
from agentuser.errors import printable
from agentuser.model import units
from agentuser.protocol.copies import Branch, DiffResult, FileDiff

_BOLD, _RED, _GREEN, _CYAN, _PLAIN = "\x1b[1m", "\x1b[31m", "\x1b[32m", "\x1b[36m", "\x1b[m"
_COLOURS = {"-": _RED, "+": _GREEN, "@": _CYAN}
_BAR_WIDTH = 40
_NAME_WIDTH = 60


def show(result: DiffResult, stat: bool) -> None:
    is_terminal = sys.stdout.isatty()
    colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    lines = _stat(result, colour) if stat else _patches(result, colour, is_terminal)
    pager = os.environ.get("PAGER", "less" if shutil.which("less") else "") if is_terminal else ""
    if not pager:
        sys.stdout.buffer.writelines(_encoded(lines))
        return
    # As git has it: keep colours, and get out of the way when it all fits on the screen.
    with subprocess.Popen(
        pager, shell=True, stdin=subprocess.PIPE, env={"LESS": "FRX", **os.environ}
    ) as child:
        child.communicate(b"".join(_encoded(lines)))


def branch_line(branch: Branch) -> str:
    name, old, new, lost = branch["name"], _short(branch["old"]), _short(branch["new"]), branch["lost"]
    kind = "tag " if name.startswith("refs/tags/") else "branch " * name.startswith("refs/heads/")
    what = "deleted" if not new else "made" if not old else "kept" if old == new else "moved"
    how = {"deleted": f"was {old}", "moved": f"{old} -> {new}"}.get(what, f"at {new}")
    loss = "; its history was rewritten or lost" if lost is None else f"; {units.count(lost, 'commit')} lost"
    repository = output.short(branch["repository"].removesuffix("/.git"))
    where = f" in {repository}" * (repository != ".")
    return printable(f"{kind}{_short(name)}{where}: {what}, {how}{loss * (lost != 0)}")


def _encoded(lines: Iterable[str]) -> Iterator[bytes]:
    return (line.encode(errors="surrogateescape") + b"\n" for line in lines)


def _short(value: str | None) -> str:
    return value.split("/", 2)[-1] if value and value.startswith("refs/") else (value or "")[:10]


def _painted(text: str, code: str, colour: bool) -> str:
    return f"{code}{text}{_PLAIN}" if colour and code and text else text


def _patches(result: DiffResult, colour: bool, is_terminal: bool) -> Iterator[str]:
    """In a pipe the bytes are exact, for `git apply`."""
    several = len({item["root"] for item in result["files"]}) > 1
    for item in result["files"]:
        name = item["path"][1:] if several else os.path.relpath(item["path"], item["root"])
        for line in _header(item, name, printable if is_terminal else _quoted):
            yield _painted(line, _BOLD, colour)
        for line in (item["patch"] or "").split("\n")[:-1]:
            text = line.removesuffix("\r")  # which moves nothing at a line's end, and `git apply` needs it
            safe = (
                text if not is_terminal or text.isprintable() else "\t".join(map(printable, text.split("\t")))
            )
            yield _painted(safe, _COLOURS.get(line[0], ""), colour) + line[len(text) :]
    yield from _rest(result)


def _quoted(name: str) -> str:
    """As git writes a name with a control character, a quote or a backslash."""
    escaped = "".join(f"\\{ord(char):03o}" if char < " " or char in '"\\\x7f' else char for char in name)
    return name if escaped == name else f'"{escaped}"'


def _header(item: FileDiff, name: str, shown: Callable[[str], str]) -> Iterator[str]:
    left, right = shown(f"a/{name}"), shown(f"b/{name}")
    old, new, change = item["old_mode"], item["new_mode"], item["change"]
    if item["kind"] == "folder":
        modes = f": mode {old[-4:]} -> {new[-4:]}" if old and new else ""
        yield f"folder {shown(name)}/ {change}{modes}" + f" ({item['left_out']})" * bool(item["left_out"])
        return
    yield f"diff --git {left} {right}"
    if change != "modified":
        yield f"{'new' if change == 'added' else 'deleted'} file mode {new or old or 'unknown'}"
    elif old != new:
        yield from (f"old mode {old}", f"new mode {new}")
    sides = (
        "/dev/null" if change == "added" else left,
        "/dev/null" if change == "deleted" else right,
    )
    if item["patch"]:
        yield from (f"--- {sides[0]}", f"+++ {sides[1]}")
    elif item["binary"]:
        yield f"Binary files {sides[0]} and {sides[1]} differ"
    elif item["left_out"]:
        yield f"Not shown: {item['left_out']}"


def _stat(result: DiffResult, colour: bool) -> Iterator[str]:
    items = result["files"]
    names = [printable(output.short(item["path"])) + "/" * (item["kind"] == "folder") for item in items]
    width = min(max(map(len, names), default=0), _NAME_WIDTH)
    scale = max(max((item["insertions"] + item["deletions"] for item in items), default=0) / _BAR_WIDTH, 1)
    for name, item in zip(names, items, strict=True):
        plus, minus = (-int(-item[key] // scale) for key in ("insertions", "deletions"))
        bar = _painted("+" * plus, _GREEN, colour) + _painted("-" * minus, _RED, colour)
        size = f"{item['insertions'] + item['deletions']} {bar}" if bar else "binary" * item["binary"]
        has_modes = item["old_mode"] and item["new_mode"] and item["old_mode"] != item["new_mode"]
        remarks = [size, item["left_out"], f"mode {item['old_mode']} -> {item['new_mode']}" * bool(has_modes)]
        yield f" {name:{width}} | {item['change']:8} {', '.join(filter(None, remarks))}".rstrip()
    if items:
        plus, minus = (sum(item[key] for item in items) for key in ("insertions", "deletions"))
        counts = (result["file_count"], "file"), (plus, "insertion"), (minus, "deletion")
        yield " {} changed, {}(+), {}(-)".format(*(units.count(*pair) for pair in counts))
    yield from _rest(result)


def _rest(result: DiffResult) -> Iterator[str]:
    if more := result["file_count"] - len(result["files"]):
        yield f"and {more:,} more (name a folder to see them)"
    yield from map(branch_line, result["branches"])
