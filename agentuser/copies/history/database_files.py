"""Taking back a database and its side files: all to the same moment, or none."""

from agentuser.copies.history import chains
from agentuser.copies.history.chains import Version
from agentuser.copies.history.history import UNKEPT, Chain
from agentuser.copies.history.journal import INSIDE, OUTSIDE, UNKNOWN
from agentuser.copies.history.plan import LEFT_OUT, Place, Plan
from agentuser.copies.store import databases
from agentuser.copies.store.snapshots import OWN, FileEntry
from agentuser.copies.store.tree_paths import join

_ONLY_WHOLE = "a database goes back only whole, and "


def take_out(plan: Plan, folder: str, changed: dict[str, Chain]) -> None:
    """Plan the databases among a folder's changed names, and remove their files from those."""
    for main in {databases.main_of(name) for name in changed if name != OWN}:
        if _is_database(plan, folder, main, changed):
            after = plan.history.after.entries(folder)
            found = {
                name: changed.pop(name, [Version(-1, 0, after.get(name))])
                for name in (*databases.members(main), main + databases.SHARED_MEMORY)
            }
            _take_out(plan, folder, main, found)


def _is_database(plan: Plan, folder: str, main: str, changed: dict[str, Chain]) -> bool:
    history, now = plan.history, plan.now.entries(folder)
    sides = (changed, now, history.before.entries(folder))
    if not any(main in side for side in sides):
        return False
    if any(main + ending in side for ending in databases.SIDE_ENDINGS for side in sides):
        return True
    entry = now.get(main)
    return bool(entry and entry.offset >= 0 and databases.begins_one(history.contents.start_of(entry)))


def _take_out(plan: Plan, folder: str, main: str, found: dict[str, Chain]) -> None:
    def same(one: FileEntry | None, other: FileEntry | None) -> bool:
        return plan.history.same(one, other)

    def same_side(one: FileEntry | None, other: FileEntry | None) -> bool:
        """Merely reading a database leaves an empty side file."""
        return same(one, other) or all(
            side is None or (side.is_file and not side.size) for side in (one, other)
        )

    shared = found.pop(main + databases.SHARED_MEMORY)
    every = {name: chains.runs(chain, same if name == main else same_side) for name, chain in found.items()}
    mine = [run for runs in every.values() for run in chains.not_outside(runs)]
    if plan.is_shown:
        for name, chain in found.items():
            plan.file(Place(folder, name), chain)
        return plan.file(Place(folder, main + databases.SHARED_MEMORY), shared, is_gits=True, is_quiet=True)
    if not (mine and any(plan.is_wanted(join(folder, name), False) for name in found)):
        return
    first = min(run.first for run in mine)
    wanted = {name: [one.value for one in chain if one.order < first][-1] for name, chain in found.items()}
    current = {name: plan.current(Place(folder, name)) for name in found}
    differing = [
        name for name in found if not (same if name == main else same_side)(current[name], wanted[name])
    ]
    if not differing:
        return
    later = {run.author for runs in every.values() for run in runs if run.last >= first}
    is_untouched = all(
        any(same_side(current[name], one.value) for one in found[name] if one.order >= first)
        or same_side(current[name], found[name][-1].value)
        for name in differing
    )
    unkept = next((one for one in wanted.values() if one and one.left_out), None)
    if any(author & UNKNOWN for author in later):
        why = chains.UNEXPLAINED
    elif later != {INSIDE} or not is_untouched:
        why = _ONLY_WHOLE + f"you have changed it {'too' if any(one & OUTSIDE for one in later) else 'since'}"
    elif unkept:
        why = _ONLY_WHOLE + (
            "it was not kept at that moment" if unkept is UNKEPT else LEFT_OUT + unkept.left_out
        )
    else:
        name, old = main + databases.SHARED_MEMORY, shared[0].value
        if old is None or (plan.current(Place(folder, name)) is None and not old.left_out):
            wanted[name] = old
        for name, entry in wanted.items():
            plan.put(Place(folder, name), entry)
        plan.databases[join(folder, main)] = [
            join(folder, one) for one in (*found, main + databases.SHARED_MEMORY)
        ]
        return
    plan.stay(join(folder, main), why)
