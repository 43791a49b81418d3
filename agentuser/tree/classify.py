"""What a path is: ordinary, a secret, protected, git's, or part of an installed package.

This is the only place that says so. The walk, the file events, the copier, `accept` and `ask` all ask here.
"""

import functools
import os
import re
import stat
from collections.abc import Callable, Collection
from typing import NamedTuple

from agentuser.git import repository
from agentuser.model import credentials, names
from agentuser.model.lists import Lists, Patterns, originals

MAX_SEARCHED = 128 << 10  # bytes of a settings file that are searched for a credential

Has = Callable[[str], bool]  # whether one folder holds a name


class PathKind(NamedTuple):
    """With no field set, the path is ordinary."""

    secret: bool = False  # by its own name or place
    in_secret: bool = False  # beneath a folder that is a secret
    settings: bool = False  # a file that is a secret only while `holds_credential` says so
    dotenv: bool = False  # a file of variables, which programs load as they start
    protected: bool = False  # it runs as the owner, or lies in a folder that does
    on_the_way: bool = False  # a folder whose name begins a protected path, such as .vscode
    git_folder: bool = False
    git_config: bool = False  # a git folder's file of settings, or the lock file that is to replace it
    in_git: bool = False  # a git folder that is also named as one, or anything beneath it
    in_jj: bool = False  # a Jujutsu store, or anything beneath it
    dependency: bool = False  # node_modules or the like, or anything beneath it
    build: bool = False  # a file that runs when the owner builds, tests or pushes


ORDINARY = PathKind()
_shared_kind = functools.cache(PathKind)  # finding one is quicker than making one


def holds_credential(content: bytes) -> bool:
    """Give it up to MAX_SEARCHED + 1 bytes. A file that is too large to search counts as a secret."""
    return len(content) > MAX_SEARCHED or credentials.found_in(content.decode("latin-1"))


def is_jj_record(start: bytes) -> bool:
    """jj makes its records owner-only for no reason. They are binary or an id, unlike most keys."""
    return bool(re.search(rb"[\0-\x08\x0e-\x1a\x80-\xbf]|\A(?:[0-9a-f]{20}|[0-9a-f]{128})?\Z", start))


def on_disk(folder: str) -> Has:
    return lambda name: os.path.lexists(f"{folder}/{name}")


class Classifier:
    """`secret_places` are secrets whatever their names.

    `named` are the paths that are protected because a git setting or a protected symlink points there.
    """

    def __init__(self, lists: Lists, secret_places: Collection[str], named: Collection[str] = ()) -> None:
        self.lists, self.secret_places, self.named = lists, frozenset(secret_places), frozenset(named)
        self._leading_to_named = {above for path in named for above in names.ancestors(path)}
        self.special_paths = self.secret_places | self.named | self._leading_to_named
        self._special_names = {path.rpartition("/")[2] for path in self.special_paths}

    def with_named(self, named: Collection[str]) -> "Classifier":
        return self if self.named == frozenset(named) else Classifier(self.lists, self.secret_places, named)

    def may_matter(self, parent: PathKind, name: str) -> bool:
        """A quick test that rules out nearly every file: where it is false, the file is ordinary."""
        return (
            parent.protected or parent.git_folder or name in self._special_names or self.lists.may_match(name)
        )

    def classify(self, path: str, mode: int, parent: PathKind, has: Has | None = None) -> PathKind:
        """Of `mode`, only the file type counts. `has` looks into a folder, by default through its path."""
        lists, name = self.lists, path.rpartition("/")[2]
        is_folder, is_link = stat.S_ISDIR(mode), stat.S_ISLNK(mode)
        git_folder = is_folder and repository.is_git_folder(name, has or on_disk(path))
        protected = (
            parent.protected
            or path in self.named
            or (is_link and path in self._leading_to_named)
            or (parent.git_folder and name.lower() in lists.git)
            or (not is_folder and (name.lower() == ".git" or (parent.in_jj and name == "repo")))  # pointers
        )
        secret = not is_link and path in self.secret_places
        settings = stat.S_ISREG(mode) and path in self.named  # as a config that git's includes
        dotenv = on_the_way = build = False
        if not parent.dependency and lists.may_match(name):
            on_the_way = lists.leading.match(path)
            protected = protected or lists.protected.match(path) or (is_link and on_the_way)
            build = not is_folder and lists.build.match(path)
            if not is_link and not lists.not_secret.match(path):
                secret = secret or _or_its_copy(
                    lists.secret_folders if is_folder else lists.secret_files, path
                )
                settings = stat.S_ISREG(mode) and (settings or _or_its_copy(lists.secret_with_token, path))
                dotenv = not is_folder and lists.dotenv.match(path)
        return _shared_kind(
            secret,
            parent.secret or parent.in_secret,
            settings and not secret,
            dotenv,
            protected,
            is_folder and on_the_way,
            git_folder,
            not is_folder
            and (parent.git_folder or parent.in_git)
            and name.removesuffix(".lock") in repository.CONFIGS,
            # An agent can make any folder look like git's, so the name must say so too.
            parent.in_git or (git_folder and name.endswith(".git")),
            parent.in_jj or (is_folder and name == ".jj"),
            parent.dependency or (is_folder and name in lists.vendored),
            build,
        )

    def classify_below(
        self, top: str, path: str, mode: int, look_into: Callable[[str], Has] = on_disk
    ) -> PathKind:
        """As a walk from `top` would find it. `look_into` gives the `has` of each folder on the way."""
        kind = above(top)
        for folder in reversed([one for one in names.ancestors(path) if names.inside(one, top)]):
            kind = self.classify(folder, stat.S_IFDIR, kind, look_into(folder))
        return self.classify(path, mode, kind, look_into(path))


def _or_its_copy(patterns: Patterns, path: str) -> bool:
    """Whether the path matches, or is a backup of one that does."""
    folder, _, name = path.rpartition("/")
    return patterns.match(path) or any(_or_its_copy(patterns, f"{folder}/{one}") for one in originals(name))


def above(top: str) -> PathKind:
    """What a walk that starts at `top` takes its parent for."""
    return PathKind(in_git="/.git/" in top)
