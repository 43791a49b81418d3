"""A tree without the agent's changes, as it is worked out path by path."""

import stat
from collections.abc import Callable
from typing import NamedTuple

from agentuser.copies.history import chains
from agentuser.copies.history.chains import AuthorRun, Conflict, Outcome
from agentuser.copies.history.history import UNKEPT, Chain, TreeHistory
from agentuser.copies.history.journal import INSIDE, OUTSIDE
from agentuser.copies.store import snapshots
from agentuser.copies.store.snapshots import OWN, FileEntry, Snapshot
from agentuser.copies.store.tree_paths import join, upwards
from agentuser.copies.store.writer import DAMAGED
from agentuser.git import program
from agentuser.model import lines

LEFT_OUT = "the checkpoint leaves it out: "
MAX_NAMED = 20_000

_MAX_MERGED = 8 << 20


class Place(NamedTuple):
    """A file's, or with the name OWN the folder's own."""

    folder: str
    name: str

    @classmethod
    def of(cls, path: str) -> "Place":
        folder, _, name = path.rpartition("/")
        return cls(folder, name)

    @property
    def path(self) -> str:
        return join(self.folder, self.name)


class Plan:
    """`target` is what `now` becomes. `stays` names the changes that are not taken out, and why.

    Without `now`, the plan is only to be shown: it starts from the session's last snapshot, and its target
    lacks even the changes that must stay.
    """

    def __init__(
        self, history: TreeHistory, now: Snapshot | None, is_wanted: Callable[[str, bool], bool] | None = None
    ) -> None:
        self.history, self.is_shown, self.now = history, now is None, now or history.after
        self.is_wanted = is_wanted or (lambda _, __: True)
        self.target = self.now.copy()
        self.target.more_packs = history.contents.more_packs
        self.target.repositories = [*{*history.before.repositories, *self.now.repositories}]
        self.stays: dict[str, str] = {}
        self.others: list[str] = []  # files that have been changed from outside
        self.other_count = 0
        self.databases: dict[str, list[str]] = {}  # by each that goes back, its files
        self.needs: dict[str, list[str]] = {}  # by a git folder, arguments of a rev-list that must succeed
        self.refs: dict[
            str, tuple[dict[str, str], dict[str, str]]
        ] = {}  # by one, without and with the changes
        self.others_commits: set[str] = set()
        self._folder, self._waiting = "", dict[str, FileEntry | None]()
        self._changed: set[str] = set()

    def current(self, place: Place) -> FileEntry | None:
        return self.now.entries(place.folder).get(place.name)

    def put(self, place: Place, entry: FileEntry | None) -> None:
        if place.folder != self._folder:
            self._flush()
        self._folder, self._waiting[place.name] = place.folder, entry

    def write(self, place: Place, content: bytes) -> None:
        like = self.current(place)
        like = like if like and like.is_file else FileEntry(stat.S_IFREG | 0o644)
        self.put(place, self.history.contents.with_content(like._replace(mtime=0), content))

    def stay(self, path: str, why: str) -> None:
        if len(self.stays) < MAX_NAMED:
            self.stays.setdefault(path, why)

    def note_other(self, path: str) -> None:
        self.other_count += 1
        self.others += [path] * (len(self.others) < MAX_NAMED)

    def file(self, place: Place, chain: Chain, is_gits: bool = False, is_quiet: bool = False) -> None:
        """Take the agent's changes out of one file or folder. git's own files are never merged."""
        history, is_folder = self.history, place.name == OWN
        every = chains.runs(chain, history.same)
        mine = chains.not_outside(every)
        if len(mine) < len(every) and not (is_folder or is_gits):
            self.note_other(place.path)
        if not mine or not self.is_wanted(place.path, is_folder):
            return
        current, first = self.current(place), mine[0].values[0]
        if history.same(current, first):
            return
        if current is None and self.now is not history.after and (why := self.now.hidden(place.folder)):
            return self.stay(place.path, LEFT_OUT + why)
        merge = _merge_folder if is_folder else chains.never_merge if is_gits else self._merge
        value, doubt, _ = self.outcome(chain, every, current, merge)
        if not doubt:
            return self.put(place, value)
        if is_quiet or (is_folder and doubt != chains.UNEXPLAINED):
            return
        kept = [one.value for one in chain if one.value and one.value is not UNKEPT]
        if self.is_shown and not is_gits:
            self.put(place, _shown_as_unkept(current) if first is UNKEPT else first)
        elif current is None and kept and every[-1].author != OUTSIDE and chain[-1].value is None:
            self.put(place, kept[-1])
            doubt = f"it is back as it was last stored, but {doubt}"
        self.stay(place.path, doubt)

    def outcome(
        self,
        chain: Chain,
        every: list[AuthorRun[FileEntry]],
        current: FileEntry | None,
        merge: chains.Merge[FileEntry],
    ) -> Outcome[FileEntry]:
        """As of the session's end, and then with what has changed since. So a second undo does nothing."""
        same, last = self.history.same, chain[-1].value
        value, doubt, passed = chains.take_out(last, every, same, merge)
        if doubt:
            return Outcome(current, doubt, passed)
        if (
            value
            and last
            and value.is_file
            and last.is_file
            and not any(run.sets_mode for run in chains.not_outside(every))
        ):
            value = value._replace(mode=last.mode)
        if same(value, last) or same(value, current):
            return Outcome(current, "", passed)
        return chains.take_out(current, [AuthorRun(INSIDE, 0, 0, True, [value, *passed, last])], same, merge)

    def finish(self) -> None:
        """A folder stays, or comes back, if anything in it does."""
        self._flush()
        target, needed = self.target, set[str]()
        for folder in target.folders if self._changed else ():
            for above in upwards(folder):
                if above in needed:
                    break
                needed.add(above)
        for folder in needed:
            if (folder in self._changed or folder not in target.folders) and not target.get(folder, True):
                versions = (one.value for one in reversed(self.history.chains(folder).get(OWN, [])))
                known = (self.now.get(folder, True), *versions, self.history.before.get(folder, True))
                target.put(folder, True, next((one for one in known if one and one.mode), _PLAIN_FOLDER))

    def _flush(self) -> None:
        folder, waiting, before = self._folder, self._waiting, self.history.before
        if waiting:
            self._changed.add(folder)
            self.target.update(folder, waiting)
            if folder in before.folders and self.target.entries(folder) == before.entries(folder):
                self.target.folders[folder] = before.folders[folder]  # which saves memory
            self._waiting = {}

    def _merge(self, current: FileEntry | None, run: AuthorRun[FileEntry]) -> FileEntry | None:
        history, old, new = self.history, run.values[0], run.values[-1]
        if UNKEPT in (current, new):
            raise Conflict(chains.BOTH)
        if current is None:
            raise Conflict("you have deleted or moved it since")
        if old is UNKEPT:
            raise Conflict(chains.NOT_KEPT)
        if new is None:
            if old and history.same_content(current, old):
                return current
            raise Conflict("the agent deleted it, and you have made it anew")
        is_untouched = any(one and history.same_content(current, one) for one in reversed(run.values[1:]))
        if old is None:
            if is_untouched:
                return None
            raise Conflict("the agent made it, and you have changed it since")
        if history.same_content(old, new) or history.same_content(current, old):
            value = current
        else:
            value = old if is_untouched else self._merge_lines(current, old, new)
        if not (old.is_file and current.is_file):
            return value
        bits = (old.mode ^ new.mode) & 0o7777 if run.sets_mode and new.is_file else 0
        xattrs = old.xattrs if current.xattrs == new.xattrs else current.xattrs
        return value._replace(mode=current.mode & ~bits | old.mode & bits, xattrs=xattrs)

    def _merge_lines(self, current: FileEntry, old: FileEntry, new: FileEntry) -> FileEntry:
        contents, texts = self.history.contents, []
        for entry in (new, current, old):
            if entry.left_out:
                raise Conflict(
                    entry.left_out if entry.left_out == snapshots.TORN else LEFT_OUT + entry.left_out
                )
            if entry.is_file and not contents.is_intact(entry):
                raise Conflict(DAMAGED)
            if (text := contents.read(entry, _MAX_MERGED)) is None or not lines.is_text(text):
                raise Conflict("you have both changed it, and it is not text that can be merged")
            texts.append(text)
        if (merged := program.merge_file(texts[0], texts[1], texts[2])) is None:
            if not program.is_installed():
                raise Conflict("you have both changed it, and merging needs git, which is not installed")
            raise Conflict("you have both changed the same lines")
        return contents.with_content(current._replace(mtime=0), merged)


_PLAIN_FOLDER = FileEntry(stat.S_IFDIR | 0o755)


def _merge_folder(current: FileEntry | None, run: AuthorRun[FileEntry]) -> FileEntry | None:
    old, new = run.values[0], run.values[-1]
    if old is None or current is None:
        return None
    if not (old.mode and current.mode):
        return current
    if new is None or not new.mode:  # an undo that was killed may have left it writable
        return old if current.mode == old.mode | stat.S_IRWXU else current
    bits = (old.mode ^ new.mode) & 0o7777
    return current._replace(mode=current.mode & ~bits | old.mode & bits)


def _shown_as_unkept(current: FileEntry | None) -> FileEntry:
    return FileEntry((current and current.mode) or stat.S_IFREG | 0o644, -1, text=chains.NOT_KEPT)
