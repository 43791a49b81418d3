"""Find the files that make up the running agentuser: itself, its Ansible collection, its dependencies."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

import agentuser
from agentuser.errors import Error

# Destination below site-packages -> the file to copy, or the text to write.
Files = dict[str, Path | str]

_TOP = Path(agentuser.__file__).parent.parent
_REINSTALL = "install agentuser again, with its dependencies"


def own_requirements() -> list[str]:
    """The names of agentuser's direct dependencies."""
    file = _TOP / "pyproject.toml"
    project = tomllib.loads(file.read_text("utf-8")).get("project", {}) if file.is_file() else {}
    if project.get("name") == "agentuser":  # a checkout, where installed metadata is missing or stale
        lines = project["dependencies"]
    else:
        found = _find("agentuser", [str(_TOP)])
        if found is None:
            raise Error(f"{_TOP} has no record of agentuser's dependencies", _REINSTALL)
        lines = found.requires or []
    return sorted(name for name, _ in _parse(lines))


def own_files() -> Files:
    """The files of agentuser and its Ansible collection, the same from a checkout as from a wheel."""
    files: Files = {
        str(path.relative_to(_TOP)): path
        for folder in ("agentuser", "ansible_collections/agentuser")
        for path in (_TOP / folder).rglob("*")
        if path.is_file()
        and not any(part == "__pycache__" or part[0] == "." for part in path.relative_to(_TOP).parts)
    }
    record = ["Metadata-Version: 2.1", "Name: agentuser", f"Version: {agentuser.__version__}"]
    record += [f"Requires-Dist: {name}" for name in own_requirements()]
    files[f"agentuser-{agentuser.__version__}.dist-info/METADATA"] = "\n".join(record) + "\n"
    return files


def dependencies(search_path: list[str]) -> dict[str, metadata.Distribution]:
    """All that agentuser needs, directly or not, as it is installed on `search_path`."""
    found: dict[str, metadata.Distribution] = {}
    pending = [(name, False) for name in own_requirements()]
    while pending:
        name, conditional = pending.pop()
        if name in found:
            continue
        if distribution := _find(name, search_path):
            found[name] = distribution
            pending += _parse(distribution.requires or [])
        elif not conditional:  # if its marker applied here, pip would have installed it
            raise Error(f"the Python package {name} is not installed", _REINSTALL)
    return found


def can_copy(distribution: metadata.Distribution) -> bool:
    """Whether a package came from a wheel. One from apt or conda may need files that it does not list."""
    installer = (distribution.read_text("INSTALLER") or "").strip()
    return installer in ("pip", "uv") and distribution.read_text("RECORD") is not None


def files_of(distributions: Iterable[metadata.Distribution]) -> Files:
    """The files of these packages, less scripts and .pth files (which would run in the monitor)."""
    files: Files = {}
    for distribution in distributions:
        for entry in distribution.files or []:
            source = Path(str(distribution.locate_file(entry)))
            inside = ".." not in entry.parts and not entry.is_absolute()
            if inside and entry.suffix != ".pth" and source.is_file():
                files[str(entry)] = source
    return files


def _find(name: str, search_path: list[str]) -> metadata.Distribution | None:
    return next(iter(metadata.distributions(name=name, path=search_path)), None)


def _parse(requirements: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Each requirement outside extras: its name, and whether it has a condition."""
    for line in requirements:
        requirement, _, condition = line.partition(";")
        if not re.search(r"\bextra\b", condition):
            name = re.split(r"[^\w.-]", requirement.strip())[0]
            yield re.sub(r"[-_.]+", "-", name).lower(), bool(condition)
