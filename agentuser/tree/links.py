"""Hard links. An inode is changed only once all of its names have been found inside the tree."""

from collections.abc import Iterator
from typing import NamedTuple

from agentuser.model.acl import Entries
from agentuser.model.rules import Scope
from agentuser.tree.state import Node


class PartlySeen(NamedTuple):
    seen: int
    wants: Entries  # what every name so far allows
    names: tuple[tuple[str, tuple[Scope, ...]], ...]  # kept only for inodes that need more than counting


class Links:
    def __init__(self) -> None:
        self._partial: dict[int, PartlySeen] = {}
        self._shared: dict[PartlySeen, PartlySeen] = {}  # a package store brings many thousands of equal ones

    def complete(
        self, node: Node, scopes: tuple[Scope, ...], wants: Entries, notable: bool
    ) -> Entries | None:
        """At the inode's last name, the rights that all of its names allow; before that, None."""
        if node.stat.st_nlink <= 1:
            return wants
        key = node.stat.st_dev << 64 | node.stat.st_ino
        before = self._partial.pop(key, PartlySeen(0, wants, ()))
        earlier = dict(before.wants)
        common = tuple((agent, rights & earlier[agent]) for agent, rights in wants if agent in earlier)
        if before.seen + 1 >= node.stat.st_nlink:
            return common
        partial = PartlySeen(before.seen + 1, common, (*before.names, (node.path, scopes)) if notable else ())
        self._partial[key] = partial if notable else self._shared.setdefault(partial, partial)
        return None

    def outside(self) -> Iterator[PartlySeen]:
        """The inodes that have a name which the walk never met."""
        return iter(self._partial.values())
