"""Each path's versions from a session's first snapshot to its last, with their authors."""

import bisect
import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from agentuser.copies.history import chains
from agentuser.copies.history.chains import Version
from agentuser.copies.history.journal import (
    AMENDS,
    AUTHORS,
    HANDBACK,
    INSIDE,
    OUTSIDE,
    SETS_MODE,
    UNKNOWN,
    JournalRecord,
    Noted,
)
from agentuser.copies.store import compare, snapshots
from agentuser.copies.store.snapshot_store import Pack
from agentuser.copies.store.snapshots import ENTRIES, OWN, FileEntry, Snapshot
from agentuser.copies.store.tree_paths import join, upwards

AT_END = 1 << 40  # the order of a change that only the last snapshot shows
SINCE = AT_END + 1  # and of one made after that
UNKEPT = FileEntry(0, text=chains.NOT_KEPT)

Chain = list[Version[FileEntry]]


class UndoScope(NamedTuple):
    """Which changes are asked about."""

    since: float = 0.0
    everyones: bool = False


class Evidence(NamedTuple):
    """What is known of who changed a tree."""

    records: Sequence[JournalRecord]
    pack: Pack
    known_by: str  # as in `Seal`. Empty if the journal ends before the last snapshot
    disarmed: Collection[str] = ()  # the paths to which the service has moved the agent's protected files


