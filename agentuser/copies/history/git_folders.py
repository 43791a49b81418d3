"""Taking the agent's changes out of a repository, with its linked worktrees.

One that nobody else has worked in since goes back file by file, exactly. Any other goes back by meaning:
objects are only added, each ref and the index go back by themselves, and what others have built on stays.
"""

import functools
import os
import re

from agentuser.copies.history import chains, git_index, git_refs
from agentuser.copies.history.git_files import GitFiles
from agentuser.copies.history.git_refs import RefMoves
from agentuser.copies.history.history import UNKEPT, Chain
from agentuser.copies.history.journal import AUTHORS, INSIDE, OUTSIDE
from agentuser.copies.history.plan import Place, Plan
from agentuser.copies.store.snapshots import OWN
from agentuser.copies.store.tree_paths import join, within
from agentuser.copies.store.writer import TEMPORARY
from agentuser.git import refs, repository
from agentuser.git.repository import Repository

# Paths inside a git folder:
BY_MEANING = re.compile(r"(HEAD|index|packed-refs)$|(refs|logs|reftable)/")
_ONLY_ADDED = re.compile(r"objects/|lfs/|sharedindex\.|shallow$")
_IN_PROGRESS = re.compile(r"[A-Z_]+$|(rebase-merge|rebase-apply|sequencer)(/|$)")
_SCRATCH = re.compile(
    r"(COMMIT_EDITMSG|ORIG_HEAD|FETCH_HEAD|AUTO_MERGE|gc\.\w+|info/refs)$|objects/info/|.*\.lock$"
)


def common_of(git: str) -> str:
    """For the git folder of a linked worktree, the one with its branches."""
    above, name = Place.of(Place.of(git).folder)
    return above if name == "worktrees" else git


def show(plan: Plan, git: str, changed: dict[Place, Chain]) -> None:
    for place, chain in changed.items():
        plan.file(place, chain, is_gits=True, is_quiet=True)
    moves = RefMoves(GitFiles(plan, git, changed), may_move=False)
    plan.refs[git] = git_refs.as_shown(moves)
    theirs = [run for every in moves.runs.values() for run in every if run.author == OUTSIDE]
    mine = {value for name in moves.runs for run in moves.by_agent(name) for value in run.values[1:]}
    plan.others_commits.update(
        value for run in theirs for value in run.values[1:] if value and value not in mine
    )
    if theirs:
        plan.note_other(git)


