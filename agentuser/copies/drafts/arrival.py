"""Bringing the refs of a draft's repositories to the owner's, under agent/NAME, with all that they need."""

import itertools
import os
import re
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Literal

from agentuser.copies.drafts.commits import HEAD, WORKTREE, DraftRepository, beneath
from agentuser.copies.drafts.merge import BY_NAME, Choices, Merge
from agentuser.copies.drafts.target import AcceptTarget
from agentuser.copies.store import snapshot_store
from agentuser.copies.store.reading import FILE
from agentuser.copies.store.tree_paths import absolute, join
from agentuser.copies.store.writer import WriteRefused
from agentuser.errors import Error
from agentuser.git import branches, incoming, lfs, objects, outside_folders, repository
from agentuser.git.branches import Branches
from agentuser.git.incoming import Incoming
from agentuser.git.refs import STASH
from agentuser.linux import files, opening

_HEADS = "refs/heads/"
_KINDS = (_HEADS, "refs/tags/", "refs/notes/")  # any other kind of ref goes to refs/agent/
_NAMED_COMMIT = "commit/"  # in a key, in front of a submodule's commit that only its superproject names


def ref_for(agent: str, key: str) -> str:
    """The owner's ref for one of the draft's. An agent's name may have dots where a ref's may not."""
    name = agent.replace("..", ".-")
    name = f"agent/{name}{'-' * name.endswith(('.', '.lock'))}"
    if key == HEAD:
        return _HEADS + name
    if key.startswith(f"{STASH}@{{"):
        kind, rest = _HEADS, "stash"
    elif key.startswith((WORKTREE, _NAMED_COMMIT)):
        kind, rest = _HEADS, key
    else:
        kind = next((one for one in _KINDS if key.startswith(one)), "refs/")
        rest = key.removeprefix(kind)
    unfit = r"[^\w-]" if kind == _HEADS else r"[^\w.-]|\.(?!\d)"  # a tag keeps the dots of its version
    return f"{kind}{name}+{re.sub(unfit, '-', rest[:80], flags=re.ASCII)}"


