"""The versions of a git folder's files, read as versions of its refs and of its index."""

import os
import re
from collections.abc import Iterator

from agentuser.copies.history.chains import Version
from agentuser.copies.history.history import SINCE, UNKEPT, Chain
from agentuser.copies.history.journal import OUTSIDE
from agentuser.copies.history.plan import Place, Plan
from agentuser.copies.store import compare
from agentuser.copies.store.snapshots import OWN, FileEntry
from agentuser.copies.store.tree_paths import join, within
from agentuser.git import refs, reftable
from agentuser.git.index import Index

SYMBOLIC = "ref: "
UNKNOWN_VALUE = "\0"  # of a ref, at a time whose file was not kept
TABLES = "reftable/tables.list"

RefChain = list[Version[str]]

_MAX_STACKS = 200  # versions of a list of reftables that are read; the latest


def same_ref(one: str | None, other: str | None) -> bool:
    return one == other != UNKNOWN_VALUE


def is_ref_name(name: str) -> bool:
    """An agent may have chosen the names in packed-refs and in a reftable."""
    return name == "HEAD" or (
        bool(re.fullmatch(r"refs(/[^/.\0-\x20][^/\0-\x20]*)+", name)) and not name.endswith(".lock")
    )


class GitFiles:
    """`changed` has the chains of a git folder's files. Those given out here go on to the present."""

    def __init__(self, plan: Plan, git: str, changed: dict[Place, Chain]) -> None:
        self.plan, self.git, self.changed = plan, git, changed
        self.is_reftable = any(one.value for one in self.chain(TABLES))

    def place(self, inner: str) -> Place:
        return Place.of(join(self.git, inner))

    def inner(self, place: Place) -> str:
        return place.path[len(self.git) :].lstrip("/")

    def chain(self, inner: str) -> Chain:
        place, history = self.place(inner), self.plan.history
        chain = self.changed.get(place) or [Version(-1, 0, history.after.get(place.path))]
        current = self.plan.current(place)
        return chain if history.same(chain[-1].value, current) else [*chain, Version(SINCE, OUTSIDE, current)]

    def content(self, entry: FileEntry | None, most: int = refs.MAX_BYTES) -> bytes | None:
        """None if it was not kept."""
        return self.plan.history.contents.read(entry, most) if entry else b""

    def refs(self) -> dict[str, RefChain]:
        """Every ref. Its value is an object, SYMBOLIC and a name, or whatever else its file holds."""
        tables = list(self._stacks() if self.is_reftable else self._packed())
        loose = {} if self.is_reftable else {name: self.chain(name) for name in self._loose_names()}
        names = {*loose, *(name for table in tables for name in table.value or ())}
        return {name: self._ref(name, loose.get(name), tables) for name in filter(is_ref_name, names)}

    def index(self, entry: FileEntry | None) -> Index:
        """Raises ValueError if it was not kept."""

        def read(name: str) -> bytes:
            content = self.content(entry, compare.MAX_INDEX) if name == "index" else self._any_version(name)
            if content is None:
                raise ValueError(f"{name} was not kept")
            return content

        shared = (place.name for place in self.changed if place.folder == self.git)
        return Index(("index", *shared, *self.plan.now.entries(self.git)), read)

    def same_index(self, one: FileEntry | None, other: FileEntry | None) -> bool:
        """`git status` rewrites an index without changing what it stages."""
        try:
            return self.plan.history.same(one, other) or self.index(one).stages_the_same(self.index(other))
        except ValueError:
            return False

    def _loose_names(self) -> set[str]:
        top, plan = join(self.git, "refs"), self.plan
        places = [place for place in self.changed if within(place.folder, top)]
        for snapshot in (plan.history.after, plan.now):
            folders = [folder for folder in snapshot.folders if within(folder, top)]
            places += [Place(folder, name) for folder in folders for name in snapshot.entries(folder)]
        return {"HEAD", *(self.inner(place) for place in places if place.name != OWN)}

    def _packed(self) -> Iterator[Version[dict[str, str]]]:
        """A value of None was not kept."""
        for order, author, entry in self.chain("packed-refs"):
            content = self.content(entry)
            lines = (line.partition(" ") for line in os.fsdecode(content or b"").split("\n"))
            yield Version(
                order, author, None if content is None else {name: value for value, _, name in lines}
            )

    def _stacks(self) -> Iterator[Version[dict[str, str]]]:
        chain = self.chain(TABLES)
        for number, (order, author, entry) in enumerate(chain):
            listed = self.content(entry) if not number or number >= len(chain) - _MAX_STACKS else None
            tables = [self._any_version(f"reftable/{name}") for name in os.fsdecode(listed or b"").split()]
            try:
                found = None if listed is None else reftable.read((one or b"" for one in tables), "")[0]
            except ValueError:
                found = None
            yield Version(
                order, author, found and {k: SYMBOLIC * (not refs.is_object(v)) + v for k, v in found.items()}
            )

    def _any_version(self, inner: str) -> bytes | None:
        """For a file that git never rewrites."""
        kept = (one.value for one in self.chain(inner) if one.value and one.value is not UNKEPT)
        entry = next(kept, None) or self.plan.history.before.get(join(self.git, inner))
        return self.content(entry, compare.MAX_INDEX) if entry else None

    def _ref(self, name: str, loose: Chain | None, tables: list[Version[dict[str, str]]]) -> RefChain:
        """A loose ref hides a packed one."""
        files, packs = {one.order: one for one in loose or ()}, {one.order: one for one in tables}
        chain: RefChain = []
        text = packed = None
        for order in sorted(files.keys() | packs.keys()):
            author = 0
            if file := files.get(order):
                content = self.content(file.value, 1024)
                text = (
                    None
                    if file.value is None
                    else UNKNOWN_VALUE
                    if content is None
                    else os.fsdecode(content).strip()
                )
                author = file.author
            if pack := packs.get(order):
                packed = UNKNOWN_VALUE if pack.value is None else pack.value.get(name)
                author |= pack.author if text is None else 0
            value = packed if text is None else text
            if not chain or (author and not same_ref(value, chain[-1].value)):
                chain.append(Version(order, author, value))
        return chain
