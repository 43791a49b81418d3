"""The forms in which agentuser reaches a host, built from the working tree."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support import CACHE, CHECKOUT

RELEASES = {"0.1.0": "20a61c0", "0.2.0": "5cc7fdf"}  # the commit of each

_SOURCES = (
    "agentuser",
    "ansible_collections",
    "scripts",
    "pyproject.toml",
    "README.md",
    "CHANGELOG.md",
    "LICENSE",
)


def use_wheelhouse(host):
    """Point every user's pip at the cached wheels."""
    host.root.write("/etc/pip.conf", f"[global]\nno-index = true\nfind-links = {CACHE}/wheelhouse\n")
    # These would outrank that file.
    host.root.sh("rm -f .config/pip/pip.conf .pip/pip.conf; sed -i /PIP_/d /etc/environment || true")


def copy_checkout(host, to="/srv/agentuser"):
    """A copy of the sources on `host`, which all can read."""
    host.path(to).mkdir()
    for name in _SOURCES:
        if (CHECKOUT / name).is_dir():
            shutil.copytree(CHECKOUT / name, host.path(to) / name)
        else:
            shutil.copy(CHECKOUT / name, host.path(to))
    host.root.call("chmod", "-R", "a+rX", to)
    return to


def build_package(folder):
    """The Debian package's path."""
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{CACHE}/wheelhouse", "PIP_CONFIG_FILE": os.devnull}
    return Path(
        subprocess.check_output(
            [CHECKOUT / "scripts/package", folder], env=os.environ | pip, text=True
        ).strip()
    )


def install_release(host, version):
    """Run that version's own `setup`, from this repository's history. Its sources stay in /srv/release."""
    git = ["git", "-c", f"safe.directory={CHECKOUT}", "-C", CHECKOUT]
    archive = subprocess.run([*git, "archive", RELEASES[version]], stdout=subprocess.PIPE, check=True).stdout
    host.root.sh("mkdir -p /srv/release && tar -x -C /srv/release", input=archive)
    host.root.call(sys.executable, "-B", "-m", "agentuser", "setup", cwd="/srv/release")
    assert version in host.root.au("--version").stdout
