"""Checkpoints and drafts in the state file. `copies/store/snapshot_store.py` has their contents."""

import json
from collections.abc import Iterable
from typing import Literal, NamedTuple, TypedDict

from agentuser.store.database import Store

# A draft's states
WORKING = "working"  # it may hold work, or has held some
UNTOUCHED = "untouched"  # no session has changed it

ACCEPT = "accept"  # the `command` of the checkpoint that `accept` takes

_OVER_BUDGET = "over_budget"  # a key in the summary of a checkpoint that was not taken for that reason
_NOTES = "notes"  # another key there


class Notes(TypedDict, total=False):
    """What a checkpoint's summary holds for our own use."""

    identity: str  # of its root
    is_file: bool
    records: int  # these two are the `Seal` of its journal, if that is whole
    known_by: str
    named: list[str]  # the paths that were protected because a git setting pointed there
    disarmed: list[str]  # those to which the agent's protected files were moved


class Checkpoint(NamedTuple):
    """`schema/2/5-copies.sql` explains its fields, and those of a Draft."""

    id: int
    session: int | None
    name: str
    command: str
    root: str
    started: float
    ended: float | None = None
    before: str = ""
    after: str = ""
    packs: str = ""
    missing: str = ""
    changes: int = 0
    summary: str = "{}"
    undoes: int | None = None

    @property
    def kind(self) -> Literal["checkpoint", "undo", "accept"]:
        """Whether it was taken for a session, or for one of those two commands."""
        return "checkpoint" if not self.undoes else "accept" if self.command == ACCEPT else "undo"

    @property
    def files(self) -> set[str]:
        """The names of the snapshots and packs that it needs."""
        return {self.before, self.after, *self.packs.split()} - {""}

    @property
    def has_news(self) -> bool:
        """Whether its session changed anything, or left anything for `review` to say."""
        return bool(self.changes or json.loads(self.summary).keys() - {_OVER_BUDGET, _NOTES})

    @property
    def notes(self) -> Notes:
        found: Notes = json.loads(self.summary).get(_NOTES, {})
        return found

    def noting(self, notes: Notes) -> "Checkpoint":
        return self._replace(summary=json.dumps(json.loads(self.summary) | {_NOTES: self.notes | notes}))

    @property
    def was_over_budget(self) -> bool:
        return _OVER_BUDGET in json.loads(self.summary)

    def without_copy(self, why: str, is_over_budget: bool = False) -> "Checkpoint":
        return self._replace(missing=why, summary=json.dumps({_OVER_BUDGET: True} if is_over_budget else {}))


class Draft(NamedTuple):
    id: int
    name: str
    root: str
    shelf: str  # the name of its snapshot store
    started: float
    used: float
    base: str = ""
    latest: str = ""
    notes: str = "{}"
    agent: int = 0
    first_session: int = 0
    session: int = 0
    state: str = WORKING
    accepted: bool = False
    dropped: int | None = None


def checkpoints(store: Store, root: str | None = None) -> list[Checkpoint]:
    """Newest first."""
    sql = "SELECT * FROM checkpoints WHERE coalesce(root = ?, 1) ORDER BY id DESC"
    return [Checkpoint(*row) for row in store.rows(sql, root)]


def checkpoint(store: Store, number: int) -> Checkpoint | None:
    rows = store.rows("SELECT * FROM checkpoints WHERE id = ?", number)
    return Checkpoint(*rows[0]) if rows else None


def add_checkpoint(store: Store, row: Checkpoint) -> Checkpoint:
    return row._replace(id=store.insert("checkpoints", **(row._asdict() | {"id": None})))


def assign(store: Store, rows: Iterable[Checkpoint], session: int) -> None:
    store.change_many("UPDATE checkpoints SET session = ? WHERE id = ?", ((session, row.id) for row in rows))


def record_end(store: Store, row: Checkpoint) -> None:
    sql = "UPDATE checkpoints SET ended = ?, after = ?, packs = ?, changes = ?, summary = ? WHERE id = ?"
    store.change(sql, row.ended, row.after, row.packs, row.changes, row.summary, row.id)


def move_checkpoint(store: Store, row: Checkpoint) -> None:
    store.change("UPDATE checkpoints SET root = ?, summary = ? WHERE id = ?", row.root, row.summary, row.id)


def delete_checkpoints(store: Store, rows: Iterable[Checkpoint]) -> None:
    store.change_many("DELETE FROM checkpoints WHERE id = ?", ((row.id,) for row in rows))


def next_number(store: Store) -> int:
    """An undo is numbered as a session is, so that `--session` can name it."""
    with store:
        store.change("UPDATE sqlite_sequence SET seq = seq + 1 WHERE name = 'sessions'")
        return int(store.value("SELECT seq FROM sqlite_sequence WHERE name = 'sessions'"))


def drafts(store: Store) -> list[Draft]:
    """Dropped ones too, the latest used first."""
    return [Draft(*row) for row in store.rows("SELECT * FROM drafts ORDER BY used DESC")]


def drafts_of(store: Store, name: str) -> list[Draft]:
    sql = "SELECT * FROM drafts WHERE name = ? AND dropped IS NULL ORDER BY id"
    return [Draft(*row) for row in store.rows(sql, name)]


def draft(store: Store, number: int) -> Draft | None:
    rows = store.rows("SELECT * FROM drafts WHERE id = ?", number)
    return Draft(*rows[0]) if rows else None


def add_draft(store: Store, row: Draft) -> Draft:
    return row._replace(id=store.insert("drafts", **(row._asdict() | {"id": None})))


def update_draft(store: Store, row: Draft) -> None:
    sql = "UPDATE drafts SET base = ?, latest = ?, notes = ?, state = ?, accepted = ? WHERE id = ?"
    store.change(sql, row.base, row.latest, row.notes, row.state, row.accepted, row.id)


def replace_copy(store: Store, row: Draft, new: Draft) -> None:
    """The draft goes on with the copy that was made for `new`."""
    sql = "UPDATE drafts SET root = ?, shelf = ?, started = ?, base = ?, latest = ?, notes = ? WHERE id = ?"
    store.change(sql, new.root, new.shelf, new.started, new.base, new.latest, new.notes, row.id)


def set_dropped(store: Store, row: Draft, number: int | None, moment: float) -> None:
    store.change("UPDATE drafts SET dropped = ?, used = ? WHERE id = ?", number, moment, row.id)


def use_drafts(store: Store, rows: Iterable[Draft], agent: int, session: int, moment: float) -> None:
    first = "first_session = CASE first_session WHEN 0 THEN ?3 ELSE first_session END"
    sql = f"UPDATE drafts SET {first}, agent = ?2, session = ?3, used = ?4, state = ?5 WHERE id = ?1"
    store.change_many(sql, ((row.id, agent, session, moment, WORKING) for row in rows))


def delete_draft(store: Store, row: Draft) -> None:
    store.change("DELETE FROM drafts WHERE id = ?", row.id)
