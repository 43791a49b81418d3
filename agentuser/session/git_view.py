"""git's part in a running session: keeping the stand-ins mounted, and in line with the owner's files.

A stand-in is what the session sees in place of a repository's config, its hooks or a tracked secret.

A config is hidden from the moment that it is planned, behind a symlink that git's lock file follows. What
the link leads to is made before the command starts, and from then on by a child of the supervisor.
"""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.git import config_changes, session_config, stand_ins
from agentuser.git.stand_ins import LINK, PRIVATE, PRIVATE_DIR, ShownRepository, StandInMaker
from agentuser.grants.plan import MountPlan
from agentuser.linux import descriptors, files, inotify, opening
from agentuser.linux.loop import Callback, now
from agentuser.model import names
from agentuser.model.view import COVER, Mount
from agentuser.protocol.child import Child
from agentuser.protocol.session import KILLED, StandIns
from agentuser.quoting import quote
from agentuser.running.live import LiveSession
from agentuser.running.mounts import Mounts
from agentuser.session import substitutes

_WATCH_AFTER = 0.05  # closing an inotify queue takes longer than many a command
_POLL = 0.2  # when the kernel has no watch left
_PATIENCE = 0.25  # seconds for which `grant` waits for a new repository's config
_MAX_WATCHED = 500
_MAX_NAMED = 3


