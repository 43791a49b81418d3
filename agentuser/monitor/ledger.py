"""Root's own record of which uid belongs to which owner. Every operation is checked against it."""

import fcntl
import grp
import json
import os
import pwd
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import subordinate
from agentuser.model.owner import Owner
from agentuser.model.policy import Policy
from agentuser.protocol import wire
from agentuser.protocol.wire import Channel, Done, Message

FORMAT = 2
# Ranges that systemd, sssd and subordinate ids leave alone, in the order in which they are used up. The
# second does not fit into a ustar archive, as `make dist` writes. A container may map only the last.
UID_RANGES = ((65536, 99999), (1879048192, 2147352575), (60578, 61183))
FULL_DISK = "check that its disk is not full; if an agent has filled it, stop it, then reset or destroy it"


class OwnerEntry(Message, tag="Entry"):
    """One owner's. Uids come in pairs, and none is ever forgotten: a copied file can carry one anywhere."""

    service: int
    agents: list[tuple[int, int]]  # the first and last of each run of uids that its agents ever had
    accounts: dict[str, str]  # uid to user name, from before useradd until after userdel
    reserved: int = 0  # the one uid that can still get an account

    def holds(self, uid: int) -> bool:
        return any(first <= uid <= last and not (uid - first) % 2 for first, last in self.agents)

    def add(self, uid: int) -> None:
        if self.agents and self.agents[-1][1] + 2 == uid:
            self.agents[-1] = self.agents[-1][0], uid
        else:
            self.agents.append((uid, uid))


class Ledger(Message, tag="Ledger"):
    format: int
    owners: dict[str, OwnerEntry]
    upgrading: bool = False  # format 1's file still holds something

    def next_uid(self, policy: Policy) -> tuple[int, int, int]:
        """A free uid above all that were given out in its range, and the range's first and last.

        When all are used up, it is past the end of the last range.
        """
        for first, last in _ranges(policy):
            lowest = max([first, *(end + 2 for start, end in self._runs() if start <= last)])
            if (uid := next(filter(_is_free, range(lowest, last, 2)), last + 1)) < last:
                break
        return uid, first, last

    def _runs(self) -> Iterator[tuple[int, int]]:
        """The first and last uid of each run that was given out, to agents or to a service."""
        for entry in self.owners.values():
            yield from entry.agents
            yield entry.service, entry.service

    def fresh_uid(self, policy: Policy) -> int:
        uid, first, last = self.next_uid(policy)
        if uid > last:
            hint = f"set another uid_range in {layout.CONFIG}"
            raise Error(f"all uids from {first} to {last} have been used", hint)
        return uid


def _ranges(policy: Policy) -> list[tuple[int, ...]]:
    with open("/proc/self/uid_map") as lines:
        mapped = [(int(start), int(start) + int(size) - 1) for start, _, size in map(str.split, lines)]
    ranges = (
        [policy.uid_range]
        if policy.uid_range
        else [one for one in UID_RANGES if not subordinate.user_of(*one)]
    )
    usable = [one for one in ranges if any(start <= one[0] and one[1] <= end for start, end in mapped)]
    if not usable:
        raise Error("this host maps no uid range that agents could use", f"set uid_range in {layout.CONFIG}")
    return usable


def _is_free(uid: int) -> bool:
    return not any(known(look_up, n) for look_up in (pwd.getpwuid, grp.getgrgid) for n in (uid, uid + 1))


def known(look_up: Callable[[Any], Any], key: int | str) -> Any:
    """The user or group that a `pwd` or `grp` function finds, or None."""
    try:
        return look_up(key)
    except KeyError:
        return None


def read() -> Ledger:
    try:
        with open(layout.LEDGER, "rb") as file:
            raw = file.read()
        if (found := json.loads(raw)["format"]) <= FORMAT:
            return wire.parse(raw, Ledger)
    except FileNotFoundError:
        if not os.path.exists(layout.OWNERS_DIR):
            return Ledger(FORMAT, {}, upgrading=os.path.exists(layout.FORMAT_1_STATE))
        raise Error(f"the state file {layout.LEDGER} is missing", "restore it from a backup") from None
    except (Error, ValueError, LookupError, TypeError):
        message = f"the state file {layout.LEDGER} is damaged; it was left as it is"
        raise Error(message, "restore it from a backup") from None
    message = f"the state file {layout.LEDGER} has format {found}, from a newer agentuser"
    raise Error(f"{message}; it was left as it is", "upgrade agentuser")


@contextmanager
def locked(name: str) -> Iterator[None]:
    os.makedirs(layout.RUN_DIR, 0o711, exist_ok=True)
    with open(os.open(f"{layout.RUN_DIR}/{name}.lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def changing() -> Iterator[Ledger]:
    """The file is replaced whole, and is on disk before the block's caller goes on."""
    with locked("ledger"):
        before = wire.encode(ledger := read())
        yield ledger
        if wire.encode(ledger) == before and os.path.exists(layout.LEDGER):
            return
        try:
            os.makedirs(layout.STATE_DIR, exist_ok=True)
            os.chmod(layout.STATE_DIR, 0o711)
            draft = os.open(layout.LEDGER + ".new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
            with open(draft, "wb") as file:
                file.write(wire.encode(ledger)[4:] + b"\n")
                file.flush()
                os.fsync(file.fileno())
            os.rename(layout.LEDGER + ".new", layout.LEDGER)
            os.fsync(folder := os.open(layout.STATE_DIR, os.O_RDONLY))
            os.close(folder)
        except OSError as error:
            raise Error(f"cannot write the state file {layout.LEDGER}: {error.strerror}", FULL_DISK) from None


def enrol(owner: Owner, policy: Policy) -> int:
    """The uid of the owner's service, which gets its two folders."""
    if (ledger := read()).upgrading:
        _upgrade()
        ledger = read()
    if str(owner.uid) not in ledger.owners:
        if any(one.holds(owner.uid) for one in ledger.owners.values()):
            raise Error(f"{owner.name} is an agent, and agents own no agents")
        with changing() as ledger:
            ledger.owners.setdefault(str(owner.uid), OwnerEntry(ledger.fresh_uid(policy), [], {}))
    make_folders(owner.uid, service := ledger.owners[str(owner.uid)].service)
    return service


def make_folders(owner: int, service: int) -> None:
    """A bare session's agent passes through the one in /run, to its own files."""
    for top, mode in ((layout.OWNERS_DIR, 0o700), (layout.OWNERS_RUN_DIR, 0o711)):
        for path, rights in ((os.path.dirname(top), 0o711), (top, 0o711), (f"{top}/{owner}", mode)):
            os.makedirs(path, rights, exist_ok=True)
        if os.stat(f"{top}/{owner}").st_uid != service:
            os.chown(f"{top}/{owner}", service, service)


def _upgrade() -> None:
    """The installer's work, for a host where that was cut short or never ran."""
    ours, theirs = Channel.pair()
    argv, actions = layout.python_command("install.upgrade"), [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
    pid = os.posix_spawn(argv[0], argv, {}, file_actions=actions)
    theirs.close()
    if not ours.receive(Done):
        raise Error("the upgrade of the state was cut short", "try again")
    os.waitpid(pid, 0)
