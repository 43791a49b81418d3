"""The owner's project, as one `accept` changes it."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from agentuser.copies import checkpoints
from agentuser.copies.drafts.accept_rules import AcceptRules
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.drafts.merge import Choices, Merge
from agentuser.copies.store.closed import AgentAccess
from agentuser.copies.store.compare import PathChange
from agentuser.copies.store.reading import ProgressMeter
from agentuser.copies.store.tree_paths import absolute
from agentuser.copies.store.writer import Writer, reapply_grants
from agentuser.errors import Error
from agentuser.linux import files
from agentuser.model import rules, view
from agentuser.protocol.copies import AcceptResult
from agentuser.store import copies


class AcceptTarget:
    """`named` are the absolute paths that the command asks for by name."""

    def __init__(
        self, draft: OpenDraft, named: Sequence[str], choices: Choices, dry_run: bool, result: AcceptResult
    ) -> None:
        self.draft, self.choices, self.dry_run, self.result = draft, choices, dry_run, result
        self.root = draft.row.root
        self.top = draft.storage.keep(_open_project(self.root))
        self.rules = AcceptRules(draft.ctx, draft.row, draft.notes["limits"], draft.now, named)
        self.conflicts: dict[str, str] = {}
        self.held: dict[str, str] = {}  # the work that stays behind for another reason
        self._checkpoints: list[copies.Checkpoint] = []

    def before_change(self, in_git: bool = False) -> None:
        """Save all that a second attempt needs after a kill. The first time, take a checkpoint too."""
        if self.dry_run:
            return
        if not self._checkpoints:
            self._take_checkpoint()
        if in_git:
            self.draft.notes["in_git"] = time.time()
        self.draft.save(durably=True)

    @contextmanager
    def writer(self) -> Iterator[Writer]:
        meter = ProgressMeter(self.draft.ctx.progress)
        with Writer(self.top, self.draft.row.shelf, meter, durably=True) as writer:
            yield writer

    def carry_out(self, merge: Merge) -> list[PathChange]:
        """Returns the changes that are settled now."""
        if self.dry_run:
            settled = merge.carry_out(None)
        else:
            if merge.has_effect:
                self.before_change()
            with self.writer() as writer:
                settled = merge.carry_out(writer)
        self.result["accepted"] += [absolute(self.root, path) for path in merge.accepted]
        self.result["declined"] += [absolute(self.root, path) for path in sorted(merge.declined)]
        self.result["marked"] += [absolute(self.root, path) for path in sorted(merge.marked)]
        return settled

    def finish(self) -> None:
        if self.dry_run:
            return
        draft = self.draft
        with draft.unloaded():
            for root in self._roots():
                reapply_grants(draft.ctx, root)
            checkpoints.finish(draft.ctx, self._checkpoints, AgentAccess(), [])
        draft.notes["merges"], draft.notes["in_git"], draft.notes["accepted_at"] = {}, 0, time.time()
        draft.row = draft.row._replace(accepted=True)
        draft.save(durably=True)

    def _roots(self) -> list[str]:
        """The project, and its git folders that lie outside it, as a linked worktree's does."""
        return rules.outermost([self.root, *filter(os.path.isdir, self.draft.notes["outside"])])

    def _take_checkpoint(self) -> None:
        """So that `undo --session N` can take this accept back."""
        ctx, row = self.draft.ctx, self.draft.row
        access = AgentAccess([view.plain_grant(root) for root in self._roots()])
        with self.draft.unloaded():
            rows = checkpoints.take(ctx, row.name, copies.ACCEPT, access, None, undoes=row.session)
        copies.assign(ctx.store, rows, number := copies.next_number(ctx.store))
        self._checkpoints = rows
        if any(one.before for one in rows):
            self.result["undo"] = number
            self.draft.remember(number)


def _open_project(root: str) -> int:
    try:
        return files.open_exact(root, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        hint = "the draft is kept: put the project back there, or see it with `agentuser diff`"
        raise Error(f"cannot open the project {root}: {(error.strerror or '').lower()}", hint) from None
