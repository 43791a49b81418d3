"""Storing the versions of one tree's changed files, and writing its journal."""

import array
import marshal
import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress

from agentuser.context import Context
from agentuser.copies import checkpoints
from agentuser.copies.history import journal
from agentuser.copies.history.journal import AMENDS, AUTHORS, INSIDE, JournalRecord, JournalWriter, Noted
from agentuser.copies.marks import MarkedTree
from agentuser.copies.recording.authors import Authors, Touched
from agentuser.copies.store.closed import ClosedFiles
from agentuser.copies.store.entry_reader import EntryReader, OverBudget, ReadOptions
from agentuser.copies.store.snapshots import OWN, PACK_SHIFT, Fields, FileEntry
from agentuser.copies.store.tree_paths import join, upwards
from agentuser.linux import descriptors, files, walker
from agentuser.linux.loop import now

_SETTLED = 0.03  # seconds since a file's last change, by when its event is sure to be in the queue
_LARGE, _LARGE_SETTLED = 1 << 20, 2.0  # a large file waits until its step has ended
_UNREADABLE = 10.0  # for so long, the watcher may yet let the owner read a new file of the agent's
# One path's versions may take this many bytes, or three copies, and so many more with each second. Beyond
# that it skips versions, so a file that is rewritten all the time does not fill the store.
_ALLOWANCE, _ALLOWANCE_RATE = 8 << 20, 2 << 10
_COUNTERS = 1 << 16  # which paths share, so that they take no memory each


class _NotYet(Exception):
    """A version cannot be stored yet."""


class Versions:
    """Raises OSError if the tree is gone, or the disk is full."""

    def __init__(self, ctx: Context, marked: MarkedTree, agent: int, closed_files: ClosedFiles) -> None:
        self.authors, self._agent = Authors(ctx, marked, agent, closed_files), agent
        storage = checkpoints.storage_of(ctx, marked.row.root)
        storage.open_unlocked()
        self.journal, self._pack = (
            JournalWriter(storage, marked.row),
            journal.pack_of(storage, marked.row, True),
        )
        options = ReadOptions(ctx.policy.checkpoint_size // 2, closed_files)
        self._reader = EntryReader(ctx, marked.row.root, self._pack, storage.room(), options)
        self._largest, self._began = ctx.policy.checkpoint_file_size, now()
        self._spent = array.array("q", bytes(8 * _COUNTERS))
        self.is_whole = True  # whether the journal has all that was heard
        self._touched: Touched = {}
        self._moved_away: dict[str, int] = {}
        self._read: dict[str, dict[str, Fields | None]] = {}

    def begin(self) -> None:
        """Take the changes that the next record is to have."""
        self._touched, self._moved_away = self.authors.take()
        unstored = self.authors.unstored
        for folder in (
            [one for one in unstored if not self._moved_away.keys().isdisjoint(upwards(one))]
            if self._moved_away
            else ()
        ):
            del unstored[folder]
        for folder, names in self._touched.items():
            waiting = unstored.setdefault(folder, {})
            waiting |= {name: bits & AUTHORS | waiting.get(name, 0) for name, bits in names.items()}

    def read(self, has_time: Callable[[], bool], is_forced: bool) -> bool:
        """Store the versions that are due, those of this record first. Returns whether it has read any."""
        unstored = self.authors.unstored
        for folder in [*self._touched, *(one for one in unstored if one not in self._touched)]:
            if not has_time():
                break
            if folder in unstored and (
                found := self._read_folder(folder, unstored[folder], has_time, is_forced)
            ):
                self._read[folder] = found
        return bool(self._read)

    def write(self, moment: float, last: float, is_sure: bool) -> None:
        """`is_sure` says that every change from before the reading has been heard by now.

        A version may have been read after one of those, so it counts only if there is none to its path.
        """
        authors, read, self._read = self.authors, self._read if is_sure else {}, {}
        folders = {}
        for folder in self._touched.keys() | read.keys():
            noted: dict[str, Noted] = {
                name: (bits, ()) for name, bits in self._touched.get(folder, {}).items()
            }
            waiting, again = authors.unstored.pop(folder, {}), authors.touched.get(folder, {})
            is_moved = bool(authors.moved_away) and not authors.moved_away.keys().isdisjoint(upwards(folder))
            for name, fields in () if is_moved else read.get(folder, {}).items():
                if (
                    name not in again
                    and waiting.pop(name, None) is not None
                    and (name in noted or fields != ())
                ):
                    noted[name] = noted.get(name, (AMENDS,))[0], fields
            if waiting:
                authors.unstored[folder] = waiting
            if noted:
                folders[folder] = marshal.dumps(noted, 2)
        self._touched, moved_away, self._moved_away = {}, self._moved_away, {}
        try:
            self._pack.flush()
            if self.is_whole and (folders or moved_away):
                self.is_whole = self.journal.append(JournalRecord(moment, last, moved_away, folders))
        except OSError:
            self.is_whole = False

    def _read_folder(
        self, path: str, names: dict[str, int], has_time: Callable[[], bool], is_forced: bool
    ) -> dict[str, Fields | None]:
        """Each version that is settled: None if it is gone, and () if it will never be stored."""
        try:
            fd = files.open_exact(path or ".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.authors.top)
        except OSError as error:
            return dict.fromkeys(names) if error.errno in walker.GONE else {}
        found: dict[str, Fields | None] = {}
        try:
            if path not in self.authors.skipped and any(bits & INSIDE for bits in names.values()):
                self.authors.marked.hear_chmods(fd, path)
            for name, bits in names.items():
                if not has_time():
                    break
                try:
                    found[name] = self._version(fd, path, name, bits, is_forced)
                except FileNotFoundError:
                    found[name] = None
                except (OSError, OverBudget):
                    found[name] = ()
                except _NotYet:
                    pass
        finally:
            os.close(fd)
        return found

    def _version(self, folder: int, path: str, name: str, bits: int, is_forced: bool) -> Fields | None:
        if name == OWN:
            return (
                () if path in self.authors.skipped else self._reader.folder(folder, os.fstat(folder)).fields()
            )
        found = os.lstat(name, dir_fd=folder)
        if stat.S_ISDIR(found.st_mode):
            return None
        counter, size = hash(join(path, name)) % _COUNTERS, min(found.st_size, found.st_blocks * 512)
        allowed = max(_ALLOWANCE, 2 * size) + _ALLOWANCE_RATE * (now() - self._began)
        age = abs(time.time() - found.st_ctime)
        if (
            age < (_LARGE_SETTLED if size > _LARGE and not is_forced else _SETTLED)
            or self._spent[counter] > allowed
        ):
            raise _NotYet
        is_agents = found.st_uid == self._agent
        is_suspect = bits & INSIDE and not is_agents and stat.S_ISREG(found.st_mode)
        if is_suspect and not self.authors.has_entry(f"{descriptors.link_to(folder)}/{name}"):
            return ()  # it may be a new secret that the agent has renamed
        with suppress(PermissionError):
            entry = FileEntry(
                *self._reader.file(folder, path, name, found, None, self._largest, not is_agents or None)
            )
            self._spent[counter] += entry.stored_size
            if entry.offset >= 0:
                entry = entry._replace(offset=entry.offset | 1 << PACK_SHIFT)
            return () if entry.left_out else entry.fields()
        if age < _UNREADABLE:
            raise _NotYet
        return ()
