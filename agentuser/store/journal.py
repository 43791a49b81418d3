"""Baselines and originals in the state file. ACLs are in the kernel's encoding; see `tree/journal.py`."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from agentuser.store.database import Store

_INODE = "(inode, is_default, identity) = (?, ?, ?)"


class Written(NamedTuple):
    """An ACL that was put on an inode, or is about to be."""

    inode: int
    is_default: bool
    identity: str
    acl: bytes


def baseline_inodes(store: Store) -> set[int]:
    return {inode for (inode,) in store.raw_rows("SELECT inode FROM baselines")}


def baselines(store: Store, inode: int, is_default: bool, identity: str) -> list[tuple[bytes, bytes]]:
    """Each ACL that may have been written, with the baseline that it hides."""
    return store.raw_rows(
        f"SELECT written, baseline FROM baselines WHERE {_INODE}", inode, is_default, identity
    )


def add_baselines(store: Store, hidden: Iterable[tuple[Written, bytes]]) -> None:
    sql = """INSERT OR REPLACE INTO baselines (inode, is_default, identity, written, baseline)
             VALUES (?, ?, ?, ?, ?)"""
    store.change_many(sql, ((*written, baseline) for written, baseline in hidden))


def drop_superseded(store: Store, done: Iterable[Written]) -> None:
    """Delete the baselines of earlier ACLs, once these have been written to their inodes."""
    store.change_many(f"DELETE FROM baselines WHERE {_INODE} AND written != ?", done)


def original_folders(store: Store) -> set[str]:
    return {folder for (folder,) in store.rows("SELECT DISTINCT folder FROM originals")}


def originals(store: Store, folder: str) -> dict[str, tuple[int, bytes]]:
    """The group and ACL of each name."""
    rows = store.raw_rows("SELECT name, gid, acl FROM originals WHERE folder = ?", folder)
    return {os.fsdecode(name): (gid, acl) for name, gid, acl in rows}


def set_originals(store: Store, changes: Sequence[tuple[str, str, tuple[int, bytes] | None]]) -> None:
    """Each is a folder, a name, and its group and ACL or None to forget them."""
    gone = ((folder, name) for folder, name, original in changes if not original)
    kept = ((folder, name, *original) for folder, name, original in changes if original)
    with store:
        store.change_many("DELETE FROM originals WHERE (folder, name) = (?, ?)", gone)
        store.change_many("INSERT OR REPLACE INTO originals VALUES (?, ?, ?, ?)", kept)


def forget(store: Store) -> None:
    """For when the owner's last grant is gone: only deleted files can still have rows."""
    with store:
        store.change("DELETE FROM baselines")
        store.change("DELETE FROM originals")
