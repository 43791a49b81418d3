"""Limits on what a tree may cost: an agent chooses how deep it is, and how many guards it needs."""

from collections import Counter
from collections.abc import Collection, Iterable

from agentuser.model import guards, names
from agentuser.model.records import Guard

MAX_DEPTH = 4096  # levels below a grant; what lies deeper is closed
MAX_PATH = 64 << 10  # likewise, in characters
MAX_STORED_PATH = 1024  # of a path that is kept for no more than convenience
MAX_GUARDS = 5000  # by weight, for each agent and tree

_SHALLOW = 24  # levels
# Dropping a guard of these kinds lets an agent read or run nothing more, so each is cut off at the limit.
_DISPENSABLE = frozenset(
    {
        guards.WATCHED,
        guards.GIT,
        guards.MADE,
        guards.BUILD,
        guards.DISARMED,
        guards.SEARCHED,
        guards.DOTENV,
        guards.SUBSTITUTE,
    }
)


def weight(path: str) -> int:
    """What a guard costs: a long path takes more room in the state, and each folder above it a mount."""
    depth = path.count("/")
    return max(1, len(path) // 128, depth // 2 if depth > _SHALLOW else 0)


def trim(found: Iterable[Guard], root: str, granted: Collection[str]) -> set[Guard]:
    """The guards, cut down to the limits. Where too many would need a mount, their folder is closed whole."""
    pools: dict[tuple[int, str], list[Guard]] = {}
    for guard in found:
        pools.setdefault((guard.agent, guard.kind if guard.kind in _DISPENSABLE else ""), []).append(guard)
    kept: set[Guard] = set()
    for (agent, kind), pool in pools.items():
        kept.update(_shortest(pool) if kind else _closing(agent, pool, root, granted))
    return kept


def shorten(path: str) -> str:
    half = MAX_STORED_PATH // 2
    return path if len(path) <= MAX_STORED_PATH else f"{path[:half]}...{path[-half:]}"


def _shortest(pool: list[Guard]) -> list[Guard]:
    pool.sort(key=lambda guard: (len(guard.path), guard.path))
    room = MAX_GUARDS
    for count, guard in enumerate(pool):
        room -= weight(guard.path)
        if room < 0:
            return pool[:count]
    return pool


def _closing(agent: int, pool: list[Guard], root: str, granted: Collection[str]) -> list[Guard]:
    closed = {guard.path for guard in pool if guard.kind == guards.CROWDED}
    while True:
        beneath = tuple(f"{path}/" for path in closed)
        pool = [guard for guard in pool if guard.path not in closed and not guard.path.startswith(beneath)]
        if sum(weight(guard.path) for guard in pool) <= MAX_GUARDS:
            break
        closed.add(_heaviest(pool, root))
    # A grant inside a closed folder has lost its guards too.
    tops = {path for path in closed if not path.startswith(beneath)}
    tops.update(path for path in granted if any(names.inside(path, top) for top in closed))
    return [*pool, *(Guard(agent, path, guards.CROWDED, "") for path in tops)]


def _heaviest(pool: list[Guard], root: str) -> str:
    """The deepest folder, within reason, that holds at least half of the weight."""
    folder, total = root, sum(weight(guard.path) for guard in pool)
    for _ in range(_SHALLOW // 2):
        shares: Counter[str] = Counter()
        for guard in pool:
            if guard.path.startswith(f"{folder}/") and (end := guard.path.find("/", len(folder) + 1)) > 0:
                shares[guard.path[:end]] += weight(guard.path)
        # Any sizeable folder is better than the whole grant.
        if not shares or max(shares.values()) < total // (50 if folder == root else 2):
            break
        folder = min(shares, key=lambda path: (-shares[path], path))
    return folder