class RepositoryUndo:
    """`changed` has the chains of each git folder's files, and `since` the places that have changed since.

    `git` is the repository on the disk, unless it is a draft's, in which git never runs.
    """

    def __init__(
        self,
        plan: Plan,
        common: str,
        changed: dict[str, dict[Place, Chain]],
        since: dict[str, list[Place]],
        git: Repository | None,
    ) -> None:
        self._plan, self._common, self._since, self._git = plan, common, since, git
        folders = {common, *changed, *(one for one in plan.now.repositories if common_of(one) == common)}
        self._files = {folder: GitFiles(plan, folder, changed.get(folder, {})) for folder in sorted(folders)}
        self.kept: list[str] = []  # git folders of the agent's making that stay

    def take_out(self) -> None:
        plan, every = self._plan, list(self._files.values())
        if (first := self._first_change(every)) is None:
            return
        is_exact = not plan.history.scope.since and not any(self._is_disturbed(one, first) for one in every)
        if is_exact and plan.is_wanted(self._common, True):
            for files in every:
                self._as_files(files)
            return
        shared = [files for files in every if not self._came_or_went(files)]
        if not shared or shared[0].git != self._common:
            return
        heads = [RefMoves(files, may_move=files.git not in self.kept) for files in shared]
        git_refs.make_consistent(heads[0], [one for one in heads if "HEAD" in one.chains], self._git)
        for moves in heads:
            if moves.files.git not in self.kept:
                self._by_meaning(moves)
        moved = {value for one in heads for value in one.moves.values() if value and refs.is_object(value)}
        if moved:
            self._bring_back_objects()
            present = {
                f"^{value}" for name in heads[0].chains if refs.is_object(value := heads[0].now(name) or "")
            }
            plan.needs[self._common] = [*moved, *present]

    def _first_change(self, every: list[GitFiles]) -> int | None:
        versions = (one for files in every for chain in files.changed.values() for one in chain[1:])
        return min((one.order for one in versions if one.author & AUTHORS != OUTSIDE), default=None)

    def _is_disturbed(self, files: GitFiles, first: int) -> bool:
        """Whether anybody else may have worked in a git folder, from the agent's first change on."""
        plan = self._plan
        for place in {*files.changed, *self._since.get(files.git, ())}:
            inner = files.inner(place)
            if place.name == OWN or place.name.startswith(TEMPORARY):
                continue
            same, chain = files.same_index if inner == "index" else plan.history.same, files.chain(inner)
            own = files.changed.get(place, chain[:1])
            earlier = [one.value for one in own if one.order < first][-1]
            if earlier is UNKEPT or any(
                run.author != INSIDE and run.last >= first for run in chains.runs(own, same)
            ):
                return True
            if not (same(chain[-1].value, own[-1].value) or same(chain[-1].value, earlier)):
                return True
        return False

    def _came_or_went(self, files: GitFiles) -> bool:
        """Deal with a git folder that is gone, or that the agent made. False if its refs remain to do."""
        plan, first = self._plan, self._first_change([files])
        head = chains.runs(files.chain("HEAD"), plan.history.same)
        if not plan.now.get(files.git, True) or not (head or plan.current(files.place("HEAD"))):
            if head and head[-1].author != OUTSIDE:
                self._as_files(files)
            return True
        if not (first is not None and head and head[0].values[0] is None and head[0].author != OUTSIDE):
            return False
        if plan.is_wanted(files.git, True) and not self._is_disturbed(files, first):
            self._as_files(files)
            return True
        self.kept.append(files.git)
        if plan.is_wanted(files.git, True):
            is_unknown = head[0].author != INSIDE
            plan.stay(
                files.git,
                chains.UNEXPLAINED if is_unknown else "the agent made it, and you have worked in it",
            )
        return files.git == self._common

    def _as_files(self, files: GitFiles) -> None:
        plan = self._plan
        for place, chain in files.changed.items():
            inner, current = files.inner(place), plan.current(place)
            if inner == "index" and chain[-1].value:
                mine = [
                    number for number, one in enumerate(chain) if one.author & AUTHORS not in (0, OUTSIDE)
                ]
                old = chain[mine[0] - 1].value if mine else current
                is_left = not plan.history.same(current, chain[-1].value) and files.same_index(current, old)
                if old is not UNKEPT and not is_left:
                    plan.put(place, old)
            elif current or not inner.endswith(".lock"):
                plan.file(place, chain, is_gits=True, is_quiet=bool(_SCRATCH.match(inner)))

    def _by_meaning(self, moves: RefMoves) -> None:
        plan, files = self._plan, moves.files
        moves.write()
        if not moves.keeps_index and plan.is_wanted(join(files.git, "index"), False):
            git_index.take_out(files, functools.partial(self._authors_of, files.git))
        for place, chain in files.changed.items():
            inner = files.inner(place)
            if (place.name != OWN and BY_MEANING.match(inner) and not inner.endswith(".lock")) or (
                moves.keeps_index and _IN_PROGRESS.match(inner)
            ):
                continue
            if _ONLY_ADDED.match(inner + "/" * (place.name == OWN)):
                self._add_back(place, chain)
            elif plan.current(place) or not inner.endswith(".lock"):
                plan.file(place, chain, is_gits=True, is_quiet=bool(_SCRATCH.match(inner)))

    def _add_back(self, place: Place, chain: Chain) -> None:
        """The first stored version of an object file that the agent deleted or spoilt."""
        plan, current = self._plan, self._plan.current(place)
        old = next((one.value for one in chain if one.value and not one.value.left_out), None)
        if place.name == OWN or not any(one.author & AUTHORS != OUTSIDE for one in chain[1:]):
            return
        is_garbage = place.name.startswith(("tmp_", ".tmp-")) or place.name.endswith((".lock", ".keep"))
        is_object = repository.is_object_file("/".join(place.path.split("/")[-2:]))
        is_lost = current is None or (is_object and chain[0].value)
        if old and is_lost and not is_garbage and plan.is_wanted(place.path, False):
            plan.put(place, old)

    def _bring_back_objects(self) -> None:
        """The owner's own `git gc` may have pruned what only a ref that is now coming back needs."""
        plan, top = self._plan, join(self._common, "objects")
        before = plan.history.before
        for folder in [folder for folder in before.folders if within(folder, top)]:
            for name, entry in before.entries(folder).items():
                place = Place(folder, name)
                is_kept = repository.is_object_file(place.path[len(top) + 1 :]) and not entry.left_out
                if is_kept and plan.current(place) is None:
                    plan.put(place, entry)

    def _authors_of(self, git: str, path: bytes) -> int:
        work_tree, name = Place.of(git)
        place, history = Place.of(join(work_tree, os.fsdecode(path))), self._plan.history
        chain = history.chains(place.folder).get(place.name, []) if name == ".git" else []
        return functools.reduce(int.__or__, (run.author for run in chains.runs(chain, history.same)), 0)
