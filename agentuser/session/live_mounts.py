"""A running session's mounts, kept in line with its agent's grants."""

import os
import sqlite3
import time
from collections.abc import Generator

from agentuser.agents import exposure
from agentuser.errors import Error
from agentuser.git import session_config, stand_ins
from agentuser.grants.mounter import Mounter
from agentuser.grants.plan import MountPlan, stale_notice
from agentuser.linux.loop import Callback
from agentuser.model import names, view
from agentuser.model.rights import W
from agentuser.protocol.requests import Run
from agentuser.protocol.session import KILLED
from agentuser.running.live import LiveSession
from agentuser.running.mounts import Mounts
from agentuser.session import package_store
from agentuser.session.git_view import GitView
from agentuser.session.moved_grants import MovedGrants
from agentuser.session.open_checker import OpenCheckerLink
from agentuser.session.substitutes import Substitutes
from agentuser.store import reviews

_SLICE = 0.01  # seconds of mounting, between which the supervisor does its other work
_AGAIN = 0.25  # seconds until a path that was out of reach is tried again
_PLANS = 3  # at most, for one update: a plan is of no use if a folder has moved while it was made
_BARE_PATIENCE = 3.0


class LiveMounts:
    def __init__(self, session: LiveSession, request: Run, private: int) -> None:
        self.session = session
        self._private = private
        self._store = os.path.realpath(request.store) if request.store and private >= 0 else ""
        self.git = GitView(session, private, self._plan_again)
        self.opens = OpenCheckerLink(session, request)
        self._substitutes = Substitutes(session.files)
        self.moves = MovedGrants(session)
        self.read_all = request.read_all
        self._mounter: Mounter | None = None
        self._steps: Generator[None, None, None] | None = None
        self._waiting: list[Callback] = []
        self._refresh: Callback = lambda: None
        self._unrecorded: set[str] | None = None  # the writable paths, while `record` is due
        self.plan = self._plan()
        self.moves.hold(self.plan.grants)
        for path in self.plan.stale:
            session.ctx.notice(*stale_notice(session.agent.name, path))
        for path in self.plan.forbidden:
            session.ctx.notice(
                f"host policy no longer allows the grant on {path}, so the session does not get it"
            )
        for path, (reason, hint) in self.plan.refused_devices.items():
            session.ctx.notice(f"the session does not get {path}: {reason}", hint)
        for grant in self.plan.grants if session.record.bare else ():
            if grant.is_device:
                session.ctx.notice(
                    f"the grant on {grant.path} gives a bare session nothing", "leave out --bare"
                )

    def mount(self, mounts: Mounts) -> None:
        """Make all the session's mounts, before its command starts."""
        self._mounter = Mounter(mounts)
        try:
            self.session.files.mount(mounts)
            self.git.attach(mounts)
            if self._store:
                package_store.prepare(mounts, self._private, self._store)
            for _ in self._mounter.follow(self.plan.mounts):
                pass
        except OSError as error:
            what = f"{error.filename}: " if error.filename else ""
            raise Error(
                f"cannot set up the session: {what}{error.strerror}", "see `agentuser doctor`"
            ) from None

    def update(self, keep_running: bool = False) -> list[str]:
        """Returns the paths that the session may still be using though it has lost them."""
        nested, old = self.session.record.nested, self.plan
        for _ in range(_PLANS):
            moved = self.moves.follow()
            if moved is None and not self.session.cuts:  # a cut waits for nothing
                self.plan = old
                return []
            self.plan = self._plan()
            if moved or not self.moves.has_news():
                break
        moved = {} if nested else moved or {}  # a nested namespace would keep the old path
        before = [grant._replace(path=names.after_moves(grant.path, moved)) for grant in old.grants]
        spent = set(filter(self.moves.is_spent, self.plan.stale)) if self._mounter else set()
        narrowed = [path for path in view.narrowed(before, self.plan.grants) if path not in spent]
        self.moves.hold(self.plan.grants)
        if narrowed and self.session.record.bare and self.session.cuts and not keep_running:
            self.session.loop.call_in(_BARE_PATIENCE, self._end_if_still_open)
        if self._mounter is None or (old.mounts == self.plan.mounts and not self._mounter.has_skipped):
            return []
        # A nested namespace has its own copy of each mount, which nothing can take away.
        if narrowed and nested and not keep_running:
            return narrowed
        try:
            if self._steps:
                self._steps.close()
            self._mounter.relocate(moved)
            self._steps = self._mounter.follow(self.plan.mounts)
            self.session.loop.call_in(0, self._work)
            busy = self._mounter.take_away(self.plan.mounts, narrowed, keep_running)
        except OSError as error:
            raise Error(f"its mounts could not be changed: {error}") from None
        return narrowed if nested else busy + self._connected(old, narrowed)

    def _connected(self, old: MountPlan, narrowed: list[str]) -> list[str]:
        """The revoked sockets to which the session may still be connected, since that outlasts a mount."""
        lost = [g.path for g in old.grants if g.socket_user is not None and g.path in narrowed]
        if not (lost and self._mounter):
            return []
        from agentuser.grants import sockets  # few sessions have one

        return [path for path in lost if sockets.may_be_connected(self._mounter.mounts.root, path)]

    def _plan_again(self) -> None:
        """For a change in git's files. A grant may have expired meanwhile, and that can end the session."""
        if in_use := self.update():
            self.session.end(KILLED, f"it was still using {in_use[0]}, which was taken from it")

    def record(self) -> bool:
        """Note in the state file what the session can read and write. Until then it gets no new mount."""
        ctx, agent, writable = self.session.ctx, self.session.agent, self._unrecorded

        def write() -> None:
            exposure.record_session(ctx, agent, self.session.record)
            reviews.add_roots(ctx.store, agent.uid, writable or ())

        if writable is not None and self.session.try_write(write, retry=self._work):
            self._unrecorded = None
        return self._unrecorded is None

    def when_done(self, callback: Callback) -> None:
        def after_the_mounts() -> None:
            self._waiting.append(callback)
            self.session.loop.call_in(0, self._work)

        self.git.when_ready(after_the_mounts)

    def on_outdated(self, refresh: Callback) -> None:
        self._refresh = self.moves.on_move = refresh

    def close(self) -> None:
        self._steps = None
        while self._waiting:
            self._waiting.pop()()

    def _work(self) -> None:
        until = time.monotonic() + _SLICE
        try:
            if not (self.session.ending or self.record()):
                return None
            for _ in () if self.session.ending else self._steps or ():
                if time.monotonic() > until:
                    return self.session.loop.call_in(0, self._work)
        except OSError as error:
            self.session.end(KILLED, f"its mounts could not be changed: {error}")
        except (Error, sqlite3.Error) as error:
            failure = self.session.ctx.explain(error)
            self.session.end(KILLED, failure.message, failure.hint)
        if self._mounter and self._mounter.has_skipped and not self.session.ending:
            self.session.loop.call_in(_AGAIN, self._refresh)
        self.close()

    def _end_if_still_open(self) -> None:
        """A bare session loses a path only when the ACLs are gone, and an agent can make that walk long."""
        if any(cut.kind in ("grant", "rights") for cut in self.session.cuts):
            self.session.end(KILLED, "it is bare, and a path could not be taken from it in time")

    def _plan(self) -> MountPlan:
        session = self.session
        ctx, agent = session.ctx, session.agent
        plan = MountPlan(ctx, agent, session.record.id, self.read_all, session.cuts)
        writable = {grant.path for grant in plan.grants if grant.rights & W and not grant.is_device}
        self._unrecorded = writable | (self._unrecorded or set())
        self.record()
        session_config.ignore(session.files, plan.mounts, plan.guards)
        self.opens.follow(plan, (one.folder for one in stand_ins.repositories(plan) if one.configs))
        plan = self.git.with_stand_ins(package_store.added(plan, self._store) if self._store else plan)
        return plan if session.record.bare else self._substitutes.added(plan)
