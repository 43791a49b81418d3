"""Docker's programs in a private host, and the files of an image that has a shell, curl and PostgreSQL."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import CACHE

UNPACKED = CACHE / "containers/files"
IMAGE_FILES = Path("/opt/test-image")


@pytest.fixture(scope="module", name="docker")
def docker_fixture(installed):
    """For this module, the private host has the programs. No daemon of the host's runs."""
    added = []
    for source in (UNPACKED / "usr").rglob("*"):
        path = "/" / source.relative_to(UNPACKED)
        if not os.path.lexists(path) and not path.is_relative_to("/usr/share"):
            path.mkdir() if source.is_dir() else shutil.copy2(source, path, follow_symlinks=False)
            added.append(path)
    for path in (Path("/usr/sbin", name) for name in ("iptables", "ip6tables")):
        if not os.path.lexists(path):
            path.symlink_to("xtables-nft-multi")
            added.append(path)
    _make_image_files()
    yield
    shutil.rmtree(IMAGE_FILES)
    for path in sorted(added, reverse=True):
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()


def _make_image_files():
    def add(path):
        (copy := IMAGE_FILES / str(path)[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)

    postgres = max(Path("/usr/lib/postgresql").iterdir())
    programs = [postgres / "bin" / name for name in ("postgres", "initdb", "psql", "pg_isready")]
    programs += [postgres / "lib" / name for name in ("dict_snowball.so", "plpgsql.so")]
    libraries = subprocess.check_output(["ldd", "/usr/bin/curl", *programs], text=True)
    for path in {"/usr/bin/curl", *programs, *re.findall(r"(/\S+) \(0x", libraries)}:
        add(path)
    for folder in (f"/usr/share/postgresql/{postgres.name}", "/usr/share/zoneinfo/Etc"):
        shutil.copytree(folder, IMAGE_FILES / folder[1:], ignore=shutil.ignore_patterns("man", "contrib"))
    for name in ("bin", "etc", "tmp"):
        (IMAGE_FILES / name).mkdir(exist_ok=True)
    (IMAGE_FILES / "tmp").chmod(0o1777)
    busybox = shutil.copy(next(UNPACKED.rglob("bin/busybox")), IMAGE_FILES / "bin")
    for name in {*subprocess.check_output([busybox, "--list"], text=True).split()} - {"busybox"}:
        (IMAGE_FILES / "bin" / name).symlink_to("busybox")
    (IMAGE_FILES / "pg").symlink_to(postgres / "bin")
    (IMAGE_FILES / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\npostgres:x:999:999::/:/bin/sh\n")
    (IMAGE_FILES / "etc/group").write_text("root:x:0:\npostgres:x:999:\n")
