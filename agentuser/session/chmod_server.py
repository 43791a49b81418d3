"""A child of the supervisor that changes modes and times as the owner, when the agent may.

The agent may change an inode that it can read and could have replaced, since that gives it nothing new.
"""

import os
import sqlite3
import stat
import time
from collections import Counter
from contextlib import ExitStack, suppress

from agentuser.context import Context
from agentuser.errors import Error
from agentuser.grants import validity
from agentuser.linux import descriptors, fanotify_events, loop, opening, walker
from agentuser.linux.fanotify import FAN_ONDIR
from agentuser.linux.interception import UTIME_NOW, UTIME_OMIT
from agentuser.model import acl, guards, names, rules, targets, view
from agentuser.model.acl import Acl
from agentuser.model.records import Grant, SessionRecord
from agentuser.model.rights import R, W, X
from agentuser.opens.change_log import ChangeLog
from agentuser.protect import set_aside
from agentuser.protocol import wire
from agentuser.protocol.child import Child
from agentuser.protocol.session import Answer, ChmodRequest
from agentuser.protocol.wire import Channel
from agentuser.running.live import LiveSession
from agentuser.store import agents, grants, versions
from agentuser.tree import acls, name_lists
from agentuser.tree.journal import Baselines

_GUARDED = guards.COVERED | guards.READ_ONLY | guards.CHECKED_BY_CONTENT | {guards.NAMED}
_LINKS_TRUSTED = 5  # seconds for which a count of links stands


class ChmodServerLink:
    """The supervisor's side. The server talks to init directly, on the socket `to_init`."""

    def __init__(self, session: LiveSession, to_init: int, log: ChangeLog | None) -> None:
        ctx = session.ctx
        ctx.store.close()
        own = Context(ctx.caller_info, ctx.monitor, None)  # it asks the monitor for nothing
        self._child = Child(
            "agentuser-chmod",
            lambda _: _serve(own, session.record, Channel.on(to_init), log),
            [to_init, *(log or ())],
        )
        os.close(to_init)

    def refresh(self) -> None:
        """It reads the grants for each request."""

    def close(self) -> None:
        self._child.stop()
        self._child.wait()


def _serve(ctx: Context, session: SessionRecord, init: Channel, log: ChangeLog | None) -> None:
    server = _ChmodServer(ctx, session, log)
    while body := init.receive_body():
        with ExitStack() as opened:
            for fd in (fds := init.take_fds()):
                opened.callback(os.close, fd)
            try:
                is_done = len(fds) == 1 and server.hear(wire.parse(body, ChmodRequest), fds[0], opened)
            except (Error, OSError, OverflowError, ValueError, sqlite3.Error):
                is_done = False
        init.tell(Answer(is_done))


