"""One walk: going through a tree, or the changed parts of it, with the owner's credentials."""

import os
import stat

from agentuser.linux import inodes, opening, walker
from agentuser.model import budget, guards, names, rules
from agentuser.model.rights import W
from agentuser.tree import acls, fast_path, file_plans, index, shortcut, survey
from agentuser.tree.apply_rules import Applier
from agentuser.tree.fast_path import Outcome
from agentuser.tree.file_plans import Plans
from agentuser.tree.folder_plans import FolderPlans
from agentuser.tree.state import DirState, Node, WalkConfig, WalkResult
from agentuser.tree.worker import Worker

_WORKER_AFTER = 2000  # files; a smaller tree is done before a fork pays off
_PROGRESS_EVERY = 10_000


def reconcile(job: WalkConfig) -> WalkResult:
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
    def __init__(self, job: WalkConfig) -> None:
        self.job = job
        self.tally = WalkResult(job)
        self.applier = Applier(job, self.tally)
        self.tally.exceptions = (set(), set()) if shortcut.terms(job) else None
        known = self.applier.acls.journal.inodes | self.applier.protection.made
        self.folder_plans = FolderPlans(job, self.applier.acls.by_root, known)
        self.worker: Worker | None = None
        self.mounts = frozenset(path for path in inodes.mount_table() if names.inside(path, job.root)) - {
            job.root
        }
        self.plans: dict[object, Plans] = {}
        self.reported = 0
        self.began, self.index_room = survey.now(), index.MAX_SIZE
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
            while len(path) > len(job.root) and names.inside(path, job.root):
                path, _, name = path.rpartition("/")
                if name in (route := self.route.setdefault(path, set())):
                    break
                route.add(name)

    def run(self) -> None:
        job = self.job
        folder, _, name = job.root.rpartition("/")
        fd = opening.open_path(folder or "/")
        above = DirState(fd, folder, os.fstat(fd))
        above.umask, above.new_gid, above.deep = job.former[0].umask, job.owner.gid, job.focus is None
        above.in_git = "/.git/" in job.root
        above.pending.append(name)
        walker.walk(above, self.step, self.applier.leave)
        self.collect(wait=True)
        self.applier.acls.by_root.flush()
        self.linked_elsewhere()
        self.applier.acls.journal.flush()
        self.applier.originals.flush()
        self.tally.trim()

    def step(self, parent: DirState, name: str) -> DirState | None:
        """Ordinary folders go by a plan, once a first one like them has had the full rules."""
        is_marked = parent.path in self.marked and name in self.marked[parent.path]
        is_ordinary = parent.deep and parent.listed and not (is_marked or self.job.hurried)
        look = is_ordinary and not self.job.lists.may_match(name) and self.folder_plans.look(parent, name)
        if not look:
            return self.enter(parent, name)
        if (done := self.folder_plans.apply(look, parent, f"{parent.path}/{name}")) is None:
            os.close(look.fd)
            if place := self.enter(parent, name):
                self.folder_plans.learn(look, place)
            return place
        place, was_written = done
        try:
            self.count(place, Outcome([], 1, was_written, 0))
            if was_written or look.has_acl:
                self.tally.note_exception(place.path)
            place.originals = self.applier.originals.of(place.path)
            self.stamp(place, parent, os.fstat(place.fd) if was_written else look.stat)
            self.examine(place)
        except BaseException:
            os.close(place.fd)
            raise
        return place

    def enter(self, parent: DirState, name: str, plans: Plans | None = None) -> DirState | None:
        path = self.abridged(parent.path, name) if parent.too_deep else f"{parent.path}/{name}"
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
            if self.job.hurried:
                place.deep = parent.deep or (self.job.focus is not None and path in self.job.focus.deep)
                return self.go_into(place, parent)
            # A folder whose ACL was wrong has been moved in or reopened, and so has all that it holds.
            place.deep = (
                parent.deep or place.baseline is not None or self.is_deep(path, self.tally.written > written)
            )
            return self.go_into(place, parent)
        finally:
            os.close(fd)

    def abridged(self, folder: str, name: str) -> str:
        """Whole paths would take quadratic time. Patterns need the end of one, and grants its start."""
        over = [grant.path for grant in self.job.former if names.inside(folder, grant.path)]
        return "/".join([max(over, key=len, default=self.job.root), "...", *folder.rsplit("/", 2)[1:], name])

    def is_deep(self, path: str, was_wrong: bool) -> bool:
        focus = self.job.focus
        if focus is None or path in focus.deep:
            return True
        if focus.indexed is not None and path not in focus.indexed:
            return True
        return not focus.names_only and (was_wrong or len(path) > survey.MAX_PATH)

    def go_into(self, place: DirState, parent: DirState) -> DirState | None:
        focus = self.job.focus
        listed = place.deep or (focus is not None and place.path in focus.folders)
        if parent.listed:
            listed = listed or place.protected or self.job.lists.leading.match(place.path)
        if place.is_git and (place.stat.st_uid == self.job.owner.uid or place.baseline is not None):
            identity = inodes.identity(place.fd)
            self.applier.guard(place.scopes, place.path, guards.GIT, identity)
            if not (place.made or place.too_deep) and len(self.tally.repositories) < budget.MAX_GUARDS:
                self.tally.repositories[budget.shorten(place.path)] = identity
        if not (listed or place.path in self.route):
            return None
        try:
            place.fd = walker.open_folder(place.fd, ".")
        except OSError as error:
            if error.errno not in walker.GONE:
                self.tally.skipped["unreadable"] += 1
                self.stamp(place, parent, place.stat)
            return None
        try:
            if (
                place.is_git
                and place.baseline is not None
                and not names.parent(place.path).endswith("/worktrees")
            ):
                self.tally.find(place.stat.st_uid, place.path, "repository")
            place.originals = self.applier.originals.of(place.path)
            if listed:
                self.stamp(place, parent, os.fstat(place.fd))
                self.examine(place)
            else:
                place.pending += self.route[place.path]
        except BaseException:
            os.close(place.fd)
            raise
        return place

    def stamp(self, place: DirState, parent: DirState, found: os.stat_result) -> None:
        """After our own changes to the folder, and before it is listed."""
        if self.tally.folders is not None and len(parent.path) <= index.MAX_PATH and not parent.too_deep:
            is_last = len(place.path) > index.MAX_PATH
            self.tally.folders[place.path] = index.UNKNOWN if is_last else index.stamp(found, self.began)
            self.index_room -= len(place.path)
            if self.index_room < 0:
                self.tally.folders = None

    def examine(self, place: DirState) -> None:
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
                elif self.job.hurried:
                    if entry.is_dir(follow_symlinks=False):
                        place.pending.append(name)
                elif focus and _is_old(entry, place, settled, focus):
                    pass
                elif name in place.originals or not entry.is_file(follow_symlinks=False):
                    place.pending.append(name)
                else:
                    batch.append(name)
                    if len(batch) == fast_path.BATCH:
                        self.ordinary(place, batch)
                        batch = []
        self.ordinary(place, batch)

    def plans_for(self, place: DirState) -> Plans:
        return self.plans.setdefault(self.folder_plans.kind(place), Plans({}, {}))

    def on_fast_path(self, folder: int, batch: list[str], plans: fast_path.Plans) -> Outcome:
        job = self.job
        journalled, until = self.applier.acls.journal.inodes, job.focus.until if job.focus else 0.0
        return fast_path.apply(folder, batch, plans, job.owner.uid, journalled, job.dry_run, until)

    def ordinary(self, place: DirState, batch: list[str]) -> None:
        if batch and not any(known := self.plans_for(place)):
            self.in_full(place, [batch.pop()], known)
        if not batch:
            return
        plans = known.owners if place.stat.st_uid not in self.job.agents else {}
        if plans and not self.worker and self.tally.seen > _WORKER_AFTER and len(os.sched_getaffinity(0)) > 1:
            self.worker = Worker(self.on_fast_path)
        self.collect()
        if not (plans and self.worker and self.worker.offer(place, batch, plans)):
            self.count(place, self.on_fast_path(place.fd, batch, plans) if plans else Outcome(batch, 0, 0, 0))

    def collect(self, wait: bool = False) -> None:
        for place, outcome in self.worker.collect(wait) if self.worker else ():
            try:
                self.count(place, outcome)
            finally:
                os.close(place.fd)

    def count(self, place: DirState, outcome: Outcome) -> None:
        tally = self.tally
        tally.seen += outcome.done
        tally.written += outcome.written
        if (scope := self.applier.subject(place.scopes)) and scope.rights:
            tally.opened += outcome.done
            tally.executables += outcome.executables
        if outcome.with_acls:
            tally.note_exception(place.path, in_its_files=True)
        if outcome.others:
            self.remaining(place, outcome.others)
        if self.job.progress and tally.seen - self.reported >= _PROGRESS_EVERY:
            self.job.progress(reported := tally.seen)
            self.reported = reported

    def remaining(self, place: DirState, batch: list[str]) -> None:
        """The files that are not plainly the owner's."""
        plans = self.plans_for(place)
        if plans.agents:
            outcome = file_plans.apply(self.applier.acls, place, batch, plans.agents)
            batch = outcome.others
            self.count(place, outcome._replace(others=[]))
        self.in_full(place, batch, plans)

    def in_full(self, place: DirState, batch: list[str], plans: Plans) -> None:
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


def _is_old(entry: os.DirEntry[str], place: DirState, settled: set[int], focus: survey.Focus) -> bool:
    try:
        if focus.indexed is not None and entry.is_dir(follow_symlinks=False):
            return f"{place.path}/{entry.name}" in focus.indexed
        found = entry.stat(follow_symlinks=False)
    except OSError:
        return True
    return found.st_uid in settled and not survey.newer(found.st_ctime, focus.since)
