"""Following a command, and a project's venv and git folder, to the places that a session must see.

An agent may have written any link or file that is read here. What they lead to is only ever suggested,
unless it lies in a folder that a profile lists.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence

from agentuser.git import outside_folders, repository
from agentuser.linux import opening
from agentuser.model import names
from agentuser.model.toolchains import HELPER, PROJECT, NeededPath, is_too_wide

_SYSTEM = ("/usr/", "/bin/", "/sbin/")
_MAX_INTERPRETERS = 4
_MAX_WORDS = 200
_WORD = r"""[^\s"'`;|&()<>=]+"""
_HOMES = ("~/", "$HOME/", "${HOME}/")


def search_path() -> list[str]:
    """The caller's PATH, at the real places, since a session has only those."""
    folders = (folder for folder in os.environ.get("PATH", "").split(":") if folder.startswith("/"))
    return [folder if f"{folder}/".startswith(_SYSTEM) else os.path.realpath(folder) for folder in folders]


def links(paths: Iterable[str]) -> list[str]:
    """The symlinks to folders on the way to these, such as a /home that lies on another disk."""
    return [
        link for path in paths if path.startswith("/") for link in _places(path)[:-1] if os.path.isdir(link)
    ]


class ToolFinder:
    def __init__(self, cwd: str, home: str, path: Sequence[str]) -> None:
        self.cwd, self.home, self.path = cwd, home, path
        self.by_home: dict[str, str] = {}  # programs that a helper finds through $HOME, by their place in it

    def program(self, kind: str, name: str) -> list[NeededPath]:
        """The program, the symlinks on the way to it, and the same for its `#!` line."""
        needs: list[NeededPath] = []
        what, word = f"your {os.path.basename(name)}", name
        for _ in range(_MAX_INTERPRETERS):
            if not (found := self._which(word)):
                break
            needs += self._needs(kind, what, found)
            what, word = f"the interpreter of {os.path.basename(name)}", _interpreter(found)
        return needs

    def helper(self, what: str, words: Sequence[str]) -> list[NeededPath]:
        """What a command needs from the home: the programs among its words, and the files that it names."""
        needs: list[NeededPath] = []
        for word in list(dict.fromkeys(words))[:_MAX_WORDS]:
            path = (
                os.path.normpath(f"{self.home}/{word.partition('/')[2]}") if word.startswith(_HOMES) else word
            )
            found = self.program(HELPER, path)
            if found and path != word and path.startswith(f"{self.home}/"):
                self.by_home[path[len(self.home) + 1 :]] = path
            if (
                not found
                and path.startswith(f"{self.home}/")
                and path.endswith((".js", ".mjs", ".py", ".jar", ".sh"))
            ):
                found = [NeededPath(HELPER, what, path, self._package(path))] * os.path.isfile(path)
            needs += [need._replace(what=what) for need in found if need.folder]
        return needs

    def command(self, what: str, text: str) -> list[NeededPath]:
        """The same for a shell's command or script."""
        return self.helper(what, re.findall(_WORD, re.sub(r"(?m)^\s*#(?!!).*|^#!", "", text)))

    def hooks(self, folder: str) -> list[NeededPath]:
        """A folder of git hooks, and what they run."""
        try:
            hooks = [name for name in sorted(os.listdir(folder))[:_MAX_WORDS] if "." not in name]
        except OSError:
            return []
        needs = []
        for name in (name for name in hooks if self._which(f"{folder}/{name}")):
            what, real = f"your git hook {name}", os.path.realpath(folder)
            if not folder.endswith("/.git/hooks"):
                needs += [
                    NeededPath(HELPER, "your git hooks", real, "" if is_too_wide(real, self.home) else real)
                ]
            needs += [
                need for need in self.helper(what, [f"{real}/{name}"]) if not names.inside(need.path, real)
            ]
            needs += self.command(what, _head(f"{folder}/{name}"))
        return list(dict.fromkeys(needs))

    def work_tree(self) -> str | None:
        tops = (top for top in (self.cwd, *names.ancestors(self.cwd)) if not is_too_wide(top, self.home))
        return next(filter(repository.is_work_tree, tops), None)

    def project(self) -> list[NeededPath]:
        return [*self._venvs(), *self._git()]

    def _which(self, word: str) -> str | None:
        places = [os.path.join(self.cwd, word)] if "/" in word else (f"{top}/{word}" for top in self.path)
        runnable = (p for p in places if os.access(p, os.X_OK, effective_ids=True) and os.path.isfile(p))
        return next(runnable, None) if word and "\0" not in word else None

    def _needs(self, kind: str, what: str, path: str) -> list[NeededPath]:
        return [NeededPath(kind, what, place, self._toolchain(place)) for place in _places(path)]

    def _toolchain(self, path: str) -> str:
        """The narrowest grant with which the program at `path` is likely to work."""
        folder = names.parent(path)
        prefix, in_bin = names.parent(folder), os.path.basename(folder) in ("bin", "shims")
        if path.startswith(_SYSTEM):
            return ""
        if "/node_modules/" in path:
            return path[: path.index("/node_modules/")] + "/node_modules"
        has_libraries = in_bin and any(os.path.isdir(f"{prefix}/{name}") for name in ("lib", "libexec"))
        if has_libraries and not is_too_wide(prefix, self.home):
            return prefix
        if not os.path.islink(path):
            return path
        return "" if is_too_wide(folder, self.home) else folder

    def _package(self, script: str) -> str:
        """A script needs the files around it."""
        folders = [top for top in names.ancestors(script) if not is_too_wide(top, self.home)]
        marks = ("package.json", "pyproject.toml")
        packages = (top for top in folders if any(os.path.exists(f"{top}/{mark}") for mark in marks))
        return next(
            packages, script if is_too_wide(names.parent(script), self.home) else names.parent(script)
        )

    def _venvs(self) -> Iterator[NeededPath]:
        active = os.environ.get("VIRTUAL_ENV", "")
        for venv in {f"{self.cwd}/.venv", f"{self.cwd}/venv", active}:
            if not (venv.startswith(self.cwd + "/") and (settings := _head(f"{venv}/pyvenv.cfg"))):
                continue
            lines = (line.partition("=") for line in settings.splitlines())
            bases = [f"{value.strip()}/python3" for key, _, value in lines if key.strip() == "home"]
            for python in filter(None, map(self._which, [f"{venv}/bin/python", *bases[:1]])):
                if os.path.basename(os.path.realpath(python)).startswith(("python", "pypy")):
                    yield from self._needs(PROJECT, f"the Python of {venv[len(self.cwd) + 1 :]}", python)

    def _git(self) -> Iterator[NeededPath]:
        if (top := self.work_tree()) is None:
            return
        if top != self.cwd:
            yield NeededPath(PROJECT, outside_folders.OWN_FOLDER, f"{top}/.git", top, "rwx")
        yield from outside_folders.needs(top, self.home)


def _places(path: str) -> list[str]:
    """Each symlink that the kernel meets on the way to `path`, and at last the file itself."""
    try:
        steps = opening.resolve(path)
    except OSError:  # a loop of symlinks, which leads nowhere
        return [path]
    return [*(step.path for step in steps if step.is_link), steps[-1].path]


def _interpreter(path: str) -> str:
    line = _head(path).partition("\n")[0]
    words = line[2:].split() if line.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
    return words[0] if words else ""


def _head(path: str) -> str:
    """The start of a regular file, up to any NUL. Nothing else is opened, so nothing can block."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            return ""
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            return os.fsdecode(os.read(fd, 4096).partition(b"\0")[0])
        finally:
            os.close(fd)
    except OSError:
        return ""
