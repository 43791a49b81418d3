"""The root-owned Python environment that sudoers names: a copy of the running agentuser."""

import errno
import glob
import json
import os
import re
import shutil
import stat
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agentuser import layout
from agentuser.errors import Error
from agentuser.install import compatibility, packages, running_sessions
from agentuser.install.packages import Files
from agentuser.linux.files import exchange
from agentuser.monitor.programs import run
from agentuser.quoting import quote

_INSTALL = Path(layout.INSTALL)
_STAGING = _INSTALL.with_name(".agentuser-new")
# Puts a release's own folder on the import path; see `_wanted_files`.
_RELEASE_PTH = "release.pth"
_RELEASE_FOLDER = re.compile(r"/(lib/release-[0-9a-f]+)'")
# Fails on a Python that lacks a module or a system call that agentuser needs.
_PROBE = """
import ctypes, json, os, sqlite3, ssl, sys, sysconfig, tomllib, venv
os.memfd_create, os.pidfd_open, os.copy_file_range
print(json.dumps([os.__file__, sysconfig.get_config_var("EXT_SUFFIX"),
                  os.path.relpath(sysconfig.get_path("purelib", "venv", {"base": "/"}), "/")]))
"""
# rich brings pygments, whose lexers take a quarter of the time to compile, and are never imported.
_COMPILE = """
import compileall, re, sys
compileall.compile_dir(sys.argv[1], ddir=sys.argv[2], rx=re.compile("/pygments/lexers/[a-z]"), quiet=2)
"""


class SystemPython(NamedTuple):
    """The interpreter that the environment is built on."""

    program: str
    abi: str
    site_packages: str  # relative to an environment

    @property
    def can_load_our_packages(self) -> bool:
        """Whether compiled modules that fit the running interpreter fit this one too."""
        return bool(self.abi == sysconfig.get_config_var("EXT_SUFFIX"))


def script(module: str) -> str:
    """A program that calls a module's `main`. With -I, the caller has no say in what is imported."""
    return f"#!{_INSTALL}/bin/python -I\nfrom {module} import main\n\nraise SystemExit(main())\n"


def update(dry_run: bool, end_sessions: bool) -> list[str]:
    """Make the environment hold exactly the running code. Returns a line for each change."""
    if _INSTALL.is_symlink():
        raise Error(f"{_INSTALL} is a symbolic link", f"remove it: rm {_INSTALL}")
    if unsafe := _unsafe_ancestor(_INSTALL.parent):
        raise Error(
            f"cannot install to {_INSTALL}: {unsafe} must be open to all and writable only by root",
            f"chown root: {quote(str(unsafe))} && chmod 755 {quote(str(unsafe))}",
        )
    python = _system_python()
    with tempfile.TemporaryDirectory() as downloads:
        found = packages.own_files() | _dependency_files(python, downloads)
        release = _RELEASE_FOLDER.search(_read_or_empty(_INSTALL / python.site_packages / _RELEASE_PTH))
        if _is_current(python, _wanted_files(python, found, release[1] if release else python.site_packages)):
            return []
        is_compatible = compatibility.matches_installed()
        in_the_way = [] if is_compatible else running_sessions.find()
        if in_the_way and not end_sessions:
            raise running_sessions.refusal(in_the_way)
        if not dry_run:
            try:
                _build(python, found, python.site_packages)
                if is_compatible:
                    if running_sessions.may_exist():
                        _build(python, found, f"lib/release-{os.urandom(4).hex()}")
                    _swap_in()
                else:
                    with running_sessions.none_running(may_end=end_sessions) as in_the_way:
                        _swap_in()
            finally:
                shutil.rmtree(_STAGING, ignore_errors=True)
    return [*(f"end {session}" for session in in_the_way), f"install {_INSTALL}"]


def _wanted_files(python: SystemPython, packages: Files, site: str) -> Files:
    """All files of an environment that has `packages` in its folder `site`.

    A running session goes on importing from the folder that it started with. So an upgrade that meets one
    keeps every earlier folder and adds one of its own. The next upgrade that meets none drops them.
    """
    files: Files = {f"{site}/{name}": source for name, source in packages.items()}
    files[os.path.relpath(layout.MONITOR, _INSTALL)] = script("agentuser.monitor.main")
    files[compatibility.FINGERPRINT_FILE] = compatibility.fingerprint() + "\n"
    if site != python.site_packages:
        for path in (_INSTALL / "lib").rglob("*"):
            if path.is_file() and path.suffix != ".pth" and not path.is_relative_to(_INSTALL / site):
                files[str(path.relative_to(_INSTALL))] = path
        files[f"{python.site_packages}/{_RELEASE_PTH}"] = (
            f"import sys; sys.path.insert(0, '{_INSTALL / site}')\n"
        )
    return files


def _read_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _unsafe_ancestor(path: Path) -> Path | None:
    """The path or a folder above it, if any, that someone but root can change or that others cannot pass."""
    real = path.resolve()
    for part in filter(Path.exists, (real, *real.parents)):
        status = part.stat()
        if status.st_uid != 0 or status.st_mode & 0o023 != 0o001:
            return part
    return None


