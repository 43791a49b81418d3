"""The folders outside a work tree that its git needs.

An agent may have written any file that is read here, so what they name is only ever suggested.
"""

import os
from collections.abc import Iterator

from agentuser.git import config_format, repository
from agentuser.git.repository import Repository
from agentuser.model import names
from agentuser.model.toolchains import PROJECT, REMOTE, NeededPath, is_too_wide

OWN_FOLDER = "this repository's git folder"

_MAX_NAMED = 8


def needs(top: str, home: str) -> list[NeededPath]:
    """What else to grant for `top`, which is a work tree or a bare repository."""
    common, found = f"{top}/.git" if repository.is_work_tree(top) else top, []
    if named := repository.parse_gitfile(os.fsencode(repository.read_text(common))):
        own = Repository(os.path.realpath(os.path.join(top, named)))
        common = own.common()
        # A worktree's git folder points back at it, and a submodule's lies in the repository around it.
        points_back = os.path.realpath(own.gitfile()) == f"{top}/.git"
        is_worktree = points_back and names.parent(own.folder) == f"{common}/worktrees"
        sure = is_worktree or any(names.inside(common, f"{up}/.git") for up in names.ancestors(top))
        what = OWN_FOLDER if sure else "the git folder that .git names (check it)"
        found.append(NeededPath(PROJECT, what, common, common, "rw"))
    if not os.path.isfile(f"{common}/HEAD"):
        return []
    found += _borrowed(f"{common}/objects")
    found += _remotes(top, repository.read_text(f"{common}/config"), home)
    return [need for need in found if not is_too_wide(need.path, home)]


def _borrowed(objects: str) -> list[NeededPath]:
    """A repository that lends its objects may have borrowed some too."""
    stores = [objects]
    for store in stores:
        for other in repository.alternates(store):
            if other not in stores and len(stores) <= _MAX_NAMED and os.path.isdir(f"{other}/pack"):
                stores.append(other)
    return [
        NeededPath(PROJECT, "the objects that this repository borrows", one, one, "r") for one in stores[1:]
    ]


def _remotes(top: str, config: str, home: str) -> Iterator[NeededPath]:
    settings = config_format.parse(config) if "[remote" in config else {}
    urls = [(n, url) for n, given in settings.items() if n.endswith((".url", ".pushurl")) for url in given]
    for name, url in urls[:_MAX_NAMED]:
        path = (url or "").removeprefix("file://")
        if name.startswith("remote.") and path and ":" not in path.partition("/")[0]:
            path = os.path.join(top, home + path[1:] if path.startswith("~/") else path)
            for folder in (f"{path}/.git", path, f"{path}.git"):
                if os.path.isfile(f"{folder}/HEAD") and os.path.isdir(f"{folder}/objects"):
                    real = os.path.realpath(folder)
                    yield NeededPath(
                        REMOTE, f"the remote {config_format.split(name)[1][:80]}", real, real, "rw"
                    )
                    break
