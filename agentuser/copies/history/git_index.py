"""Taking what the agent staged out of git's index, entry by entry, where the owner has staged too."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator

from agentuser.copies.history import chains
from agentuser.copies.history.git_files import GitFiles
from agentuser.copies.history.history import UNKEPT
from agentuser.copies.history.journal import AUTHORS, INSIDE, OUTSIDE
from agentuser.copies.store.snapshots import FileEntry
from agentuser.git import index
from agentuser.git.index import IndexEntry

Staged = tuple[IndexEntry, ...]  # for one path, without times. Only a conflict has more than one


def take_out(files: GitFiles, authors_of: Callable[[bytes], int]) -> None:
    """`authors_of` says who has changed a file of the work tree."""
    plan, place, chain = files.plan, files.place("index"), files.chain("index")
    every = chains.runs(chain, files.same_index)
    if not chains.not_outside(every):
        return
    value, doubt, _ = chains.take_out(chain[-1].value, every, files.same_index)
    if not doubt:
        if not files.same_index(value, chain[-1].value):
            plan.put(place, value)
        return
    try:
        _merge(files, authors_of)
    except ValueError:
        plan.stay(place.path, doubt)


def _merge(files: GitFiles, authors_of: Callable[[bytes], int]) -> None:
    plan, place, chain = files.plan, files.place("index"), files.chain("index")
    edits, unclear = [], 0
    for author, old, new in _spans(chain):
        for path, was, staged in (
            _differences(_paths(files, old), _paths(files, new)) if author != OUTSIDE else ()
        ):
            # Where both wrote the index between two stored versions, the file tells who staged it.
            whose = author if author == INSIDE else authors_of(path)
            edits += [(path, was, staged)] * (whose == INSIDE)
            unclear += whose not in (INSIDE, OUTSIDE)
    edited = {path for path, _, _ in edits}
    present = {path: staged for path, staged in _paths(files, chain[-1].value) if path in edited}
    wanted, kept = dict(present), set()
    for path, was, staged in reversed(edits):
        if wanted.get(path, ()) == staged:
            wanted[path] = was
        elif wanted.get(path, ()) != was:
            kept.add(path)
    if changes := {p: one for p, one in wanted.items() if p not in kept and one != present.get(p, ())}:
        rest = (
            one for path, staged in _paths(files, chain[-1].value) if path not in changes for one in staged
        )
        entries = sorted([*rest, *itertools.chain(*changes.values())], key=lambda one: one.path)
        plan.write(place, index.render(entries)) if entries else plan.put(place, None)
    if kept or unclear:
        plan.stay(place.path, "some files stay staged, since you may have staged them too; see `git status`")


def _spans(
    chain: list[chains.Version[FileEntry]],
) -> Iterator[tuple[int, FileEntry | None, FileEntry | None]]:
    """From one stored version to a later one, with all who wrote in between."""
    spans: list[tuple[int, FileEntry | None, FileEntry | None]] = []
    authors, old = 0, chain[0].value
    for _, author, value in chain[1:]:
        authors |= author & AUTHORS
        if value is not UNKEPT:
            if spans and spans[-1][0] == authors:
                old = spans.pop()[1]
            spans.append((authors, old, value))
            authors, old = 0, value
    return iter(spans)


def _paths(files: GitFiles, entry: FileEntry | None) -> Iterator[tuple[bytes, Staged]]:
    for path, entries in itertools.groupby(files.index(entry).entries(), key=lambda one: one.path):
        yield path, tuple(one._replace(mtime=0) for one in entries)


def _differences(
    old: Iterable[tuple[bytes, Staged]], new: Iterable[tuple[bytes, Staged]]
) -> Iterator[tuple[bytes, Staged, Staged]]:
    """Both come in the order of their paths, so neither is ever in memory whole."""
    sides = heapq.merge(((path, 0, one) for path, one in old), ((path, 1, one) for path, one in new))
    for path, group in itertools.groupby(sides, key=lambda side: side[0]):
        found = {side: staged for _, side, staged in group}
        if found.get(0) != found.get(1):
            yield path, found.get(0, ()), found.get(1, ())
