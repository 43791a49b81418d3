"""One walk: going through a tree, or the changed parts of it, with the owner's credentials."""

import os

from agentuser.linux import inodes, walker
from agentuser.model import budget, guards, names
from agentuser.tree import index, inspect, survey
from agentuser.tree.acls import Node
from agentuser.tree.apply import Applier
from agentuser.tree.executor import BatchResult, Executor
from agentuser.tree.state import DirState, ProtectedFiles
from agentuser.tree.worker import Worker

_BATCH = 200  # files
_WORKER_AFTER = 2000  # files; a smaller tree is done before a fork pays off
_PROGRESS_EVERY = 10_000


class Walk:
    def __init__(self, executor: Executor, protected: ProtectedFiles) -> None:
        self.config, self.result, self.executor = executor.config, executor.result, executor
        self.applier = Applier(executor, protected)
        self.inspector = self.applier.inspector
        focus = self.config.focus
        self.routes = inspect.routes(
            self.config.root, {*focus.folders, *focus.deep, *focus.alone} if focus else set()
        )
        self._worker: Worker | None = None
        self._reported = 0
        self._began, self._index_room = survey.now(), index.MAX_SIZE

    def run(self) -> None:
        """What it finds is in the executor's result."""
        try:
            above = self.inspector.above_root()
            above.deep = self.config.focus is None
            walker.walk(above, self._enter, self.applier.leave)
            self._collect(wait=True)
            self.executor.by_root.flush()
            self.applier.finish()
            self.result.trim()
        finally:
            self.executor.by_root.discard()
            if self._worker:
                self._worker.close()

    def _enter(self, parent: DirState, name: str) -> DirState | None:
        result = self.result
        path = self._abridged(parent.path, name) if parent.inherited.too_deep else f"{parent.path}/{name}"
        result.seen += 1
        if path in self.inspector.mounts:
            result.guard_for(parent.inherited.scopes, path, guards.MOUNT)
            result.skipped["mounts"] += 1
            return None
        if (node := self.inspector.open(parent, name, path)) is None:
            return None
        try:
            if not node.is_folder:
                result.skipped["symlinks"] += node.is_link
                self.applier.file(node, parent)
                return None
            written = result.written
            folder = self.applier.folder(node, parent)
            return folder and self._go_into(folder, node, parent, result.written > written)
        finally:
            os.close(node.fd)

    def _abridged(self, folder: str, name: str) -> str:
        """Whole paths would take quadratic time. Patterns need the end of one, and grants its start."""
        over = [grant.path for grant in self.config.former if names.inside(folder, grant.path)]
        top = max(over, key=len, default=self.config.root)
        return "/".join([top, "...", *folder.rsplit("/", 2)[1:], name])

    def _go_into(self, folder: DirState, node: Node, parent: DirState, was_wrong: bool) -> DirState | None:
        """The folder, with a descriptor of its own and its pending names. None if nothing in it is due."""
        focus, kind = self.config.focus, folder.kind
        folder.deep = parent.deep or bool(folder.handback) or self._is_new(folder.path, was_wrong)
        folder.listed = (
            folder.deep
            or (focus is not None and folder.path in focus.folders)
            or (parent.listed and (kind.protected or kind.on_the_way))
        )
        if kind.git_folder:
            self._note_repository(folder)
        if not (folder.listed or folder.path in self.routes):
            return None
        try:
            folder.fd = os.dup(node.fd) if node.is_listable else walker.open_folder(node.fd, ".")
        except OSError as error:
            if error.errno not in walker.GONE:
                self.result.skipped["unreadable"] += 1
                self._stamp(folder, parent, folder.stat)
            return None
        try:
            folder.originals = self.applier.originals.of(folder.path)
            if folder.listed:
                self._stamp(folder, parent, os.fstat(folder.fd))
                self._list(folder)
            else:
                folder.pending += self.routes[folder.path]
        except BaseException:
            os.close(folder.fd)
            raise
        return folder

    def _is_new(self, path: str, was_wrong: bool) -> bool:
        """A folder whose ACL was wrong has been moved in or reopened, and so has all that it holds."""
        focus = self.config.focus
        if focus is None or path in focus.deep or (focus.indexed is not None and path not in focus.indexed):
            return True
        return not focus.names_only and (was_wrong or len(path) > survey.MAX_PATH)

    def _note_repository(self, folder: DirState) -> None:
        result, inherited = self.result, folder.inherited
        if folder.handback and not names.parent(folder.path).endswith("/worktrees"):
            result.find(folder.stat.st_uid, folder.path, "repository")
        if folder.handback or folder.stat.st_uid == self.config.parties.owner.uid:
            identity = inodes.identity(folder.fd)
            result.guard_for(inherited.scopes, folder.path, guards.GIT, identity)
            is_owners = not (inherited.in_agents_repository or inherited.too_deep)
            if is_owners and len(result.repositories) < budget.MAX_GUARDS:
                result.repositories[budget.shorten(folder.path)] = identity

    def _stamp(self, folder: DirState, parent: DirState, found: os.stat_result) -> None:
        """For the folder index: after our own changes to the folder, and before it is listed."""
        stamps = self.result.folders
        if stamps is not None and len(parent.path) <= index.MAX_PATH and not parent.inherited.too_deep:
            is_last = len(folder.path) > index.MAX_PATH
            stamps[folder.path] = index.UNKNOWN if is_last else index.stamp(found, self._began)
            self._index_room -= len(folder.path)
            if self._index_room < 0:
                self.result.folders = None

    def _list(self, folder: DirState) -> None:
        """Files with no particulars go to the executor in batches. All else is left pending."""
        focus, parties = None if folder.deep else self.config.focus, self.config.parties
        if folder.path in self.inspector.marked:
            self.result.examined.add(folder.path)
        is_notable, route = self.inspector.notable_in(folder), self.routes.get(folder.path, ())
        settled = {parties.owner.uid, *parties.running}
        has_particulars = inspect.particulars_in(folder)
        batch: list[str] = []
        with os.scandir(folder.fd) as entries:
            for entry in entries:
                name = entry.name
                if is_notable(name) or name in route:
                    folder.pending.append(name)
                elif focus and _is_old(entry, folder, settled, focus):
                    pass
                elif not entry.is_file(follow_symlinks=False) or (has_particulars and has_particulars(name)):
                    folder.pending.append(name)
                else:
                    batch.append(name)
                    if len(batch) == _BATCH:
                        self._dispatch(folder, batch)
                        batch = []
        if batch:
            self._dispatch(folder, batch)

    def _dispatch(self, folder: DirState, batch: list[str]) -> None:
        is_owners = folder.stat.st_uid == self.config.parties.owner.uid  # the worker cannot ask the monitor
        if self._worker:
            if self._worker.is_between_messages:
                self._collect()
        elif is_owners and self.result.seen > _WORKER_AFTER and len(os.sched_getaffinity(0)) > 1:
            self._worker = Worker(self.executor, folder.decisions.family)
        if not (is_owners and self._worker and self._worker.offer(folder, batch)):
            self._execute(folder, batch)

    def _collect(self, wait: bool = False) -> None:
        for (folder, batch), done in self._worker.collect(wait) if self._worker else ():
            try:
                if left := self._count(folder, batch, done):
                    self._execute(folder, left)
            finally:
                os.close(folder.fd)

    def _execute(self, folder: DirState, batch: list[str]) -> None:
        done = self.executor.write_batch(folder.fd, folder.path, batch, folder.decisions)
        for name in self._count(folder, batch, done):
            if swapped := self._enter(folder, name):  # it has become a folder since it was listed
                walker.walk(swapped, self._enter, self.applier.leave)

    def _count(self, folder: DirState, batch: list[str], done: BatchResult) -> list[str]:
        """Returns the names that are left."""
        result, count = self.result, len(batch) - len(done.left)
        result.seen += count
        result.written += done.written
        if (scope := self.applier.subject(folder.inherited.scopes)) and scope.rights:
            result.opened += count
            result.executables += done.executables
        if done.has_acls:
            result.note_acl(folder.path, in_its_files=True)
        if result.seen - self._reported >= _PROGRESS_EVERY:
            self._reported = result.seen
            self.config.ctx.progress(result.seen)
        return [batch[position] for position in done.left]


def _is_old(entry: os.DirEntry[str], folder: DirState, settled: set[int], focus: survey.Focus) -> bool:
    """Whether an earlier walk has dealt with the entry. `settled` are the users whose files may stay so."""
    try:
        if focus.indexed is not None and entry.is_dir(follow_symlinks=False):
            return f"{folder.path}/{entry.name}" in focus.indexed
        found = entry.stat(follow_symlinks=False)
    except OSError:
        return True
    return found.st_uid in settled and not survey.newer(found.st_ctime, focus.since)