def _system_python() -> SystemPython:
    """A Python that only root can change and all can run; if possible, one that fits our packages."""
    names = [
        name for folder in ("/usr/bin", "/usr/local/bin") for name in sorted(glob.glob(folder + "/python3*"))
    ]
    names = [name for name in names if re.search(r"/python3(\.\d+)?$", name)]
    usable = []
    for program in dict.fromkeys(map(os.path.realpath, [*names, sys.executable])):
        if _unsafe_ancestor(Path(program)):
            continue
        try:
            library, *facts = json.loads(run(program, "-I", "-S", "-c", _PROBE))
        except Error:  # older than 3.11, or built without a module or a system call that we need
            continue
        if not _unsafe_ancestor(Path(library).parent):
            usable.append(SystemPython(program, *facts))
            if usable[-1].can_load_our_packages:
                return usable[-1]
    if not usable:
        raise Error(
            "this host has no Python 3.11 or later that belongs to root and that other users can run",
            "install one with the system's package manager (apt install python3, dnf install python3.12)",
        )
    return usable[0]


def _dependency_files(python: SystemPython, downloads: str) -> Files:
    """The files of every dependency, in a form that `python` can load. pip may fill `downloads`."""
    running = packages.dependencies(sys.path)
    if python.can_load_our_packages and all(map(packages.can_copy, running.values())):
        return packages.files_of(running.values())

    # The running ones cannot be copied, so pip gets the same versions, unless an earlier setup did.
    pins = {f"{name}=={found.version}" for name, found in running.items()}
    try:
        present = packages.dependencies([str(_INSTALL / python.site_packages)])
    except Error:
        present = {}
    if not pins <= {f"{name}=={found.version}" for name, found in present.items()}:
        run(python.program, "-I", "-m", "venv", downloads, hint="install python3-venv")
        run(
            f"{downloads}/bin/python",
            *("-I", "-m", "pip", "install", "--quiet", "--only-binary=:all:", *sorted(pins)),
            env=os.environ,  # for the admin's index and proxy settings
            hint=f"let pip reach a package index, or install agentuser with {python.program}",
        )
        present = packages.dependencies([f"{downloads}/{python.site_packages}"])
    return packages.files_of(present.values())


def _entries_with_modes(top: Path) -> Iterator[tuple[Path, int]]:
    """All but the symbolic links in an environment, each with the mode that it should have."""
    yield top, 0o755
    for path in top.rglob("*"):
        if not path.is_symlink():
            yield path, 0o755 if path.is_dir() or path.parent == top / "bin" else 0o644


def _is_current(python: SystemPython, files: Files) -> bool:
    """Whether the installed environment has just these files, with the right owner and modes."""
    if os.path.realpath(_INSTALL / "bin/python") != python.program:
        return False
    present = set()
    for path, mode in _entries_with_modes(_INSTALL):
        status = path.stat()
        if (status.st_uid, stat.S_IMODE(status.st_mode)) != (0, mode):
            return False
        if stat.S_ISREG(status.st_mode) and path.suffix != ".pyc":
            present.add(str(path.relative_to(_INSTALL)))
    wanted = {name: source for name, source in files.items() if not name.endswith(".pyc")}
    return present == {"pyvenv.cfg", *wanted} and all(
        (_INSTALL / name).read_bytes()
        == (source.encode() if isinstance(source, str) else source.read_bytes())
        for name, source in wanted.items()
    )


def _build(python: SystemPython, packages: Files, site: str) -> None:
    """Make the whole environment in the staging folder."""
    shutil.rmtree(_STAGING, ignore_errors=True)
    _STAGING.mkdir(0o700, parents=True)
    run(python.program, "-I", "-m", "venv", "--without-pip", str(_STAGING))
    for path in list(_STAGING.rglob("*")):  # the activate scripts, and from Python 3.13 on a .gitignore
        if path.is_file() and not path.is_symlink() and path.name != "pyvenv.cfg":
            path.unlink()
    for name, source in _wanted_files(python, packages, site).items():
        target = _STAGING / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, str):
            target.write_text(source)
        else:
            shutil.copyfile(source, target)
            # With its time kept, a module's copied bytecode stays valid, which saves seconds of compiling.
            os.utime(target, ns=(source.stat().st_mtime_ns,) * 2)
    # Members cannot write bytecode here, and would otherwise compile every module at every start.
    run(python.program, "-I", "-c", _COMPILE, str(_STAGING / site), str(_INSTALL / site))
    for path, mode in reversed(list(_entries_with_modes(_STAGING))):
        path.chmod(mode)


def _swap_in() -> None:
    """Put the staged environment in the installed one's place, in one step where the filesystem can."""
    try:
        exchange(str(_STAGING), str(_INSTALL))
    except OSError as failure:
        # Nothing is there yet, or the filesystem cannot swap (NFS; a folder from a container's image).
        if failure.errno not in (errno.ENOENT, errno.EINVAL, errno.EXDEV):
            raise
        shutil.rmtree(_INSTALL, ignore_errors=True)
        _STAGING.rename(_INSTALL)
