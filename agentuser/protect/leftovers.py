"""Files that an agent must be free to write, and that can yet lead the owner's tools astray.

They are named when the session ends.
"""

import re
from collections.abc import Iterable, Iterator

from agentuser.context import Context
from agentuser.git import repository
from agentuser.linux import opening
from agentuser.model import guards
from agentuser.model.records import Agent, Guard
from agentuser.quoting import quote
from agentuser.store import reviews

REBASE, ATTRIBUTES = "rebase", "attributes"

_WARNINGS = {
    guards.DOTENV: "{} is the agent's, and tools such as aider run what it points to",
    REBASE: "{} has an exec line, which your `git rebase --continue` would run",
    ATTRIBUTES: "{} has changed, and can hide changes from your `git diff`",
}
_MAX_NAMED = 3  # of each kind


def note(ctx: Context, agent: Agent, known: Iterable[Guard], began: float) -> None:
    """Before handback, add those that have changed in place. Handback itself finds a new dotenv file."""
    changed = [
        (agent.uid, path, kind, "")
        for path, kind in _candidates(list(known))
        if (found := opening.lstat(path)) and found.st_mtime >= began and _can_mislead(path, kind)
    ]
    if changed:
        reviews.add(ctx.store, changed)


def name(ctx: Context, agent: Agent) -> None:
    """After handback."""
    findings = reviews.findings(ctx.store, agent.uid)
    for kind, warning in _WARNINGS.items():
        paths = [path for path, found, _ in findings if found == kind and opening.lstat(path)]
        for path in paths[:_MAX_NAMED]:
            ctx.notice(warning.format(path), f"read it first: cat {quote(path)}")


def _candidates(known: list[Guard]) -> Iterator[tuple[str, str]]:
    made = {guard.path for guard in known if guard.kind == guards.MADE}
    for guard in known:
        if guard.kind == guards.DOTENV and guard.path in made:
            yield guard.path, guards.DOTENV
        elif guard.kind == guards.GIT:
            yield f"{guard.path}/rebase-merge/git-rebase-todo", REBASE
            yield f"{guard.path}/info/attributes", ATTRIBUTES


def _can_mislead(path: str, kind: str) -> bool:
    """A list of commands that is too long to read here counts as one that has an exec."""
    if kind != REBASE:
        return True
    text = repository.read_text(path)
    found = opening.lstat(path)
    return bool(re.search(r"(?m)^\s*(exec|x)\s", text)) or (
        found is not None and found.st_size > len(text.encode(errors="surrogateescape"))
    )
