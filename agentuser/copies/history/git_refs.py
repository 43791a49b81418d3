"""Moving refs back in a repository that others have worked in too, so that it stays consistent."""

import os
import time
from collections.abc import Iterable

from agentuser.copies.history import chains
from agentuser.copies.history.chains import AuthorRun
from agentuser.copies.history.git_files import (
    SYMBOLIC,
    TABLES,
    UNKNOWN_VALUE,
    GitFiles,
    is_ref_name,
    same_ref,
)
from agentuser.copies.history.history import UNKEPT
from agentuser.copies.history.journal import OUTSIDE
from agentuser.copies.store.tree_paths import join
from agentuser.git import refs, reftable
from agentuser.git.repository import Repository

_BRANCHES = "refs/heads/"
_BUILT_ON = "you have built on it"


class RefMoves:
    """Those of one git folder. A linked worktree's has only its HEAD."""

    def __init__(self, files: GitFiles, may_move: bool = True) -> None:
        self.files, self.chains = files, files.refs()
        self.runs = {name: chains.runs(chain, same_ref) for name, chain in self.chains.items() if chain[1:]}
        self.moves: dict[str, str | None] = {}
        self.stuck: dict[str, str] = {}
        self.keeps_index = False
        for name, every in self.runs.items() if may_move else ():
            if self.by_agent(name) and files.plan.is_wanted(join(files.git, name), False):
                self._plan(name, every)

    def first(self, name: str) -> str | None:
        """Its value before the agent first changed it, or else at the start."""
        mine = self.by_agent(name)
        return mine[0].values[0] if mine else self.chains[name][0].value if name in self.chains else None

    def now(self, name: str) -> str | None:
        return self.chains[name][-1].value if name in self.chains else None

    def final(self, name: str) -> str | None:
        return self.moves.get(name, self.now(name))

    def by_agent(self, name: str) -> list[AuthorRun[str]]:
        return chains.not_outside(self.runs.get(name, []))

    def is_moved_by_others(self, name: str, since: int = 0) -> bool:
        return any(run.author == OUTSIDE and run.last >= since for run in self.runs.get(name, []))

    def keep(self, name: str, why: str) -> None:
        self.moves.pop(name, None)
        self.stuck.setdefault(name, why)

    def _plan(self, name: str, every: list[AuthorRun[str]]) -> None:
        value, doubt, _ = chains.take_out(now := self.now(name), every, same_ref)
        if same_ref(now, self.first(name)):
            return
        if doubt in (chains.BOTH, chains.UNEXPLAINED, chains.NOT_KEPT):
            self.stuck[name] = doubt
        elif doubt:
            if name != "HEAD":  # which the owner has switched, so that the agent's switch is moot
                self.stuck[name] = _BUILT_ON if now else "you have deleted it since"
        elif value is not None and not (refs.is_object(value) or is_ref_name(_named(value))):
            self.stuck[name] = "it had no valid value before"
        elif name == refs.STASH and self.files.is_reftable:
            self.stuck[name] = f"the list of stashes is not put back in a reftable; the latest was {value}"
        elif value != now:
            self.moves[name] = value

    def write(self) -> None:
        files, plan = self.files, self.files.plan
        for name, why in self.stuck.items():
            if not name.startswith("refs/remotes/"):  # the next fetch moves those anyway
                plan.stay(join(files.git, name), why)
        if not files.is_reftable:
            self._write_files()
        elif self.moves:
            listed = (files.content(plan.current(files.place(TABLES))) or b"").split()
            newest = files.content(plan.current(files.place(f"reftable/{os.fsdecode(listed[-1])}")))
            updates = {name: value and value.removeprefix(SYMBOLIC) for name, value in self.moves.items()}
            table = reftable.table_with(updates, newest or b"")
            plan.write(files.place(f"reftable/{(name := reftable.name_of(table))}"), table)
            plan.write(files.place(TABLES), b"".join(one + b"\n" for one in (*listed, name.encode())))

    def _write_files(self) -> None:
        files, plan = self.files, self.files.plan
        for name, value in self.moves.items():
            plan.write(files.place(name), os.fsencode(f"{value}\n")) if value else plan.put(
                files.place(name), None
            )
        gone = {os.fsencode(name) for name, value in self.moves.items() if value is None}
        packed, kept, is_kept = files.content(plan.current(files.place("packed-refs"))) or b"", b"", True
        for line in packed.splitlines(keepends=True) if gone else ():
            is_kept = is_kept if line.startswith(b"^") else line.strip().partition(b" ")[2] not in gone
            kept += line * is_kept  # a line with ^ has the commit of the tag above it
        if gone and kept != packed:
            plan.write(files.place("packed-refs"), kept)
        logged = (files.inner(place) for place in files.changed if place.name)
        for name in {*self.moves, *(inner[5:] for inner in logged if inner.startswith("logs/"))}:
            if is_ref_name(name) and plan.is_wanted(join(files.git, name), False):
                self._write_log(name)

    def _write_log(self, name: str) -> None:
        """It gets back the lines that the agent removed, and loses none, so that no commit is lost."""
        files, plan, value = self.files, self.files.plan, self.final(name)
        place, chain = files.place(f"logs/{name}"), files.chain(f"logs/{name}")
        mine = chains.not_outside(chains.runs(chain, plan.history.same))
        if value is None:
            return plan.put(place, None) if name in self.moves else None
        if name == refs.STASH and name in self.moves and mine and mine[-1].values[0] is not UNKEPT:
            return plan.put(place, mine[0].values[0])  # this log is the list of stashes
        if (present := files.content(chain[-1].value)) is None:
            return
        lines = present.splitlines(keepends=True)
        for run in reversed(mine):
            old, new = (files.content(run.values[at]) or b"" for at in (0, -1))
            if not (new.startswith(old) or present.startswith(old)):
                lines = [*dict.fromkeys([*old.splitlines(keepends=True), *lines])]
        if (
            lines
            and name in self.moves
            and refs.is_object(value)
            and refs.is_object(now := self.now(name) or "")
        ):
            lines.append(f"{now} {value} agentuser <> {int(time.time())} +0000\tagentuser undo\n".encode())
        if (content := b"".join(lines)) != present:
            plan.write(place, content)


