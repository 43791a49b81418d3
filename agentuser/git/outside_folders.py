"""The folders outside a work tree that its git needs.

An agent may have written any file that is read here, so what they name is only ever suggested.
"""

import os
from collections.abc import Iterator

from agentuser.git import gitconfig
from agentuser.linux.opening import read_small
from agentuser.model import names
from agentuser.model.toolchains import PROJECT, REMOTE, Need, is_too_wide

OWN_FOLDER = "this repository's git folder"

_MAX_NAMED = 8


def needs(top: str, home: str) -> list[Need]:
    """`top` is a work tree or a bare repository."""
    common, found = f"{top}/.git" if os.path.lexists(f"{top}/.git") else top, []
    pointer = _text(common).partition("\n")[0]
    if pointer.startswith("gitdir: "):
        own = os.path.realpath(os.path.join(top, pointer[8:].strip()))
        common = os.path.realpath(os.path.join(own, _text(f"{own}/commondir").strip()))
        # A worktree's git folder points back at it, and a submodule's lies in the repository around it.
        back = os.path.realpath(os.path.join(own, _text(f"{own}/gitdir").strip()))
        is_worktree = back == f"{top}/.git" and names.parent(own) == f"{common}/worktrees"
        sure = is_worktree or any(names.inside(common, f"{up}/.git") for up in names.ancestors(top))
        what = OWN_FOLDER if sure else "the git folder that .git names (check it)"
        found.append(Need(PROJECT, what, common, common, "rw"))
    if not os.path.isfile(f"{common}/HEAD"):
        return []
    found += _borrowed(f"{common}/objects")
    found += _remotes(top, _text(f"{common}/config"), home)
    return [need for need in found if not is_too_wide(need.path, home)]


def _borrowed(objects: str) -> list[Need]:
    """A repository that lends its objects may have borrowed some too."""
    stores = [objects]
    for store in stores:
        for line in _text(f"{store}/info/alternates").splitlines()[:_MAX_NAMED]:
            other = os.path.realpath(os.path.join(store, line))
            if other not in stores and len(stores) <= _MAX_NAMED and os.path.isdir(f"{other}/pack"):
                stores.append(other)
    return [Need(PROJECT, "the objects that this repository borrows", one, one, "r") for one in stores[1:]]


def _remotes(top: str, config: str, home: str) -> Iterator[Need]:
    settings = gitconfig.parse(config) if "[remote" in config else {}
    urls = [(n, url) for n, given in settings.items() if n.endswith((".url", ".pushurl")) for url in given]
    for name, url in urls[:_MAX_NAMED]:
        path = (url or "").removeprefix("file://")
        if name.startswith("remote.") and path and ":" not in path.partition("/")[0]:
            path = os.path.join(top, home + path[1:] if path.startswith("~/") else path)
            for folder in (f"{path}/.git", path, f"{path}.git"):
                if os.path.isfile(f"{folder}/HEAD") and os.path.isdir(f"{folder}/objects"):
                    real = os.path.realpath(folder)
                    yield Need(REMOTE, f"the remote {gitconfig.split(name)[1][:80]}", real, real, "rw")
                    break


def _text(path: str) -> str:
    try:
        return os.fsdecode((read_small(path) or b"")[: 64 << 10].partition(b"\0")[0])
    except OSError:
        return ""
