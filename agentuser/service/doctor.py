"""The checks of `doctor` that need root. They repair nothing."""

import os
import pwd
import time
from collections.abc import Callable

from agentuser import layout
from agentuser.context import Context
from agentuser.errors import Error, quote
from agentuser.grants import opening
from agentuser.linux import mounts, process
from agentuser.linux.pam import PamError, Transaction
from agentuser.model import health, units
from agentuser.model.health import SETUP, Caution
from agentuser.monitor import accounts as users
from agentuser.monitor import programs, seccomp
from agentuser.monitor.owners import AsOwner
from agentuser.monitor.pam_holder import no_namespaces
from agentuser.protocol.wire import Message
from agentuser.store import queries

_NOBODY = 65534
_FEW_UIDS = 200


def inspect(ctx: Context) -> Message:
    checks: dict[str, health.Check] = {
        "sudoers": _sudoers,
        "pam": lambda: _pam(ctx),
        "namespaces": _namespaces,
        "nested": lambda: _nested(ctx),
        "seccomp": lambda: f"a filter of {len(seccomp.program(False, False)) // 8} instructions is ready",
        "uids": lambda: _uids(ctx),
        "state": _state,
        "leftovers": lambda: _leftovers(ctx),
    }
    return {"checks": health.run(checks)}


def _sudoers() -> str:
    if not os.path.exists(layout.SUDOERS):
        raise Caution(f"there is no {layout.SUDOERS}, so only root can use agentuser", SETUP)
    found = os.stat(layout.SUDOERS)
    if found.st_uid or found.st_mode & 0o022:
        raise Error(f"{layout.SUDOERS} can be changed by others than root", SETUP)
    programs.run("visudo", "-c", "-f", layout.SUDOERS, hint=SETUP)
    with open(layout.SUDOERS, errors="replace") as lines:
        if not any(line.startswith(f"%{layout.GROUP} ") and layout.MONITOR in line for line in lines):
            raise Error(f"{layout.SUDOERS} does not let the group run the root helper", SETUP)
    return f"the group {layout.GROUP} may run the root helper"


def _pam(ctx: Context) -> str:
    if not os.path.exists(layout.PAM_FILE):
        raise Caution(f"there is no {layout.PAM_FILE}; the first session writes it", SETUP)
    name = ctx.owner.name
    try:
        transaction = Transaction("agentuser", name, name)
        try:
            transaction.check_account()
        finally:
            transaction.end()
    except PamError as error:
        fix = f"check `chage -l {quote(name)}`, /etc/nologin, /etc/security/access.conf, {layout.PAM_FILE}"
        raise Error(f"PAM refuses {name}: {error}", fix) from None
    return f"{name} passes the account checks"


def _in_child(attempt: Callable[[], None]) -> int:
    """The errno with which it fails, or 0."""

    def work() -> int:
        try:
            attempt()
        except OSError as error:
            return error.errno or 1
        return 0

    return abs(os.waitstatus_to_exitcode(os.waitpid(process.fork(work), 0)[1]))


def _namespaces() -> str:
    def attempt() -> None:
        process.unshare(process.NEW_MOUNT | process.NEW_PID | process.NEW_NET | process.NEW_IPC)
        mounts.make_private()
        mounts.clone(os.open("/usr", os.O_PATH), mounts.READ_ONLY, recursive=True)

    if code := _in_child(attempt):
        raise no_namespaces(OSError(code, os.strerror(code)))
    return "mount, PID, network and IPC namespaces can be made"


def _nested(ctx: Context) -> str:
    def attempt() -> None:
        process.become(_NOBODY, _NOBODY)
        process.unshare(process.NEW_USER)
        process.unshare(process.NEW_MOUNT)  # Ubuntu's AppArmor allows the first, but gives no rights in it

    if not ctx.policy.allow_nested:
        return "host policy does not allow --nested"
    if code := _in_child(attempt):
        raise Caution(
            f"users cannot make namespaces ({os.strerror(code).lower()}), so --nested will not work",
            "see sysctl user.max_user_namespaces and kernel.apparmor_restrict_unprivileged_userns",
        )
    return "bubblewrap and Chromium's sandbox can work under --nested"