def make_consistent(common: RefMoves, heads: list[RefMoves], git: Repository | None) -> None:
    """Give up the moves that would pull the ground from under the owner. `heads` has each worktree's."""
    start = [value for name in common.chains if (value := common.first(name))]
    tips = {run.values[-1] for one in heads for name in one.runs for run in one.by_agent(name)}
    builders = [
        f"{value}^@"
        for one in heads
        for name in one.runs
        if name.startswith((_BRANCHES, "HEAD")) and one.is_moved_by_others(name)
        if refs.is_object(value := one.now(name) or "")
    ]
    built_on = _commits(git, builders, start) if common.moves else set()
    for name in [
        name for name in common.moves if name.startswith(_BRANCHES) and common.now(name) in built_on
    ]:
        common.keep(name, _BUILT_ON)
    for one in heads:
        _check_head(common, one)
    for one in heads:
        branch, is_new = _named(one.final("HEAD")), one.chains["HEAD"][0].value is None
        was_unborn = one.final("HEAD") == one.first("HEAD") and not one.is_moved_by_others("HEAD")
        if branch in common.moves and (is_new or (common.moves[branch] is None and not was_unborn)):
            common.keep(branch, "you have it checked out")
    for one in heads:
        branch = _named(one.final("HEAD"))
        one.keeps_index = "HEAD" in one.stuck or branch in common.stuck
        commit = (common.final(branch) if branch else one.final("HEAD")) or ""
        is_owners = one.is_moved_by_others("HEAD") or common.is_moved_by_others(branch)
        if (
            is_owners
            and not one.keeps_index
            and refs.is_object(commit)
            and tips & _commits(git, [commit], start)
        ):
            one.keeps_index = True
            one.keep("HEAD", "you have the agent's commits checked out, so the index stays too")


def _check_head(common: RefMoves, one: RefMoves) -> None:
    if "HEAD" not in one.moves:
        return
    present, earlier = _named(one.now("HEAD")), _named(one.moves["HEAD"])
    if present in common.stuck or common.is_moved_by_others(present, one.by_agent("HEAD")[0].first):
        one.keep("HEAD", f"you have built on {present.removeprefix(_BRANCHES)}, so the index stays too")
    elif (
        earlier
        and common.final(earlier) is None
        and (common.first(earlier) or common.is_moved_by_others(earlier))
    ):
        one.keep("HEAD", f"the branch {earlier.removeprefix(_BRANCHES)} is gone, so the index stays too")


def as_shown(moves: RefMoves) -> tuple[dict[str, str], dict[str, str]]:
    """The refs as `refs.read` has them, without the agent's changes and with them."""
    sides: tuple[dict[str, str], dict[str, str]] = {}, {}
    for name, chain in moves.chains.items():
        mine = moves.by_agent(name)
        values = (mine[0].values[0], mine[-1].values[-1]) if mine else (chain[-1].value,) * 2
        for side, value, end in zip(sides, values, (chain[0], chain[-1]), strict=True):
            value = (end.value if value == UNKNOWN_VALUE else value) or ""
            is_listed = name.startswith((_BRANCHES, "refs/tags/")) or name in (refs.STASH, "HEAD")
            if is_listed and (refs.is_object(value) or (name == "HEAD" and _named(value))):
                side[name] = value.removeprefix(SYMBOLIC)
    return sides


def _named(value: str | None) -> str:
    """The ref that a symbolic one points to, or nothing."""
    return value.removeprefix(SYMBOLIC) if value and value.startswith(SYMBOLIC) else ""


def _commits(git: Repository | None, tips: list[str], known: Iterable[str]) -> set[str | None]:
    """Those that lead to `tips`, and to none of the `known`."""
    given = "".join(f"{one}\n" for one in (*tips, *(f"^{one}" for one in known if refs.is_object(one))))
    said = git.ask("rev-list", "--ignore-missing", "--stdin", given=given.encode()) if git and tips else None
    return {*(said or b"").decode().split()}
