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
_MAX_WORKTREES = 1000


def repository_of(top: str) -> Repository | None:
    """The git folder of a work tree, unless a `.git` file names one that need not be this work tree's.

    A worktree's git folder points back at it, and a submodule's lies in that of a repository around it.
    """
    if (named := Repository.of_work_tree(top)) is None or named.folder == f"{top}/.git":
        return named
    own = Repository(os.path.realpath(named.folder))
    points_back = os.path.realpath(own.gitfile()) == f"{top}/.git"
    if points_back and names.parent(own.folder) == f"{own.common()}/worktrees":
        return own
    above = repository.work_tree_above(top)
    outer = repository_of(above) if above else None
    return own if outer and names.inside(own.common(), f"{outer.folder}/modules") else None


def places_of(path: str, home: str) -> list[str]:
    """Where the repository that holds a path has files: its git folder, and all of its work trees."""
    top = path if repository.is_work_tree(path) else repository.work_tree_above(path)
    if top is None or is_too_wide(top, home):
        return []
    places = [top]
    if own := Repository.of_work_tree(top):
        linked = Repository(common := own.common()).worktrees(_MAX_WORKTREES)
        places += [common.removesuffix("/.git"), *(names.parent(one.gitfile()) for one in linked)]
    return [place for place in dict.fromkeys(places) if not is_too_wide(place, home)]


def needs(top: str, home: str) -> list[NeededPath]:
    """What else to grant for `top`, which is a work tree or a bare repository."""
    common, found = f"{top}/.git" if repository.is_work_tree(top) else top, []
    if named := repository.parse_gitfile(os.fsencode(repository.read_text(common))):
        own = Repository(os.path.realpath(os.path.join(top, named)))
        common = own.common()
        what = OWN_FOLDER if repository_of(top) else "the git folder that .git names (check it)"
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
