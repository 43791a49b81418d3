"""Taking one author's changes out of the versions of one thing: a file, a ref or git's index. It is pure."""

import itertools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from agentuser.copies.history.journal import AUTHORS, INSIDE, OUTSIDE, SETS_MODE, UNKNOWN

T = TypeVar("T")

BOTH = "you and the agent changed it at the same time"
UNEXPLAINED = "it is not known who changed it"
NOT_KEPT = "its version from before that change was not kept"


class Conflict(Exception):
    """Its argument says why a change cannot be taken out."""


class Version(NamedTuple, Generic[T]):
    """A chain is a list of these. Its first has no author. A value of None means that nothing is there."""

    order: int
    author: int
    value: T | None


class AuthorRun(NamedTuple, Generic[T]):
    """Changes in a row by the same author. The first value is the one before them."""

    author: int
    first: int  # the order of its first change, and of its last
    last: int
    sets_mode: bool
    values: list[T | None]


class Outcome(NamedTuple, Generic[T]):
    value: T | None  # without the agent's changes. With a doubt, only as far as that
    doubt: str
    passed: list[T | None]  # what an undo of fewer steps may have left


# A value that was not kept is the same as no other, not even itself.
Same = Callable[[T | None, T | None], bool]
# Given the present value and a run that led to another: that value without the run's changes.
Merge = Callable[[T | None, AuthorRun[T]], T | None]


def runs(chain: Sequence[Version[T]], same: Same[T]) -> list[AuthorRun[T]]:
    """Without those that end where they began. What is missing for no known reason counts as the agent's."""
    found: list[AuthorRun[T]] = []
    for before, (order, bits, value) in itertools.pairwise(chain):
        author, sets_mode = bits & AUTHORS, bool(bits & SETS_MODE)
        if value is None and author & UNKNOWN and not author & OUTSIDE:
            author = INSIDE
        if found and found[-1].author == author:
            found[-1].values.append(value)
            found[-1] = found[-1]._replace(last=order, sets_mode=found[-1].sets_mode or sets_mode)
        else:
            found.append(AuthorRun(author, order, order, sets_mode, [before.value, value]))
    return [run for run in found if not same(run.values[0], run.values[-1])]


def not_outside(every: Sequence[AuthorRun[T]]) -> list[AuthorRun[T]]:
    return [run for run in every if run.author != OUTSIDE]


def take_out(
    value: T | None, every: Sequence[AuthorRun[T]], same: Same[T], merge: Merge[T] | None = None
) -> Outcome[T]:
    """`value` is the last of their chain. Without `merge`, any later change is a conflict."""
    passed: list[T | None] = []
    for run in reversed(not_outside(every)):
        if same(value, run.values[0]):
            continue
        if run.author != INSIDE:
            return Outcome(value, UNEXPLAINED if run.author & UNKNOWN else BOTH, passed)
        passed.append(value)
        try:
            if any(same(value, one) for one in reversed(run.values[1:])):
                value, passed = run.values[0], passed + run.values[1:]
            else:
                value = (merge or never_merge)(value, run)
        except Conflict as conflict:
            return Outcome(value, conflict.args[0], passed)
    return Outcome(value, "" if same(value, value) else NOT_KEPT, passed)


def never_merge(_: T | None, __: AuthorRun[T]) -> T | None:
    raise Conflict("you have changed it since")