class Arrival:
    """One repository's refs on their way. `failure` says why they stay in the draft, once that is known."""

    def __init__(self, target: AcceptTarget, source: DraftRepository) -> None:
        self.target, self.source, self.draft = target, source, target.draft
        self.wanted, self.failure = source.waiting(), source.problem
        self.named_by: list[Arrival] = []  # the repository around it, if its new commits name some of ours
        self.named: list[str] = []  # those commits
        self.owners: Branches | None = None
        self.incoming: Incoming | None = None  # once it has all the objects
        self._lfs: set[str] = set()
        git = None if source.top is None else outside_folders.repository_of(absolute(target.root, source.top))
        if git and os.path.exists(f"{git.folder}/HEAD"):
            self.owners = Branches(git)

    @property
    def is_due(self) -> bool:
        return bool(self.wanted or self.failure or self.named or self.source.has_moved)

    @property
    def branch(self) -> str:
        """The name of the owner's branch that has the draft's HEAD."""
        ref = self.source.notes["arrived"].get(HEAD, ("", ""))[0]
        return (ref or ref_for(self.draft.row.name, HEAD)).removeprefix(_HEADS)

    def decline(self) -> None:
        """The owner wants none of it."""
        self.target.before_change()
        notes = self.source.notes
        notes["arrived"] |= {key: ("", value) for key, value in self.wanted.items()}
        notes["merged"] = self.source.tip
        self.target.result["declined"].append(absolute(self.target.root, self.source.place))

    def receive(self, opened: ExitStack, inner: Sequence["Arrival"]) -> None:
        """Check its objects in a scratch repository, and tell `inner` which of their commits it needs."""
        source, owners = self.source, self._owners_repository()
        if source.has_moved and owners and not self._has_tip(owners):
            self.wanted = {HEAD: source.tip} | self.wanted  # the owner has deleted or moved that branch
        tips = sorted({*self.wanted.values(), source.tip} - {""})
        if owners is None or not tips:
            return
        key = f"{os.path.basename(self.draft.row.shelf)}-{zlib.crc32(os.fsencode(source.git)):08x}"
        scratch = opened.enter_context(incoming.beside(owners, key, objects.is_sha256(tips[0])))
        # The draft's new object files are enough, unless the owner has pruned some of the old ones since.
        attempts = (
            lambda folder: self._copy_objects(folder, True),
            lambda folder: self._copy_objects(folder, False),
        )
        if not any(scratch.take(tips, self.named, copy) for copy in attempts):
            raise Error("they are damaged or incomplete in the draft")
        for commit in scratch.not_reached(self.named, tips):
            self.wanted[_NAMED_COMMIT + commit[:12]] = commit
            tips.append(commit)
        self._find_lfs_objects(owners, scratch, tips)
        for path, commits in scratch.submodule_commits(tips).items() if inner else ():
            for one in inner:
                if one.source.top == join(source.top or "", path):
                    one.named_by.append(self)
                    one.named += commits
        self.incoming = scratch

    def deliver(self) -> None:
        """The content comes first, and then all refs at once."""
        target, notes, name = self.target, self.source.notes, self.draft.row.name
        if not self.wanted:
            return
        chosen = (
            self._choose_refs(self.owners)
            if self.owners
            else {k: (ref_for(name, k), "") for k in self.wanted}
        )
        if self.owners and self.incoming and not target.dry_run:
            target.before_change()
            self._copy_lfs_objects(self.owners)
            self.incoming.deliver(list(self.wanted.values()))
            target.before_change(in_git=True)
            moves = {ref: (old, self.wanted[key]) for key, (ref, old) in chosen.items()}
            if not self.owners.move(moves, f"agentuser accept -a {name}"):
                raise Error(f"git cannot make {min(moves)}: a lock or another ref is in the way")
        for key, (ref, old) in chosen.items():
            value = self.wanted[key]
            if old and self.owners and not self._is_kept(old, value, self.owners.commit("HEAD")):
                self.draft.ctx.notice(f"{ref} is rewritten; it was at {old[:12]}, which its reflog keeps")
            notes["arrived"][key] = ref, value
            self.draft.notes["taken"].append(value)
            self.report(ref, "arrived")

    def report(self, ref: str, how: Literal["arrived", "fast-forwarded", "merged"]) -> None:
        result, top = self.target.result, self.source.top or ""
        result["refs"].append({"repository": absolute(self.target.root, top), "name": ref, "how": how})
        if not top and how == "arrived" and ref.startswith(_HEADS):
            result["branches"].append(ref.removeprefix(_HEADS))
        elif not top and how == "fast-forwarded":
            result["fast_forwarded"] = ref.removeprefix(_HEADS)

    def _has_tip(self, owners: Branches) -> bool:
        return any(owners.is_ancestor(self.source.tip, one) for one in (_HEADS + self.branch, "HEAD"))

    def _owners_repository(self) -> Branches | None:
        """A repository that the agent has started is made anew, so that it has none of the agent's config.

        None for one that a dry run would make.
        """
        target, source = self.target, self.source
        if self.owners:
            return self.owners
        if source.top is None:
            raise Error("their repository has no work tree in the draft")
        if not source.is_new:
            raise Error("you have no such repository any more")
        if absolute(target.root, source.place) not in target.rules.named:
            raise Error(f"they are in a new repository{BY_NAME}")
        if obstacle := target.rules.obstacle(source.place):
            raise Error(obstacle.value)
        if target.dry_run:
            return None
        target.before_change()
        try:
            with target.writer() as writer:
                Merge(self.draft, target.top, Choices()).make_folders(writer, source.top)
        except WriteRefused as refusal:
            raise Error(f"their folder cannot be made: {refusal.args[0]}") from None
        top, branch = absolute(target.root, source.top), source.branch.removeprefix(_HEADS) or "main"
        if (found := opening.lstat(f"{top}/.git")) and not stat.S_ISDIR(found.st_mode):
            raise Error("you have something else in the place of their git folder")
        branches.create(top, branch, any(map(objects.is_sha256, self.wanted.values())), source.shallow)
        source.notes["branch"] = _HEADS + branch
        self.owners = Branches(repository.Repository(f"{top}/.git"))
        return self.owners

    def _choose_refs(self, owners: Branches) -> dict[str, tuple[str, str]]:
        """For each key, the owner's ref and its present object. No ref is taken from other work."""
        present, in_use, chosen = owners.refs(), owners.checked_out(), {}
        arrived, head = self.source.notes["arrived"], owners.commit("HEAD")
        holders = {ref: key for key, (ref, _) in arrived.items()}
        for key, value in self.wanted.items():
            first, (own, given) = ref_for(self.draft.row.name, key), arrived.get(key, ("", ""))
            others = (f"{first}+{number}" for number in itertools.count(2))
            for ref in itertools.chain(filter(None, [own]), [first], others):
                old = present.get(ref, "")
                if holders.get(ref, key) != key or (ref in in_use and old != value):
                    continue
                if old in ("", value) or (ref, old) == (own, given):
                    break
                if ref.startswith(_HEADS) and self._is_kept(old, value, head):
                    break
            chosen[key], holders[ref] = (ref, old), key
        return chosen

    def _is_kept(self, commit: str, *tips: str) -> bool:
        assert self.incoming
        return any(self.incoming.is_ancestor(commit, tip) for tip in tips)

    def _copy_objects(self, folder: str, only_new: bool) -> None:
        for path in self._object_files(only_new):
            with ExitStack() as opened, suppress(FileNotFoundError):  # then git finds it missing
                opened.callback(os.close, fd := self._open(f"objects/{path}"))
                if stat.S_ISREG((found := os.fstat(fd)).st_mode):
                    os.makedirs(f"{folder}/{os.path.dirname(path)}", exist_ok=True)
                    with open(f"{folder}/{path}", "wb") as copy:
                        snapshot_store.copy_range(fd, 0, copy.fileno(), 0, found.st_size)

    def _object_files(self, only_new: bool) -> Iterator[str]:
        top, base, now = join(self.source.git, "objects"), self.draft.base, self.draft.now
        for folder in beneath(now, top):
            for name, entry in now.entries(folder).items():
                path = f"{folder[len(top) + 1 :]}/{name}"
                is_wanted = not (only_new and base.get(join(folder, name)))
                if is_wanted and entry.is_file and repository.is_object_file(path):
                    yield path

    def _open(self, path: str) -> int:
        return files.open_exact(join(self.source.git, path), FILE, dir_fd=self.draft.tree)

    def _lfs_stores(self, owners: Branches) -> tuple[str, str]:
        """The owner's folder of LFS, and the draft's inside its git folder."""
        name = os.path.normpath(owners.setting("lfs.storage") or lfs.FOLDER)
        return os.path.normpath(os.path.join(owners.common, name)), name if name[
            0
        ] not in "/." else lfs.FOLDER

    def _find_lfs_objects(self, owners: Branches, scratch: Incoming, tips: Sequence[str]) -> None:
        """An object may be on neither side only if its commit was fetched, since a server then has it."""
        store, own = self._lfs_stores(owners)
        if not os.path.isdir(store) and join(self.source.git, own) not in self.draft.now.folders:
            return
        lacking = {
            one for one in scratch.lfs_objects(tips) if not os.path.exists(f"{store}/{lfs.path_of(one)}")
        }
        self._lfs = {
            one for one in lacking if self.draft.now.get(f"{self.source.git}/{own}/{lfs.path_of(one)}")
        }
        if lacking - self._lfs and (
            lost := (lacking - self._lfs) & scratch.lfs_objects(tips, self.source.fetched)
        ):
            raise Error(f"the draft lacks their Git LFS object {min(lost)[:12]}")

    def _copy_lfs_objects(self, owners: Branches) -> None:
        store, own = self._lfs_stores(owners)
        for one in sorted(self._lfs):
            with ExitStack() as opened:
                opened.callback(os.close, fd := self._open(f"{own}/{lfs.path_of(one)}"))
                if not lfs.add(store, one, fd):
                    raise Error(f"their Git LFS object {one[:12]} is damaged in the draft")


def bring(arrivals: Sequence[Arrival], opened: ExitStack) -> None:
    """Outer repositories say what they need of those inside them, whose refs therefore arrive first."""
    for number, one in enumerate(arrivals):
        if one.is_due and not one.failure:
            try:
                one.receive(opened, arrivals[number + 1 :])
            except (Error, OSError) as error:
                one.failure = one.draft.ctx.explain(error).message
    for one in reversed(arrivals):
        if not one.failure:
            try:
                one.deliver()
            except (Error, OSError) as error:
                one.failure = one.draft.ctx.explain(error).message
        for outer in one.named_by if one.failure else ():
            outer.failure = outer.failure or f"they need the commits of {one.source.place}, which stay behind"
