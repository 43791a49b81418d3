"""Changing the stored paths in a granted folder that has been renamed."""

from agentuser.store.database import Store

# A folder's index is left behind, so the next walk of the new path is a whole one.
_PATHS = {
    "grants": "path",
    "guards": "path",
    "originals": "folder",
    "findings": "path",
    "versions": "path",
    "kept": "path",
    "stuck": "path",
    "git_changes": "config",
}


def move_tree(store: Store, old: str, new: str) -> None:
    """For all of the owner's agents."""
    with store:
        for table, column in _PATHS.items():
            inside = f"instr(CAST({column} || '/' AS BLOB), CAST(? || '/' AS BLOB)) = 1"
            found = store.rows(f"SELECT DISTINCT {column} FROM {table} WHERE {inside}", old)
            changes = ((new + path[len(old) :], path) for (path,) in found)
            store.change_many(f"UPDATE OR REPLACE {table} SET {column} = ? WHERE {column} = ?", changes)
