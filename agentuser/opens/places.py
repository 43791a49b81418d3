"""Where in a session's grants a path lies, and what the classifier makes of it. No file is looked at."""

import stat
from typing import NamedTuple

from agentuser.model import lists, names
from agentuser.protocol.opens import CheckedGrant, CheckerStart, OpenRules
from agentuser.tree import classify
from agentuser.tree.classify import Classifier, PathKind

_MAX_FOLDERS = 20_000  # that are remembered


class GrantedPlace(NamedTuple):
    grant: CheckedGrant | None  # the most specific one
    kind: PathKind


class GrantedPlaces:
    def __init__(self, start: CheckerStart) -> None:
        self._lists = lists.parse((name, text.encode(errors="surrogateescape")) for name, text in start.lists)
        self._in_home = {f"{start.home}/{path}" for path in self._lists.home_secret}
        self.follow(OpenRules([], [], [], [], {}))

    def follow(self, rules: OpenRules) -> None:
        self._grants = {grant.path: grant for grant in rules.grants}
        self._classifier = Classifier(self._lists, self._in_home.union(rules.secrets), rules.named)
        self._made, self._git_folders = rules.made, frozenset(rules.git_configs)
        self._folders: dict[str, GrantedPlace] = {}

    def of_file(self, path: str) -> GrantedPlace:
        folder, _, name = path.rpartition("/")
        grant, parent = self._folders.get(folder) or self._of_folder(folder)
        if path in self._grants:  # whatever its name, the owner has granted this very file
            return GrantedPlace(self._grants[path], classify.ORDINARY)
        if parent.secret or parent.in_secret or parent.in_git or self._classifier.may_matter(parent, name):
            return GrantedPlace(grant, self._classifier.classify(path, stat.S_IFREG, parent))
        return GrantedPlace(grant, classify.ORDINARY)

    def is_owners_repository(self, folder: str) -> bool:
        return folder in self._git_folders

    def _of_folder(self, folder: str) -> GrantedPlace:
        if len(self._folders) > _MAX_FOLDERS:
            self._folders.clear()
        unknown, place = [], GrantedPlace(None, classify.ORDINARY)
        for path in (folder, *names.ancestors(folder or "/")):
            if path in self._folders:
                place = self._folders[path]
                break
            unknown.append(path)
        for path in reversed(unknown):
            place = self._folders[path] = self._inside(place, path)
        return place

    def _inside(self, parent: GrantedPlace, path: str) -> GrantedPlace:
        if (grant := self._grants.get(path, parent.grant)) is None:
            return parent
        above = parent.kind if parent.grant else classify.above(path)
        kind = self._classifier.classify(path, stat.S_IFDIR, above, lambda _: path in self._git_folders)
        if path == grant.path or path in self._made:
            kind = kind._replace(secret=False, in_secret=kind.in_secret and path != grant.path)
        return GrantedPlace(grant, kind)
