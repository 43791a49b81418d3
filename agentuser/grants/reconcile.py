"""One walk: going through a tree, or the changed parts of it, with the owner's credentials."""

import copy
import os
import stat

from agentuser.grants import acls, fast_path, opening, protect, survey, walker
from agentuser.grants.apply_rules import Applier
from agentuser.grants.fast_path import Outcome, Plans, Worker
from agentuser.grants.job import Job, Node, Place, Tally
from agentuser.linux import inodes
from agentuser.model import guards, names, rules
from agentuser.model.rights import W

_WORKER_AFTER = 2000  # files; a smaller tree is done before a fork pays off
_PROGRESS_EVERY = 20_000


def reconcile(job: Job) -> Tally:
    walk = _Walk(job)
    try:
        walk.run()
    finally:
        walk.applier.acls.by_root.discard()
        walk.tally.skipped["unwritable"] += walk.applier.acls.removals.finish()
        if walk.worker:
            walk.worker.close()
    return walk.tally


class _Walk:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.tally = Tally()
        self.applier = Applier(job, self.tally)
        self.worker: Worker[Place] | None = None
        self.mounts = frozenset(path for path in inodes.mount_table() if names.inside(path, job.root)) - {
            job.root
        }
        self.plans: dict[object, Plans] = {}
        self.reported = 0
        marked = {
            *self.mounts,
            *self.applier.secrets,
            *job.traverse,
            *(grant.path for grant in job.former),
            *(guard.path for guard in job.known),
        }
        marked.update(path for grant in job.grants for path in rules.unprotected(grant))
        self.marked: dict[str, set[str]] = {}  # folder to the names in it that are never ordinary
        for path in marked:
            self.marked.setdefault(names.parent(path), set()).add(path.rpartition("/")[2])
        self.route: dict[str, set[str]] = {}  # folder to the names in it that lead to the focus
        for path in (*job.focus.folders, *job.focus.deep, *job.focus.alone) if job.focus else ():
            while len(path) > len(job.root):
                path, _, name = path.rpartition("/")
                if name in (route := self.route.setdefault(path, set())):
                    break
                route.add(name)

    def run(self) -> None:
        job = self.job
        folder, _, name = job.root.rpartition("/")
        fd = opening.open_path(folder or "/")
        above = Place(fd, folder, os.fstat(fd))
        above.umask, above.new_gid, above.deep = job.former[0].umask, job.owner.gid, job.focus is None
        above.pending.append(name)
        walker.walk(above, self.enter, self.applier.leave)
        self.collect(wait=True)
        self.applier.acls.by_root.flush()
        self.linked_elsewhere()
        self.applier.acls.journal.flush()
        self.applier.originals.flush()

    def enter(self, parent: Place, name: str, plans: Plans | None = None) -> Place | None:
        path = f"{parent.path}/{name}"
        self.tally.seen += 1
        if path in self.mounts:
            self.applier.guard(parent.scopes, path, guards.MOUNT, "")
            self.tally.skipped["mounts"] += 1
            return None
        try:
            fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent.fd)
        except (FileNotFoundError, PermissionError):
            return None
        try:
            node = Node(fd, path, name, os.fstat(fd))
            written = self.tally.written
            if node.is_link:
                self.tally.skipped["symlinks"] += 1
            place = self.applier.entry(node, parent, plans)
            if place is None:
                return None
            # A folder whose ACL was wrong has been moved in or reopened, and so has all that it holds.
            place.deep = (
                parent.deep or place.baseline is not None or self.is_deep(path, self.tally.written > written)
            )
            return self.go_into(place, name, parent)
        finally:
            os.close(fd)

    def is_deep(self, path: str, was_wrong: bool) -> bool:
        focus = self.job.focus
        if focus is None or path in focus.deep:
            return True
        return not focus.names_only and (was_wrong or len(path) > survey.MAX_PATH)

    def go_into(self, place: Place, name: str, parent: Place) -> Place | None:
        focus = self.job.focus
        listed = place.deep or (focus is not None and place.path in focus.folders)
        if parent.listed:
            listed = (
                listed
                or place.protected
                or name.lower() == ".git"
                or self.job.lists.leading.match(place.path)
            )
        if not (listed or place.path in self.route):
            return None
        try:
            place.fd = walker.open_folder(place.fd, ".")
        except OSError as error:
            if error.errno not in walker.GONE:
                self.tally.skipped["unreadable"] += 1
            return None
        try:
            place.is_git = protect.is_git_folder(place.fd, name)
            if (
                place.is_git
                and place.baseline is not None
                and not names.parent(place.path).endswith("/worktrees")
            ):
                self.tally.find(place.stat.st_uid, place.path, "repository")
            if place.is_git and place.stat.st_uid == self.job.owner.uid:
                self.applier.guard(place.scopes, place.path, guards.GIT, inodes.identity(place.fd))
            place.originals = self.applier.originals.of(place.path)
            if listed:
                self.examine(place)
            else:
                place.pending += self.route[place.path]
        except BaseException:
            os.close(place.fd)
            raise
        return place

    def examine(self, place: Place) -> None:
        """Ordinary files are done here and now; all else is left pending."""
        focus = None if place.deep else self.job.focus
        place.listed = True
        if place.path in self.marked:
            self.tally.examined.add(place.path)
        marked = self.marked.get(place.path, set()) | self.route.get(place.path, set())
        all_special = place.protected or place.is_git
        may_match, settled = self.job.lists.may_match, {self.job.owner.uid, *self.job.running}
        batch: list[str] = []
        with os.scandir(place.fd) as entries:
            for entry in entries:
                name = entry.name
                if name in marked or may_match(name) or all_special:
                    place.pending.append(name)
                elif focus and (focus.names_only or _is_old(entry, settled, focus.since)):
                    pass
                elif name in place.originals or not entry.is_file(follow_symlinks=False):
                    place.pending.append(name)
                else:
                    batch.append(name)
                    if len(batch) == fast_path.BATCH:
                        self.ordinary(place, batch)
                        batch = []
        self.ordinary(place, batch)

    def plans_for(self, place: Place) -> Plans:
        key = (place.scopes, place.default, place.umask, place.new_gid, place.distrusted)
        return self.plans.setdefault(key, {})

    def on_fast_path(self, folder: int, batch: list[str], plans: Plans) -> Outcome:
        job = self.job
        return fast_path.apply(
            folder, batch, plans, job.owner.uid, self.applier.acls.journal.inodes, job.dry_run
        )

    def ordinary(self, place: Place, batch: list[str]) -> None:
        plans = self.plans_for(place)
        if batch and not plans:
            self.in_full(place, [batch.pop()], plans)
        if not batch:
            return
        if self.worker is None and self.tally.seen > _WORKER_AFTER and len(os.sched_getaffinity(0)) > 1:
            self.worker = Worker(self.on_fast_path)
        self.collect()
        offered = self.worker and plans and place.baseline is None
        if not (
            offered and self.worker and self.worker.offer(place.fd, batch, plans, lambda: _kept_open(place))
        ):
            self.count(place, self.on_fast_path(place.fd, batch, plans) if plans else Outcome(batch, 0, 0, 0))

    def collect(self, wait: bool = False) -> None:
        for place, outcome in self.worker.collect(wait) if self.worker else ():
            try:
                self.count(place, outcome)
            finally:
                os.close(place.fd)

    def count(self, place: Place, outcome: Outcome) -> None:
        tally = self.tally
        tally.seen += outcome.done
        tally.written += outcome.written
        if (scope := self.applier.subject(place.scopes)) and scope.rights:
            tally.opened += outcome.done
            tally.executables += outcome.executables
        self.in_full(place, outcome.others, self.plans_for(place))
        if self.job.progress and tally.seen - self.reported >= _PROGRESS_EVERY:
            self.job.progress(reported := tally.seen)
            self.reported = reported

    def in_full(self, place: Place, batch: list[str], plans: Plans) -> None:
        for name in batch:
            if swapped := self.enter(place, name, plans):  # it has become a folder since it was listed
                walker.walk(swapped, self.enter, self.applier.leave)

    def linked_elsewhere(self) -> None:
        """No entry may stay on an inode with a name outside, and no agent may write through it."""
        for partial in self.applier.links.outside():
            self.tally.skipped["hard_links"] += 1
            for path, scopes in partial.names:
                try:
                    fd = opening.open_path(path)
                except OSError:
                    continue
                try:
                    node = Node(fd, path, "", os.fstat(fd))
                    if node.stat.st_mode & stat.S_IWOTH and node.is_file:
                        writing = tuple(scope for scope in scopes if scope.rights & W)
                        self.applier.guard(writing, path, guards.LINKED, inodes.identity(fd))
                    if self.job.focus is None and node.stat.st_uid == self.job.owner.uid and node.is_file:
                        current = acls.read(fd, node.stat.st_mode)
                        self.applier.acls.set_access(
                            node, current, self.applier.acls.baseline(node, current), ()
                        )
                finally:
                    os.close(fd)


def _is_old(entry: os.DirEntry[str], settled: set[int], since: float) -> bool:
    try:
        found = entry.stat(follow_symlinks=False)
    except OSError:
        return True
    return found.st_uid in settled and found.st_ctime < since and found.st_ctime != int(since)


def _kept_open(place: Place) -> Place:
    kept = copy.copy(place)
    kept.fd = os.dup(place.fd)
    return kept