def _uids(ctx: Context) -> str:
    first, last = users.uid_range(ctx.policy)
    fix = f"set another uid_range in {layout.CONFIG}"
    newest = ctx.store.value("SELECT max(uid) FROM uids WHERE uid BETWEEN ? AND ?", first, last)
    left = (last - (newest + 1 if newest else first - 1)) // 2
    if left < _FEW_UIDS:
        raise (Caution if left > 0 else Error)(f"{first}-{last} has room for {max(left, 0)} more agents", fix)
    for account in pwd.getpwall():
        if first <= account.pw_uid <= last and not account.pw_dir.startswith(layout.AGENTS_DIR + "/"):
            raise Caution(f"the account {account.pw_name} is inside the agents' range {first}-{last}", fix)
    if os.path.exists("/etc/subuid"):
        with open("/etc/subuid", errors="replace") as lines:
            for name, *numbers in (line.strip().split(":") for line in lines):
                if len(numbers) == 2 and all(map(str.isdecimal, numbers)):
                    start, count = map(int, numbers)
                    if start <= last and first < start + count:
                        raise Error(f"/etc/subuid lets {name} act as uids in {first}-{last}", fix)
    return f"{first}-{last}, with room for {left:,} more agents"


def _state() -> str:
    for path, closed in ((layout.STATE_DIR, 0o022), (layout.STATE, 0o077)):
        found = os.stat(path)
        if found.st_uid or found.st_mode & closed:
            fix = f"sudo chown root {path} && sudo chmod go-{'w' if closed == 0o022 else 'rwx'} {path}"
            raise Error(f"{path} is open to others than root", fix)
    room = os.statvfs(layout.STATE_DIR)
    free = units.show_size(room.f_bavail * room.f_frsize)
    if room.f_bavail * room.f_frsize < 256 << 20:
        raise Caution(f"{layout.STATE_DIR}, which holds agents' homes, has {free} free", "make room there")
    if room.f_flag & os.ST_NOEXEC:
        raise Caution(
            "agents cannot run what they install in their homes", f"mount {layout.STATE_DIR} without noexec"
        )
    return f"{layout.STATE_DIR} is root's, with {free} free"


def _leftovers(ctx: Context) -> str:
    """What is overdue was settled before this request, so this is what settling cannot mend."""
    known = {user for (user,) in ctx.store.rows("SELECT user FROM agents")}
    for account in pwd.getpwall():
        if account.pw_dir.startswith(layout.AGENTS_DIR + "/") and account.pw_name not in known:
            name = quote(account.pw_name)
            raise Caution(f"the account {name} belongs to no agent", f"sudo userdel {name}")
    for name in os.listdir(layout.AGENTS_DIR) if ctx.admin and os.path.isdir(layout.AGENTS_DIR) else ():
        if name not in known:
            path = quote(f"{layout.AGENTS_DIR}/{name}")
            raise Caution(f"{path} belongs to no agent", f"sudo rm -r --one-file-system {path}")
    for each in ctx.visible():
        whose = f" --owner {quote(each.owner.name)}" if each is not ctx else ""
        for agent in queries.agents(ctx.store, each.owner.uid):
            if agent.state == "live" and not _has_account(agent.user, agent.uid):
                raise Caution(
                    f"the account of {agent.name} is gone", f"agentuser destroy {agent.name}{whose}"
                )
            held = queries.grants(ctx.store, agent.uid, time.time())
            with AsOwner(each.owner):
                stale = opening.stale(held)
            for path in (grant.path for grant in held if grant.id in stale):
                raise Caution(
                    f"{path} was moved, deleted or replaced since it was granted to {agent.name}",
                    f"agentuser revoke -a {agent.name}{whose} {quote(path)}",
                )
    return "none"


def _has_account(name: str, uid: int) -> bool:
    try:
        return pwd.getpwnam(name).pw_uid == uid
    except KeyError:
        return False
