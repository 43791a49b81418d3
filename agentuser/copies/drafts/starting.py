"""The drafts that a session starts in: making one, and starting one afresh."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from agentuser.agents import exposure
from agentuser.context import Context
from agentuser.copies.drafts import behind, lifecycle, making
from agentuser.copies.drafts.lifecycle import OpenDraft
from agentuser.copies.drafts.merge import Choices, Merge
from agentuser.copies.store import snapshots
from agentuser.copies.store.closed import AgentAccess
from agentuser.copies.store.reading import FOLDER, ProgressMeter
from agentuser.copies.store.tree_paths import overlap
from agentuser.copies.store.writer import Writer
from agentuser.errors import Error
from agentuser.git import outside_folders, repository
from agentuser.grants import granting
from agentuser.linux import files
from agentuser.model import names, rights, rules, units
from agentuser.model.records import Agent
from agentuser.model.toolchains import NeededPath, is_too_wide
from agentuser.store import copies
from agentuser.store.copies import Draft
from agentuser.store.locks import Lock


class DraftStart:
    """`access` has the grants that the session will have. `uid` is 0 for an agent that is yet to be made."""

    def __init__(self, ctx: Context, name: str, uid: int, access: AgentAccess) -> None:
        self._ctx, self._name, self._uid, self._access = ctx, name, uid, access
        self._home = os.path.realpath(ctx.owner.home)
        self._is_asked_for = False
        self._rows: list[Draft] = []

    def prepare(self, folder: str | None) -> list[Draft]:
        """All of the agent's drafts, brought up to date. One of them has `folder`, if that is given."""
        ctx, self._is_asked_for = self._ctx, folder is not None
        with Lock(ctx.places, f"draft-{self._name}"):
            done = ""
            if folder and not any(names.inside(folder, row.root) for row in self._drafts()):
                done = self._make(folder)
            for row in self._drafts():
                if row.root != done:
                    self._update(row)
            self._rows = self._drafts()
            return self._rows

    def begin(self, agent: Agent, session: int) -> None:
        """Under the agent's lock, before the session's view is planned."""
        copies.use_drafts(self._ctx.store, self._rows, agent.uid, session, time.time())
        for row in self._rows:
            for path in (row.root, *lifecycle.notes_of(row)["outside"]):
                exposure.record_read(self._ctx, agent, path, False)

    def announce(self, session: int) -> None:
        """Say what the session cannot do in the real tree, unless the command line has said so."""
        ctx, name, rows = self._ctx, self._name, self._rows
        for row in () if self._is_asked_for else rows:
            ctx.notice(
                f"{name} goes on in its draft of {row.root}, so the project itself does not change",
                f"to leave the draft: agentuser accept -a {name} && agentuser undo --session {session}",
            )
        places = (one for row in rows for one in outside_folders.places_of(row.root, self._home))
        writable = [grant.path for grant in self._access.grants if grant.rights & rights.W]
        writable = [path for path in writable if not any(names.inside(path, row.root) for row in rows)]
        for place in rules.outermost(places):
            if any(overlap(place, path) for path in writable) and not any(place == row.root for row in rows):
                ctx.notice(f"{place} is read-only in this session, which has a draft in that repository")

    def _drafts(self) -> list[Draft]:
        return copies.drafts_of(self._ctx.store, self._name)

    def _make(self, folder: str) -> str:
        """Returns its root."""
        ctx, around = self._ctx, rules.nearest(self._access.grants, folder)
        if around and not around.rights:
            raise Error(f"cannot make a draft of {folder}: it is closed to {self._name}", "cd to the project")
        root = self._root_for(folder)
        inner = [row for row in self._drafts() if names.inside(row.root, root)]
        if not inner:
            with making.made(ctx, self._name, root, self._access_at(root), self._limits(root, folder)) as new:
                copies.add_draft(ctx.store, new.row)
        elif inner[1:] or not self._renew(inner[0], root, self._limits(root, folder)):
            message = f"{self._name} has a draft of {inner[0].root} already, which lies in {root}"
            raise Error(message, "accept it and drop it with `agentuser undo`, or use another agent")
        return root

    def _update(self, row: Draft) -> None:
        """Start afresh if nothing is left to accept, or if the repository around it has been granted."""
        ctx, name = self._ctx, self._name
        try:
            with lifecycle.opened(ctx, row) as draft:
                draft.look()
                draft.save()
                distance, old_limits = behind.measure(draft), draft.notes["limits"]
                is_in_use = distance.has_unmerged or draft.has_work() or lifecycle.running_in(ctx, row)
            root = self._root_for(row.root)
            if root != row.root and not any(
                overlap(root, one.root) for one in self._drafts() if one.id != row.id
            ):
                if not distance.has_unmerged and self._renew(row, root, self._limits(root, row.root)):
                    ctx.notice(f"the draft of {name} now has all of {root}, with its work so far")
                    return
                ctx.notice(
                    f"the draft of {name} cannot grow to {root}: it is in use, or has work that cannot move",
                    f"once no session runs in it: agentuser accept -a {name}",
                )
            limits = old_limits if row.root in old_limits else {}
            if distance.is_stale and not is_in_use and self._renew(row, row.root, limits):
                ctx.notice(f"the draft of {name} had nothing left to accept, so it starts afresh")
            elif distance.files or distance.commits:
                counts = (distance.commits, "commit"), (distance.files, "changed file")
                ctx.notice(
                    f"the draft of {name} is behind the project by "
                    + " and ".join(units.count(*one) for one in counts if one[0]),
                    f"it starts afresh once all its work is taken: agentuser accept -a {name}",
                )
        except (Error, OSError) as error:
            ctx.notice(f"the draft of {name} may be behind the project: {ctx.explain(error).message}")

    def _root_for(self, folder: str) -> str:
        """The outermost repository around the folder that the agent may read, or else the folder itself."""
        root = folder
        for top in filter(repository.is_work_tree, (folder, *names.ancestors(folder))):
            around = rules.nearest(self._access.grants, top)
            if top != folder and (is_too_wide(top, self._home) or not (around and around.rights)):
                break
            root, git = top, outside_folders.repository_of(top)
            if git and git.common() != os.path.realpath(git.folder):  # a linked worktree has its own branch
                break
        return root

    def _limits(self, root: str, folder: str) -> dict[str, int]:
        """In a repository that the agent may only read, it still writes the folder that it was started in."""
        around = rules.nearest(self._access.grants, root)
        is_limited = root != folder and around and not around.rights & rights.W
        return {root: rights.R, folder: rights.RWX} if is_limited else {}

    def _access_at(self, root: str) -> AgentAccess:
        """With a grant on the root itself, which decides what is closed."""
        ctx, access = self._ctx, self._access
        around = rules.nearest(access.grants, root)
        if around and around.path == root and around.rights & rights.W:
            return access
        own = granting.draft(ctx, self._uid, granting.check(ctx, root, rights.RWX, for_copy=True), rights.RWX)
        return access._replace(grants=[*access.grants, around._replace(path=own.path) if around else own])

    def _renew(self, row: Draft, root: str, limits: dict[str, int]) -> bool:
        """Put a new copy in a draft's place, with the same row. False if some work could not go along."""
        ctx = self._ctx
        with (
            making.made(ctx, self._name, root, self._access_at(root), limits) as new,
            ctx.agent_lock(self._name),  # so that no session starts in the old one
            lifecycle.opened(ctx, row) as old,
        ):
            old.look()
            if old.row.dropped or lifecycle.running_in(ctx, old.row) or not _carry_over(old, new):
                return False
            copies.replace_copy(ctx.store, old.row, new.row)
            lifecycle.empty(old.storage)
            return True


