"""A running session's mounts, kept in line with its agent's grants."""

from agentuser.agents import exposure
from agentuser.errors import Error
from agentuser.grants.git_view import GitView
from agentuser.grants.mounter import Mounter
from agentuser.grants.plan import Plan, stale_notice
from agentuser.model import view
from agentuser.model.rights import W
from agentuser.session import git
from agentuser.session.live import LiveSession
from agentuser.session.mounts import Mounts
from agentuser.store import reviews


class View:
    def __init__(self, session: LiveSession, read_all: bool, private: int) -> None:
        self.session = session
        self.git = GitView(session, private, self.update)
        self.read_all = read_all
        self._mounts: Mounts | None = None
        self.plan = self._plan()
        for path in self.plan.stale:
            session.ctx.notice(*stale_notice(session.agent.name, path))
        for path in self.plan.forbidden:
            session.ctx.notice(
                f"host policy no longer allows the grant on {path}, so the session does not get it"
            )

    def mount(self, mounts: Mounts) -> None:
        """Before the command starts."""
        self._mounts = mounts
        try:
            self.session.files.mount(mounts)
            self.git.attach(mounts)
            Mounter(mounts, {}, self.plan.mounts).apply([], False)
        except OSError as error:
            what = f"{error.filename}: " if error.filename else ""
            raise Error(
                f"cannot set up the session: {what}{error.strerror}", "see `agentuser doctor`"
            ) from None

    def update(self, keep_running: bool = False) -> list[str]:
        """Returns the paths that the session may still be using though it has lost them."""
        nested, old = self.session.record.nested, self.plan
        self.plan = self._plan()
        narrowed = view.narrowed(old.grants, self.plan.grants)
        if self._mounts is None or old.mounts == self.plan.mounts:
            return []
        # A nested namespace has its own copy of each mount, which nothing can take away.
        if narrowed and nested and not keep_running:
            return narrowed
        mounter = Mounter(self._mounts, old.mounts, self.plan.mounts)
        try:
            mounter.apply(narrowed, keep_running)
        except OSError as error:
            raise Error(f"its mounts could not be changed: {error}") from None
        return narrowed if nested else mounter.busy

    def _plan(self) -> Plan:
        session = self.session
        ctx, agent = session.ctx, session.agent
        plan = Plan(ctx, agent, session.record.id, self.read_all)
        exposure.record_session(ctx, agent, session.record)
        reviews.add_roots(ctx.store, agent.uid, (grant.path for grant in plan.grants if grant.rights & W))
        git.ignore(session.files, plan.mounts, plan.guards)
        return self.git.with_stand_ins(plan)
