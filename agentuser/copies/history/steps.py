"""A session's steps: the bursts in which its agent changed something."""

import bisect
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from agentuser.copies.history.git_files import TABLES, GitFiles
from agentuser.copies.history.history import AT_END, UNKEPT, Chain, TreeHistory
from agentuser.copies.history.journal import INSIDE, JournalRecord
from agentuser.copies.history.plan import Plan
from agentuser.copies.store.compare import GitFolders
from agentuser.copies.store.snapshots import OWN, FileEntry
from agentuser.copies.store.tree_paths import join

QUIET, LONGEST = 2.0, 30.0  # seconds after which a step ends


@dataclass
class Step:
    started: float
    ended: float
    changed: int = 0
    deleted: int = 0
    folders: int = 0
    git: bool = False  # it moved a ref or staged something

    @property
    def is_empty(self) -> bool:
        """As one is in which the agent only built something, or ran `git status`."""
        return not (self.changed or self.deleted or self.folders or self.git)


def bursts(records: Iterable[JournalRecord]) -> list[Step]:
    """From the journals of all of a session's checkpoints. Nothing is counted yet."""
    found: list[Step] = []
    for first, last in sorted((record.moment, record.last) for record in records if record.last):
        if found and first - found[-1].ended < QUIET and first - found[-1].started < LONGEST:
            found[-1].ended = max(last, found[-1].ended)
        else:
            found.append(Step(first, last))
    return found


def count(history: TreeHistory, steps: list[Step]) -> None:
    """Add what each step changed in one tree."""
    repositories, indexes = GitFolders(history.before, history.after), {}
    for folder in history.folders() if steps else ():
        for name, chain in history.chains(folder).items():
            git, inner = repositories.split(join(folder, name)) or (None, "")
            if git is not None and inner == "index":
                indexes[git] = chain
            for step, old, new in _by_step(history, steps, chain):
                if history.same(old, new):
                    continue
                if git is not None:
                    is_ref = inner in ("HEAD", "packed-refs", TABLES) or inner.startswith("refs/")
                    step.git |= is_ref and name != OWN and not name.endswith(".lock")
                elif name == OWN:
                    step.folders += bool(old or (new and new.mode))
                else:
                    step.changed, step.deleted = step.changed + bool(new), step.deleted + (not new)
    for git, chain in indexes.items():
        files = GitFiles(Plan(history, None), git, {})
        for step, old, new in _by_step(history, steps, chain):
            if step.is_empty and UNKEPT not in (old, new):
                step.git = not files.same_index(old, new)


def _by_step(
    history: TreeHistory, steps: list[Step], chain: Chain
) -> list[tuple[Step, FileEntry | None, FileEntry | None]]:
    """For each step in which the agent changed a path, its entry before and after."""

    def step_of(number: int) -> int:
        moment = history.records[chain[number].order].moment
        return max(bisect.bisect_right(steps, moment, key=lambda step: step.started) - 1, 0)

    mine = (number for number, one in enumerate(chain) if one.author & INSIDE and one.order < AT_END)
    groups = ((step, list(numbers)) for step, numbers in itertools.groupby(mine, step_of))
    return [(steps[step], chain[numbers[0] - 1].value, chain[numbers[-1]].value) for step, numbers in groups]
