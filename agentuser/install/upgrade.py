"""Split the one file of state format 1 into root's ledger, its audit logs, and a state file for each owner.

Every step can be repeated, and no service starts until all owners have their files. `setup` does this.
Where it did not, or was cut short, the next command's monitor starts this module as a program.
Later formats need nothing here: an owner's file is migrated when it is opened (store/database.py).
"""

import fcntl
import glob
import os
import sqlite3
from contextlib import ExitStack, closing, suppress

from agentuser import errors, layout
from agentuser.errors import Error
from agentuser.monitor import audit, ledger
from agentuser.monitor.main import host_policy
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel, Done
from agentuser.store import database
from agentuser.store.format1 import Format1State
from agentuser.store.places import Places

_UNFINISHED_EXPORT = layout.STATE_DIR + "/upgrade.db"
# Version 0.1 holds one of these for each running session, and for each owner whose command is at work.
_FORMAT_1_LOCKS = (layout.RUN_DIR + "/sessions/*/lock", layout.RUN_DIR + "/locks/owner-*")


def main() -> None:
    monitor = Channel.on(0)
    try:
        upgrade()
    except Exception as error:
        monitor.tell(wire.failure(errors.explain(error)))
    else:
        monitor.tell(Done())


def upgrade() -> None:
    """Does nothing on a host that has no state of format 1."""
    with ledger.locked("upgrade"), ExitStack() as locks:
        if not ledger.read().upgrading:
            return
        _lock_out_version_0_1(locks)
        try:
            with closing(Format1State(layout.FORMAT_1_STATE)) as old:
                _split(old)
        except sqlite3.Error as error:
            raise database.explain(error, layout.FORMAT_1_STATE) from None


def _lock_out_version_0_1(locks: ExitStack) -> None:
    """`setup` has seen to it that no session runs, but root can use agentuser without `setup`."""
    sessions, owners = map(glob.glob, _FORMAT_1_LOCKS)
    for path in sessions:
        try:
            with suppress(FileNotFoundError), open(path) as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(
                f"session {path.split('/')[-2]} of agentuser 0.1 still uses the state; nothing was changed",
                "end it with that version's `agentuser stop`, or run: sudo agentuser setup --end-sessions",
            ) from None
    for path in sorted(owners):
        with suppress(FileNotFoundError):
            locks.callback(os.close, owner_lock := os.open(path, os.O_RDONLY))
            fcntl.flock(owner_lock, fcntl.LOCK_EX)


def _split(old: Format1State) -> None:
    if old.is_emptied and not os.path.exists(layout.LEDGER):
        raise Error(f"the state file {layout.LEDGER} is missing", "restore it from a backup")
    if not old.is_emptied:
        # An owner's state file is the last thing that its export makes, so one that has it is done.
        owners = [owner for owner in old.owners() if not os.path.exists(Places(owner).state)]
        _enter_in_ledger(old, owners)
        for owner in owners:
            _export(old, owner)
    old.empty()
    with suppress(FileNotFoundError):
        os.unlink(layout.STATE_DIR + "/reserve")
    with ledger.changing() as book:
        book.upgrading = False


def _enter_in_ledger(old: Format1State, owners: list[int]) -> None:
    """All agents' uids come first, so that no service gets one of them."""
    with ledger.changing() as book:
        for owner in owners:
            entry = book.owners.setdefault(str(owner), ledger.OwnerEntry(0, [], {}))
            entry.agents, entry.accounts = [], {str(uid): user for uid, user in old.accounts(owner).items()}
            for uid in old.uids(owner):
                entry.add(uid)
        for entry in book.owners.values():
            entry.service = entry.service or book.fresh_uid(host_policy())


def _export(old: Format1State, owner: int) -> None:
    service, state = ledger.read().owners[str(owner)].service, Places(owner).state
    ledger.make_folders(owner, service)
    with suppress(FileNotFoundError):
        os.unlink(audit.path_of(owner))
    audit.append(owner, old.audit(owner), sync=True)

    # The file is made where only root can reach it, since root must never open one that a service can write.
    for leftover in glob.glob(_UNFINISHED_EXPORT + "*"):
        os.unlink(leftover)
    old.export(owner, _UNFINISHED_EXPORT)
    os.chown(_UNFINISHED_EXPORT, service, -1)
    os.rename(_UNFINISHED_EXPORT, state)
    folder = os.open(os.path.dirname(state), os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)