class _ChmodServer:
    def __init__(self, ctx: Context, session: SessionRecord, log: ChangeLog | None) -> None:
        self._log = log
        self._ctx, self._session, self._agent = ctx, session, session.agent
        self._classifier = name_lists.classifier(ctx)
        self._links: tuple[str, float, Counter[int]] = "", 0.0, Counter()

    def hear(self, request: ChmodRequest, given: int, opened: ExitStack) -> bool:
        """Whether it was done. The descriptor is the session's; the change is made on one of our own."""
        ctx, path = self._ctx, os.readlink(descriptors.link_to(given))
        if not path.startswith("/") or os.fstatvfs(given).f_flag & os.ST_RDONLY:
            return False
        if self._is_copy_of_hooks(path, given):
            return True
        opened.enter_context(ctx.tree_lock.of(path))
        opened.callback(os.close, folder := opening.open_path(names.parent(path)))
        fd = os.open(os.path.basename(path), os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
        opened.callback(os.close, fd)
        found, now = os.fstat(fd), time.time()
        rows = [
            row for row in grants.every(ctx.store) if row.state != "dropping" and (row.expires or now) >= now
        ]
        mine = [row for row in rows if row.agent == self._agent]
        grant = rules.nearest(view.in_session(mine, self._session.id), path)
        if not (os.path.sameopenfile(fd, given) and found.st_uid == ctx.owner.uid):
            return False
        if grant is None or not grant.rights & W or validity.stale([grant]):
            return False
        if path != grant.path and not self._can_replace_in(folder):
            return False
        is_folder = stat.S_ISDIR(found.st_mode)
        if not is_folder and found.st_nlink > 1 and not self._has_all_links(grant, fd, found):
            return False
        if stat.S_ISLNK(found.st_mode):
            return (
                bool(request.times)
                and not self._is_guarded(grant, path, False)
                and _set_times(fd, found, request)
            )
        if not (is_folder or stat.S_ISREG(found.st_mode)):
            return False
        if set_aside.is_withheld(found, current := acls.read(fd, found.st_mode)):
            return bool(current.allows(self._agent) & W) and _change_set_aside(
                fd, found, current, grant, request
            )
        inode = _ChmodTarget(ctx, fd, found)
        if not inode.is_open_to(grant) or (
            not inode.baseline.user & W and self._is_guarded(grant, path, is_folder)
        ):  # `chmod -R u+w` on the agent's own clone changes nothing there, and need not fail
            return request.mode == stat.S_IMODE(found.st_mode) and versions.is_in_a_clone(ctx.store, path)
        if request.times:
            return _set_times(fd, found, request)
        if (asked := inode.asked(request)) is None:
            return True
        # `rsync -a` and `cp -a` set the mode that it has. Nor does the mode of a `.git` file change: the
        # agent's entry there says w, although each new content is checked.
        if path == grant.path or (path.endswith("/.git") and not is_folder):
            return asked.mode == inode.baseline.mode
        over = (
            rules.nearest(rules.merge(r for r in rows if r.agent == uid), path)
            for uid in {r.agent for r in rows}
        )
        baseline = targets.allowed_by_chmod(inode.baseline, asked, grant.umask, is_folder)
        is_done = inode.set(baseline, [one for one in over if one])
        if (
            self._log and baseline.mode != inode.baseline.mode
        ):  # the kernel would say that we did it, from outside
            mask = fanotify_events.FAN_ATTRIB | FAN_ONDIR * is_folder
            self._log.add(fanotify_events.made_up(mask, folder, os.path.basename(path)))
        return is_done

    def _is_copy_of_hooks(self, path: str, given: int) -> bool:
        """Such a folder must stay open to both users, so a change to it is only said to be made."""
        git, hooks, _ = f"{path}/".rpartition("/hooks/")
        if not hooks or os.fstat(given).st_mode != stat.S_IFDIR | 0o777:
            return False
        return guards.GIT in grants.guard_kinds(self._ctx.store, self._agent, [git])

    def _can_replace_in(self, folder: int) -> bool:
        found = os.fstat(folder)
        if found.st_uid == self._agent:
            return True
        rights = acls.read(folder, found.st_mode).allows(self._agent)
        return rights & (W | X) == W | X and not found.st_mode & stat.S_ISVTX

    def _is_guarded(self, grant: Grant, path: str, is_folder: bool) -> bool:
        """Where an ACL would show no difference: on a symlink, and on what not even the owner may write."""
        way = [one for one in (path, *names.ancestors(path)) if names.inside(one, grant.path)]
        if grants.guard_kinds(self._ctx.store, self._agent, way) & _GUARDED and rules.protects(grant, path):
            return True
        kind = self._classifier.classify_below(grant.path, path, stat.S_IFDIR if is_folder else stat.S_IFREG)
        if kind.dependency:
            return False
        return (kind.secret and not grant.include_private) or (kind.protected and rules.protects(grant, path))

    def _has_all_links(self, grant: Grant, fd: int, found: os.stat_result) -> bool:
        """A walk gives no entry to an inode with a name outside, but the owner may have linked it since."""
        if self._agent not in dict(acls.read(fd, found.st_mode).users):
            return False
        top, counted, links = self._links
        if (
            top != grant.path
            or counted < loop.now() - _LINKS_TRUSTED
            or links[found.st_ino] != found.st_nlink
        ):
            links = _count_links(grant.path)
            self._links = grant.path, loop.now(), links
        return links[found.st_ino] == found.st_nlink


class _ChmodTarget:
    """A file or folder of the owner's, with its ACL."""

    def __init__(self, ctx: Context, fd: int, found: os.stat_result) -> None:
        self._owner, self._fd, self._stat = ctx.owner, fd, found
        self._agents = agents.uids_ever(ctx.store)
        self._journal = Baselines(ctx.store)
        self._is_folder = stat.S_ISDIR(found.st_mode)
        self._current = acls.read(fd, found.st_mode)
        derived = self._derive(self._current)
        kept = derived != self._current and self._journal.find(fd, found.st_ino, False, self._current)
        self.baseline = (kept[0] if kept else None) or derived

    def is_open_to(self, grant: Grant) -> bool:
        """Whether the agent has all that its grant gives: the inode is neither closed nor protected."""
        expected = (grant.rights | X * self._is_folder) & self.baseline.user & (R | W)
        return bool(expected & R) and self._current.allows(grant.agent) & expected == expected

    def asked(self, request: ChmodRequest) -> Acl | None:
        if request.acl is None:
            return (
                None
                if request.mode is None
                else targets.asked_by_chmod(self.baseline, self._current, request.mode)
            )
        written = acl.decode(bytes.fromhex(request.acl))
        if (copied := self._derive(written)) != written:  # from another file in a grant
            return copied
        return targets.asked_by_chmod(self.baseline, self._current, written.mode)

    def set(self, baseline: Acl, over: list[Grant]) -> bool:
        """Each agent to which it was open keeps its grant's rights, and no other gains any."""
        link, mode = descriptors.link_to(self._fd), self._stat.st_mode
        wants = [
            (one.agent, one.rights if self.is_open_to(one) else one.rights & self._current.allows(one.agent))
            for one in over
        ]
        target = targets.access(baseline, tuple(sorted(wants)), self._is_folder)
        if self._is_folder and mode & stat.S_ISGID and self._stat.st_gid not in self._owner.groups:
            return target == self._current  # any change would clear the bit
        if not self._is_folder and mode & 0o7000:
            os.chmod(link, mode & 0o777)

        def write(fd: int) -> bool:
            os.setxattr(descriptors.link_to(fd), acl.ACCESS, acl.encode(target))
            return True

        if self._derive(target) != baseline or self._journal.key(self._stat.st_ino) in self._journal.inodes:
            self._journal.keep(self._fd, self._stat.st_ino, False, (baseline, target), write)
            self._journal.flush()
        elif target != self._current:
            write(self._fd)
        return True

    def _derive(self, value: Acl) -> Acl:
        return acl.strip(value, self._agents, self._owner.uid)


def _change_set_aside(
    fd: int, found: os.stat_result, current: Acl, grant: Grant, request: ChmodRequest
) -> bool:
    """An agent's version of a protected file stays set aside. Of a mode, only the x bit is kept."""
    if request.times:
        return _set_times(fd, found, request)
    mode = request.mode if request.acl is None else acl.decode(bytes.fromhex(request.acl)).mode
    if mode is not None:
        set_aside.set_executable(fd, current, grant, bool(mode & stat.S_IXUSR))
    return True


def _set_times(fd: int, found: os.stat_result, request: ChmodRequest) -> bool:
    def moment(seconds: int, nanos: int, old: int) -> int:
        if not 0 <= nanos < 10**9 and nanos not in (UTIME_NOW, UTIME_OMIT):
            raise ValueError("not a time")
        return (
            old if nanos == UTIME_OMIT else time.time_ns() if nanos == UTIME_NOW else seconds * 10**9 + nanos
        )

    assert request.times
    if request.times[1] == request.times[3] == UTIME_NOW:  # by the clock that the kernel gives new files
        os.utime(descriptors.link_to(fd))
    else:
        read, written = (
            moment(*request.times[:2], found.st_atime_ns),
            moment(*request.times[2:], found.st_mtime_ns),
        )
        os.utime(descriptors.link_to(fd), ns=(read, written))
    return True


def _count_links(top: str) -> Counter[int]:
    links: Counter[int] = Counter()

    def count(_: walker.Folder, entry: os.DirEntry[str]) -> bool:
        if not entry.is_dir(follow_symlinks=False):
            links[entry.inode()] += 1
        return True

    fd = opening.open_path(top)
    try:
        with suppress(NotADirectoryError):  # the grant is of one file
            walker.each_entry(fd, top, count)
    finally:
        os.close(fd)
    return links