class TreeHistory:
    """Without evidence, every change counts as the session's."""

    def __init__(
        self,
        before: Snapshot,
        after: Snapshot,
        evidence: Evidence | None = None,
        scope: UndoScope | None = None,
    ) -> None:
        self.before, self.after, self.evidence, self.scope = before, after, evidence, scope or UndoScope()
        self.records = evidence.records if evidence else ()
        self.contents = Snapshot(after.pack)  # reads any version, and takes merged ones
        self.contents.more_packs = (evidence.pack if evidence else after.pack), Pack(None)
        self._start = bisect.bisect_left(self.records, self.scope.since, key=lambda record: record.moment)
        self._noted_in: dict[str, list[int]] = {}
        self._moved_in: dict[str, list[int]] = {}
        for order, record in enumerate(self.records):
            for index, folders in ((self._noted_in, record.folders), (self._moved_in, record.moved_away)):
                for folder in folders:
                    index.setdefault(folder, []).append(order)

    def same(self, one: FileEntry | None, other: FileEntry | None) -> bool:
        if one is UNKEPT or other is UNKEPT:
            return False
        return one is other or compare.same(self.contents, one, self.contents, other)

    def same_content(self, one: FileEntry, other: FileEntry) -> bool:
        return UNKEPT not in (one, other) and compare.same_content(self.contents, one, self.contents, other)

    def folders(self) -> list[str]:
        """Those in which anything may have changed."""
        before, after = self.before, self.after
        found = {
            folder
            for folder in before.folders.keys() | after.folders.keys() | self._noted_in.keys()
            if folder in self._noted_in
            or folder not in before.folders
            or folder not in after.folders
            or before.folders[folder][ENTRIES] != after.folders[folder][ENTRIES]
        }
        lacking = ((side, folder) for side in (before, after) for folder in found - side.folders.keys())
        return sorted(found - {folder for side, folder in lacking if side.hidden(folder)})

    def chains(self, folder: str) -> dict[str, Chain]:
        """For each name in it that has changed, OWN among them. A chain begins where the scope does."""
        old, new, noted = self.before.entries(folder), self.after.entries(folder), self._noted(folder)
        moves = self._moves(folder)
        is_unseen = any(OWN in side and not side[OWN].mode for side in (old, new))
        found = {}
        for name in [OWN] if is_unseen else old.keys() | new.keys() | noted.keys():
            first, last = old.get(name), new.get(name)
            if (first and last and not first.mode) or (first == last and name not in noted and not moves):
                continue
            own = noted.get(name) or self._of_other_name(first, last)
            chain = self._from_journal(first, own, moves)
            self._end(chain, last, name == OWN)
            if len(chain := self._in_scope(chain, join(folder, name))) > 1:
                found[name] = chain
        return found

    def _noted(self, folder: str) -> dict[str, dict[int, Noted]]:
        found: dict[str, dict[int, Noted]] = {}
        for order in self._noted_in.get(folder, ()):
            for name, noted in self.records[order].noted(folder).items():
                found.setdefault(name, {})[order] = noted
        return found

    def _moves(self, folder: str) -> dict[int, int]:
        """When this folder or one above it was moved away, and by whom."""
        found: dict[int, int] = {}
        for above in upwards(folder) if self._moved_in else ():
            for order in self._moved_in.get(above, ()):
                found[order] = found.get(order, 0) | self.records[order].moved_away[above]
        return found

    def _of_other_name(self, first: FileEntry | None, last: FileEntry | None) -> dict[int, Noted]:
        """A write raises an event for only one of a file's names."""
        return self._linked.get(first.inode, {}) if first and last and first.inode == last.inode != 0 else {}

    @functools.cached_property
    def _linked(self) -> dict[int, dict[int, Noted]]:
        found: dict[int, dict[int, Noted]] = {}
        for folder in self._noted_in:
            for name, noted in self._noted(folder).items():
                first, last = (side.entries(folder).get(name) for side in (self.before, self.after))
                if first and last and first.inode == last.inode != 0:
                    known = found.setdefault(first.inode, {})
                    known |= {at: (bits | known.get(at, (0,))[0], one) for at, (bits, one) in noted.items()}
        return found

    def _from_journal(self, first: FileEntry | None, noted: dict[int, Noted], moves: dict[int, int]) -> Chain:
        chain: Chain = [Version(-1, 0, first)]
        for order in sorted(noted.keys() | moves.keys()):
            bits, fields = noted.get(order, (0, None))
            bits |= moves[order] | SETS_MODE if order in moves else 0
            value = None if fields is None else FileEntry(*fields) if fields else UNKEPT
            if not bits & AUTHORS and chain[-1].author & (AUTHORS if bits & AMENDS else INSIDE):
                chain[-1] = chain[-1]._replace(value=value)
            elif value or chain[-1].value:
                author = bits | INSIDE if bits & HANDBACK else bits if bits & AUTHORS else bits | UNKNOWN
                chain.append(Version(order, author, value))
        return chain

    def _end(self, chain: Chain, last: FileEntry | None, is_folder: bool) -> None:
        """Add what only the last snapshot shows."""
        known_by, (order, author, value) = self.evidence and self.evidence.known_by, chain[-1]
        is_same_content = bool(value and last and self.same_content(value, last))
        if author and (
            (value is UNKEPT and known_by)
            or self.same(value, last)
            or (value and last and is_folder and not last.mode)  # it has proved to be build output
            or (is_same_content and self._is_mode_from_handback(chain, last))
        ):
            chain[-1] = Version(order, author, last)
        elif not self.same(value, last):
            is_chmod = is_same_content and value and last and value.xattrs == last.xattrs
            is_shut = last and last.left_out in (snapshots.CLOSED, snapshots.MOUNT)
            is_owners = (is_chmod and known_by == "events") or is_shut
            author = INSIDE if self.evidence is None else OUTSIDE if is_owners else UNKNOWN
            chain.append(Version(AT_END, author | SETS_MODE, last))

    def _is_mode_from_handback(self, chain: Chain, last: FileEntry | None) -> bool:
        """That gives a new file a mode within the umask, and a replaced one the mode that it had."""
        if not (last and any(one.author & INSIDE and one.author & SETS_MODE for one in chain)):
            return False
        first, chmods = chain[0].value, (one.value for one in chain[1:] if one.value and one.value.mode)
        return first is None or (first.mode == last.mode and next(chmods, first).mode != first.mode)

    def _in_scope(self, chain: Chain, path: str) -> Chain:
        if self._start:
            skipped = sum(one.order < self._start for one in chain)
            chain = [Version(-1, 0, chain[skipped - 1].value), *chain[skipped:]]
        if self.scope.everyones or (self.evidence and path in self.evidence.disarmed):
            chain[1:] = [one._replace(author=INSIDE | SETS_MODE) for one in chain[1:]]
        return chain
