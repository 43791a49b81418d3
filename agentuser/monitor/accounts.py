"""Agents' accounts and homes."""

import fcntl
import grp
import os
import pwd
from collections.abc import Callable
from typing import Any

from agentuser import layout
from agentuser.errors import Error
from agentuser.linux import walker
from agentuser.model import names
from agentuser.model.policy import Policy
from agentuser.model.owner import Owner
from agentuser.model.records import Agent
from agentuser.store.database import Store
from agentuser.store.locks import Lock

# Ranges that systemd, sssd and subordinate ids leave alone. A container may map only the last.
UID_RANGES = ((1879048192, 2147352575), (65536, 99999), (60578, 61183))

_MAX_USER_NAME = 32


def uid_range(policy: Policy) -> tuple[int, int]:
    with open("/proc/self/uid_map") as lines:
        mapped = [(int(start), int(start) + int(size) - 1) for start, _, size in map(str.split, lines)]
    for first, last in (policy.uid_range,) if policy.uid_range else UID_RANGES:
        if any(start <= first and last <= end for start, end in mapped):
            return first, last
    raise Error("this host maps no uid range that agents could use", f"set uid_range in {layout.CONFIG}")


def reserve_uid(store: Store, policy: Policy, owner: Owner) -> int:
    """Two uids that were never used: the agent's, and after it its gateway's. Call it in a transaction."""
    first, last = uid_range(policy)
    newest = store.value("SELECT max(uid) FROM uids WHERE uid BETWEEN ? AND ?", first - 1, last)
    for uid in range(first if newest is None else newest + 2, last, 2):
        if not any(
            _known(look_up, number) for look_up in (pwd.getpwuid, grp.getgrgid) for number in (uid, uid + 1)
        ):
            store.insert("uids", uid=uid, owner=owner.uid)
            return uid
    raise Error(
        f"all uids from {first} to {last} have been used", f"set another uid_range in {layout.CONFIG}"
    )


def choose_name(store: Store, owner: Owner, name: str, uid: int) -> str:
    plain = f"au-{names.slug(owner.name)}-{names.slug(name)}"
    taken = (
        _known(pwd.getpwnam, plain)
        or _known(grp.getgrnam, plain)
        or os.path.lexists(f"{layout.AGENTS_DIR}/{plain}")
    )
    if (
        len(plain) <= _MAX_USER_NAME
        and not taken
        and not store.value("SELECT 1 FROM agents WHERE user = ?", plain)
    ):
        return plain
    return f"{plain[: _MAX_USER_NAME - 9]}_{uid:x}"


def add(agent: Agent, owner: Owner) -> None:
    os.makedirs(layout.AGENTS_DIR, 0o711, exist_ok=True)
    for path, uid, mode in ((agent.folder, 0, 0o710), (agent.home, agent.uid, 0o700)):
        os.mkdir(path, mode)
        os.chown(path, uid, agent.uid)
    with Lock("accounts"):  # useradd's own lock gives up after 15 tries, a second apart
        _useradd(agent, f"agentuser {agent.name} of {names.slug(owner.name)}")
    if pwd.getpwnam(agent.user).pw_gid != agent.uid:
        raise Error(f"useradd gave {agent.user} another group than {agent.uid}", "check /etc/login.defs")


def _useradd(agent: Agent, comment: str) -> None:
    from agentuser.monitor import programs

    # Without these keys useradd warns about the uid, and picks a gid from the system's range.
    keys = [f"--key=SYS_{kind}_{end}={agent.uid}" for kind in ("UID", "GID") for end in ("MIN", "MAX")]
    programs.run(
        "useradd",
        *("--system", "--user-group", "--no-create-home", "--no-log-init", f"--uid={agent.uid}", *keys),
        *(f"--home-dir={agent.home}", f"--shell={programs.find('nologin') or '/bin/false'}"),
        f"--comment={comment}",
        agent.user,
    )


def empty_home(agent: Agent) -> None:
    walker.remove_tree(agent.home)
    os.mkdir(agent.home, 0o700)
    os.chown(agent.home, agent.uid, agent.uid)


def remove_home(agent: Agent) -> None:
    walker.remove_tree(agent.folder)


def remove(agent: Agent) -> None:
    """Also after half an `add`. An account of that name with another id is not ours, and stays."""
    from agentuser.monitor import programs

    with Lock("accounts"):
        if agent.state != "live" and os.path.exists("/etc/.pwd.lock"):
            with open("/etc/.pwd.lock", "a") as shadows_lock:  # a useradd may have outlived its helper
                fcntl.lockf(shadows_lock, fcntl.LOCK_EX)
        if _known(pwd.getpwnam, agent.user) and pwd.getpwnam(agent.user).pw_uid == agent.uid:
            programs.run("userdel", agent.user)
        if _known(grp.getgrnam, agent.user) and grp.getgrnam(agent.user).gr_gid == agent.uid:
            programs.run("groupdel", agent.user)
        if agent.state != "live" and _only_in_shadow(agent.user):
            # A userdel that was killed between its files. It finishes only for a whole account.
            _useradd(agent, "")
            programs.run("userdel", agent.user)


def _only_in_shadow(name: str) -> bool:
    if _known(pwd.getpwnam, name) or _known(grp.getgrnam, name):
        return False
    for path in filter(os.path.exists, ("/etc/shadow", "/etc/gshadow")):
        with open(path, "rb") as lines:
            if any(line.startswith(f"{name}:".encode()) for line in lines):
                return True
    return False


def _known(look_up: Callable[[Any], object], key: int | str) -> bool:
    try:
        look_up(key)
    except KeyError:
        return False
    return True
