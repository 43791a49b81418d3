"""From state format 1 to root's ledger, its audit logs, and a state file for each owner.

Every step can be repeated, and no service starts until all owners have their files. `setup` does this.
Where it did not, or was cut short, the next command's monitor starts this module as a program.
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
from agentuser.store import database, format1
from agentuser.store.format1 import OldSession, OldState
from agentuser.store.places import Places

_DRAFT = layout.STATE_DIR + "/upgrade.db"
_OLD_SESSIONS = layout.RUN_DIR + "/sessions"


def main() -> None:
    monitor = Channel.on(0)
    try:
        upgrade()
    except Exception as error:
        monitor.tell(wire.failure(errors.explain(error)))
    else:
        monitor.tell(Done())


def upgrade() -> None:
    with ledger.locked("upgrade"):
        if not ledger.read().upgrading:
            return
        try:
            with closing(OldState(layout.FORMAT_1_STATE)) as old:
                _take_apart(old)
        except sqlite3.Error as error:
            raise database.explain(error, layout.FORMAT_1_STATE) from None


def _take_apart(old: OldState) -> None:
    if old.is_emptied and not os.path.exists(layout.LEDGER):
        raise Error(f"the state file {layout.LEDGER} is missing", "restore it from a backup")
    if not old.is_emptied:
        with ExitStack() as held:
            fresh = old.owners(exported=False)
            for path in (f"{layout.RUN_DIR}/locks/owner-{owner}" for owner in fresh):
                with suppress(FileNotFoundError):  # a command of the older release may be at work
                    fcntl.flock(held.enter_context(open(path)), fcntl.LOCK_EX)
            if fresh or not os.path.exists(layout.LEDGER):
                _enter_in_ledger(old, fresh)
            for owner in fresh:
                _export(old, owner)
        for owner in old.owners(exported=True):
            if not _running(old, owner):
                audit.append(owner, old.audit(owner), sync=True)
                _deliver(old, owner, format1.LATE, [])
                old.forget(owner)
        if old.owners(exported=True):
            return
    old.empty()
    with suppress(FileNotFoundError):
        os.unlink(layout.STATE_DIR + "/reserve")
    with ledger.changing() as book:
        book.upgrading = False


def _enter_in_ledger(old: OldState, owners: list[int]) -> None:
    """All agents' uids come first, so that no service gets one of them."""
    with ledger.changing() as book:
        for owner in owners:
            entry = book.owners.setdefault(str(owner), ledger.OwnerEntry(0, [], {}))
            entry.agents, entry.accounts = [], {str(uid): user for uid, user in old.accounts(owner).items()}
            for uid in old.uids(owner):
                entry.add(uid)
        for entry in book.owners.values():
            entry.service = entry.service or book.fresh_uid(host_policy())


def _export(old: OldState, owner: int) -> None:
    service, running, records = _service(owner), _running(old, owner), old.audit(owner)
    ledger.make_folders(owner, service)
    with suppress(FileNotFoundError):
        os.unlink(audit.path_of(owner))
    audit.append(owner, records, sync=True)
    for session in running:
        _share(session, Places(owner).session(session.id), service)
    traffic = _deliver(old, owner, os.path.basename(Places(owner).state), running)
    old.mark_exported(owner, records[-1].id if records else 0, traffic, running)


def _deliver(old: OldState, owner: int, name: str, running: list[OldSession]) -> int:
    """The file is made where only root can reach it. Root never opens one that a service could write."""
    for leftover in glob.glob(_DRAFT + "*"):
        os.unlink(leftover)
    last = old.export(owner, _DRAFT, running)
    folder = os.open(os.path.dirname(Places(owner).state), os.O_RDONLY)
    os.chown(_DRAFT, _service(owner), -1)
    os.rename(_DRAFT, name, dst_dir_fd=folder)
    os.fsync(folder)
    os.close(folder)
    return last


def _share(session: OldSession, folder: str, service: int) -> None:
    """Second names for its lock and its socket let the service see that it runs, and stop it."""
    with suppress(FileNotFoundError):  # it has ended just now
        os.makedirs(folder, 0o711, exist_ok=True)
        with open(f"{_OLD_SESSIONS}/{session.id}/lock", "r+") as lock:
            lock.write(str(session.pid))
        for name in ("lock", "control"):
            os.chown(f"{_OLD_SESSIONS}/{session.id}/{name}", service, -1)
            with suppress(FileExistsError):
                os.link(f"{_OLD_SESSIONS}/{session.id}/{name}", f"{folder}/{name}")
    os.chown(folder, service, -1)


def _running(old: OldState, owner: int) -> list[OldSession]:
    """Until their supervisors have tidied up, and their last processes are gone."""
    return [session for session in old.sessions(owner) if _runs(session)]


def _runs(session: OldSession) -> bool:
    try:
        with open(f"{_OLD_SESSIONS}/{session.id}/lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        with open(f"/proc/{session.pid}/comm") as name:
            return name.read() == "agentuser-run\n"
    except BlockingIOError:
        return True
    except (FileNotFoundError, ProcessLookupError):
        return False


def _service(owner: int) -> int:
    return ledger.read().owners[str(owner)].service