class GitView:
    def __init__(self, session: LiveSession, private: int, plan_again: Callable[[], object]) -> None:
        self._session, self._private, self._plan_again = session, private, plan_again
        self._plan: MountPlan | None = None
        self._repositories: list[ShownRepository] = []
        self._made = StandIns({}, [], {}, {})
        self._made_for: object = None
        self._mounts: Mounts | None = None
        self._child: Child | None = None
        self._queue: int | None = None
        self._watches: dict[int, ShownRepository] = {}
        self._stamps: dict[str, list[object]] = {}
        self._is_stale = False
        self._started = self._rests_until = 0.0  # of the latest child
        self._is_awaited = False
        self._callbacks: list[Callback] = []
        self._began_with = set[tuple[str, str, str]]()
        self._first_versions: dict[str, int] = {}
        self._left_behind: list[str] = []
        session.files.make_folder("git")

    def with_stand_ins(self, plan: MountPlan) -> MountPlan:
        """The plan, with the stand-ins that have been made so far in place of what they stand for."""
        if self._session.record.bare:
            return plan
        self._plan, self._repositories = plan, stand_ins.repositories(plan)
        mounts = dict(plan.mounts)
        hooks = {f"{one.folder}/hooks" for one in self._repositories if one.has_hooks and one.writable}
        for path in self._made.shown.keys() & (hooks | stand_ins.closed_files(plan).keys()) & mounts.keys():
            mounts[path] = mounts[path]._replace(kind=COVER, stand_in=self._made.shown[path])
        if hooks := hooks & self._made.shown.keys():
            mounts = {path: one for path, one in mounts.items() if hooks.isdisjoint(names.ancestors(path))}
        for repository in self._repositories:
            for name in repository.configs:
                path = f"{repository.folder}/{name}"
                mounts[path] = Mount(path, COVER, stand_in=f"{LINK}git/{repository.key}-{name}")
        return plan.with_mounts(mounts)

    def prepare(self) -> None:
        """Make the first stand-ins, before the command starts."""
        if self._plan and self._repositories:
            self._began_with = self._pending_settings()
            self._made_for = self._inputs()
            self._stamps = {one.folder: _stamp(one) for one in self._watched()}
            self._take(self._maker(self._session.ctx).make())
            self._first_versions = self._made.versions
            self._plan_again()

    def attach(self, mounts: Mounts) -> None:
        self._mounts, mounts.open_stand_in = mounts, self._open
        if self._private >= 0:
            os.chmod(descriptors.link_to(self._private), 0o711)
            mounts.show(self._private, PRIVATE_DIR, read_only=False)

    def refresh(self) -> None:
        if self._mounts is None or not self._repositories:
            return
        self._hold_places()
        self._session.loop.call_in(_WATCH_AFTER if self._queue is None else 0, self._watch)
        if self._inputs() != self._made_for:
            is_new = any(one.folder not in self._stamps for one in self._watched())
            self._is_stale, self._rests_until = True, 0.0 if is_new else self._rests_until
            self._remake()
            if is_new and self._child:
                self._is_awaited = True
                self._session.loop.call_in(_PATIENCE, self._stop_waiting)

    def when_ready(self, callback: Callback) -> None:
        """Call back once a newly granted repository has its config, or the wait for it is over."""
        if self._is_awaited:
            self._callbacks.append(callback)
        else:
            callback()

    def close(self) -> None:
        self._mounts = None
        if self._child:
            self._child.stop()
            self._child.wait()  # it may hold the lock on the agent's copies
            self._child = None
        self._stop_waiting()
        if self._plan and self._repositories:
            maker = self._maker(self._session.ctx)
            maker.copies()
            self._left_behind = maker.left_behind(self._first_versions)

    def finish(self) -> None:
        """After handback: save which branch tracks which, and tell the owner what waits for them."""
        ctx, name = self._session.ctx, self._session.agent.name
        config_changes.carry_back(ctx)
        for path in self._left_behind[:_MAX_NAMED]:
            ctx.notice(
                f"git now has another version of {path}, but a session cannot replace a closed file",
                f"read `git diff -R {quote(path)}`, then take it with: git restore {quote(path)}",
            )
        new = sorted(self._pending_settings() - self._began_with) if self._repositories else []
        for config in sorted({config for config, _, _ in new})[:_MAX_NAMED]:
            lines = [line for path, section, line in new if path == config and section != "branch"]
            if lines:
                more = f" and {len(lines) - _MAX_NAMED} more" * (len(lines) > _MAX_NAMED)
                ctx.notice(
                    f"{name} changed its own git config: "
                    + "; ".join(line[:200] for line in lines[:_MAX_NAMED])
                    + more,
                    f"to have that too: agentuser accept {quote(config)}",
                )

    def _hold_places(self) -> None:
        for path in self._made.places[:_MAX_WATCHED]:
            if self._mounts and self._plan and not self._plan.shows(path):
                self._mounts.hold_place(path)

    def _open(self, stand_in: str) -> tuple[int, bool]:
        own = self._session.files
        if stand_in.startswith(substitutes.OWNERS):
            return substitutes.open_owners(stand_in), True
        if stand_in.startswith(PRIVATE):
            return files.open_exact(stand_in.removeprefix(PRIVATE), dir_fd=self._private), False
        if stand_in.startswith(LINK):
            return own.open_link(f"{own.inside}/{stand_in.removeprefix(LINK)}"), True
        return own.open(stand_in), True

    def _pending_settings(self) -> set[tuple[str, str, str]]:
        changes = config_changes.waiting(self._session.ctx, self._session.agent.name)
        return {(one.config, one.name.partition(".")[0], config_changes.describe(one)) for one in changes}

    def _inputs(self) -> object:
        """All of the plan that the stand-ins depend on."""
        assert self._plan
        return self._repositories, stand_ins.closed_files(self._plan), [g.path for g in self._plan.grants]

    def _maker(self, ctx: Context) -> StandInMaker:
        assert self._plan
        return StandInMaker(ctx, self._session.agent, self._session.files, self._private, self._plan)

    def _take(self, made: StandIns) -> None:
        if made.tracked != self._made.tracked:
            session_config.keep_unchanged(self._session.files, made.tracked)
        self._made = made

    def _watched(self) -> list[ShownRepository]:
        return self._repositories[:_MAX_WATCHED]

    def _watch(self) -> None:
        """The kernel drops a mount when the owner replaces its file, as every `git config` does."""
        loop, self._watches = self._session.loop, {}
        try:
            if self._queue is None:
                self._queue = inotify.start()
                loop.watch(self._queue, self._hear_kernel)
            for repository in self._watched():
                for path in (repository.folder, *[f"{repository.folder}/hooks"] * repository.has_hooks):
                    with (
                        suppress(FileNotFoundError, NotADirectoryError, PermissionError),
                        ExitStack() as opened,
                    ):
                        opened.callback(os.close, folder := opening.open_path(path))
                        self._watches[inotify.watch(self._queue, folder)] = repository
        except OSError:
            loop.call_in(_POLL, self._watch)
        self._look(self._watched())

    def _hear_kernel(self) -> None:
        assert self._queue is not None
        numbers = inotify.changed(self._queue)
        changed = {self._watches[number] for number in numbers & self._watches.keys()}
        self._look(self._watched() if inotify.OVERFLOW in numbers else list(changed))

    def _look(self, repositories: list[ShownRepository]) -> None:
        for repository in repositories if self._mounts else ():
            assert self._mounts
            for name in repository.configs:
                self._mounts.cover_again(f"{repository.folder}/{name}", f"{LINK}git/{repository.key}-{name}")
            stamp, old = _stamp(repository), self._stamps.get(repository.folder, [])
            start = 0 if self._made.tracked.get(repository.folder) else 1
            self._is_stale |= stamp[start:] != old[start:]
            self._stamps[repository.folder] = stamp
        self._remake()

    def _remake(self) -> None:
        """Start a child that makes the stand-ins afresh, if they are stale.

        One runs at a time, and each is followed by a rest as long as its work, so that an agent which keeps
        changing its repository cannot keep a core busy.
        """
        if self._child or not self._is_stale or self._mounts is None:
            return
        if (rest := self._rests_until - now()) > 0:
            self._session.loop.call_in(rest, self._remake)
            return
        self._is_stale, self._made_for, self._started = False, self._inputs(), now()
        self._rests_until = self._started
        for repository in self._watched():
            self._stamps[repository.folder] = _stamp(repository)
        self._child = self._session.ctx.start_child(
            "agentuser-git",
            lambda ctx, channel: channel.tell(self._maker(ctx).make()),
            [self._private] if self._private >= 0 else [],
        )
        self._child.listen(self._session.loop, StandIns, self._hear_child)

    def _hear_child(self, made: StandIns | None) -> None:
        if self._child:
            self._child.stop()
        self._child = None
        if self._rests_until:  # else a new repository is waiting for its turn
            self._rests_until = now() + (now() - self._started)
        if made and made != self._made:
            self._take(made)
            try:
                self._plan_again()
            except Error as error:
                self._session.end(KILLED, error.message, error.hint)
            self._hold_places()
        self._remake()
        if self._child is None:
            self._stop_waiting()

    def _stop_waiting(self) -> None:
        self._is_awaited = False
        self._session.loop.call_at(None, self._stop_waiting)
        while self._callbacks:
            self._callbacks.pop(0)()


def _stamp(repository: ShownRepository) -> list[object]:
    """What shows a change to the owner's files. The index is first: it counts only if a secret is tracked."""
    paths = (f"{repository.folder}/{name}" for name in ("index", "hooks", *repository.configs))
    return [found and (found.st_ino, found.st_mtime_ns) for found in map(opening.lstat, paths)]
