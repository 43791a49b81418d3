"""The results of `diff`, `undo`, `accept`, `review` and `checkpoints`. Paths are absolute."""

from typing import Literal, TypedDict

from agentuser.protocol.results import Changed, Noted


class Reason(TypedDict):
    path: str
    reason: str


class Branch(TypedDict):
    """Or a tag, the stash or HEAD. `lost` counts commits that no ref leads to now; None if unknown."""

    repository: str
    name: str
    old: str | None
    new: str | None
    lost: int | None


class Risk(TypedDict):
    kind: str
    path: str
    detail: str | None
    restore: str | None


class ChangedFile(TypedDict):
    path: str
    change: str


class ReviewResult(Noted):
    agent: str | None
    started: str | None
    ended: str | None
    risks: list[Risk]
    files: list[ChangedFile]
    file_count: int
    deleted_count: int  # among those
    branches: list[Branch]
    session: int | None  # None if it had no checkpoint


class FileDiff(TypedDict):
    """`patch` is None for a folder, a binary file, and a file whose content was left out or is too large."""

    path: str
    root: str
    change: Literal["added", "modified", "deleted"]
    kind: Literal["file", "symlink", "folder", "special"]
    old_mode: str | None
    new_mode: str | None
    binary: bool
    left_out: str | None
    insertions: int
    deletions: int
    patch: str | None
    doubt: str | None  # why it may not be the agent's change, or not the agent's alone


class Chosen(Noted):
    """The session that a command has picked. All are None if there is none."""

    session: int | None
    agent: str | None
    draft: bool


class DiffResult(Chosen):
    started: str | None
    ended: str | None
    files: list[FileDiff]
    file_count: int
    branches: list[Branch]
    left_out: list[Reason]
    left_out_is_news: bool  # paths were named, or no earlier `diff` has listed the same
    others: list[str]  # what was changed from outside the session meanwhile
    other_count: int


class UndoResult(Chosen, Changed):
    restored: list[str]
    removed: list[str]
    count: int  # of both; the lists may be cut short
    skipped: list[Reason]  # with any, the command exits with 1
    left_out: list[Reason]  # new folders of dependencies or build output, which stay
    dropped: bool  # a draft, as a whole
    undo: int | None  # its own number: undoing that session takes it back


class MovedRef(TypedDict):
    """One under agent/NAME that has arrived, or the owner's own branch. `repository` is its work tree."""

    repository: str
    name: str
    how: Literal["arrived", "fast-forwarded", "merged"]


class AcceptResult(Chosen, Changed):
    complete: bool  # no work that was asked for stays behind, and no conflict is left
    accepted: list[str]
    count: int
    conflicts: list[Reason]
    held: list[Reason]  # what stays in the draft for another reason
    declined: list[str]  # where the owner's version stays, by `ours`
    marked: list[str]  # files that now have conflict markers
    refs: list[MovedRef]  # of all its repositories
    branches: list[str]  # those of the project's own repository that got commits
    fast_forwarded: str | None  # the owner's branch
    remotes: list[str]
    undo: int | None  # undoing that session takes it back


class CheckpointInfo(TypedDict):
    session: int | None
    agent: str
    kind: Literal["checkpoint", "undo", "accept", "draft", "dropped draft"]
    command: str
    path: str
    started: str | None
    ended: str | None
    changes: int | None  # None for a draft, and while the session runs
    missing: str | None  # why there is no undo


class StepInfo(TypedDict):
    back: int  # the K with which `--steps K` goes back to before it
    started: str | None
    ended: str | None
    changed: int  # files
    deleted: int
    git: bool  # it moved a ref or staged something


class CheckpointsResult(Noted):
    checkpoints: list[CheckpointInfo]
    steps: list[StepInfo]  # of the one session that was asked about, oldest first