def still_needed(needs: Sequence[NeededPath]) -> list[NeededPath]:
    """For a command that starts in a draft, which has its own copy of a linked worktree's git folder."""
    return [need for need in needs if (need.what, need.path) != (outside_folders.OWN_FOLDER, need.folder)]


def _carry_over(old: OpenDraft, new: OpenDraft) -> bool:
    """Merge one draft's files into another, and move its dependencies there. False if any work stays."""
    if old.has_work_besides_files():
        return False
    inner = old.row.root[len(new.row.root) + 1 :]
    top = new.storage.keep(files.open_exact(inner or ".", FOLDER, dir_fd=new.tree))
    merge = Merge(old, top, Choices())
    merge.plan(old.files_with_work(), lambda _: "")
    with Writer(top, new.row.shelf, ProgressMeter(old.ctx.progress), durably=True) as writer:
        merge.carry_out(writer)
    if merge.conflicts or merge.held:
        return False
    if merge.steps:  # the old draft is about to go
        new.base.save(new.storage, durably=True)
    for path, why in old.now.left_out():
        folder, _, name = path.rpartition("/")
        with ExitStack() as opened, suppress(OSError):  # the project has one of its own, or no place for it
            if why == snapshots.BUILD_DIR and old.base.get(path, True) is None:
                opened.callback(os.close, source := files.open_exact(folder or ".", dir_fd=old.tree))
                opened.callback(os.close, place := files.open_exact(folder or ".", dir_fd=top))
                os.rename(name, name, src_dir_fd=source, dst_dir_fd=place)
    return True
