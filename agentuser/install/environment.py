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
from agentuser.install import packages
from agentuser.install.packages import Files
from agentuser.linux.rename import exchange
from agentuser.monitor.programs import run
from agentuser.quoting import quote

_INSTALL = Path(layout.INSTALL)
_STAGING = _INSTALL.with_name(".agentuser-new")
_POINTER = "release.pth"
_POINTED = re.compile(r"/(lib/release-[0-9a-f]+)'")
_PROBE = """
import ctypes, json, os, sqlite3, ssl, sys, sysconfig, tomllib, venv
os.memfd_create, os.pidfd_open, os.copy_file_range
print(json.dumps([os.__file__, sysconfig.get_config_var("EXT_SUFFIX"),
                  os.path.relpath(sysconfig.get_path("purelib", "venv", {"base": "/"}), "/")]))
"""


class Python(NamedTuple):
    program: str
    abi: str
    site_packages: str  # relative to an environment

    @property
    def is_like_ours(self) -> bool:
        return bool(self.abi == sysconfig.get_config_var("EXT_SUFFIX"))


def script(module: str) -> str:
    """A program that calls a module's `main`. With -I, the caller has no say in what is imported."""
    return f"#!{_INSTALL}/bin/python -I\nfrom {module} import main\n\nraise SystemExit(main())\n"


def update(dry_run: bool) -> bool:
    """Make the environment hold exactly the running code, and say whether that is a change."""
    if _INSTALL.is_symlink():
        raise Error(f"{_INSTALL} is a symbolic link", f"remove it: rm {_INSTALL}")
    if weak := _weak_point(_INSTALL.parent):
        raise Error(
            f"cannot install to {_INSTALL}: {weak} must be open to all and writable only by root",
            f"chown root: {quote(str(weak))} && chmod 755 {quote(str(weak))}",
        )
    python = _system_python()
    with tempfile.TemporaryDirectory() as downloads:
        found = packages.own_files() | _dependency_files(python, downloads)
        found_at = _POINTED.search(_read(_INSTALL / python.site_packages / _POINTER))
        site = found_at[1] if found_at else python.site_packages
        if _is_current(python, _laid_out(python, found, site)):
            return False
        if not dry_run:
            try:
                _build(python, _laid_out(python, found, site := python.site_packages), site)
                if _has_sessions():
                    site = f"lib/release-{os.urandom(4).hex()}"
                    _build(python, _laid_out(python, found, site), site)
                _swap_in()
            finally:
                shutil.rmtree(_STAGING, ignore_errors=True)
    return True


def _laid_out(python: Python, packages: Files, site: str) -> Files:
    """A running session imports from where it began. So beside one, a release gets a folder of its own.

    The earlier ones then stay, until an upgrade meets no session.
    """
    files: Files = {f"{site}/{name}": source for name, source in packages.items()}
    files[os.path.relpath(layout.MONITOR, _INSTALL)] = script("agentuser.monitor.main")
    if site != python.site_packages:
        for path in (_INSTALL / "lib").rglob("*"):
            if path.is_file() and path.suffix != ".pth" and not path.is_relative_to(_INSTALL / site):
                files[str(path.relative_to(_INSTALL))] = path
        files[f"{python.site_packages}/{_POINTER}"] = f"import sys; sys.path.insert(0, '{_INSTALL / site}')\n"
    return files


def _has_sessions() -> bool:
    return any(_read(path) == "agentuser-run\n" for path in Path("/proc").glob("[0-9]*/comm"))


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _weak_point(path: Path) -> Path | None:
    """The part of a path, if any, that someone but root can change or that others cannot pass."""
    real = path.resolve()
    for part in filter(Path.exists, (real, *real.parents)):
        status = part.stat()
        if status.st_uid != 0 or status.st_mode & 0o023 != 0o001:
            return part
    return None


def _system_python() -> Python:
    """A Python that only root can change and all can run; if possible, one that fits our packages."""
    names = [
        name for folder in ("/usr/bin", "/usr/local/bin") for name in sorted(glob.glob(folder + "/python3*"))
    ]
    names = [name for name in names if re.search(r"/python3(\.\d+)?$", name)]
    usable = []
    for program in dict.fromkeys(map(os.path.realpath, [*names, sys.executable])):
        if _weak_point(Path(program)):
            continue
        try:
            library, *facts = json.loads(run(program, "-I", "-S", "-c", _PROBE))
        except Error:  # older than 3.11, or built without a module or a system call that we need
            continue
        if not _weak_point(Path(library).parent):
            usable.append(Python(program, *facts))
            if usable[-1].is_like_ours:
                return usable[-1]
    if not usable:
        raise Error(
            "this host has no Python 3.11 or later that belongs to root and that other users can run",
            "install one with the system's package manager (apt install python3, dnf install python3.12)",
        )
    return usable[0]


def _dependency_files(python: Python, downloads: str) -> Files:
    running = packages.dependencies(sys.path)
    if python.is_like_ours and all(map(packages.can_copy, running.values())):
        return packages.files_of(running.values())

    # Ours do not fit that Python: get the same versions for it, unless an earlier setup did.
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


def _entries(top: Path) -> Iterator[tuple[Path, int]]:
    """All but the symbolic links in an environment, each with the mode that it should have."""
    yield top, 0o755
    for path in top.rglob("*"):
        if not path.is_symlink():
            yield path, 0o755 if path.is_dir() or path.parent == top / "bin" else 0o644


def _is_current(python: Python, files: Files) -> bool:
    if os.path.realpath(_INSTALL / "bin/python") != python.program:
        return False
    present = set()
    for path, mode in _entries(_INSTALL):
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


def _build(python: Python, files: Files, site: str) -> None:
    shutil.rmtree(_STAGING, ignore_errors=True)
    _STAGING.mkdir(0o700, parents=True)
    run(python.program, "-I", "-m", "venv", "--without-pip", str(_STAGING))
    for path in list(_STAGING.rglob("*")):  # the activate scripts, and from Python 3.13 on a .gitignore
        if path.is_file() and not path.is_symlink() and path.name != "pyvenv.cfg":
            path.unlink()
    for name, source in files.items():
        target = _STAGING / name
        target.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(source, str):
            target.write_text(source)
        else:
            shutil.copyfile(source, target)
            # With its time kept, a module's copied bytecode stays valid, which saves seconds of compiling.
            os.utime(target, ns=(source.stat().st_mtime_ns,) * 2)
    # Members cannot write bytecode here, and would otherwise compile every module at every start.
    compile_all = (
        f"import compileall; compileall.compile_dir('{_STAGING / site}', ddir='{_INSTALL / site}', quiet=2)"
    )
    run(python.program, "-I", "-c", compile_all)
    for path, mode in reversed(list(_entries(_STAGING))):
        path.chmod(mode)


def _swap_in() -> None:
    try:
        exchange(str(_STAGING), str(_INSTALL))
    except OSError as failure:
        # Nothing is there yet, or the filesystem cannot swap (NFS; a folder from a container's image).
        if failure.errno not in (errno.ENOENT, errno.EINVAL, errno.EXDEV):
            raise
        shutil.rmtree(_INSTALL, ignore_errors=True)
        _STAGING.rename(_INSTALL)
